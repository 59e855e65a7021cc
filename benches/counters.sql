SELECT key, STRUCT(SUM(body->n) AS n) AS body FROM messages GROUP BY key;

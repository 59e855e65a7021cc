SELECT HASH(body->data) AS key,
       STRUCT(body->data AS data, MAX(body->timestamp) AS timestamp,
              SUM(body->multiplicity) AS multiplicity) AS body
FROM messages GROUP BY body->data;

-- Adds up the multiplicity of each distinct data, and drops the zeros.
-- A negative total stays, since the insertion that it cancels may be yet to come. The record has
-- the greatest timestamp field of its group, and the other fields of the last.
SELECT HASH(CAST(body->data AS JSON)) AS key,
       json_set(json_set(last_value(document(body) ORDER BY offset),
                         'timestamp', max(body->timestamp)),
                'multiplicity', sum(body->multiplicity)) AS body
FROM messages
WHERE required(body->data, body->multiplicity)
GROUP BY CAST(body->data AS JSON)
HAVING sum(body->multiplicity) <> 0;

-- A dropped zero forgets its timestamp, so that is no part of the state. The same data can be in
-- several partitions.
CREATE VIEW state AS
SELECT first_value(body->data) AS data, sum(body->multiplicity) AS multiplicity
FROM messages
WHERE required(body->data, body->multiplicity)
GROUP BY CAST(body->data AS JSON)
HAVING sum(body->multiplicity) <> 0;

-- The union of the sets that each key was given, by the code in sets.c.
-- example: red
-- example: blue,red
-- example: green,blue
CREATE FUNCTION merge_sets(BYTEA, BYTEA) RETURNS BYTEA LANGUAGE wasm AS 'sets.wasm';

SELECT key, fold(merge_sets, value ORDER BY offset) AS value FROM messages GROUP BY key;

-- What examples/sets does, in SQL.
SELECT key, array_to_string(array_sort(array_distinct(flatten(
           array_agg(string_to_array(CAST(value AS TEXT), ','))))), ',') AS value
FROM messages GROUP BY key;

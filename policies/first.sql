-- The first record per key.
-- Nothing replaces it, not even a tombstone. Records without a key all stay.
SELECT * FROM messages
QUALIFY key IS NULL OR row_number() OVER (PARTITION BY key ORDER BY offset) = 1;

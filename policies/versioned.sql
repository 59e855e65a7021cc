-- The highest version.field per key, with ties to the higher offset.
-- With deleted.field, a record in which that is true is a deletion marker. It keeps beating older
-- versions that arrive late, until it is purged as a tombstone is.
ASSERT setting('version.field') IS NOT NULL AS 'name the field to order by: --set version.field=NAME';

-- A tombstone beats every record of its key before it.
SELECT * FROM messages m
WHERE NOT EXISTS (SELECT 1 FROM messages t
                  WHERE t.value IS NULL AND t.key = m.key AND t.offset > m.offset);

SELECT * FROM messages
QUALIFY key IS NULL OR value IS NULL
     OR row_number() OVER (PARTITION BY key
                           ORDER BY body->setting('version.field') DESC NULLS LAST, offset DESC) = 1;

-- A tombstone goes once delete.retention.ms has run since the pass that first saw it, and every
-- live cursor is past it.
DELETE FROM messages
WHERE value IS NULL AND key IS NOT NULL
  AND cleaned_at <= ago(setting('delete.retention.ms'))
  AND offset < coalesce((SELECT min(offset) FROM cursors), 9223372036854775807);

-- So does a marker, unless the lag still hides a late version that it has to beat.
DELETE FROM messages m
WHERE setting('deleted.field') IS NOT NULL
  AND CAST(body->setting('deleted.field') AS BOOLEAN) AND key IS NOT NULL
  AND cleaned_at <= ago(setting('delete.retention.ms'))
  AND offset < coalesce((SELECT min(offset) FROM cursors), 9223372036854775807)
  AND NOT EXISTS (SELECT 1 FROM messages o WHERE o.key = m.key AND o.offset <> m.offset);

CREATE VIEW state AS
SELECT * FROM messages WHERE CAST(body->setting('deleted.field') AS BOOLEAN) IS NOT TRUE;

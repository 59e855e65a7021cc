-- Retention by age (retention.ms) and by size (retention.bytes).
-- Only a prefix goes, so that a deletion cannot expire before the value that it deleted. Age counts
-- from the earlier of the two instants, so a record dated in the future blocks nothing for ever.
DELETE FROM messages
WHERE setting('retention.ms') IS NOT NULL
  AND offset < coalesce((SELECT min(offset) FROM messages
                         WHERE least(timestamp, appended_at) >= ago(setting('retention.ms'))),
                        9223372036854775807);

-- The oldest segments go, for as long as the rest still reach the limit.
DELETE FROM messages
WHERE setting('retention.bytes') IS NOT NULL
  AND offset <= (SELECT max(last_offset)
                 FROM (SELECT last_offset, sum(bytes) OVER (ORDER BY first_offset DESC) - bytes AS rest
                       FROM segments)
                 WHERE rest >= setting('retention.bytes'));

-- Materialize's CDC format: updates and progress statements, consolidated up to a frontier.
-- The frontier F is the last complete time, less frontier.lag. Updates at or before F move to F and
-- are added up. The header materialize.frontier marks the records that hold the result: whatever
-- else speaks of a time at or before it is a redelivery.
ASSERT setting('partitions') = 1
  AS 'materialize-cdc needs a topic of one partition: progress statements count the updates of the whole stream';

WITH records AS (
  SELECT offset, headers, document(body) AS document,
         TRY_CAST(header('materialize.frontier') AS BIGINT) AS mark,
         json_as(body->array, 'STRUCT<data JSON, time BIGINT, diff BIGINT>[]') AS updates,
         json_as(body->"com.materialize.cdc.progress",
                 'STRUCT<lower BIGINT[], upper BIGINT[], counts STRUCT<time BIGINT, count BIGINT>[]>') AS progress
  FROM messages
),
-- One row for each update, each count, and each statement's range from time to upper.
facts AS (
  SELECT offset, mark, 'update' AS kind, u->data AS data, u->time AS time, u->diff AS n, CAST(NULL AS BIGINT) AS upper
  FROM (SELECT offset, mark, unnest(updates) AS u FROM records)
  UNION ALL
  SELECT offset, mark, 'count', NULL, c->time, c->count, NULL
  FROM (SELECT offset, mark, unnest(progress->counts) AS c FROM records WHERE updates IS NULL)
  UNION ALL
  SELECT offset, mark, 'range', NULL, progress->lower[1], 0, coalesce(progress->upper[1], 9223372036854775807)
  FROM records WHERE updates IS NULL AND progress->lower[1] IS NOT NULL
),
-- Without redeliveries: what an earlier pass has consolidated, and updates that came twice.
fresh AS (
  SELECT offset, kind, data, n, upper, old, greatest(time, floor) AS time
  FROM (SELECT *, CASE WHEN mark = old THEN 0 ELSE old + 1 END AS floor
        FROM (SELECT *, coalesce(max(mark) OVER (), -1) AS old FROM facts))
  WHERE coalesce(upper - 1, time) >= floor
  QUALIFY kind <> 'update' OR row_number() OVER (PARTITION BY kind, data, time, n ORDER BY offset) = 1
),
-- The first incomplete time is where the ranges first break off, or a count is not met.
timeline AS (
  SELECT *, coalesce(max(upper) OVER (ORDER BY time RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) AS covered,
         count(CASE WHEN kind = 'update' THEN 1 END) OVER (PARTITION BY time)
           = coalesce(max(CASE WHEN kind = 'count' THEN n END) OVER (PARTITION BY time), 0) AS counted
  FROM fresh
),
bounded AS (
  SELECT offset, kind, data, time, n, upper,
         CASE WHEN incomplete > old THEN greatest(incomplete - 1 - coalesce(setting('frontier.lag'), 0), old) ELSE -1 END AS f
  FROM (SELECT *, least(min(CASE WHEN time > covered THEN covered WHEN NOT counted THEN time END) OVER (),
                        coalesce(max(upper) OVER (), 0),
                        max(CASE WHEN kind <> 'range' THEN time + 1
                                 ELSE coalesce(nullif(upper, 9223372036854775807), time) END) OVER ()) AS incomplete
        FROM timeline)
),
-- Each total stays in the last record that added to it. Of the statements that reach back to F, the
-- one that ends first becomes that for [0, F+1), and the others are clipped.
moved AS (
  SELECT offset, kind, data, upper, f, time <= f AS early,
         greatest(time, CASE kind WHEN 'range' THEN f + 1 ELSE f END) AS time,
         CASE WHEN time <= f THEN sum(n) OVER (PARTITION BY kind, data, time <= f) ELSE n END AS n,
         time <= f AND row_number() OVER (PARTITION BY kind, data, time <= f ORDER BY upper, offset DESC, time) = 1 AS host
  FROM bounded
),
kept AS (
  SELECT *, count(CASE WHEN kind = 'update' AND host THEN 1 END) OVER () AS at_f
  FROM moved
  WHERE CASE kind WHEN 'range' THEN host OR upper > time
                  WHEN 'count' THEN NOT early
                  ELSE NOT early OR host AND n <> 0 END
),
rebuilt AS (
  SELECT offset, max(CASE WHEN host THEN f END) AS mark,
         array_agg(STRUCT(data AS data, time AS time, n AS diff) ORDER BY time, CAST(data AS TEXT), n)
           FILTER (WHERE kind = 'update') AS updates,
         array_agg(CASE WHEN host THEN 0 ELSE time END ORDER BY time) FILTER (WHERE kind = 'range') AS lower,
         array_agg(greatest(upper, f + 1) ORDER BY time) FILTER (WHERE upper < 9223372036854775807) AS upper,
         array_agg(STRUCT(CASE WHEN host THEN f ELSE time END AS time, CASE WHEN host THEN at_f ELSE n END AS count)
                   ORDER BY time, kind DESC) FILTER (WHERE kind = 'count' OR kind = 'range' AND host) AS counts
  FROM kept GROUP BY offset
)
-- A record that is neither a batch nor a statement stays as it is.
SELECT r.offset, set_header(r.headers, 'materialize.frontier', b.mark) AS headers,
       json_set(json_set(r.document, 'array', b.updates), 'com.materialize.cdc.progress',
                CASE WHEN b.lower IS NOT NULL THEN
                  STRUCT(b.lower AS lower, coalesce(to_json(b.upper), CAST('[]' AS JSON)) AS upper,
                         coalesce(to_json(b.counts), CAST('[]' AS JSON)) AS counts) END) AS body
FROM records r LEFT JOIN rebuilt b ON r.offset = b.offset
WHERE b.offset IS NOT NULL OR r.updates IS NULL AND r.progress->lower[1] IS NULL;

CREATE VIEW state AS
SELECT u->data AS data, u->diff AS diff
FROM (SELECT unnest(json_as(json_get(body, 'array'), 'STRUCT<data JSON, time BIGINT, diff BIGINT>[]')) AS u,
             TRY_CAST(header('materialize.frontier') AS BIGINT) AS f
      FROM messages)
WHERE u->time = f;

-- example: {"array":[{"data":"A","time":1,"diff":1},{"data":"B","time":1,"diff":1}]}
-- example: {"array":[{"data":"A","time":2,"diff":-1},{"data":"C","time":2,"diff":1}]}
-- example: {"array":[{"data":"C","time":3,"diff":1}]}
-- example: {"com.materialize.cdc.progress":{"lower":[0],"upper":[3],"counts":[{"time":1,"count":2},{"time":2,"count":2}]}}
-- example: {"com.materialize.cdc.progress":{"lower":[2],"upper":[5],"counts":[{"time":2,"count":2},{"time":3,"count":1}]}}

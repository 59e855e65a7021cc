"""Each peer's ways to say each workload. All are tried, and the fastest correct one is raced.

A SQL spelling is a query over the table `t`. A Polars spelling names a function in `frames.py`.
"""

Spellings = dict[str, dict[str, str]]

PEERS = ["duckdb", "polars", "chdb", "datafusion"]

ORDERED = ' ORDER BY "offset"'
# Ties go to the higher offset. One integer is cheaper to compare than a pair.
OFFSETS = 2**40


def best_per_key(survivor: str, order: str) -> dict[str, str]:
    """`survivor` aggregates a key's records to the offset that stays, which `order` puts first."""
    semi_join = f'SELECT * FROM t WHERE "offset" IN (SELECT {survivor} FROM t GROUP BY key)'
    window = f"SELECT * FROM t QUALIFY row_number() OVER (PARTITION BY key ORDER BY {order}) = 1"
    return {"in": semi_join + ORDERED, "window": window + ORDERED}


def polars(*functions: str) -> dict[str, str]:
    return {function: function for function in functions}


_latest = best_per_key('max("offset")', '"offset" DESC')
LATEST: Spellings = {
    "duckdb": {
        **_latest,
        "arg_max": 'SELECT * FROM (SELECT unnest(arg_max(t, "offset")) FROM t GROUP BY key)'
        + ORDERED,
    },
    "polars": polars("latest_is_in", "latest_semi_join", "latest_unique"),
    "chdb": _latest,
    "datafusion": _latest,
}


def _versioned(version: str) -> dict[str, str]:
    survivor = f'max({version} * {OFFSETS} + "offset") % {OFFSETS}'
    return best_per_key(survivor, f'{version} DESC, "offset" DESC')


def _matched(field: str) -> str:
    """DataFusion has no JSON functions, so it may cut a number out of the text."""
    after = f"""split_part(value::TEXT, '"{field}":', 2)"""
    return f"rtrim(split_part({after}, ',', 1), '}}')::BIGINT"


VERSIONED: Spellings = {
    "duckdb": _versioned("(decode(value)->>'version')::BIGINT"),
    "polars": polars("versioned_json_decode", "versioned_json_path"),
    "chdb": _versioned("JSONExtractInt(value, 'version')"),
    "datafusion": _versioned(_matched("version")),
}


def _sum(fields: str, key: str, headers: str, source: str = "t") -> str:
    """`fields` extracts `d`, `s` and `m`. Each engine hashes the key with a function of its own."""
    return f"""
        SELECT o AS "offset", ts AS "timestamp", {key} AS key,
               concat('{{"data":', d, ',"timestamp":', s_max, ',"multiplicity":', m_sum, '}}') AS value,
               {headers} AS headers, a AS appended_at
        FROM (SELECT d, max(s) AS s_max, sum(m) AS m_sum,
                     max("offset") AS o, max("timestamp") AS ts, max(appended_at) AS a
              FROM (SELECT "offset", "timestamp", appended_at, {fields} FROM {source})
              GROUP BY d)
        ORDER BY o"""


_duckdb = ("md5(d::TEXT)", "[]::STRUCT(key TEXT, value BLOB)[]")
_chdb = ("lower(hex(sipHash128(d)))", "[]::Array(Tuple(key String, value String))")
SUM: Spellings = {
    "duckdb": {
        "paths": _sum(
            "j[1] AS d, j[2]::BIGINT AS s, j[3]::BIGINT AS m",
            *_duckdb,
            "(SELECT *, json_extract(decode(value), ['data', 'timestamp', 'multiplicity']) j FROM t)",
        ),
        "from_json": _sum(
            "j.data AS d, j.timestamp AS s, j.multiplicity AS m",
            *_duckdb,
            """(SELECT *, from_json(decode(value),
                '{"data":"JSON","timestamp":"BIGINT","multiplicity":"BIGINT"}') j FROM t)""",
        ),
    },
    "polars": polars("sum_json_decode"),
    "chdb": {
        "tuple": _sum(
            "j.1 AS d, j.2 AS s, j.3 AS m",
            *_chdb,
            """(SELECT *, JSONExtract(assumeNotNull(value),
                'Tuple(data String, timestamp Int64, multiplicity Int64)') AS j FROM t)""",
        ),
        "fields": _sum(
            "JSONExtractRaw(value, 'data') AS d, JSONExtractInt(value, 'timestamp') AS s, "
            "JSONExtractInt(value, 'multiplicity') AS m",
            *_chdb,
        ),
    },
    "datafusion": {
        "split": _sum(
            """substr(split_part(value::TEXT, ',"timestamp":', 1), 9) AS d, """
            f"{_matched('timestamp')} AS s, {_matched('multiplicity')} AS m",
            "md5(d)",
            "make_array()::TEXT[]",
        )
    },
}

# Statistics can answer none of this, so the columns are decoded; little else is done with them.
DECODE = """SELECT sum("offset") AS o, count(CASE WHEN key = value THEN 1 END) AS v,
                   count(CASE WHEN "timestamp" = appended_at THEN 1 END) AS a FROM t"""
FLOOR: Spellings = {peer: {"decode": "decode" if peer == "polars" else DECODE} for peer in PEERS}

"""Reads exports with DuckDB, Polars and pyarrow, and appends Parquet that they wrote."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import polars as pl
import pyarrow.parquet as pq
from command import lithify

SCHEMA = """id BIGINT, price DECIMAL(20,2), seen TIMESTAMP, day DATE, raw BYTEA, extra JSON,
    place STRUCT<city TEXT, notes JSON, tags TEXT[]>"""
ROW = """{"id":9007199254740993,"price":12345678901234567.89,"seen":"2024-01-31T09:30:00.123456Z",
    "day":"2024-01-31","raw":"YWJj","extra":{"a":[1]},
    "place":{"city":"Zoë","notes":true,"tags":["x"]}}"""
EXPECTED = {
    "key": "9007199254740993",
    "id": 9007199254740993,
    "price": Decimal("12345678901234567.89"),
    "seen": datetime(2024, 1, 31, 9, 30, 0, 123456, UTC),
    "day": date(2024, 1, 31),
    "raw": b"abc",
    "extra": '{"a":[1]}',
    "place": {"city": "Zoë", "notes": "true", "tags": ["x"]},
}


def duckdb_types(path: str) -> dict[str, str]:
    relation = duckdb.read_parquet(path)
    return dict(zip(relation.columns, map(str, relation.types), strict=True))


def types_are_kept() -> None:
    lithify("topic", "create", "t", "--schema", SCHEMA, "--policy", "compact")
    lithify("export", "t", "--to", "empty.parquet")
    lithify("append", "t", "--key", "id", stdin=ROW)
    lithify("export", "t", "--to", "t.parquet")

    columns = list(EXPECTED)
    assert pq.read_table("t.parquet", columns=columns).to_pylist() == [EXPECTED]
    assert pl.read_parquet("t.parquet", columns=columns).to_dicts() == [EXPECTED]
    by_duckdb = duckdb.sql(f"SELECT {', '.join(columns)} FROM 't.parquet'")
    assert pl.DataFrame(by_duckdb).to_dicts() == [EXPECTED]
    assert duckdb_types("t.parquet")["extra"] == "JSON"

    assert duckdb_types("empty.parquet") == duckdb_types("t.parquet")
    assert pl.read_parquet("empty.parquet").schema == pl.read_parquet("t.parquet").schema
    assert pq.read_table("empty.parquet").num_rows == 0

    metadata = pq.read_metadata("t.parquet").metadata
    assert metadata[b"lithify.topic"] == b"t"
    assert json.loads(metadata[b"lithify.offsets"]) == [
        {"topic": "t", "partition": 0, "earliest": 0, "latest": 1}
    ]


def parquet_rows_keep_their_types() -> None:
    duckdb.sql(f"COPY (SELECT {', '.join(list(EXPECTED)[1:])} FROM 't.parquet') TO 'rows.parquet'")
    lithify("append", "rows", "rows.parquet", "--key", "id")
    lithify("export", "rows", "--to", "again.parquet")
    assert pq.read_table("again.parquet", columns=list(EXPECTED)).to_pylist() == [EXPECTED]


def uuids_and_bytes_make_natural_keys() -> None:
    uuid = "0a6605a2-0922-4430-b92c-eb93f3cbd6c1"
    duckdb.sql(f"COPY (SELECT '{uuid}'::UUID AS id, 'abc'::BLOB AS raw) TO 'keys.parquet'")
    lithify("append", "keys", "keys.parquet", "--key", "id")
    lithify("append", "keys", "keys.parquet", "--key", "raw")
    records = [json.loads(line) for line in lithify("fetch", "keys").splitlines()]
    assert [record["key"] for record in records] == [uuid, "abc"]


def parquet_records_are_records() -> None:
    frame = pl.DataFrame({"key": [1, None], "value": [None, "x"], "timestamp": [5, 6]})
    frame.write_parquet("records.parquet")
    lithify("append", "records", "records.parquet")
    records = [json.loads(line) for line in lithify("fetch", "records").splitlines()]
    assert [(r["key"], r["value"], r["timestamp"]) for r in records] == [
        ("1", None, 5),
        (None, "x", 6),
    ]
    lithify("append", "seconds", "records.parquet", "--timestamp", "timestamp", "--epoch", "s")
    first = json.loads(lithify("fetch", "seconds", "--limit", "1"))
    assert (first["key"], first["timestamp"]) == ("1", 5000)


def one_late_binary_key_makes_every_file_bytes() -> None:
    header = [{"key": "h", "value": "v"}]
    lines = [json.dumps({"key": str(n), "value": "é" * 99, "headers": header}) for n in range(9000)]
    lithify("append", "log", stdin="\n".join([*lines, '{"key_base64":"/w==","value":null}']))
    lithify("export", "log", "--log", "--to", "parts", "--file-size", "16KiB")

    files = sorted(Path("parts").iterdir())
    assert len(files) > 1 and all(file.stat().st_size <= 16 * 1024 for file in files)
    types = duckdb_types(str(files[0]))
    assert (types["key"], types["value"]) == ("BLOB", "VARCHAR")
    keys = [str(n).encode() for n in range(9000)] + [b"\xff"]
    assert pl.read_parquet("parts/*.parquet")["key"].to_list() == keys
    assert pq.read_table("parts")["headers"][0].as_py() == header
    assert duckdb.read_parquet("parts/*.parquet").select("key").fetchall() == [
        (key,) for key in keys
    ]


types_are_kept()
parquet_rows_keep_their_types()
uuids_and_bytes_make_natural_keys()
parquet_records_are_records()
one_late_binary_key_makes_every_file_bytes()

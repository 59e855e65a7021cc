"""Reads segments with DuckDB, Polars and pyarrow: pages with and without tombstones, of any size."""

import json
import random

import duckdb
import polars as pl
import pyarrow.parquet as pq
from command import lithify

draw = random.Random(1)
values: list[str | None] = [f"{n:0{draw.randrange(400)}}" for n in range(2000)]
values += [draw.choice([None, "", "short"]) for _ in range(25_000)]
values += [None] * 21_000 + ["large" * 50_000, None, "last"]
lithify("append", "t", stdin="\n".join(json.dumps({"value": value}) for value in values))

[file] = lithify("files", "t").splitlines()
expected = [None if value is None else value.encode() for value in values]
assert pq.read_table(file)["value"].to_pylist() == expected
assert pl.read_parquet(file)["value"].to_list() == expected
assert duckdb.read_parquet(file).select("value").fetchall() == [(value,) for value in expected]

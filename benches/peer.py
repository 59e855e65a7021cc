"""One run of one peer: ENGINE SPELLING SOURCE TARGET THREADS SPILL.

The Parquet files in SOURCE are the table `t`. The result goes to TARGET as Parquet with zstd level
1, or without a TARGET to stdout as JSON lines. A last line gives the seconds since the import.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple


class Job(NamedTuple):
    spelling: str
    source: str
    target: str
    threads: str
    spill: str


def run_duckdb(job: Job) -> None:
    import duckdb

    db = duckdb.connect(config={"threads": job.threads, "temp_directory": job.spill})
    db.execute("SET enable_progress_bar = false")
    if job.source:
        db.read_parquet(f"{job.source}/*.parquet").create_view("t")
    if job.target.endswith(".jsonl"):  # One column of text, as it is.
        options = "FORMAT csv, HEADER false, QUOTE '', ESCAPE ''"
    else:
        options = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1"
    if job.target:
        db.execute(f"COPY ({job.spelling}) TO {literal(job.target)} ({options})")
    else:
        names = [column[0] for column in db.execute(job.spelling).description]
        for row in db.fetchall():
            print(json.dumps(dict(zip(names, row, strict=True))))


def run_polars(job: Job) -> None:
    import polars as pl

    import frames

    result = getattr(frames, job.spelling)(pl.scan_parquet(f"{job.source}/*.parquet"))
    if job.target:
        result.sink_parquet(job.target, compression="zstd", compression_level=1)
    else:
        print(result.collect(engine="streaming").write_ndjson(), end="")


def run_chdb(job: Job) -> None:
    import chdb

    files = literal(f"{job.source}/*.parquet")
    into = f"INSERT INTO FUNCTION file({literal(job.target)}, Parquet)" if job.target else ""
    script = f"""
        SET max_threads = {job.threads}, max_parsing_threads = {job.threads},
            output_format_parquet_compression_method = 'zstd', output_format_compression_level = 1;
        {into} WITH t AS (SELECT * FROM file({files}, Parquet)) {job.spelling}"""
    print(chdb.query(script, "JSONEachRow"), end="")


def run_datafusion(job: Job) -> None:
    from datafusion import SessionConfig, SessionContext

    context = SessionContext(SessionConfig().with_target_partitions(int(job.threads)))
    context.register_parquet("t", f"{job.source}/")
    if job.target:
        options = "STORED AS PARQUET OPTIONS (compression 'zstd(1)')"
        context.sql(f"COPY ({job.spelling}) TO {literal(job.target)} {options}").collect()
    else:
        for row in context.sql(job.spelling).to_pylist():
            print(json.dumps(row))


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


ENGINES: dict[str, Callable[[Job], None]] = {
    "duckdb": run_duckdb,
    "polars": run_polars,
    "chdb": run_chdb,
    "datafusion": run_datafusion,
}

if __name__ == "__main__":
    importlib.import_module(sys.argv[1])
    start = time.perf_counter()
    ENGINES[sys.argv[1]](Job(*sys.argv[2:]))
    print(time.perf_counter() - start)

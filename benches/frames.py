"""The workloads in Polars. Each function takes the segments, in offset order."""

import polars as pl

from spellings import OFFSETS

OFFSET = pl.col("offset")
TEXT = pl.col("value").cast(pl.String)


def keep(t: pl.LazyFrame, survivor: pl.Expr) -> pl.LazyFrame:
    offsets = t.group_by("key").agg(survivor.alias("offset")).select(OFFSET)
    return t.filter(OFFSET.is_in(offsets.collect(engine="streaming").to_series().implode()))


def latest_is_in(t: pl.LazyFrame) -> pl.LazyFrame:
    return keep(t, OFFSET.max())


def latest_semi_join(t: pl.LazyFrame) -> pl.LazyFrame:
    offsets = t.group_by("key").agg(OFFSET.max())
    return t.join(offsets, on="offset", how="semi", maintain_order="left")


def latest_unique(t: pl.LazyFrame) -> pl.LazyFrame:
    return t.unique("key", keep="last").sort("offset")


def versioned(t: pl.LazyFrame, version: pl.Expr) -> pl.LazyFrame:
    ranked = t.with_columns(rank=version.cast(pl.Int64) * OFFSETS + OFFSET)
    return keep(ranked, pl.col("rank").max() % OFFSETS).drop("rank")


def versioned_json_decode(t: pl.LazyFrame) -> pl.LazyFrame:
    return versioned(t, TEXT.str.json_decode(pl.Struct({"version": pl.Int64})).struct["version"])


def versioned_json_path(t: pl.LazyFrame) -> pl.LazyFrame:
    return versioned(t, TEXT.str.json_path_match("$.version"))


def sum_json_decode(t: pl.LazyFrame) -> pl.LazyFrame:
    data = pl.Struct({"account": pl.Int64, "region": pl.String})
    body = pl.Struct({"data": data, "timestamp": pl.Int64, "multiplicity": pl.Int64})
    field = pl.col("body").struct
    headers = pl.List(pl.Struct({"key": pl.String, "value": pl.Binary}))
    return (
        t.with_columns(body=TEXT.str.json_decode(body))
        .group_by(field["data"])
        .agg(
            pl.max("offset", "timestamp", "appended_at"),
            latest=field["timestamp"].max(),
            multiplicity=field["multiplicity"].sum(),
        )
        .sort("offset")
        .select(
            "offset",
            "timestamp",
            pl.concat_str(pl.col("data").hash(1), pl.col("data").hash(2)).alias("key"),
            pl.struct("data", pl.col("latest").alias("timestamp"), "multiplicity")
            .struct.json_encode()
            .alias("value"),
            pl.lit([], headers).alias("headers"),
            "appended_at",
        )
    )


def decode(t: pl.LazyFrame) -> pl.LazyFrame:
    return t.select(
        OFFSET.sum(),
        (pl.col("key") == pl.col("value")).sum(),
        (pl.col("timestamp") == pl.col("appended_at")).sum(),
    )

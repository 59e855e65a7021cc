//! What a user can say about an input. Each option settles one thing that can be ambiguous.

use encoding_rs::Encoding;

/// How to read the inputs of an append. The comments on the fields are the command's help.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
pub(crate) struct ReadOptions {
    /// What the input is [default: told from its contents]
    #[cfg_attr(feature = "cli", arg(long, value_name = "F", ignore_case = true))]
    pub format: Option<Format>,
    /// The field that is the key: `id`, a path `after.id`, the first present of
    /// `after.id|before.id`, or several as `region,id`
    #[cfg_attr(feature = "cli", arg(long, value_name = "FIELD[,FIELD]"))]
    pub key: Option<String>,
    /// The field that is the timestamp: a date, a date and time, or an epoch number
    #[cfg_attr(feature = "cli", arg(long, value_name = "FIELD"))]
    pub timestamp: Option<String>,
    /// The topic to take from a dump that mixes several
    #[cfg_attr(feature = "cli", arg(long, value_name = "TOPIC", help_heading = UNCLEAR))]
    pub source_topic: Option<String>,
    /// The text encoding, such as windows-1252 [default: UTF-8 or UTF-16]
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME", value_parser = encoding, help_heading = UNCLEAR))]
    pub encoding: Option<&'static Encoding>,
    /// The character between the cells of a table, or `tab`
    #[cfg_attr(feature = "cli", arg(long, value_name = "CHAR", value_parser = delimiter, help_heading = UNCLEAR))]
    pub delimiter: Option<u8>,
    /// The line that names a table's columns; lines above it are skipped
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", help_heading = UNCLEAR))]
    pub header_line: Option<u64>,
    /// The columns of a table without a header, or which of `headers,key,value` a console dump has
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = UNCLEAR))]
    pub columns: Vec<String>,
    /// The cell that means a missing value; repeat for several [default: NA, NULL, \N]
    #[cfg_attr(feature = "cli", arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = UNCLEAR))]
    pub null: Vec<String>,
    /// What stands before the fraction in a table's numbers
    #[cfg_attr(feature = "cli", arg(long, value_name = "MARK", help_heading = UNCLEAR))]
    pub decimal_mark: Option<Mark>,
    /// Whether 01/02/2024 has the day or the month first
    #[cfg_attr(feature = "cli", arg(long, value_name = "ORDER", help_heading = UNCLEAR))]
    pub date_order: Option<DateOrder>,
    /// The unit of timestamps that are numbers [default: told from their size]
    #[cfg_attr(feature = "cli", arg(long, value_name = "UNIT", help_heading = UNCLEAR))]
    pub epoch: Option<Epoch>,
}

#[cfg(feature = "cli")]
const UNCLEAR: &str = "Where the input is ambiguous";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub(crate) enum Format {
    /// What `lithify fetch` prints
    #[cfg_attr(feature = "cli", value(alias = "lithify"))]
    Records,
    /// What `kcat -J` prints
    Kcat,
    /// What `rpk topic consume` prints
    Rpk,
    /// What `kafka-console-consumer` prints
    #[cfg_attr(
        feature = "cli",
        value(alias = "kafka-console-consumer", alias = "console-consumer")
    )]
    Console,
    /// JSON objects, each the value of a record
    #[cfg_attr(feature = "cli", value(alias = "ndjson", alias = "json-lines", alias = "rows"))]
    Jsonl,
    /// JSON in lines or in an array: a dump if it looks like one, else rows
    #[cfg_attr(feature = "cli", value(alias = "json-array"))]
    Json,
    Csv,
    Tsv,
    Parquet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub(crate) enum Mark {
    #[cfg_attr(feature = "cli", value(alias = "."))]
    Point,
    #[cfg_attr(feature = "cli", value(alias = ","))]
    Comma,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub(crate) enum DateOrder {
    Dmy,
    Mdy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub(crate) enum Epoch {
    #[cfg_attr(feature = "cli", value(alias = "seconds"))]
    S,
    #[cfg_attr(feature = "cli", value(alias = "milliseconds"))]
    Ms,
    Us,
    Ns,
}

#[cfg(feature = "cli")]
fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    [name.to_owned(), name.replace('-', "")]
        .iter()
        .find_map(|name| Encoding::for_label_no_replacement(name.as_bytes()))
        .ok_or("not a known encoding; try utf-8, utf-16le, windows-1252 or shift_jis")
}

#[cfg(feature = "cli")]
fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("expected one ASCII character, or `tab`"),
    }
}

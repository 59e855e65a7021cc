//! The rows of a query as a table, JSON lines or CSV, printed as they arrive.
//!
//! Numbers keep every digit. Bytes are text where they are UTF-8; other bytes are hexadecimal in a
//! table and in CSV, and in JSON go under `<column>_base64`, as they do in a fetched record.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Fields};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use futures::TryStreamExt;

use super::failure::Outcome;
use super::output;
use super::table::{Kind, Table};
use crate::Result;
use crate::sql::{Rows, body, json};
use crate::words::counted;

/// A table takes its widths from this many rows at a time.
const PAGE_ROWS: usize = 1000;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub(super) enum Format {
    #[default]
    Table,
    Json,
    Csv,
}

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Layout {
    /// How to print rows; json is one object a line [default: table]
    #[arg(long, value_enum, hide_possible_values = true, value_name = "table|json|csv")]
    pub format: Option<Format>,
    /// In CSV, put no ' before text that a spreadsheet would run as a formula
    #[arg(long)]
    verbatim: bool,
}

impl Layout {
    /// Prints the rows and then their warnings, and counts them.
    pub(super) async fn print(self, mut rows: Rows, json: bool) -> Outcome<usize> {
        // A query that fails at once prints nothing, not even a header.
        let mut next = rows.try_next().await?;
        let schema = rows.schema();
        let mut printer =
            match self.format.unwrap_or(if json { Format::Json } else { Format::Table }) {
                Format::Table if is_plan(schema.fields()) => Printer::Plan,
                Format::Table => Printer::table(schema.fields()),
                Format::Json => Printer::Json,
                Format::Csv => Printer::csv(schema.fields(), self.verbatim)?,
            };
        let mut count = 0;
        while let Some(batch) = next {
            printer.print(&batch, count)?;
            count += batch.num_rows();
            // Lets a cancellation in, when the next batch is always ready.
            tokio::task::yield_now().await;
            next = rows.try_next().await?;
        }
        printer.finish()?;
        output::warn(rows.warnings());
        Ok(count)
    }
}

enum Printer {
    Table(Table),
    /// The result of `EXPLAIN`, whose lines no cell could hold.
    Plan,
    Json,
    Csv(Csv),
}

impl Printer {
    fn table(fields: &Fields) -> Self {
        Self::Table(Table::new(fields.iter().map(|field| {
            let kind = if field.data_type().is_numeric() { Kind::Number } else { Kind::Text };
            (field.name().as_str(), kind)
        })))
    }

    fn csv(fields: &Fields, verbatim: bool) -> Outcome<Self> {
        let mut csv = Csv { verbatim, defused: 0 };
        let mut header = String::new();
        csv.write_row(
            fields.iter().map(|field| (Some(field.name().as_str()), Kind::Text)),
            &mut header,
        );
        output::emit(header.as_bytes())?;
        Ok(Self::Csv(csv))
    }

    fn print(&mut self, batch: &RecordBatch, rows_before: usize) -> Outcome {
        let rows = 0..batch.num_rows();
        let columns = batch.columns().iter().map(unpack).collect::<Result<Vec<_>>>()?;
        let texts = || columns.iter().map(texts).collect::<Result<Vec<_>>>();
        match self {
            Self::Table(table) => {
                let texts = texts()?;
                for row in rows {
                    table.push(texts.iter().map(|column| column[row].as_deref().unwrap_or("NULL")));
                    if (rows_before + row + 1).is_multiple_of(PAGE_ROWS) {
                        table.flush()?;
                    }
                }
                Ok(())
            }
            Self::Plan => {
                let texts = texts()?;
                rows.into_iter().try_for_each(|row| {
                    let [name, plan] = [0, 1].map(|i| texts[i][row].as_deref().unwrap_or_default());
                    output::print(format_args!(
                        "{name}\n  {}",
                        plan.trim_end().replace('\n', "\n  ")
                    ))
                })
            }
            Self::Json => {
                let mut out = Vec::new();
                for row in rows {
                    write_object(batch.schema_ref().fields(), &columns, row, &mut out)?;
                    out.push(b'\n');
                }
                output::emit(&out)
            }
            Self::Csv(csv) => {
                let (texts, mut out) = (texts()?, String::new());
                let kinds = columns.iter().map(|column| match column.data_type() {
                    kind if kind.is_numeric() || kind.is_temporal() => Kind::Number,
                    _ => Kind::Text,
                });
                for row in rows {
                    let cells = texts.iter().map(|column| column[row].as_deref());
                    csv.write_row(cells.zip(kinds.clone()), &mut out);
                }
                output::emit(out.as_bytes())
            }
        }
    }

    fn finish(self) -> Outcome {
        match self {
            Self::Table(table) => return table.print(),
            Self::Csv(Csv { defused: cells @ 1.., .. }) => output::warn([format!(
                "put a ' before {} that a spreadsheet would run as a formula; --verbatim does not",
                counted(cells, "value")
            )]),
            Self::Csv(_) | Self::Json | Self::Plan => {}
        }
        Ok(())
    }
}

/// RFC 4180, with NULL as nothing and empty text as `""`, which the `csv` crate cannot tell apart.
struct Csv {
    verbatim: bool,
    defused: usize,
}

impl Csv {
    fn write_row<'a>(
        &mut self,
        cells: impl Iterator<Item = (Option<&'a str>, Kind)>,
        out: &mut String,
    ) {
        for (index, (cell, kind)) in cells.enumerate() {
            if index > 0 {
                out.push(',');
            }
            let Some(text) = cell else { continue };
            let defuse = kind == Kind::Text && !self.verbatim && is_formula(text);
            self.defused += usize::from(defuse);
            let mark = if defuse { "'" } else { "" };
            if text.is_empty() || text.contains([',', '"', '\n', '\r']) {
                out.extend(["\"", mark, &text.replace('"', "\"\""), "\""]);
            } else {
                out.extend([mark, text]);
            }
        }
        out.push('\n');
    }
}

fn is_plan(fields: &Fields) -> bool {
    fields.iter().map(|field| field.name()).eq(["plan_type", "plan"])
}

fn is_formula(text: &str) -> bool {
    text.starts_with(['=', '+', '-', '@', '\t', '\r'])
        && text.len() > 1
        && text.parse::<f64>().is_err()
}

fn unpack(column: &ArrayRef) -> Result<ArrayRef> {
    match column.data_type() {
        DataType::Dictionary(_, values) => Ok(cast(column, values)?),
        _ => Ok(column.clone()),
    }
}

/// A column as text, with `None` for NULL.
fn texts(column: &ArrayRef) -> Result<Vec<Option<String>>> {
    let formatter = ArrayFormatter::try_new(column, &FormatOptions::default())?;
    let nulls = column.logical_nulls();
    let text = |row| -> Result<_> {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Ok(None);
        }
        Ok(Some(if let Some(bytes) = bytes(column, row) {
            str::from_utf8(bytes).map_or_else(|_| hexadecimal(bytes), str::to_owned)
        } else if column.data_type().is_nested() {
            let mut out = Vec::new();
            write_json(column, row, &mut out)?;
            String::from_utf8_lossy(&out).into_owned()
        } else {
            formatter.value(row).try_to_string()?
        }))
    };
    (0..column.len()).map(text).collect()
}

fn bytes(column: &dyn Array, row: usize) -> Option<&[u8]> {
    match column.data_type() {
        _ if column.is_null(row) => None,
        DataType::Binary => Some(column.as_binary::<i32>().value(row)),
        DataType::LargeBinary => Some(column.as_binary::<i64>().value(row)),
        DataType::BinaryView => Some(column.as_binary_view().value(row)),
        DataType::FixedSizeBinary(_) => Some(column.as_fixed_size_binary().value(row)),
        _ => None,
    }
}

fn hexadecimal(bytes: &[u8]) -> String {
    let mut text = String::from("\\x");
    bytes.iter().for_each(|byte| _ = write!(text, "{byte:02x}"));
    text
}

fn write_object(
    fields: &Fields,
    columns: &[ArrayRef],
    row: usize,
    out: &mut Vec<u8>,
) -> Result<()> {
    out.push(b'{');
    for (index, (field, column)) in fields.iter().zip(columns).enumerate() {
        if index > 0 {
            out.push(b',');
        }
        if let Some(bytes) = bytes(column, row).filter(|bytes| str::from_utf8(bytes).is_err()) {
            json::write_string(&format!("{}_base64", field.name()), out);
            out.push(b':');
            json::write_string(&BASE64_STANDARD.encode(bytes), out);
        } else {
            json::write_string(field.name(), out);
            out.push(b':');
            write_json(column, row, out)?;
        }
    }
    out.push(b'}');
    Ok(())
}

/// As [`json::write_value`], but with bytes as text at any depth, and always on one line.
fn write_json(column: &dyn Array, row: usize, out: &mut Vec<u8>) -> Result<()> {
    if let Some(Ok(text)) = bytes(column, row).map(str::from_utf8) {
        json::write_string(text, out);
    } else if let Some(object) = column.as_struct_opt().filter(|_| column.is_valid(row))
        && body::bytes(column).is_none()
    {
        write_object(object.fields(), object.columns(), row, out)?;
    } else if let Some(list) = column.as_list_opt::<i32>().filter(|_| column.is_valid(row)) {
        let items = list.value(row);
        out.push(b'[');
        for item in 0..items.len() {
            if item > 0 {
                out.push(b',');
            }
            write_json(&items, item, out)?;
        }
        out.push(b']');
    } else {
        let start = out.len();
        json::write_value(column, row, out)?;
        // A JSON column keeps its producer's white space.
        out[start..].iter_mut().filter(|byte| b"\n\r".contains(byte)).for_each(|byte| *byte = b' ');
    }
    Ok(())
}

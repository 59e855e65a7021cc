//! Finds the table in a file: its delimiter, the line of its header, and its columns' names.

use std::collections::BTreeMap;

use super::number;
use super::split::{self, Cell};
use crate::formats::read::batch::Rules;
use crate::formats::read::frame::{Chunk, Framing, Text, at_line};
use crate::formats::read::options::{Format, Mark};
use crate::formats::read::time::Readings;
use crate::formats::token::quoted_start;
use crate::words::counted;
use crate::{Error, Result};

/// How many rows are looked at.
const SAMPLE_ROWS: usize = 200;
const MAX_COLUMNS: usize = 10_000;
/// A header is looked for only within this size, so that one endless line is not split up.
const MAX_HEADER_BYTES: usize = 1024 * 1024;

#[derive(Clone, Debug)]
pub(in crate::formats::read) struct Layout {
    pub delimiter: u8,
    /// In lower case. Empty for a column that the header leaves unnamed.
    pub names: Vec<String>,
    /// Whether the writer quotes even numbers, so that quotes say nothing about a cell.
    pub quotes_all: bool,
    /// The header as written, and its line, which is 0 if there is none.
    header: Vec<u8>,
    header_line: u64,
}

struct Row<'a> {
    item: usize,
    cells: Vec<Cell<'a>>,
}

impl Row<'_> {
    fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(Cell::plain).filter(|text| !text.is_empty())
    }

    fn is_comment(&self) -> bool {
        self.cells.first().is_some_and(|cell| !cell.quoted && cell.plain().starts_with('#'))
    }
}

/// The first rows that have something in them.
fn rows(sample: &Chunk, delimiter: u8) -> Vec<Row<'_>> {
    let split = |(item, text)| {
        let mut cells = Vec::new();
        split::cells(text, delimiter, &mut cells).ok().map(|()| Row { item, cells })
    };
    let rows = sample.items().enumerate().filter(|(_, text)| text.len() <= MAX_HEADER_BYTES);
    rows.filter_map(split).filter(|row| row.filled().next().is_some()).take(SAMPLE_ROWS).collect()
}

/// The most common number of cells, and how many rows have it.
fn usual_width(rows: &[Row]) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    rows.iter().for_each(|row| *counts.entry(row.cells.len()).or_insert(0) += 1);
    counts.into_iter().max_by_key(|&(width, count)| (width > 1, count)).unwrap_or((1, 0))
}

/// The delimiter under which most rows agree on a width. `None` for a single column.
pub(in crate::formats::read) fn delimiter(text: &Text, rules: &Rules) -> Result<Option<u8>> {
    let hint = match text.lines().next().map(<[u8]>::trim_ascii_start) {
        Some([b's', b'e', b'p', b'=', byte, ..]) if byte.is_ascii() => Some(*byte),
        _ => None,
    };
    let tab = (rules.options.format == Some(Format::Tsv)).then_some(b'\t');
    if let Some(delimiter) = rules.options.delimiter.or(tab).or(hint) {
        return Ok(Some(delimiter));
    }
    let mut scores = b"|,;\t".map(|delimiter| {
        let sample = text.try_sample(Framing::Rows(delimiter));
        let rows = rows(&sample, delimiter);
        let (width, count) = usual_width(&rows);
        // A character that only a few cells of one column hold is no delimiter.
        let leads = rows.first().is_some_and(|row| row.cells.len() > 1);
        let score = if width > 1 && (leads || count > 1 && 2 * count >= rows.len()) {
            (count, width)
        } else {
            (0, 0)
        };
        (score, delimiter)
    });
    scores.sort_by_key(|(score, _)| *score);
    match scores {
        [.., ((0, _), _)] => Ok(None),
        [.., (second, other), (best, delimiter)] if second == best && delimiter != b'\t' => {
            Err(Error::invalid(format!(
                "the cells can be separated by `{}` or by `{}`; say which with --delimiter",
                other as char, delimiter as char,
            )))
        }
        [.., (_, delimiter)] => Ok(Some(delimiter)),
    }
}

fn is_datum(text: &str) -> bool {
    number::as_json(text, Mark::Point).is_some() || Readings::of(text).dmy.is_some()
}

/// The first row that is not a title, a comment or a row of group names.
fn find_header<'a>(sample: &Chunk, rows: &'a [Row<'a>], rules: &Rules) -> Option<&'a Row<'a>> {
    let (width, _) = usual_width(rows);
    let filled = |index: usize| rows.get(index).map_or(0, |row| row.filled().count());
    let fullest = (0..rows.len()).map(filled).max().unwrap_or(0);
    let has_data = |index: usize| rows.get(index).is_some_and(|row| row.filled().any(is_datum));
    let selected = |row: &Row| rules.selectors().any(|s| row.filled().any(|name| s.names(name)));
    let named = rows.iter().take(20).position(|row| selected(row) && row.cells.len() == width);
    // A wrong guess here drops data, so a row that could be the header is passed over only on
    // evidence: it is one cell, a comment, followed by a gap, or lies over a fuller row of names.
    let above_table = |index: usize| {
        let (row, next) = (&rows[index], rows.get(index + 1));
        let narrow = row.cells.len() < width || filled(index) < fullest;
        let set_apart = next.is_some_and(|next| sample.line(next.item) > sample.line(row.item) + 1);
        let over_names = next.is_some() && !has_data(index + 1);
        let is_note =
            row.is_comment() || row.filled().next().is_some_and(|text| text.starts_with("sep="));
        let is_title = filled(index) == 1 && (row.cells.len() == 1 || !row.cells[0].is_blank());
        let is_groups =
            row.cells.len() == width && !row.cells[0].is_blank() && filled(index + 1) >= fullest;
        is_note && (narrow || row.cells.len() != width || over_names && has_data(index + 2))
            || narrow && is_title
            || narrow && over_names && (set_apart || is_groups && has_data(index + 2))
    };
    // Rows are never passed over for the sake of a header that has nothing below it.
    let first = (0..rows.len().saturating_sub(1)).find(|&index| !above_table(index)).unwrap_or(0);
    // A row that has the key's column is the header, unless it lies below one that looks the part.
    match named {
        Some(index)
            if index < first || rows[first].cells.len() != width && !selected(&rows[first]) =>
        {
            rows.get(index)
        }
        None => rows[..first].iter().find(|row| selected(row)).or(rows.get(first)),
        _ => rows.get(first),
    }
}

impl Layout {
    pub fn new(sample: &Chunk, delimiter: u8, rules: &Rules) -> Result<Self> {
        let options = &rules.options;
        let mut cells = Vec::new();
        sample.each(|row| match row.len() <= MAX_HEADER_BYTES {
            true => Ok(split::cells(row, delimiter, &mut Vec::new())?),
            false => Ok(()),
        })?;
        let rows = rows(sample, delimiter);
        let item = match options.header_line {
            Some(line) => {
                Some((0..sample.items().len()).find(|&item| sample.line(item) >= line).ok_or_else(
                    || {
                        Error::invalid(format!(
                            "--header-line {line}: no such line near the start of the input"
                        ))
                    },
                )?)
            }
            None if options.columns.is_empty() => {
                Some(find_header(sample, &rows, rules).map(|row| row.item).unwrap_or(0))
            }
            None => None,
        };
        let header = item.and_then(|item| sample.items().nth(item)).unwrap_or_default();
        let header_line = item.map_or(0, |item| sample.line(item));
        let refuse = |cause: String| Err(at_line(Error::invalid(cause), header_line));
        if header.len() > MAX_HEADER_BYTES {
            return refuse("the header is longer than the limit of 1 MiB".into());
        }
        split::cells(header, delimiter, &mut cells)?;
        if cells.len() > MAX_COLUMNS {
            return refuse(format!(
                "the header has {} columns; the limit is {MAX_COLUMNS}",
                cells.len()
            ));
        }
        // Years make good names, in a header that has others too.
        let is_year = |text: &str| text.parse().is_ok_and(|year: u32| (1900..2100).contains(&year));
        let datum = cells
            .iter()
            .map(Cell::plain)
            .enumerate()
            .find(|&(i, text)| is_datum(text) && (i == 0 || !is_year(text)));
        if let Some((_, text)) = datum.filter(|_| options.header_line.is_none()) {
            return refuse(format!(
                "expected the names of the columns, but {} looks like data; pass --columns A,B,... if there is \
                 no header, --header-line {header_line} if this is it, or --format console for keys and values",
                quoted_start(text.as_bytes()),
            ));
        }
        let names = match options.columns.is_empty() {
            true => cells.iter().map(|cell| cell.text().trim().to_lowercase()).collect(),
            false => options.columns.iter().map(|name| name.trim().to_lowercase()).collect(),
        };
        let data = rows.iter().filter(|row| Some(row.item) > item).flat_map(|row| &row.cells);
        let quotes_all = data.clone().all(|cell| cell.quoted)
            && data.clone().any(|cell| cell.is_blank() || is_datum(cell.plain()));
        Ok(Self { delimiter, names, quotes_all, header: header.to_vec(), header_line })
    }

    pub fn describe(&self) -> String {
        let kind = match self.delimiter {
            b',' => "CSV".into(),
            b'\t' => "TSV".into(),
            other => format!("CSV separated by `{}`", other.escape_ascii()),
        };
        let columns =
            counted(self.names.iter().filter(|name| !name.is_empty()).count() as u64, "column");
        match self.header_line {
            0 | 1 => format!("{kind} with {columns}"),
            line => format!("{kind} with {columns}, named on line {line}"),
        }
    }

    /// Visits the rows that hold data, each with exactly one cell a column.
    pub(super) fn each_row(
        &self,
        mut chunk: Chunk,
        mut visit: impl FnMut(&[Cell]) -> Result<()>,
    ) -> Result<()> {
        chunk.skip_to(self.header_line + 1);
        let (width, mut cells) = (self.names.len(), Vec::new());
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        chunk.each(|row| {
            split::cells(row, self.delimiter, &mut cells)?;
            // Files joined by `cat` repeat their header.
            if cells.iter().all(Cell::is_blank) || width > 1 && row == self.header {
                return Ok(());
            }
            if cells.len() < named || !cells.iter().skip(width).all(Cell::is_blank) {
                let found = counted(cells.len() as u64, "cell");
                return Err(Error::invalid(match self.header_line {
                    0 => format!("the row has {found}, but --columns names {width}"),
                    line => format!(
                        "the row has {found}, but the header on line {line} has {width}; mend the row, \
                         or pass --header-line or --delimiter if the table was misread"
                    ),
                })
                .into());
            }
            cells.resize(width, Cell::BLANK);
            Ok(visit(&cells)?)
        })
    }
}

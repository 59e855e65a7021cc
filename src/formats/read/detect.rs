//! Decides what a source is, from its first megabyte. A file's name only breaks ties.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::batch::Rules;
use super::findings::Findings;
use super::frame::{Expect, Framing, Text};
use super::json::{self, Dump};
use super::options::{DateOrder, Format};
use super::parquet::Footer;
use super::source::{Source, unreadable};
use super::time::Readings;
use super::{console, table};
use crate::formats::token;
use crate::words::counted;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) enum Kind {
    Empty,
    Json(Framing, Option<Dump>),
    Console(console::Layout),
    Table(table::Layout),
    Parquet(Footer),
}

/// A source whose kind is known.
pub(super) struct Detected {
    pub source: Source,
    pub kind: Kind,
    pub description: String,
    /// What the sample's timestamps prove.
    pub date_order: Option<DateOrder>,
    /// How many partitions the sample names.
    pub partitions: i32,
    /// Bytes taken from the source since it was last opened.
    pub read: Arc<AtomicU64>,
    /// A pipe, which cannot be opened again. Files are closed until their turn.
    pipe: Option<Text>,
    /// The plain contents of a source that must be read twice or out of order, and cannot be.
    copy: Option<File>,
}

impl Detected {
    pub fn new(source: Source, rules: &Rules) -> Result<Self> {
        let read = Arc::default();
        let mut contents = source.open(rules.options.encoding, &read)?;
        let (is_file, wrappers) = (source.size().is_some(), contents.wrappers.join(", "));
        let mut this = Self {
            source,
            kind: Kind::Empty,
            description: String::new(),
            date_order: rules.options.date_order,
            partitions: 1,
            read,
            pipe: None,
            copy: None,
        };
        if contents.is_parquet
            || rules.options.format == Some(Format::Parquet)
            || this.source.is_named(&["parquet"])
        {
            if !is_file || !wrappers.is_empty() {
                let copy = this.copy.insert(tempfile::tempfile()?);
                io::copy(&mut contents.reader, copy).map_err(unreadable)?;
            }
            this.kind = Kind::Parquet(Footer::read(&this.file()?, rules)?);
        } else {
            let mut text = Text::new(contents.reader)?;
            this.kind = this.text_kind(&mut text, rules)?;
            this.try_out(&mut text, rules)?;
            this.pipe = (!is_file).then_some(text);
        }
        let columns = match &this.kind {
            Kind::Table(layout) => Some(layout.names.clone()),
            Kind::Parquet(footer) if !footer.is_dump => Some(footer.names()),
            _ => None,
        };
        if let Some(columns) = columns
            && let Some(selector) = rules.selectors().find(|selector| !selector.could_fit(&columns))
        {
            return Err(selector.unknown(&columns));
        }
        let wrappers = if wrappers.is_empty() { wrappers } else { format!(" ({wrappers})") };
        this.description = format!("{}: {}{wrappers}", this.source, this.kind.describe(rules));
        Ok(this)
    }

    fn text_kind(&self, text: &mut Text, rules: &Rules) -> Result<Kind> {
        let Some(first) = text.lines().next().map(<[u8]>::trim_ascii) else {
            return Ok(if text.is_whole() {
                Kind::Empty
            } else {
                Kind::Json(Framing::Lines, None)
            });
        };
        let options = &rules.options;
        let objects = text
            .lines()
            .filter(|line| line.starts_with(b"{") || line.trim_ascii() == b"null")
            .count();
        let in_lines = 2 * objects >= text.lines().count();
        let in_array = first.strip_prefix(b"[").is_some_and(|rest| {
            matches!(
                rest.trim_ascii_start(),
                [] | [b'{' | b'[' | b']' | b'"' | b'-' | b'0'..=b'9', ..]
            )
        });
        let named_table = self.source.is_named(&["csv", "tsv", "tab"]);
        let format = match options.format {
            Some(format) => format,
            None if options.delimiter.is_some() || options.header_line.is_some() => Format::Csv,
            None if console::is_dump(text.lines()) => Format::Console,
            None if in_array || first.starts_with(b"{") || console::is_chatter(first) => {
                Format::Json
            }
            None if in_lines && !named_table => Format::Json,
            None if self.source.is_named(&["json", "jsonl", "ndjson"])
                && text.lines().any(|line| line.contains(&b'{')) =>
            {
                Format::Json
            }
            None if first.contains(&0) => return Err(unknown()),
            None => Format::Csv,
        };
        match format {
            Format::Console => Ok(Kind::Console(console::Layout::new(
                &text.sample(Framing::Lines)?,
                &options.columns,
            )?)),
            Format::Csv | Format::Tsv => {
                let found = table::layout::delimiter(text, rules)?;
                let one_column = named_table
                    || options.format.is_some()
                    || !options.columns.is_empty()
                    || rules
                        .selectors()
                        .any(|s| s.names(String::from_utf8_lossy(first).trim_matches('"')));
                let usual = if self.source.is_named(&["tsv", "tab"]) { b'\t' } else { b',' };
                // Sampling first gives a bad quote or an endless line its own message.
                let sample = text.sample(Framing::Rows(found.unwrap_or(usual)))?;
                let delimiter = found.or(one_column.then_some(usual));
                let delimiter =
                    delimiter.ok_or_else(|| match sample.items().next().map(str::from_utf8) {
                        Some(Err(_)) => token::not_utf8(),
                        _ => unknown(),
                    })?;
                if sample.items().len() == 0 {
                    return Ok(Kind::Empty);
                }
                Ok(Kind::Table(table::Layout::new(&sample, delimiter, rules)?))
            }
            _ => {
                let framing = if in_lines && !in_array {
                    Framing::Lines
                } else {
                    Framing::Values(Expect::ValueOrArray)
                };
                Ok(Kind::Json(framing, json::recognise(&text.sample(framing)?, rules)))
            }
        }
    }

    /// Parses the sample, so that most mistakes are found before a topic is made for the input.
    fn try_out(&mut self, text: &mut Text, rules: &Rules) -> Result<()> {
        let mut rules = rules.clone();
        let findings = match self.kind {
            Kind::Json(framing, dump) => {
                let sample = text.sample(framing)?;
                self.date_order = self.date_order.or_else(|| {
                    let selector = rules.timestamp.as_ref()?;
                    json::objects(&sample).find_map(|row| {
                        Readings::of(
                            str::from_utf8(token::contents(selector.find(0, &row)?)?).ok()?,
                        )
                        .proof()
                    })
                });
                rules.options.date_order = self.date_order;
                json::parse(&sample, dump, &rules)?.findings
            }
            Kind::Console(layout) => layout.parse(&text.sample(Framing::Lines)?, &rules)?.findings,
            _ => return Ok(()),
        };
        self.partitions = findings.partitions.max(1);
        findings.check_topics(&rules, false)?;
        if text.is_whole() { self.check(&findings, &rules) } else { Ok(()) }
    }

    /// What can be said only of a whole source.
    pub fn check(&self, findings: &Findings, rules: &Rules) -> Result<()> {
        let guessed_rpk = matches!(self.kind, Kind::Json(_, Some(Dump::Rpk)))
            && rules.options.format != Some(Format::Rpk);
        if guessed_rpk && findings.records > 0 && findings.values == 0 {
            return Err(Error::invalid(
                "no record of the dump has a `value`; if they really are all tombstones, pass --format rpk",
            ));
        }
        findings.check_selectors(rules)
    }

    /// The text from its start. With `again`, a pipe is copied aside as it is read.
    pub fn text(&mut self, rules: &Rules, again: bool) -> Result<Text> {
        match self.pipe.take() {
            Some(pipe) if again => {
                let copy = self.copy.insert(tempfile::tempfile()?).try_clone()?;
                Text::new(Box::new(Tee(pipe.into_reader(), copy)))
            }
            Some(pipe) => Ok(pipe),
            None if self.copy.is_some() => Text::new(Box::new(self.file()?)),
            None => {
                self.read = Arc::default();
                Text::new(self.source.open(rules.options.encoding, &self.read)?.reader)
            }
        }
    }

    pub fn file(&self) -> Result<File> {
        let mut file = match (&self.copy, &self.source) {
            (Some(copy), _) => copy.try_clone()?,
            (None, Source::File(path)) => File::open(path)?,
            (None, Source::Stdin) => return Err(Error::invalid("a pipe can be read only once")),
        };
        file.rewind()?;
        Ok(file)
    }
}

fn unknown() -> Error {
    Error::invalid(
        "line 1: not JSON, a table, a dump or Parquet; pass --format console for one value a line, \
         or --format csv for a table of one column",
    )
}

impl Kind {
    fn describe(&self, rules: &Rules) -> String {
        let (what, is_dump) = match self {
            Self::Empty => return "empty".into(),
            Self::Json(Framing::Lines, None) => ("JSON lines, each a value".into(), false),
            Self::Json(_, None) => {
                ("a JSON array or stream of objects, each a value".into(), false)
            }
            Self::Json(_, Some(Dump::Records)) => ("lithify records".into(), true),
            Self::Json(_, Some(Dump::Kcat)) => ("a kcat -J dump".into(), true),
            Self::Json(_, Some(Dump::Rpk)) => ("an rpk dump".into(), true),
            Self::Console(layout) => {
                (format!("a kafka-console-consumer dump with {}", layout.parts()), true)
            }
            Self::Table(layout) => (layout.describe(), false),
            Self::Parquet(footer) if footer.is_dump => ("records in Parquet".into(), true),
            Self::Parquet(footer) => {
                (format!("Parquet with {}", counted(footer.names().len() as u64, "column")), false)
            }
        };
        if is_dump && rules.key.is_some() {
            format!("{what}, keyed by a field of the values")
        } else {
            what
        }
    }
}

struct Tee<R>(R, File);

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.write_all(&buffer[..count])?;
        Ok(count)
    }
}

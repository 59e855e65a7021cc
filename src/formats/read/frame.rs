//! Cuts a stream of text into chunks of whole items (lines, JSON values or rows of a table), which
//! can then be parsed side by side. Memory is bounded by the size of a chunk or of one item.

use std::io::Read;
use std::ops::Range;

use super::source::{Reader, unreadable};
use super::table::split;
use crate::formats::token;
use crate::log::MAX_RECORD_BYTES;
use crate::{Error, Result};

/// Small enough to stay in a core's cache from parsing to batch.
const CHUNK_BYTES: usize = 1024 * 1024;

/// The longest item has room for the largest record in base64, with more for each escape.
const ITEM_BYTES: usize = MAX_RECORD_BYTES / 3 * 4 + CHUNK_BYTES;

fn is_too_long(item: &[u8]) -> bool {
    let escapes = || memchr::memchr_iter(b'\\', item).count().min(MAX_RECORD_BYTES);
    item.len() > ITEM_BYTES && item.len() > ITEM_BYTES + 5 * escapes()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Framing {
    Lines,
    /// JSON values that can span lines, bare or in an array.
    Values(Expect),
    /// Rows with this delimiter, whose quoted cells can span lines.
    Rows(u8),
}

/// What may come next in a stream of JSON values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Expect {
    ValueOrArray,
    ElementOrEnd,
    CommaOrEnd,
}

/// The next piece of the input: how long it is, and whether it is an item or only punctuation.
type Piece = (usize, bool);

impl Framing {
    /// `None` where more input is needed to tell. `text` is not empty.
    fn next(&mut self, text: &[u8], newline: u8, last: bool) -> Result<Option<Piece>> {
        let to_end = last.then_some(text.len());
        let line = || memchr::memchr(newline, text).map(|end| end + 1).or(to_end);
        let expect = match self {
            Self::Lines => return Ok(line().map(|length| (length, true))),
            Self::Rows(delimiter) => {
                return Ok(split::row_length(text, *delimiter, last)?.map(|length| (length, true)));
            }
            Self::Values(expect) => expect,
        };
        let (piece, next) = match (text[0], *expect) {
            (b' ' | b'\t' | b'\r' | b'\n', same) => (Some((1, false)), same),
            (b'[', Expect::ValueOrArray) | (b',', Expect::CommaOrEnd) => {
                (Some((1, false)), Expect::ElementOrEnd)
            }
            (b']', Expect::ElementOrEnd | Expect::CommaOrEnd) => {
                (Some((1, false)), Expect::ValueOrArray)
            }
            (b'{', Expect::ValueOrArray | Expect::ElementOrEnd) => {
                let next =
                    if *expect == Expect::ElementOrEnd { Expect::CommaOrEnd } else { *expect };
                (token::nested_end(text).or(to_end).map(|length| (length, true)), next)
            }
            (_, Expect::ValueOrArray) => (line().map(|length| (length, true)), *expect),
            (_, Expect::ElementOrEnd) => {
                return Err(Error::invalid("expected a JSON object in the array"));
            }
            (_, Expect::CommaOrEnd) => {
                return Err(Error::invalid("expected `,` or `]` in the array"));
            }
        };
        if piece.is_some() {
            *expect = next;
        }
        Ok(piece)
    }
}

/// Whole items, none of them blank.
pub(super) struct Chunk {
    bytes: Vec<u8>,
    items: Vec<Range<usize>>,
    first_line: u64,
    newline: u8,
}

impl Chunk {
    pub fn items(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.items.iter().map(|item| &self.bytes[item.clone()])
    }

    /// The length of each item without the white space around it, and the bytes from there on.
    pub fn trimmed_with_rest(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.items.iter().map(|item| {
            let rest = self.bytes[item.clone()].trim_ascii_start();
            (rest.trim_ascii_end().len(), &self.bytes[item.end - rest.len()..])
        })
    }

    /// The line on which an item starts. This counts, so it is for messages and headers only.
    pub fn line(&self, item: usize) -> u64 {
        self.line_at(self.items[item].start)
    }

    fn line_at(&self, position: usize) -> u64 {
        self.first_line + memchr::memchr_iter(self.newline, &self.bytes[..position]).count() as u64
    }

    /// Leaves out the items that start above `line`.
    pub fn skip_to(&mut self, line: u64) {
        let above = (0..self.items.len()).take_while(|&item| self.line(item) < line).count();
        self.items.drain(..above);
    }

    /// Visits each item, and names its line in an error.
    pub fn each<'a>(&'a self, mut visit: impl FnMut(&'a [u8]) -> Result<(), Fault>) -> Result<()> {
        self.items().enumerate().try_for_each(|(index, item)| {
            visit(item).map_err(|Fault(below, error)| at_line(error, self.line(index) + below))
        })
    }
}

/// An error, and how many lines below the start of its item it lies.
pub(super) struct Fault(pub u64, pub Error);

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self(0, error)
    }
}

pub(super) fn at_line(error: Error, line: u64) -> Error {
    error.at(format_args!("line {line}"))
}

/// A stream of text that can be sampled before it is cut.
pub(super) struct Text {
    reader: Reader,
    buffer: Vec<u8>,
    ended: bool,
    line: u64,
    newline: u8,
}

impl Text {
    pub fn new(reader: Reader) -> Result<Self> {
        let mut text = Self { reader, buffer: Vec::new(), ended: false, line: 1, newline: b'\n' };
        text.fill()?;
        let count = |byte| memchr::memchr_iter(byte, &text.buffer).count();
        if count(b'\r') > 0 && count(b'\n') == 0 {
            text.newline = b'\r';
        }
        Ok(text)
    }

    /// The lines that have been read ahead, without blank ones. The last may be cut short.
    pub fn lines(&self) -> impl Iterator<Item = &[u8]> + Clone {
        let newline = self.newline;
        self.buffer.split(move |&byte| byte == newline).filter(|line| !line.trim_ascii().is_empty())
    }

    /// Whether all of the input has been read ahead.
    pub fn is_whole(&self) -> bool {
        self.ended
    }

    /// The first items, which stay in the stream.
    pub fn sample(&mut self, mut framing: Framing) -> Result<Chunk> {
        let (chunk, _) = self.cut(&mut framing)?;
        self.buffer.clone_from(&chunk.bytes);
        Ok(chunk)
    }

    /// The items that have been read ahead, as far as they can be cut in this way.
    pub fn try_sample(&self, mut framing: Framing) -> Chunk {
        let mut items = Vec::new();
        let _ = self.scan(&mut framing, &mut 0, &mut items);
        Chunk { bytes: self.buffer.clone(), items, first_line: self.line, newline: self.newline }
    }

    /// The text as it came, what was read ahead included.
    pub fn into_reader(self) -> impl Read + Send + Sync {
        let rest = self.reader.take(if self.ended { 0 } else { u64::MAX });
        std::io::Cursor::new(self.buffer).chain(rest)
    }

    pub fn chunks(mut self, mut framing: Framing) -> impl Iterator<Item = Result<Chunk>> + Send {
        std::iter::from_fn(move || {
            if self.ended && self.buffer.is_empty() {
                let open =
                    matches!(framing, Framing::Values(Expect::ElementOrEnd | Expect::CommaOrEnd));
                framing = Framing::Lines;
                let cause = "the input ends before the `]` of its array";
                return open.then(|| Err(at_line(Error::invalid(cause), self.line)));
            }
            Some(self.cut(&mut framing).map(|(chunk, used)| {
                self.buffer.reserve(CHUNK_BYTES);
                self.buffer.extend_from_slice(&chunk.bytes[used..]);
                self.line = chunk.line_at(used);
                chunk
            }))
        })
    }

    /// Takes the buffer once it holds a whole item, and says how much of it the items use.
    fn cut(&mut self, framing: &mut Framing) -> Result<(Chunk, usize)> {
        let (mut used, mut items) = (0, Vec::new());
        if self.buffer.len() < CHUNK_BYTES {
            self.fill()?;
        }
        let outcome = loop {
            let scanned = self.scan(framing, &mut used, &mut items);
            if !items.is_empty() || used >= CHUNK_BYTES {
                // An error waits for the next chunk, so that the first bad line is the one named.
                break Ok(());
            } else if scanned.is_err() || self.ended {
                break scanned;
            } else if is_too_long(&self.buffer[used..]) {
                let limit = bytesize::ByteSize(MAX_RECORD_BYTES as u64);
                break Err(Error::invalid(format!(
                    "the record is too long, or never ends; the limit is {limit}"
                )));
            }
            self.fill()?;
        };
        let bytes = std::mem::take(&mut self.buffer);
        let chunk = Chunk { bytes, items, first_line: self.line, newline: self.newline };
        outcome.map_err(|error| at_line(error, chunk.line_at(used)))?;
        Ok((chunk, used))
    }

    fn scan(
        &self,
        framing: &mut Framing,
        used: &mut usize,
        items: &mut Vec<Range<usize>>,
    ) -> Result<()> {
        while *used < self.buffer.len()
            && let Some((length, is_item)) =
                framing.next(&self.buffer[*used..], self.newline, self.ended)?
        {
            let piece = &self.buffer[*used..*used + length];
            let piece = piece.strip_suffix(b"\n").unwrap_or(piece);
            let piece = piece.strip_suffix(b"\r").unwrap_or(piece);
            if is_item && !piece.trim_ascii_start().is_empty() {
                items.push(*used..*used + piece.len());
            }
            *used += length;
        }
        Ok(())
    }

    /// Fills a chunk, or else goes on in steps so large that a long item is scanned few times.
    fn fill(&mut self) -> Result<()> {
        let held = self.buffer.len();
        let more = if held < CHUNK_BYTES { CHUNK_BYTES - held } else { held.min(24 * CHUNK_BYTES) };
        if !self.ended {
            // Address space is free, and growing by reallocation would hold a long item twice.
            let room = if held < 4 * CHUNK_BYTES {
                0
            } else {
                (ITEM_BYTES + 4 * CHUNK_BYTES).saturating_sub(held)
            };
            self.buffer.reserve_exact(more.max(room));
            let read = self.reader.by_ref().take(more as u64).read_to_end(&mut self.buffer);
            self.ended = read.map_err(unreadable)? < more;
        }
        Ok(())
    }
}

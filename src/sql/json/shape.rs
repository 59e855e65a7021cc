//! Most values of a topic are written by the same code, so they differ only in their scalars. A
//! shape is the text between the scalars of one valid object. Another text that has the same text
//! between valid values is then valid too, and has the same members in the same places.

use std::ops::Range;

use super::scan::{members, plain_value};
use super::{canonical, trim};

/// An object with more scalars than this is not worth learning.
const MAX_PIECES: usize = 256;

/// An object that lies deeper than this counts as one value.
const MAX_DEPTH: usize = 8;

#[derive(Default)]
pub(crate) struct Shape {
    /// The last has no value after it.
    pieces: Vec<Piece>,
    /// Where each piece starts in the text that matched last.
    starts: Vec<usize>,
    /// For each wanted member, if the object has it: its two ends, and whether it is canonical.
    wanted: Vec<Option<(Place, Place, bool)>>,
    /// Whether the text that matched last has only scalars without escapes between its pieces.
    plain: bool,
    misses: usize,
}

/// A piece, and a distance from its start.
type Place = (usize, usize);

struct Piece {
    text: Box<[u8]>,
    /// Its first eight bytes and which of them count, to compare in one step.
    head: u64,
    mask: u64,
}

impl Piece {
    fn new(text: &[u8]) -> Self {
        let (mut head, mut mask) = ([0; 8], [0; 8]);
        for (at, &byte) in text.iter().take(8).enumerate() {
            (head[at], mask[at]) = (byte, 0xff);
        }
        Self { text: text.into(), head: u64::from_le_bytes(head), mask: u64::from_le_bytes(mask) }
    }

    /// Compares whole words, of which the last may overlap the one before.
    #[inline(always)]
    fn starts(&self, text: &[u8]) -> bool {
        let (Some(head), Some(found)) = (text.first_chunk(), text.get(..self.text.len())) else {
            return text.starts_with(&self.text);
        };
        let same_end = || found.last_chunk::<8>() == self.text.last_chunk();
        u64::from_le_bytes(*head) & self.mask == self.head
            && match found.len() {
                ..=8 => true,
                9..=16 => same_end(),
                17..=24 => {
                    same_end() && found[8..].first_chunk::<8>() == self.text[8..].first_chunk()
                }
                _ => *found == *self.text,
            }
    }
}

pub(super) fn place_in(text: &[u8], part: &[u8]) -> Range<usize> {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    start..start + part.len()
}

/// The values in an object and in the objects within it, other than those objects themselves.
fn leaves<'a>(object: &'a [u8], depth: usize, found: &mut Vec<&'a [u8]>) {
    members(object, |_, value| match value.starts_with(b"{") && depth < MAX_DEPTH {
        true => leaves(value, depth + 1, found),
        false => found.push(value),
    });
}

impl Shape {
    /// Counts an object that did not match, and says whether to learn its shape. Where objects keep
    /// changing theirs, that soon all but stops.
    pub fn is_due(&mut self) -> bool {
        self.misses += 1;
        self.misses.is_power_of_two()
    }

    /// Takes the shape of a valid object. `wanted` are slices of it: names and values of its members.
    pub fn learn(&mut self, object: &[u8], wanted: &[Option<&[u8]>]) {
        let mut values = Vec::new();
        leaves(trim(object), 1, &mut values);
        if values.len() >= MAX_PIECES {
            return self.pieces.clear();
        }
        let values: Vec<_> = values.into_iter().map(|value| place_in(object, value)).collect();
        let starts: Vec<_> = [0].into_iter().chain(values.iter().map(|value| value.end)).collect();
        let ends = values.iter().map(|value| value.start).chain([object.len()]);
        let pieces =
            starts.iter().zip(ends).map(|(&start, end)| Piece::new(&object[start..end])).collect();
        let place = |at: usize| {
            let piece = starts.partition_point(|&start| start <= at) - 1;
            (piece, at - starts[piece])
        };
        let member = |value: &[u8]| {
            let (Range { start, end }, mut form) = (place_in(object, value), Vec::new());
            canonical(value, &mut form);
            (place(start), place(end), form == value)
        };
        let wanted = wanted.iter().map(|value| value.map(member)).collect();
        (self.pieces, self.starts, self.wanted) = (pieces, starts, wanted);
    }

    #[inline(always)]
    pub fn matches(&mut self, text: &[u8]) -> bool {
        let Some((last, pieces)) = self.pieces.split_last() else { return false };
        let (mut at, mut plain) = (0, true);
        for (piece, start) in pieces.iter().zip(&mut self.starts) {
            *start = at;
            if !piece.starts(&text[at..]) {
                return false;
            }
            let Some((end, is_plain)) = plain_value(text, at + piece.text.len()) else {
                return false;
            };
            (at, plain) = (end, plain & is_plain);
        }
        (self.starts[pieces.len()], self.plain) = (at, plain);
        text.len() - at == last.text.len() && text[at..].iter().zip(&last.text).all(|(a, b)| a == b)
    }

    /// The `index`th wanted member of the text that matched last, and whether it is canonical.
    #[inline(always)]
    pub fn member<'a>(&self, text: &'a [u8], index: usize) -> Option<(&'a [u8], bool)> {
        let (start, end, is_canonical) = self.wanted[index]?;
        Some((
            &text[self.starts[start.0] + start.1..self.starts[end.0] + end.1],
            is_canonical && self.plain,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::json::validate;

    fn member_a(text: &[u8]) -> Option<&[u8]> {
        let mut found = None;
        members(text, |name, value| found = if name == b"a" { Some(value) } else { found });
        found
    }

    #[test]
    fn a_match_reads_as_the_scanner_does() {
        let sample = br#"{"a name that is long": 1, "a":{"x":"text","y":{},"z":-1.5},"middling":0,"a name that is longer still":0,"b":[2]} "#;
        let mut shape = Shape::default();
        shape.learn(sample, &[member_a(sample)]);
        let (mut random, mut matched) = (fastrand::Rng::with_seed(1), 0);
        let scraps = ["1", "\"", "\\u0041", " ", "}", ",", "{\"z\":1,\"x\":2}", "null", "a", ""];
        for _ in 0..20_000 {
            let mut text = sample.to_vec();
            let at = random.usize(..text.len());
            text.splice(
                at..text.len().min(at + random.usize(..7)),
                scraps[random.usize(..scraps.len())].bytes(),
            );
            if shape.matches(&text) {
                matched += 1;
                assert!(validate(&text), "{}", text.escape_ascii());
                let ((value, is_canonical), mut form) =
                    (shape.member(&text, 0).unwrap(), Vec::new());
                assert_eq!(Some(value), member_a(&text));
                canonical(value, &mut form);
                assert!(!is_canonical || form == value, "{}", text.escape_ascii());
            }
        }
        assert!(matched > 500);
    }
}

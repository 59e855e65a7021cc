//! Most values of a topic are written by the same code, so they differ only in their scalars. A
//! shape is the text between the scalars of one valid object. Another text that has the same text
//! between valid values is then valid too, and has the same members in the same places.

use std::ops::Range;

use super::piece::{Piece, SLACK};
use super::scan::members;
use super::{canonical, trim};

/// How many texts are tried together.
pub(crate) const AT_ONCE: usize = 64;

/// An object with more scalars than this is not worth learning.
const MAX_PIECES: usize = 256;

/// An object that lies deeper than this counts as one value.
const MAX_DEPTH: usize = 8;

#[derive(Default)]
pub(crate) struct Shape {
    /// The last has no value after it.
    pieces: Vec<Piece>,
    /// How many bytes were left at each piece, in each of the texts that were tried last.
    lefts: Vec<[usize; AT_ONCE]>,
    /// For each wanted member, if the object has it: its two ends, and whether it is canonical.
    wanted: Vec<Option<(Place, Place, bool)>>,
    /// Whether each of those texts has only scalars without escapes between its pieces.
    plain: Vec<bool>,
    misses: usize,
}

/// A text and [`SLACK`] bytes of anything, which are loaded along with its last but decide nothing.
#[derive(Clone, Copy)]
pub(crate) struct Padded<'a>(&'a [u8]);

impl<'a> Padded<'a> {
    /// Texts from their lengths and the bytes that start with them. Where those end too soon, a
    /// text is copied to `spare`.
    #[inline(always)]
    pub fn all(
        texts: impl Iterator<Item = (usize, &'a [u8])>,
        spare: &'a mut Vec<u8>,
    ) -> Vec<Self> {
        spare.clear();
        let mut copies = Vec::new();
        let pad = |(index, (length, bytes)): (usize, (usize, &'a [u8]))| {
            Self(bytes.get(..length + SLACK).unwrap_or_else(|| {
                copies.push((index, spare.len()..spare.len() + length + SLACK));
                spare.extend_from_slice(&bytes[..length]);
                &[]
            }))
        };
        let mut padded: Vec<_> = texts.enumerate().map(pad).collect();
        spare.extend([0; SLACK]);
        let spare = &spare[..];
        copies.into_iter().for_each(|(index, place)| padded[index] = Self(&spare[place]));
        padded
    }

    #[inline(always)]
    pub fn text(self) -> &'a [u8] {
        &self.0[..self.0.len() - SLACK]
    }
}

/// A piece, and a distance from its start.
type Place = (usize, usize);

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
    /// Counts a miss, and says whether to learn another shape. Where
    /// objects keep changing theirs, that soon all but stops.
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
            starts.iter().zip(ends).map(|(&start, end)| Piece::new(object, start..end)).collect();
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
        (self.pieces, self.lefts, self.wanted) = (pieces, vec![[0; AT_ONCE]; starts.len()], wanted);
    }

    /// Tries the shape on up to [`AT_ONCE`] texts, and says which have it.
    ///
    /// One step is taken in all of them before the next, so that its loop is short and predictable.
    pub fn matches(&mut self, texts: &[Padded<'_>]) -> [bool; AT_ONCE] {
        let (mut matched, mut plain) = ([false; AT_ONCE], [true; AT_ONCE]);
        let Some((last, pieces)) = self.pieces.split_last() else { return matched };
        let mut rests = [&[][..]; AT_ONCE];
        rests.iter_mut().zip(texts).for_each(|(rest, text)| *rest = text.0);
        let rests = &mut rests[..texts.len()];
        for (piece, lefts) in pieces.iter().zip(&mut self.lefts) {
            piece.step(rests, lefts, &mut plain);
            if rests.iter().all(|rest| rest.is_empty()) {
                return matched;
            }
        }
        for ((rest, left), matched) in
            rests.iter().zip(&mut self.lefts[pieces.len()]).zip(&mut matched)
        {
            (*left, *matched) = (rest.len(), last.ends(rest));
        }
        self.plain = plain.into();
        matched
    }

    /// Finds the `index`th wanted member in a text that has just matched and was in the given
    /// place. It comes with whether it is canonical, and has no escape outside its names.
    #[inline(always)]
    pub fn member<'a>(&self, index: usize) -> impl Fn(&'a [u8], usize) -> Option<(&'a [u8], bool)> {
        let place = |(piece, distance): Place| (&self.lefts[piece], distance);
        let wanted = self.wanted.get(index).copied().flatten();
        let wanted =
            wanted.map(|(start, end, is_canonical)| (place(start), place(end), is_canonical));
        move |text, row| {
            let (start, end, is_canonical) = wanted?;
            let at = |(lefts, distance): (&[usize; AT_ONCE], usize)| {
                text.len() + SLACK - lefts[row] + distance
            };
            Some((&text[at(start)..at(end)], is_canonical && self.plain[row]))
        }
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
        let sample = br#"{"a name that is long": 1, "a":{"x":"text","y":{},"z":-1.5},"middling":0,"a name that is so long that one step cannot compare it":0,"b":[2]} "#;
        let mut shape = Shape::default();
        shape.learn(sample, &[member_a(sample)]);
        let (mut random, mut matches) = (fastrand::Rng::with_seed(1), 0);
        let scraps = r#"1|"|\u0041| |}|,|{"z":1,"x":2}|null|a||0|-|.|e|E5|\|é|123456789012345"#;
        let scraps: Vec<_> = scraps.split('|').chain(["\n", "\x7f"]).collect();
        for _ in 0..400 {
            let mut mutated = || {
                let mut text = sample.to_vec();
                let at = random.usize(..text.len());
                let scrap = scraps[random.usize(..scraps.len())].bytes();
                text.splice(at..text.len().min(at + random.usize(..7)), scrap);
                // What follows a text must not complete it.
                text.resize(text.len() + SLACK - random.usize(..8) / 7 * random.usize(..40), b' ');
                text
            };
            let texts: Vec<_> = (0..AT_ONCE).map(|_| mutated()).collect();
            let texts: Vec<_> = texts.iter().map(|text| Padded(text)).collect();
            let matched = shape.matches(&texts);
            for (row, &padded) in texts.iter().enumerate().filter(|(row, _)| matched[*row]) {
                matches += 1;
                let (text, mut form) = (padded.text(), Vec::new());
                assert!(validate(text), "{}", text.escape_ascii());
                let (value, is_canonical) = shape.member(0)(text, row).unwrap();
                assert_eq!(Some(value), member_a(text));
                canonical(value, &mut form);
                assert!(!is_canonical || form == value, "{}", text.escape_ascii());
            }
        }
        assert!(matches > 500, "{matches}");
    }

    #[test]
    fn scalars_match_exactly_where_they_are_valid() {
        let mut shape = Shape::default();
        shape.learn(br#"{"a":1}"#, &[]);
        let (mut random, mut valid) = (fastrand::Rng::with_seed(2), 0);
        for round in 0..50_000 {
            let quote = if random.bool() { &b"\""[..] } else { b"" };
            let rare = b"-.eE+0\"\\ \x1f\x7f\x80/:";
            let byte = |_| match random.u8(..8) {
                0 => rare[random.usize(..rare.len())],
                _ => random.u8(b'0'..=b'9'),
            };
            let inner: Vec<_> = (0..round % 37).map(byte).collect();
            let padded = [br#"{"a":"#, quote, &inner, quote, b"}", &[b'1'; SLACK]].concat();
            let text = Padded(&padded).text();
            let expected = validate(text) && member_a(text).unwrap().len() == text.len() - 6;
            assert_eq!(shape.matches(&[Padded(&padded)])[0], expected, "{}", text.escape_ascii());
            valid += usize::from(expected);
        }
        assert!(valid > 10_000);
    }
}

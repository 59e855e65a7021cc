//! One step of a shape: some fixed text and then a value, sixteen bytes at a time.
//!
//! It works on what is left of each text, followed by [`SLACK`] bytes that are not the text's. A
//! step may run on into those, but then no last piece can end where the text does.

use std::ops::Range;

use wide::i8x16;

use super::scan::plain_value;

/// How far past the end of a text a step may look.
pub(super) const SLACK: usize = 32;

pub(super) struct Piece {
    text: Box<[u8]>,
    /// Its first and last sixteen bytes, and which of the first count.
    ends: [i8x16; 2],
    mask: u32,
    /// Whether the value after it was a string where it was learned.
    before_a_string: bool,
}

#[inline(always)]
fn vector(bytes: &[u8; 16]) -> i8x16 {
    bytemuck::cast(*bytes)
}

#[inline(always)]
fn all(byte: u8) -> i8x16 {
    i8x16::splat(byte as i8)
}

impl Piece {
    /// The piece at this place in a valid object.
    pub fn new(object: &[u8], place: Range<usize>) -> Self {
        let (before_a_string, text) = (object.get(place.end) == Some(&b'"'), &object[place]);
        let (mut first, length) = ([0; 16], text.len().min(16));
        first[..length].copy_from_slice(&text[..length]);
        let ends = [&first, text.last_chunk().unwrap_or(&first)].map(vector);
        Self { text: text.into(), ends, mask: (1 << length) - 1, before_a_string }
    }

    /// What follows the piece, if `rest` starts with it.
    #[inline(always)]
    fn after<'a>(&self, rest: &'a [u8]) -> Option<&'a [u8]> {
        let (found, after) = rest.split_at_checked(self.text.len())?;
        let differences = |bytes, end: usize| !vector(bytes).simd_eq(self.ends[end]).to_bitmask();
        let same = differences(rest.first_chunk()?, 0) & self.mask == 0
            && match found.len() {
                ..=16 => true,
                17..=32 => differences(found.last_chunk()?, 1) as u16 == 0,
                _ => *found == *self.text,
            };
        same.then_some(after)
    }

    /// Whether the piece is all that is left of a text.
    #[inline(always)]
    pub fn ends(&self, rest: &[u8]) -> bool {
        self.after(rest).is_some_and(|after| after.len() == SLACK)
    }

    /// Moves each of `rests` past the piece and one valid value, or else empties it. `lefts` gets
    /// their lengths before, and `plain` is cleared where the value is nested or has an escape.
    pub fn step(&self, rests: &mut [&[u8]], lefts: &mut [usize], plain: &mut [bool]) {
        match self.before_a_string {
            true => self.step_by(ascii_string, rests, lefts, plain),
            false => self.step_by(short_number, rests, lefts, plain),
        }
    }

    /// `likely` measures the values that it knows, and leaves the others to the scanner.
    #[inline(never)]
    fn step_by(
        &self,
        likely: impl Fn(&[u8]) -> Option<usize>,
        rests: &mut [&[u8]],
        lefts: &mut [usize],
        plain: &mut [bool],
    ) {
        for ((rest, left), plain) in rests.iter_mut().zip(lefts).zip(plain) {
            *left = rest.len();
            let value = self.after(rest).unwrap_or_default();
            *rest = match likely(value) {
                Some(length) => &value[length..],
                None => after_any(value, plain),
            };
        }
    }
}

#[cold]
fn after_any<'a>(value: &'a [u8], plain: &mut bool) -> &'a [u8] {
    let text = &value[..value.len().saturating_sub(SLACK)];
    let Some((length, is_plain)) = plain_value(text, 0) else { return &[] };
    *plain &= is_plain;
    &value[length..]
}

/// The length of a string of ASCII without an escape.
#[inline(always)]
fn ascii_string(value: &[u8]) -> Option<usize> {
    (*value.first()? == b'"').then_some(())?;
    let mut at = 1;
    loop {
        let bytes = vector(value.get(at..)?.first_chunk()?);
        // As signed bytes, those above ASCII are below the space too.
        let stops = bytes.simd_eq(all(b'"')) | bytes.simd_eq(all(b'\\')) | bytes.simd_lt(all(b' '));
        if let stops @ 1.. = stops.to_bitmask() {
            at += stops.trailing_zeros() as usize;
            return (*value.get(at)? == b'"').then_some(at + 1);
        }
        at += 16;
    }
}

/// The length of a number of under sixteen bytes without an exponent.
#[inline(always)]
fn short_number(value: &[u8]) -> Option<usize> {
    let window: &[u8; SLACK] = value.first_chunk()?;
    let bytes = vector(window.first_chunk()?);
    // The digits are moved to the bottom of the signed range.
    let digits = (bytes + all(0x80 - b'0')).simd_lt(all(0x80 + 10)).to_bitmask();
    let sign = usize::from(window[0] == b'-');
    let mut end = (digits | sign as u32).trailing_ones() as usize % SLACK;
    // One digit is a number, and more are unless the first is a zero.
    let most = if window[sign] == b'0' { 1 } else { 15 - sign };
    (end.wrapping_sub(sign + 1) < most).then_some(())?;
    if window[end] == b'.' {
        let fraction = (digits >> end >> 1).trailing_ones() as usize;
        end += 1 + fraction;
        (fraction > 0 && end < 16).then_some(())?;
    }
    (window[end] | 0x20 != b'e').then_some(end)
}

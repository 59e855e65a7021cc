//! Takes apart JSON that has passed the validating scanner, without building a tree.

use std::borrow::Cow;
use std::ops::Range;

use serde::de::IgnoredAny;

use crate::Error;
use crate::sql::json;

/// A member of an object: its name without escapes, and its value as it was written.
pub(super) struct Member<'a> {
    pub name: Cow<'a, [u8]>,
    pub value: &'a [u8],
}

/// The members of `text`, or `None` if it is not a valid JSON object.
pub(super) fn object(text: &[u8]) -> Option<Vec<Member<'_>>> {
    let mut members = Vec::with_capacity(16);
    let valid = json::members(text, |name, value| {
        // A name without escapes is a part of the text, and needs no copy.
        let name = position(name, text).map_or_else(|| name.to_vec().into(), |at| text[at].into());
        members.push(Member { name, value });
    });
    valid.then_some(members)
}

/// As [`object`], and quicker where one object after another has the same shape.
pub(super) struct Objects<'t> {
    /// The texts that are yet to be parsed.
    texts: &'t [json::Padded<'t>],
    shape: json::Shape,
    members: usize,
    /// The places that the first of them had when the shape was tried, and which matched.
    tried: Range<usize>,
    matched: [bool; json::AT_ONCE],
}

impl<'t> Objects<'t> {
    pub fn new(texts: &'t [json::Padded<'t>]) -> Self {
        let matched = [false; json::AT_ONCE];
        Self { texts, shape: json::Shape::default(), members: 0, tried: 0..0, matched }
    }

    /// Parses the next of the texts, which the caller has as `text`.
    pub fn parse<'a>(&mut self, text: &'a [u8]) -> Option<Vec<Member<'a>>> {
        if self.tried.is_empty() {
            self.tried = 0..self.texts.len().min(json::AT_ONCE);
            self.matched = self.shape.matches(&self.texts[self.tried.clone()]);
        }
        self.texts.split_off_first();
        if let Some(row) = self.tried.next().filter(|&row| self.matched[row]) {
            let part = |index| self.shape.member(index)(text, row).unwrap_or_default().0;
            return Some(
                (0..self.members)
                    .map(|at| Member { name: part(2 * at).into(), value: part(2 * at + 1) })
                    .collect(),
            );
        }
        let members = object(text)?;
        if self.shape.is_due()
            && members.iter().all(|member| matches!(member.name, Cow::Borrowed(_)))
        {
            self.shape.learn(
                text,
                &members
                    .iter()
                    .flat_map(|member| [Some(&*member.name), Some(member.value)])
                    .collect::<Vec<_>>(),
            );
            (self.members, self.tried) = (members.len(), 0..0);
        }
        Some(members)
    }
}

/// Where `part` lies in `whole`, if it is a slice of it.
pub(super) fn position(part: &[u8], whole: &[u8]) -> Option<Range<usize>> {
    let start = part.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    (start + part.len() <= whole.len()).then_some(start..start + part.len())
}

/// The value of the last member called `name`.
pub(super) fn member<'a>(members: &[Member<'a>], name: &str) -> Option<&'a [u8]> {
    members.iter().rfind(|member| *member.name == *name.as_bytes()).map(|member| member.value)
}

/// Says why [`object`] refused `text`, and at which of its lines, counted from 0.
pub(super) fn fault(text: &[u8]) -> (u64, Error) {
    let (line, cause) = match serde_json::from_slice::<IgnoredAny>(text) {
        Err(error) => {
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            let below = error.line().saturating_sub(1);
            let line = text.split(|&byte| byte == b'\n').nth(below).unwrap_or_default();
            let place = match line.get(error.column().saturating_sub(1)..) {
                Some(rest) if !error.is_eof() => format!(" at {}", quoted_start(rest)),
                _ => String::new(),
            };
            (below as u64, format!("not JSON: {cause}{place}"))
        }
        Ok(_) if !text.starts_with(b"{") => (0, "expected a JSON object".to_owned()),
        Ok(_) if str::from_utf8(text).is_err() => return (0, not_utf8()),
        Ok(_) => (0, "JSON nests deeper than the limit of 128 levels".to_owned()),
    };
    (line, Error::invalid(cause))
}

pub(super) fn not_utf8() -> Error {
    Error::invalid("the text is not UTF-8; name its encoding, as in --encoding windows-1252")
}

/// The length of the object or array that starts `text`, if its brackets close.
pub(super) fn nested_end(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0usize);
    loop {
        let byte = *text.get(at)?;
        at += 1;
        match byte {
            b'"' => at = string_end(text, at)?,
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth <= 1 => return Some(at),
            b'}' | b']' => depth -= 1,
            _ => {}
        }
    }
}

/// The position after the quote that closes the string whose contents start at `at`.
fn string_end(text: &[u8], mut at: usize) -> Option<usize> {
    loop {
        at += memchr::memchr2(b'"', b'\\', text.get(at..)?)? + 1;
        if text[at - 1] == b'"' {
            return Some(at);
        }
        at += 1;
    }
}

/// What stands between the quotes of a string.
pub(super) fn contents(value: &[u8]) -> Option<&[u8]> {
    value.strip_prefix(b"\"")?.strip_suffix(b"\"")
}

/// The bytes that a value stands for: a string's contents, and any other value's own text.
/// `None` for half a surrogate pair.
pub(super) fn bytes<'a>(value: &'a [u8], scratch: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    scratch.clear();
    match contents(value) {
        Some(plain) if memchr::memchr(b'\\', plain).is_none() => return Some(plain),
        Some(escaped) => unescape(escaped, scratch)?,
        None if memchr::memchr2(b'\n', b'\r', value).is_none() => return Some(value),
        None => minify(value, scratch),
    }
    Some(scratch)
}

/// Copies a valid value without the white space between its tokens.
pub(super) fn minify(mut value: &[u8], out: &mut Vec<u8>) {
    while let Some(&byte) = value.first() {
        let length = if byte == b'"' { string_end(value, 1).unwrap_or(value.len()) } else { 1 };
        if !byte.is_ascii_whitespace() {
            out.extend_from_slice(&value[..length]);
        }
        value = &value[length..];
    }
}

/// JSON held in a string has an escape every few bytes, too close together for `memchr` to pay,
/// so this copies a word at a time and takes back what followed the backslash.
fn unescape(mut rest: &[u8], out: &mut Vec<u8>) -> Option<()> {
    const ONES: u64 = u64::MAX / 255;
    out.reserve(rest.len() + 8);
    loop {
        if let Some(word) = rest.first_chunk::<8>() {
            let others = u64::from_le_bytes(*word) ^ (ONES * u64::from(b'\\'));
            let backslashes = others.wrapping_sub(ONES) & !others & (ONES << 7);
            let plain = backslashes.trailing_zeros() as usize / 8;
            out.extend_from_slice(word);
            out.truncate(out.len() - 8 + plain);
            rest = &rest[plain..];
            if plain == 8 {
                continue;
            }
        }
        let (byte, length) = match *rest {
            [] => return Some(()),
            [b'\\', b'"', ..] => (b'"', 2),
            [b'\\', b'u', ..] => {
                rest = unescape_unicode(rest, out)?;
                continue;
            }
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b'b', ..] => (0x08, 2),
            [b'\\', b'f', ..] => (0x0c, 2),
            [b'\\', byte, ..] => (byte, 2),
            [byte, ..] => (byte, 1),
        };
        out.push(byte);
        rest = &rest[length..];
    }
}

fn unescape_unicode<'a>(text: &'a [u8], out: &mut Vec<u8>) -> Option<&'a [u8]> {
    let units = text.chunks_exact(6).map_while(|escape| {
        u16::from_str_radix(str::from_utf8(escape.strip_prefix(b"\\u")?).ok()?, 16).ok()
    });
    let character = char::decode_utf16(units).next()?.ok()?;
    out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
    Some(&text[6 * character.len_utf16()..])
}

/// The start of some input, fit to quote in a message.
pub(super) fn quoted_start(bytes: &[u8]) -> String {
    format!("`{}`", crate::words::excerpt(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_read_as_serde_wrote_them() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet: Vec<char> = "ab]\"\\/\n\r\t\u{8}\u{c}\0é😀".chars().collect();
        for _ in 0..2000 {
            let text: String =
                (0..random.usize(..40)).map(|_| *random.choice(&alphabet).unwrap()).collect();
            let json = serde_json::to_string(&text).unwrap().replace('😀', "\\ud83d\\ude00");
            assert_eq!(bytes(json.as_bytes(), &mut Vec::new()), Some(text.as_bytes()));
        }
        assert_eq!(bytes(br#""\ud83d""#, &mut Vec::new()), None);
    }
}

//! From an Avro datum to JSON, spelled as the SQL layer reads each type.

use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, SecondsFormat, Utc};
use datafusion::arrow::datatypes::i256;

use super::MAX_DEPTH;
use super::id::format_uuid;
use super::types::{Content, Record, Type, Types};
use crate::sql::json::write_string;

/// Appends `datum` as JSON. Returns false unless it is exactly one value of the type.
pub(super) fn to_json(types: &Types, ty: &Type, datum: &[u8], out: &mut Vec<u8>) -> bool {
    // Nulls take no bytes, so a few bytes can claim to be billions of them.
    let limit = out.len() + (1 << 20) + datum.len().saturating_mul(1024);
    let mut decoder = Decoder { types, input: datum, out, limit };
    decoder.value(ty, MAX_DEPTH).is_some() && decoder.input.is_empty()
}

struct Decoder<'a> {
    types: &'a Types,
    input: &'a [u8],
    out: &'a mut Vec<u8>,
    limit: usize,
}

impl<'a> Decoder<'a> {
    fn value(&mut self, ty: &Type, depth: usize) -> Option<()> {
        let depth = depth.checked_sub(1).filter(|_| self.out.len() < self.limit)?;
        match ty {
            Type::Null => self.raw("null"),
            Type::Boolean => match self.take(1)? {
                [0] => self.raw("false"),
                [1] => self.raw("true"),
                _ => return None,
            },
            Type::Int | Type::Long => {
                let number = self.long()?;
                self.raw(itoa::Buffer::new().format(number));
            }
            Type::Float => {
                let number = f32::from_le_bytes(self.take(4)?.try_into().ok()?);
                self.float(ryu::Buffer::new().format(number), number.is_finite());
            }
            Type::Double => {
                let number = f64::from_le_bytes(self.take(8)?.try_into().ok()?);
                self.float(ryu::Buffer::new().format(number), number.is_finite());
            }
            Type::String => write_string(self.string()?, self.out),
            Type::Bytes(size, content) => self.bytes(*size, *content)?,
            Type::Date => {
                let midnight = instant(self.long()?.checked_mul(86_400)?, 1)?;
                write!(self.out, "\"{}\"", midnight.date_naive()).ok()?;
            }
            Type::Time(per_second) => {
                let ticks = self.long().filter(|ticks| (0..86_400 * per_second).contains(ticks))?;
                write!(self.out, "\"{}\"", instant(ticks, *per_second)?.time()).ok()?;
            }
            Type::Timestamp(per_second) => {
                let instant = instant(self.long()?, *per_second)?;
                write_string(&instant.to_rfc3339_opts(SecondsFormat::AutoSi, true), self.out);
            }
            Type::Enum(symbols) => write_string(symbols.get(self.length()?)?, self.out),
            Type::Array(item) => self.blocks(*b"[]", |this| this.value(item, depth))?,
            Type::Map(item) => self.blocks(*b"{}", |this| {
                let key = this.string()?;
                this.member(key);
                this.value(item, depth)
            })?,
            Type::Union(union) => match union.0.get(self.length()?)? {
                (_, Type::Null) => self.raw("null"),
                (_, branch) if union.sole().is_some() => self.value(branch, depth)?,
                (tag, branch) => {
                    self.raw("{");
                    self.member(tag);
                    self.value(branch, depth)?;
                    self.raw("}");
                }
            },
            Type::Record(index) => self.record(&self.types.records[*index], depth)?,
        }
        Some(())
    }

    fn record(&mut self, record: &Record, depth: usize) -> Option<()> {
        self.raw("{");
        for field in &record.fields {
            self.member(&field.name);
            self.value(&field.ty, depth)?;
            self.raw(",");
        }
        for (name, default) in &record.added {
            self.member(name);
            self.out.extend_from_slice(default);
            self.raw(",");
        }
        self.close(b'}');
        Some(())
    }

    /// An array or a map: blocks of counted items, up to an empty one.
    fn blocks(&mut self, brackets: [u8; 2], item: impl Fn(&mut Self) -> Option<()>) -> Option<()> {
        self.out.push(brackets[0]);
        loop {
            let count = self.long()?;
            if count == 0 {
                self.close(brackets[1]);
                return Some(());
            }
            if count < 0 {
                self.length()?; // The block's size, for readers that skip it.
            }
            for _ in 0..count.unsigned_abs() {
                item(self)?;
                self.raw(",");
            }
        }
    }

    fn bytes(&mut self, size: Option<usize>, content: Content) -> Option<()> {
        let size = size.or_else(|| self.length())?;
        let bytes = self.take(size)?;
        match content {
            Content::Opaque => write_string(&BASE64_STANDARD.encode(bytes), self.out),
            Content::Uuid => {
                write_string(&format_uuid(u128::from_be_bytes(bytes.try_into().ok()?)), self.out);
            }
            Content::Decimal { scale, .. } => {
                let negative = bytes.first().is_some_and(|byte| *byte >= 0x80);
                let mut wide = [if negative { 0xff } else { 0 }; 32];
                wide[32usize.checked_sub(size)?..].copy_from_slice(bytes);
                let unscaled = i256::from_be_bytes(wide).checked_abs()?.to_string();
                let digits = format!("{unscaled:0>width$}", width = scale + 1);
                let (whole, fraction) = digits.split_at(digits.len() - scale);
                let sign = if negative { "-" } else { "" };
                let point = if scale > 0 { "." } else { "" };
                write!(self.out, "{sign}{whole}{point}{fraction}").ok()?;
            }
        }
        Some(())
    }

    /// JSON has no number for NaN and the infinities, so they become strings.
    fn float(&mut self, text: &str, finite: bool) {
        if finite { self.raw(text) } else { write_string(text, self.out) }
    }

    fn member(&mut self, name: &str) {
        write_string(name, self.out);
        self.raw(":");
    }

    fn close(&mut self, bracket: u8) {
        self.out.pop_if(|last| *last == b',');
        self.out.push(bracket);
    }

    fn raw(&mut self, text: &str) {
        self.out.extend_from_slice(text.as_bytes());
    }

    fn take(&mut self, size: usize) -> Option<&'a [u8]> {
        self.input.split_off(..size)
    }

    fn string(&mut self) -> Option<&'a str> {
        let size = self.length()?;
        std::str::from_utf8(self.take(size)?).ok()
    }

    fn length(&mut self) -> Option<usize> {
        self.long()?.try_into().ok()
    }

    fn long(&mut self) -> Option<i64> {
        let mut zigzag = 0u64;
        for shift in (0..64).step_by(7) {
            let byte = *self.input.split_off_first()?;
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
            }
        }
        None
    }
}

fn instant(ticks: i64, per_second: i64) -> Option<DateTime<Utc>> {
    let nanos = ticks.rem_euclid(per_second) * (1_000_000_000 / per_second);
    DateTime::from_timestamp(ticks.div_euclid(per_second), nanos.try_into().ok()?)
}

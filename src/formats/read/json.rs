//! JSON objects: either rows, each the value of a record, or a dump, where each describes one.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::batch::{Batch, Parsed, Record, Rules};
use super::console;
use super::frame::{Chunk, Fault};
use super::options::Format;
use super::select::lone_surrogate;
use crate::formats::token::{self, Member, quoted_start};
use crate::{Error, Result};

const AS_ROWS: &str = "if these are plain rows and not a dump of records, pass --format jsonl";

/// The tool that wrote a dump.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Dump {
    Records,
    Kcat,
    Rpk,
}

/// The members of one object of a dump.
#[derive(Default)]
struct Envelope<'a> {
    topic: Option<&'a [u8]>,
    partition: Option<&'a [u8]>,
    offset: Option<&'a [u8]>,
    timestamp: Option<&'a [u8]>,
    key: Option<&'a [u8]>,
    key_base64: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    value_base64: Option<&'a [u8]>,
    value_size: Option<&'a [u8]>,
    headers: Option<&'a [u8]>,
    failure: Option<&'a [u8]>,
}

impl<'a> Envelope<'a> {
    /// Fails with the name of a member that the tool does not write.
    fn new<'m>(dump: Dump, members: &'m [Member<'a>]) -> Result<Self, &'m [u8]> {
        use Dump::{Kcat, Records, Rpk};
        let mut this = Self::default();
        for member in members {
            let slot = match (&*member.name, dump) {
                (b"partition", _) => &mut this.partition,
                (b"offset", _) => &mut this.offset,
                (b"key", _) => &mut this.key,
                (b"headers", _) => &mut this.headers,
                (b"timestamp", Records | Rpk) | (b"ts", Kcat) => &mut this.timestamp,
                (b"value", Records | Rpk) | (b"payload", Kcat) => &mut this.value,
                (b"topic", Kcat | Rpk) => &mut this.topic,
                (b"key_base64", Records) => &mut this.key_base64,
                (b"value_base64", Records) => &mut this.value_base64,
                (b"value_size", Rpk) => &mut this.value_size,
                (b"payload_error" | b"key_error", Kcat) => &mut this.failure,
                (b"tstype" | b"broker" | b"key_schema_id" | b"value_schema_id", Kcat) => continue,
                (name, _) => return Err(name),
            };
            *slot = Some(member.value);
        }
        Ok(this)
    }
}

impl Dump {
    /// The dump that an object can belong to. It has no member that the tool does not write, so a
    /// row that merely has a field called `value` or `key` belongs to none.
    fn of(members: &[Member]) -> Option<Self> {
        [Self::Records, Self::Rpk, Self::Kcat].into_iter().find(|&dump| {
            Envelope::new(dump, members).is_ok_and(|e| {
                let placed = e.partition.is_some() && e.offset.is_some();
                let content = e.value.or(e.value_base64).or(e.key).or(e.key_base64);
                placed || dump == Self::Records && content.is_some()
            })
        })
    }
}

/// The dump that the sample is, or `None` for rows. One odd line decides nothing: it is refused.
pub(super) fn recognise(sample: &Chunk, rules: &Rules) -> Option<Dump> {
    let objects = objects(sample).filter(|members| !is_position(members)).collect::<Vec<_>>();
    match rules.options.format {
        Some(Format::Records) => return Some(Dump::Records),
        Some(Format::Kcat) => return Some(Dump::Kcat),
        Some(Format::Rpk) => return Some(Dump::Rpk),
        Some(Format::Jsonl) => return None,
        _ if rules.key.as_ref().is_some_and(|key| objects.iter().any(|row| key.fits(row))) => {
            return None;
        }
        _ if objects.is_empty() => return self::objects(sample).next().map(|_| Dump::Records),
        _ => {}
    }
    let dumps: Vec<_> = objects.iter().filter_map(|members| Dump::of(members)).collect();
    dumps.first().copied().filter(|_| 2 * dumps.len() >= objects.len())
}

pub(super) fn objects(sample: &Chunk) -> impl Iterator<Item = Vec<Member<'_>>> {
    sample.items().filter_map(object_of_bytes)
}

/// The line that ends `fetch --json`.
fn is_position(members: &[Member]) -> bool {
    matches!(members, [only] if *only.name == *b"position" && only.value.starts_with(b"\""))
}

/// kcat copies bytes into its strings whether or not they are UTF-8, so a masked copy is scanned.
fn masked(text: &[u8]) -> Vec<u8> {
    text.iter().map(|&byte| if byte.is_ascii() { byte } else { b'?' }).collect()
}

fn object_of_bytes(text: &[u8]) -> Option<Vec<Member<'_>>> {
    token::object(text).or_else(|| {
        let masked = masked(text);
        let unmask = |member: Member| {
            let value = &text[token::position(member.value, &masked)?];
            Some(Member { name: member.name.into_owned().into(), value })
        };
        token::object(&masked)?.into_iter().map(unmask).collect()
    })
}

fn array_of_bytes(text: &[u8]) -> Option<Vec<&[u8]>> {
    let (masked, mut elements) = (masked(text), Vec::new());
    let unmask = |element| elements.extend(token::position(element, &masked).map(|at| &text[at]));
    crate::sql::json::elements(&masked, unmask).then_some(elements)
}

pub(super) fn parse(chunk: &Chunk, dump: Option<Dump>, rules: &Rules) -> Result<Parsed> {
    let mut batch = Batch::new(rules, chunk.items().len());
    let mut spare = Vec::new();
    let texts = crate::sql::json::Padded::all(chunk.trimmed_with_rest(), &mut spare);
    let (mut objects, mut scratch) = (token::Objects::new(&texts), [Vec::new(), Vec::new()]);
    chunk.each(|item| {
        let item = item.trim_ascii();
        let members =
            if dump == Some(Dump::Kcat) { object_of_bytes(item) } else { objects.parse(item) };
        match (members, dump) {
            (Some(members), Some(dump)) => record(dump, &members, &mut batch, &mut scratch)?,
            (Some(members), None) => {
                let value = token::bytes(item, &mut scratch[0]);
                batch.push_parsed(Record { value, ..Record::default() }, Some(&members))?;
            }
            // The console consumer prints only values unless told otherwise.
            (None, None) if item == b"null" => {
                batch.findings.nulls += 1;
                batch.push(Record::default())?;
            }
            (None, _) if console::is_chatter(item) => {}
            (None, _) => {
                let (below, error) = token::fault(item);
                return Err(Fault(below, error));
            }
        }
        Ok(())
    })?;
    batch.finish()
}

fn record(
    dump: Dump,
    members: &[Member],
    batch: &mut Batch,
    scratch: &mut [Vec<u8>; 2],
) -> Result<()> {
    let envelope = match Envelope::new(dump, members) {
        Ok(envelope) => envelope,
        Err(_) if is_position(members) => return Ok(()),
        Err(name) => {
            return Err(Error::invalid(format!(
                "a record has no field {}; {AS_ROWS}",
                quoted_start(name)
            )));
        }
    };
    if envelope.topic.is_some_and(|topic| !batch.wants(token::contents(topic).unwrap_or(topic))) {
        return Ok(());
    }
    if let Some(failure) = envelope.failure {
        return Err(Error::invalid(format!(
            "kcat could not decode this record (payload_error or key_error {}), so it is no tombstone; \
             dump the topic again without -s",
            quoted_start(failure),
        )));
    }
    if envelope.value.or(envelope.value_base64).is_none() {
        if envelope.value_size.is_some() {
            return Err(Error::invalid(
                "the dump has `value_size` but no values; make it again without --meta-only",
            ));
        } else if dump != Dump::Rpk {
            let name = if dump == Dump::Kcat { "payload" } else { "value" };
            return Err(Error::invalid(format!(
                "the record has no `{name}` (a tombstone has null there); {AS_ROWS}"
            )));
        }
    }
    let timestamp = match (batch.select_timestamp(members)?, envelope.timestamp) {
        (Some(selected), _) => Some(selected),
        (None, None) => None,
        (None, Some(b"-1")) if dump != Dump::Records => None,
        (None, Some(text)) => match integer(text).filter(|_| batch.rules.options.epoch.is_none()) {
            Some(millis) => {
                // As milliseconds these are in January 1970; as seconds, in this century.
                let may_be_seconds = (1_000_000_000..4_000_000_000).contains(&millis);
                batch.findings.units_assumed += u64::from(may_be_seconds);
                Some(millis)
            }
            None => batch.timestamp(text).map_err(|error| error.at("timestamp"))?,
        },
    };
    if let Some(list) = envelope.headers {
        headers(list, batch, scratch).map_err(|error| error.at("headers"))?;
    }
    let [key, value] = scratch;
    batch.push(Record {
        partition: number("partition", envelope.partition)?,
        offset: number("offset", envelope.offset)?,
        timestamp,
        key: bytes("key", envelope.key, envelope.key_base64, key)?,
        value: bytes("value", envelope.value, envelope.value_base64, value)?,
    })
}

/// Reads a list of `{"key", "value"}` objects, kcat's flat list of names and values, or a map.
fn headers(list: &[u8], batch: &mut Batch, [names, values]: &mut [Vec<u8>; 2]) -> Result<()> {
    let malformed = || Error::invalid(r#"expected a list like [{"key":"name","value":"text"}]"#);
    if list == b"[]" || list == b"null" {
        return Ok(());
    } else if !list.starts_with(b"[") {
        return object_of_bytes(list).ok_or_else(malformed)?.iter().try_for_each(|header| {
            batch.header(&header.name, bytes("value", Some(header.value), None, values)?)
        });
    }
    let mut elements = array_of_bytes(list).ok_or_else(malformed)?.into_iter();
    while let Some(element) = elements.next() {
        let header = match element.first() {
            Some(b'"') => {
                let value = Some(elements.next().ok_or_else(malformed)?);
                Envelope { key: Some(element), value, ..Envelope::default() }
            }
            _ => {
                let members = token::object(element).ok_or_else(malformed)?;
                Envelope::new(Dump::Records, &members).map_err(|_| malformed())?
            }
        };
        let name = bytes("key", header.key, header.key_base64, names)?.ok_or_else(malformed)?;
        batch.header(name, bytes("value", header.value, header.value_base64, values)?)?;
    }
    Ok(())
}

/// The bytes of a key or a value, given as JSON or as base64.
fn bytes<'a>(
    name: &str,
    plain: Option<&'a [u8]>,
    base64: Option<&'a [u8]>,
    scratch: &'a mut Vec<u8>,
) -> Result<Option<&'a [u8]>> {
    let present = |value: Option<&'a [u8]>| value.filter(|value| value != b"null");
    match (present(plain), present(base64)) {
        (None, None) => Ok(None),
        (Some(plain), None) => token::bytes(plain, scratch).map(Some).ok_or_else(lone_surrogate),
        (None, Some(encoded)) => {
            let text = token::contents(encoded).and_then(|_| token::bytes(encoded, scratch));
            *scratch = text
                .and_then(|text| BASE64_STANDARD.decode(text).ok())
                .ok_or_else(|| Error::invalid(format!("`{name}_base64` is not base64")))?;
            Ok(Some(scratch))
        }
        (Some(_), Some(_)) => {
            Err(Error::invalid(format!("both `{name}` and `{name}_base64` are given")))
        }
    }
}

fn number(name: &str, value: Option<&[u8]>) -> Result<Option<i64>> {
    let read = |value| {
        integer(token::contents(value).unwrap_or(value)).ok_or_else(|| {
            Error::invalid(format!(
                "`{name}` must be a whole number, not {}; {AS_ROWS}",
                quoted_start(value)
            ))
        })
    };
    value.filter(|value| value != b"null").map(read).transpose()
}

pub(super) fn integer(text: &[u8]) -> Option<i64> {
    str::from_utf8(text).ok()?.parse().ok()
}

//! The output of `kafka-console-consumer`: tab-separated parts, each of them optional.
//!
//! Timestamp, partition and offset carry labels. Headers, key and value do not, so which of those
//! a dump has is settled once, from a sample.

use super::batch::{Batch, Parsed, Record, Rules};
use super::frame::Chunk;
use super::json::integer;
use crate::sql::json;
use crate::{Error, Result};

const COUNT: &[u8] = b"Processed a total of ";
const NO_HEADERS: &[u8] = b"NO_HEADERS";

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    labels: usize,
    headers: bool,
    key: bool,
}

/// A line that a consumer prints besides the records.
pub(super) fn is_chatter(line: &[u8]) -> bool {
    let count = line.strip_prefix(COUNT).and_then(|rest| rest.strip_suffix(b" messages"));
    count.and_then(integer).is_some() || line.starts_with(b"% Reached end of topic ")
}

/// Whether these lines are a console dump and cannot well be a table or JSON.
pub(super) fn is_dump<'a>(lines: impl Iterator<Item = &'a [u8]> + Clone) -> bool {
    let mut lines = lines.map(<[u8]>::trim_ascii_end);
    let has_labels = usual(lines.clone().filter(|l| !is_chatter(l)).map(|l| labelled(l).1)) > 0;
    let Some(first) = lines.next() else { return false };
    // A table starts with names, so a value in the last cell of the first line rules one out.
    let keyed = first.iter().rposition(|&byte| byte == b'\t').is_some_and(|tab| {
        let last = &first[tab + 1..];
        !json::validate(first)
            && !first.starts_with(b"[")
            && (last == b"null" || last.starts_with(b"{") && json::validate(last))
    });
    let counted = lines.last().is_some_and(|last| last.starts_with(COUNT));
    let plain_json = first == b"null" || first.starts_with(b"{") && !first.contains(&b'\t');
    has_labels || first.starts_with(NO_HEADERS) || keyed || counted && !plain_json
}

/// Reads the labelled parts. Gives also their number and the rest of the line, if there is one.
fn labelled(line: &[u8]) -> (Record<'_>, usize, Option<&[u8]>) {
    const ORDER: [&[&str]; 5] = [
        &["CreateTime:", "LogAppendTime:"],
        &["Partition:"],
        &["Offset:"],
        &["Delivery:"],
        &["Epoch:"],
    ];
    let (mut numbers, mut count, mut rest) = ([None; 5], 0, Some(line));
    for (number, labels) in numbers.iter_mut().zip(ORDER) {
        let Some((part, tail)) = rest.map(next_part) else { break };
        let text = labels.iter().find_map(|label| part.strip_prefix(label.as_bytes()));
        *number = text.and_then(integer);
        if number.is_some() || part == b"NO_TIMESTAMP" || text == Some(b"NOT_PRESENT") {
            (count, rest) = (count + 1, tail);
        }
    }
    let [timestamp, partition, offset, ..] = numbers;
    let timestamp = timestamp.filter(|&millis| millis != -1);
    (Record { timestamp, partition, offset, ..Record::default() }, count, rest)
}

/// The median. Values can hold tabs and a bad line can lack parts, so no one line is trusted.
fn usual(counts: impl Iterator<Item = usize>) -> usize {
    let mut counts: Vec<_> = counts.collect();
    counts.sort_unstable();
    counts.get(counts.len() / 2).copied().unwrap_or(0)
}

fn next_part(text: &[u8]) -> (&[u8], Option<&[u8]>) {
    match memchr::memchr(b'\t', text) {
        Some(tab) => (&text[..tab], Some(&text[tab + 1..])),
        None => (text, None),
    }
}

fn nullable(part: &[u8]) -> Option<&[u8]> {
    (part != b"null").then_some(part)
}

impl Layout {
    pub fn new(sample: &Chunk, columns: &[String]) -> Result<Self> {
        let lines = sample.items().filter(|line| !is_chatter(line)).map(labelled);
        let labels = usual(lines.clone().map(|(_, count, _)| count));
        let named: Vec<_> = columns.iter().map(|name| name.trim()).collect();
        let (headers, key) = match named.as_slice() {
            [] => Self::guess(
                &lines
                    .filter(|line| line.1 == labels)
                    .filter_map(|line| line.2)
                    .collect::<Vec<_>>(),
            )?,
            ["value"] => (false, false),
            ["key", "value"] => (false, true),
            ["headers", "value"] => (true, false),
            ["headers", "key", "value"] => (true, true),
            _ => {
                return Err(Error::invalid(
                    "--columns for a console dump is value, key,value, headers,value or headers,key,value",
                ));
            }
        };
        Ok(Self { labels, headers, key })
    }

    /// Whether there are headers and a key, from what follows the labels in each line.
    fn guess(rests: &[&[u8]]) -> Result<(bool, bool)> {
        let tabs = usual(rests.iter().map(|rest| memchr::memchr_iter(b'\t', rest).count()));
        let firsts = rests.iter().map(|rest| next_part(rest).0);
        let is_pairs = |part: &[u8]| part.contains(&b':') && !part.starts_with(b"{");
        let all_pairs = firsts.clone().all(is_pairs);
        if firsts.clone().any(|part| part == NO_HEADERS) {
            Ok((true, tabs > 1))
        } else if all_pairs && tabs == 1 && firsts.clone().any(|part| part.contains(&b',')) {
            Err(Error::invalid(
                "the part before the value can be headers or a key; pass --columns headers,value or --columns key,value",
            ))
        } else {
            Ok((all_pairs && tabs > 1, tabs > 0))
        }
    }

    pub fn parts(&self) -> &'static str {
        match (self.headers, self.key) {
            (true, true) => "headers, keys and values",
            (true, false) => "headers and values",
            (false, true) => "keys and values",
            (false, false) => "values and no keys",
        }
    }

    pub fn parse(&self, chunk: &Chunk, rules: &Rules) -> Result<Parsed> {
        let mut batch = Batch::new(rules, chunk.items().len());
        chunk.each(|line| {
            let _: () = if is_chatter(line) {
            } else {
                self.record(line, &mut batch)?
            };
            Ok(())
        })?;
        batch.finish()
    }

    fn record(&self, line: &[u8], batch: &mut Batch) -> Result<()> {
        let (mut record, labels, mut rest) = labelled(line);
        if labels != self.labels {
            return Err(Error::invalid(
                "the line does not start as the others do; a value with line breaks needs `kcat -J`",
            ));
        }
        let short = || {
            Error::invalid(format!(
                "the line ends before its value, in a dump read as {}; dump with print.value=true, or name the parts with --columns",
                self.parts(),
            ))
        };
        if self.headers {
            let list;
            (list, rest) = next_part(rest.ok_or_else(short)?);
            if list != NO_HEADERS {
                headers(list, batch)?;
            }
        }
        if self.key {
            let key;
            (key, rest) = next_part(rest.ok_or_else(short)?);
            record.key = nullable(key);
        }
        record.value = nullable(rest.ok_or_else(short)?);
        batch.push(record)
    }
}

/// Reads `name:value,name:value`. A comma that no name follows belongs to the value before it.
fn headers(mut list: &[u8], batch: &mut Batch) -> Result<()> {
    let starts_pair = |text: &[u8]| text.iter().find(|byte| b":,\"".contains(byte)) == Some(&b':');
    while !list.is_empty() {
        let colon = memchr::memchr(b':', list)
            .ok_or_else(|| Error::invalid("expected headers as name:value, or NO_HEADERS"))?;
        let (name, rest) = (&list[..colon], &list[colon + 1..]);
        let end = memchr::memchr_iter(b',', rest).find(|&comma| starts_pair(&rest[comma + 1..]));
        batch.header(name, nullable(&rest[..end.unwrap_or(rest.len())]))?;
        list = end.map_or(&[], |comma| &rest[comma + 1..]);
    }
    Ok(())
}

//! What can be judged only of an input as a whole, gathered from its chunks.

use std::collections::BTreeSet;

use super::batch::Rules;
use crate::formats::infer::Inference;
use crate::formats::token::quoted_start;
use crate::words::counted;
use crate::{Error, Result};

/// What was learnt from a part of the input.
#[derive(Default)]
pub(super) struct Findings {
    pub records: u64,
    pub values: u64,
    pub inference: Inference,
    /// One more than the highest partition named.
    pub partitions: i32,
    /// The first few Kafka topics that a dump names.
    pub topics: BTreeSet<Vec<u8>>,
    /// Lines that are only `null`.
    pub nulls: u64,
    /// The field names of some value, to offer where a selector fits none.
    pub fields: Vec<String>,
    pub key: Selected,
    pub timestamp: Selected,
    pub units_assumed: u64,
}

/// Whether a selector named a field of any value, and how many records it left without.
#[derive(Default)]
pub(super) struct Selected {
    pub fits: bool,
    pub missing: u64,
}

impl Findings {
    const TOPICS: usize = 10;

    pub fn saw_topic(&mut self, topic: &[u8]) {
        if !self.topics.contains(topic) && self.topics.len() < Self::TOPICS {
            self.topics.insert(topic.to_vec());
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.records += other.records;
        self.values += other.values;
        self.inference.merge(other.inference);
        self.partitions = self.partitions.max(other.partitions);
        other.topics.iter().for_each(|topic| self.saw_topic(topic));
        self.nulls += other.nulls;
        if self.fields.is_empty() {
            self.fields = other.fields;
        }
        for (mine, theirs) in [(&mut self.key, other.key), (&mut self.timestamp, other.timestamp)] {
            mine.fits |= theirs.fits;
            mine.missing += theirs.missing;
        }
        self.units_assumed += other.units_assumed;
    }

    /// Refuses a dump of several topics, unless one of them was asked for.
    pub fn check_topics(&self, rules: &Rules, whole: bool) -> Result<()> {
        let topics =
            self.topics.iter().map(|topic| quoted_start(topic)).collect::<Vec<_>>().join(", ");
        Err(Error::invalid(match &rules.options.source_topic {
            None if self.topics.len() > 1 => {
                format!(
                    "the dump mixes the topics {topics}; say which one is meant with --source-topic"
                )
            }
            Some(wanted) if whole && self.records == 0 && !topics.is_empty() => {
                format!("--source-topic {wanted}: the dump has only {topics}")
            }
            _ => return Ok(()),
        }))
    }

    /// Refuses a selector that fits no record of a whole input.
    pub fn check_selectors(&self, rules: &Rules) -> Result<()> {
        for (selector, selected) in [(&rules.key, &self.key), (&rules.timestamp, &self.timestamp)] {
            if let Some(selector) = selector.as_ref().filter(|_| self.values > 0 && !selected.fits)
            {
                return Err(selector.unknown(&self.fields));
            }
        }
        Ok(())
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        [
            (self.key.missing, "had no value for --key: a record without a key is never compacted by key"),
            (self.timestamp.missing, "had no value for --timestamp, and got the time of the append"),
            (self.nulls, "came from a line that is only `null`: a tombstone without a key deletes nothing"),
            (self.units_assumed, "had a timestamp whose size does not tell its unit, read as milliseconds; --epoch names the unit"),
        ]
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{} {what}", counted(count, "record")))
    }
}

//! One shard's groups, in an arena of words with an open-addressing index.
//!
//! An entry is a header (the key's hash above its length), the lanes' words, and the key, padded
//! with zeros. Two entries are one group only if their whole keys are equal.

use std::hint::black_box;
use std::ops::Range;

use super::lanes::Lane;

/// The length of a NULL key.
const NULL: u32 = u32::MAX;

/// A table up to this size stays in a processor's cache while it is worked on.
const CACHE_BYTES: usize = 2 << 20;

/// Rows whose cache misses overlap, in a larger table.
const AT_ONCE: usize = 64;

pub(super) struct Layout {
    /// Each lane, with its words' place in an entry.
    pub lanes: Vec<(Lane, Range<usize>)>,
    /// Where an entry's key starts.
    pub key_at: usize,
}

impl Layout {
    pub fn new(lanes: &[Lane]) -> Self {
        let mut key_at = 1;
        let place = |lane: &Lane| {
            key_at += lane.words();
            (lane.clone(), key_at - lane.words()..key_at)
        };
        Self { lanes: lanes.iter().map(place).collect(), key_at }
    }

    /// Appends an entry.
    #[inline(always)]
    pub fn push(&self, entries: &mut Vec<u64>, hash: u32, lanes: &[u64], key: Option<&[u8]>) {
        let length = key.map_or(NULL, |key| key.len() as u32);
        entries.push(u64::from(hash) << 32 | u64::from(length));
        entries.extend(lanes.iter().copied());
        let key = key.unwrap_or_default();
        let (words, rest) = key.as_chunks::<8>();
        entries.extend(words.iter().map(|word| u64::from_le_bytes(*word).to_le()));
        if !rest.is_empty() {
            let last = match key.last_chunk::<8>() {
                Some(tail) => u64::from_le_bytes(*tail) >> (64 - 8 * rest.len()),
                None => rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
            };
            entries.push(last.to_le());
        }
    }

    #[inline(always)]
    pub fn words(&self, header: u64) -> usize {
        self.key_at + if header as u32 == NULL { 0 } else { (header as u32 as usize).div_ceil(8) }
    }

    #[inline(always)]
    pub fn entries<'a>(&self, mut words: &'a [u64]) -> impl Iterator<Item = &'a [u64]> {
        std::iter::from_fn(move || words.split_off(..self.words(*words.first()?)))
    }

    pub fn key<'a>(&self, entry: &'a [u64]) -> Option<&'a [u8]> {
        let length = entry[0] as u32;
        (length != NULL).then(|| &bytemuck::cast_slice(&entry[self.key_at..])[..length as usize])
    }
}

#[derive(Default)]
pub(super) struct Table {
    /// Zero, or a key's hash above one more than the place of its entry. At most two thirds are in use.
    slots: Vec<u64>,
    pub entries: Vec<u64>,
    groups: usize,
}

impl Table {
    pub fn bytes(&self) -> usize {
        8 * (self.slots.len() + self.entries.capacity())
    }

    /// Makes room for entries that may all be new, if `allow` grants the bytes that this takes.
    fn reserve(&mut self, rows: usize, words: usize, allow: impl Fn(usize) -> bool) -> bool {
        // A small table spends memory, if there is any, on fewer collisions and fewer copies.
        self.bytes() < CACHE_BYTES / 2 && self.grow(rows, words, (5, 7), &allow)
            || self.grow(rows, words, (3, 5), &allow)
    }

    /// To so many halves of a slot for each group, and so many quarters of the words that are needed.
    fn grow(
        &mut self,
        rows: usize,
        words: usize,
        (halves, quarters): (usize, usize),
        allow: impl Fn(usize) -> bool,
    ) -> bool {
        let slots =
            ((self.groups + rows) * halves / 2 + 1).next_power_of_two().max(self.slots.len());
        let needed = self.entries.len() + words;
        let capacity = match self.entries.capacity() {
            0 => needed,
            had if needed > had => needed * quarters / 4,
            had => had,
        };
        let more = 8 * (slots + capacity) - self.bytes();
        if needed >= u32::MAX as usize || more > 0 && !allow(more) {
            return false;
        }
        self.entries.reserve_exact(capacity - self.entries.len());
        if slots > self.slots.len() {
            for slot in std::mem::replace(&mut self.slots, vec![0; slots])
                .into_iter()
                .filter(|&slot| slot != 0)
            {
                let mut at = (slot >> 32) as usize & (slots - 1);
                while self.slots[at] != 0 {
                    at = (at + 1) & (slots - 1);
                }
                self.slots[at] = slot;
            }
        }
        true
    }

    /// How many words of entries are worth folding in at once: so many that reading the whole
    /// table into the cache first costs less than missing it for each.
    pub fn appetite(&self) -> usize {
        self.entries.len() / 2
    }

    /// Folds in entries for as long as `allow` grants memory, and returns those that are left.
    pub fn absorb<'a>(
        &mut self,
        layout: &Layout,
        mut words: &'a [u64],
        allow: impl Fn(usize) -> bool,
    ) -> &'a [u64] {
        if let (0, Some(&header)) = (self.groups, words.first()) {
            // Where this is refused, the table grows by steps.
            self.reserve(words.len() / layout.words(header), words.len(), &allow);
        }
        let cached = self.bytes() <= CACHE_BYTES;
        if cached && 8 * words.len() >= self.entries.len() {
            black_box(
                [&self.slots, &self.entries]
                    .into_iter()
                    .flat_map(|words| words.iter().step_by(8))
                    .fold(0, |all, word| all ^ word),
            );
        }
        let mut rows = Vec::with_capacity(AT_ONCE);
        while !words.is_empty() {
            rows.clear();
            rows.extend(layout.entries(words).take(AT_ONCE));
            let length = rows.iter().map(|row| row.len()).sum();
            if !self.reserve(rows.len(), length, &allow) {
                break;
            }
            if !cached {
                self.warm(&rows);
            }
            rows.iter().for_each(|row| self.insert(layout, row));
            words = &words[length..];
        }
        words
    }

    /// Loads the slots and entries that the rows will most likely need. These loads wait for no
    /// branch, so the processor has many under way at once.
    #[inline(always)]
    fn warm(&self, rows: &[&[u64]]) {
        let slot = |row: &[u64]| self.slots[(row[0] >> 32) as usize & (self.slots.len() - 1)];
        black_box(rows.iter().fold(0, |all, row| all ^ slot(row)));
        let word = |at: usize| self.entries.get(at).copied().unwrap_or(0);
        black_box(rows.iter().fold(0, |all, row| {
            let at = (slot(row) as u32).saturating_sub(1) as usize;
            all ^ word(at) ^ word(at + row.len() - 1)
        }));
    }

    #[inline(always)]
    fn insert(&mut self, layout: &Layout, row: &[u64]) {
        let (hash, mask) = (row[0] >> 32, self.slots.len() - 1);
        let mut at = hash as usize & mask;
        while self.slots[at] != 0 {
            let place = self.slots[at] as u32 as usize - 1;
            if self.slots[at] >> 32 == hash && self.entries[place] == row[0] {
                let entry = &mut self.entries[place..place + row.len()];
                if entry[layout.key_at..].iter().zip(&row[layout.key_at..]).all(|(a, b)| a == b) {
                    for (lane, words) in &layout.lanes {
                        lane.fold(&mut entry[words.clone()], &row[words.clone()]);
                    }
                    return;
                }
            }
            at = (at + 1) & mask;
        }
        self.slots[at] = hash << 32 | (self.entries.len() as u64 + 1);
        self.entries.extend_from_slice(row);
        self.groups += 1;
    }
}

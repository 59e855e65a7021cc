//! One shard's groups, in an arena of words with an open-addressing index.
//!
//! An entry is a header (the key's hash above its length), the lanes' words, and the key, padded
//! with zeros. Two rows are one group only if their whole keys are equal.
//!
//! The table is larger than the caches, so rows go through it in steps, each of which starts the
//! loads that the next will need.

use super::lanes::Lane;

/// The length of a NULL key.
const NULL: u32 = u32::MAX;

/// The rows of one step.
const AT_ONCE: usize = 64;

/// An arena that outgrows this is taken to be on its way to the size that was foreseen.
const SMALL_WORDS: usize = 8 << 10;

/// A row, or the state of a group, that is to be folded in.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub key: Option<&'a [u8]>,
    pub hash: u32,
    /// Where its lanes start, among the words that come with it.
    pub at: u32,
}

impl Row<'_> {
    #[inline(always)]
    fn header(&self) -> u64 {
        u64::from(self.hash) << 32 | u64::from(self.key.map_or(NULL, |key| key.len() as u32))
    }

    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        self.key.unwrap_or_default()
    }
}

pub(super) struct Layout {
    /// Each lane, with where its words start among those of all.
    pub lanes: Vec<(Lane, usize)>,
    /// The words of all lanes.
    pub width: usize,
}

impl Layout {
    pub fn new(lanes: &[Lane]) -> Self {
        let mut width = 0;
        let place = |lane: &Lane| {
            width += lane.words();
            (lane.clone(), width - lane.words())
        };
        Self { lanes: lanes.iter().map(place).collect(), width }
    }

    /// The length of a row's entry.
    #[inline(always)]
    pub fn words(&self, row: &Row<'_>) -> usize {
        1 + self.width + row.bytes().len().div_ceil(8)
    }

    /// Appends an entry for the row's key. Zeros are the state of a group of no rows, in every lane.
    #[inline(always)]
    fn push(&self, entries: &mut Vec<u64>, row: &Row<'_>) {
        // Word by word, which for so few beats a call to fill or to copy.
        entries.push(row.header());
        (0..self.width).for_each(|_| entries.push(0));
        let key = row.bytes();
        let (words, rest) = key.as_chunks::<8>();
        words.iter().for_each(|word| entries.push(u64::from_ne_bytes(*word)));
        if !rest.is_empty() {
            let last = match key.last_chunk::<8>() {
                Some(tail) => u64::from_le_bytes(*tail) >> (64 - 8 * rest.len()),
                None => rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
            };
            entries.push(last.to_le());
        }
    }

    /// The entries from the word `from` on, as rows whose lanes are among the same words.
    pub fn rows<'a>(&self, entries: &'a [u64], mut from: usize) -> impl Iterator<Item = Row<'a>> {
        std::iter::from_fn(move || {
            let header = *entries.get(from)?;
            let bytes: &[u8] = bytemuck::cast_slice(&entries[from + 1 + self.width..]);
            let key = (header as u32 != NULL).then(|| &bytes[..header as u32 as usize]);
            let row = Row { key, hash: (header >> 32) as u32, at: from as u32 + 1 };
            from += self.words(&row);
            Some(row)
        })
    }
}

#[derive(Default)]
pub(super) struct Table {
    /// Zero, or a key's hash above the place of its lanes. At most two thirds are in use.
    slots: Vec<u64>,
    pub entries: Vec<u64>,
    groups: usize,
    /// How many groups to make room for at once, in at most how many words, since each step of
    /// growth touches fresh memory.
    foreseen: (usize, usize),
}

impl Table {
    pub fn foreseeing(groups: usize, bytes: usize) -> Self {
        Self { foreseen: (groups, bytes / 8), ..Self::default() }
    }

    /// Forgets the groups, and keeps their room.
    pub fn clear(&mut self) {
        self.slots.fill(0);
        self.entries.clear();
        self.groups = 0;
    }

    pub fn bytes(&self) -> usize {
        8 * (self.slots.len() + self.entries.capacity())
    }

    /// Makes room for entries that may all be new, if `allow` grants the bytes that this takes.
    #[inline(always)]
    fn reserve(&mut self, rows: usize, words: usize, allow: &impl Fn(usize) -> bool) -> bool {
        let (groups, words) = (self.groups + rows, self.entries.len() + words);
        if groups * 3 / 2 < self.slots.len() && words <= self.entries.capacity() {
            return true;
        }
        let each = words.div_ceil(groups);
        let far = self.foreseen.0.min(self.foreseen.1 / each);
        words > SMALL_WORDS && far > groups && self.grow(far, each * far, allow)
            || self.grow(groups, words, allow)
    }

    fn grow(&mut self, groups: usize, words: usize, allow: &impl Fn(usize) -> bool) -> bool {
        let slots = (groups * 3 / 2 + 1).next_power_of_two().max(self.slots.len());
        let had = self.entries.capacity();
        let capacity = if words > had { words.max(2 * had) } else { had };
        if capacity >= u32::MAX as usize || !allow(8 * (slots + capacity) - self.bytes()) {
            return false;
        }
        self.entries.reserve_exact(capacity - self.entries.len());
        if slots > self.slots.len() {
            let old = std::mem::replace(&mut self.slots, vec![0; slots]);
            for slot in old.into_iter().filter(|&slot| slot != 0) {
                let mut at = (slot >> 32) as usize & (slots - 1);
                while self.slots[at] != 0 {
                    at = (at + 1) & (slots - 1);
                }
                self.slots[at] = slot;
            }
        }
        true
    }

    /// Folds in rows for as long as `allow` grants memory, and returns those that are left.
    pub fn absorb<'a, 'k>(
        &mut self,
        layout: &Layout,
        mut rows: &'a [Row<'k>],
        words: &[u64],
        allow: &impl Fn(usize) -> bool,
    ) -> &'a [Row<'k>] {
        self.fetch_slots(rows);
        let mut places = [0; AT_ONCE];
        while !rows.is_empty() {
            let (now, later) = rows.split_at(rows.len().min(AT_ONCE));
            if !self.reserve(now.len(), now.iter().map(|row| layout.words(row)).sum(), allow) {
                break;
            }
            for (row, place) in now.iter().zip(&mut places) {
                *place = self.guess(layout, row);
            }
            self.fetch_slots(later);
            for (row, place) in now.iter().zip(&mut places) {
                if *place == 0 || !self.holds(layout, *place, row) {
                    *place = self.find_or_add(layout, row);
                }
            }
            for (lane, at) in &layout.lanes {
                let pairs = places.iter().zip(now).map(|(to, row)| (to + at, row.at as usize + at));
                lane.fold(&mut self.entries, words, pairs);
            }
            rows = later;
        }
        rows
    }

    #[inline(always)]
    fn fetch_slots(&self, rows: &[Row<'_>]) {
        let mask = self.slots.len().wrapping_sub(1);
        rows.iter().take(AT_ONCE).for_each(|row| prefetch(&self.slots, row.hash as usize & mask));
    }

    /// The place of the first entry with the row's hash, or zero. That entry starts to load.
    #[inline(always)]
    fn guess(&self, layout: &Layout, row: &Row<'_>) -> usize {
        let (mut at, mask) = (row.hash as usize, self.slots.len() - 1);
        while self.slots[at & mask] != 0 && (self.slots[at & mask] >> 32) as u32 != row.hash {
            at += 1;
        }
        let place = self.slots[at & mask] as u32 as usize;
        let (first, words) = (place.saturating_sub(1), layout.words(row));
        prefetch(&self.entries, first);
        if words > 8 {
            prefetch(&self.entries, first + 8);
        }
        prefetch(&self.entries, first + words - 1);
        place
    }

    #[inline(always)]
    fn holds(&self, layout: &Layout, place: usize, row: &Row<'_>) -> bool {
        self.entries[place - 1] == row.header()
            && starts_with(bytemuck::cast_slice(&self.entries[place + layout.width..]), row.bytes())
    }

    /// The place of the row's group.
    #[inline(never)]
    fn find_or_add(&mut self, layout: &Layout, row: &Row<'_>) -> usize {
        let mask = self.slots.len() - 1;
        let mut at = row.hash as usize & mask;
        while let slot @ 1.. = self.slots[at] {
            let place = slot as u32 as usize;
            if (slot >> 32) as u32 == row.hash && self.holds(layout, place, row) {
                return place;
            }
            at = (at + 1) & mask;
        }
        let place = self.entries.len() + 1;
        self.slots[at] = u64::from(row.hash) << 32 | place as u64;
        layout.push(&mut self.entries, row);
        self.groups += 1;
        place
    }
}

/// As the method of slices, but without a call for the lengths that most keys have.
#[inline(always)]
fn starts_with(stored: &[u8], key: &[u8]) -> bool {
    #[inline(always)]
    fn ends<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        (a.first_chunk::<N>() == b.first_chunk()) & (a.last_chunk::<N>() == b.last_chunk())
    }
    let stored = &stored[..key.len()];
    match key.len() {
        8..=16 => ends::<8>(stored, key),
        17..=32 => ends::<16>(stored, key),
        33..=64 => ends::<32>(stored, key),
        4..=7 => ends::<4>(stored, key),
        _ => stored == key,
    }
}

/// Starts to load a word into the cache. It need not exist.
#[inline(always)]
fn prefetch(words: &[u64], at: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it faults on no address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(words.as_ptr().wrapping_add(at).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::hint::black_box(words.get(at).copied());
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// Keys that differ in any one byte, or only in length, stay apart even where all hashes collide.
    #[test]
    fn groups_go_by_whole_keys() {
        let mut keys = vec![None];
        for length in 0..70 {
            keys.push(Some(vec![0; length]));
            let one_at = |at| Some((0..length).map(|byte| u8::from(byte == at)).collect());
            keys.extend((0..length).map(one_at));
        }
        let (layout, mut table) = (Layout::new(&[Lane::Count(0)]), Table::default());
        let rows = keys.iter().chain(&keys).map(|key| Row { key: key.as_deref(), hash: 0, at: 0 });
        assert!(table.absorb(&layout, &rows.collect::<Vec<_>>(), &[1], &|_| true).is_empty());
        let count = |row: Row<'_>| (row.key.map(Vec::from), table.entries[row.at as usize]);
        let counts: BTreeMap<_, _> = layout.rows(&table.entries, 0).map(count).collect();
        assert!(counts == keys.into_iter().map(|key| (key, 2)).collect());
    }
}

//! The groups of one fold, divided by ranges of their keys' hashes.
//!
//! A shard that runs out of memory moves to disk, and all its later rows follow it. It is folded
//! last. If it still does not fit, fewer are folded at a time, and in the end it is halved.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hasher};
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use futures::TryStreamExt;
use parking_lot::Mutex;

use super::Fold;
use super::keys::{Encoded, Keys};
use super::lanes::Words;
use super::packed::{Packed, unpack};
use super::table::{Layout, Row, Table};
use crate::sql::BATCH_ROWS;
use crate::sql::spill::{Extent, Spill, lost_records};
use crate::{Error, ErrorKind, Result};

const MOST_SHARDS: usize = 256;

/// A shard is halved until it has this many of the 2^32 hashes.
const FEWEST_HASHES: u64 = 1 << 20;

/// What a group is taken to need, before any is seen.
const GROUP_BYTES: usize = 64;

/// The most that is set aside for groups which have yet to come.
const FORESEEN_BYTES: usize = 64 << 20;

/// A worker gathers about this many rows for each shard before it takes their locks, unless their
/// keys hold this much memory sooner. A batch of results ends there too.
const SHARD_ROWS: usize = 64;
const HELD_BYTES: usize = 4 << 20;

/// Rows go to disk in pieces of this size, which the memory limit does not count.
const PIECE_BYTES: usize = 64 << 10;

pub(super) struct Shards {
    keys: Keys,
    key_columns: usize,
    gives_keys: bool,
    layout: Layout,
    schema: SchemaRef,
    hasher: foldhash::fast::RandomState,
    shards: Vec<Mutex<Shard>>,
    memory: MemoryReservation,
    spill: Spill,
}

#[derive(Default)]
struct Shard {
    hashes: Range<u64>,
    table: Table,
    /// Once it has this, the table stays empty.
    spilled: Option<Spilled>,
}

#[derive(Clone, Default)]
struct Spilled {
    pieces: Vec<Extent>,
    /// Rows on their way to disk.
    waiting: Packed,
}

/// Shards that have all their rows, for any number of streams to take groups from.
pub(super) struct Filled {
    shards: Arc<Shards>,
    left: Mutex<Left>,
}

struct Left {
    shards: VecDeque<Shard>,
    /// How many streams will come back for another.
    takers: usize,
}

impl Shards {
    /// For about `rows` rows of `input`, from so many workers.
    pub fn new(
        fold: &Fold,
        input: &Schema,
        (rows, workers): (usize, usize),
        task: &TaskContext,
    ) -> Result<Self> {
        let types = input.fields()[..fold.keys].iter().map(|field| field.data_type().clone());
        let limit = match task.memory_pool().memory_limit() {
            MemoryLimit::Finite(limit) => limit.max(1),
            _ => usize::MAX,
        };
        // So many that workers seldom meet, and that each can fold a spilled one at the same time.
        let count = workers * (rows.saturating_mul(4 * GROUP_BYTES) / limit).clamp(8, MOST_SHARDS);
        let count = if rows <= BATCH_ROWS { 1 } else { count.next_power_of_two().min(MOST_SHARDS) };
        let foreseen = (rows + rows / 32).min(FORESEEN_BYTES.min(limit / 8) / GROUP_BYTES) / count;
        let (hashes, consumer) = ((1 << 32) / count as u64, MemoryConsumer::new("groups"));
        let shard = |index| Shard {
            hashes: index * hashes..(index + 1) * hashes,
            table: Table::foreseeing(foreseen, foreseen * GROUP_BYTES),
            spilled: None,
        };
        Ok(Self {
            keys: Keys::new(types.collect())?,
            key_columns: fold.keys,
            gives_keys: fold.gives_keys,
            layout: Layout::new(&fold.lanes),
            schema: fold.schema.inner().clone(),
            hasher: Default::default(),
            shards: (0..count as u64).map(shard).map(Mutex::new).collect(),
            memory: consumer.with_can_spill(true).register(task.memory_pool()),
            spill: Spill::default(),
        })
    }

    pub async fn feed(self: Arc<Self>, mut input: SendableRecordBatchStream) -> Result<()> {
        let (mut keys, mut words, width) = (Vec::new(), Vec::new(), self.layout.width);
        let (mut used, mut held) = (0, 0);
        while let Some(batch) = input.try_next().await? {
            let start = used;
            used += batch.num_rows() * width;
            words.resize(words.len().max(used), 0);
            for (lane, column) in &self.layout.lanes {
                let rows = &mut words[start..used];
                lane.encode(&batch, Words { rows, width, column: *column })?;
            }
            let columns = &batch.columns()[..self.key_columns];
            keys.push(self.keys.encode(columns)?);
            held += columns.iter().map(|column| column.get_buffer_memory_size()).sum::<usize>();
            if used >= self.shards.len() * SHARD_ROWS * width || held >= HELD_BYTES {
                self.distribute(&keys, &words[..used])?;
                keys.clear();
                (used, held) = (0, 0);
            }
        }
        self.distribute(&keys, &words[..used])
    }

    #[inline(always)]
    fn row<'a>(&self, key: Option<&'a [u8]>, index: usize) -> Row<'a> {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(key.unwrap_or_default());
        Row { key, hash: hasher.finish() as u32, at: (index * self.layout.width) as u32 }
    }

    fn distribute(&self, keys: &[Encoded], words: &[u64]) -> Result<()> {
        let (width, count) = (self.layout.width, self.shards.len());

        // Hashing and dealing in one loop would make each row's stores wait for the hash before.
        let mut rows = Vec::with_capacity(words.len() / width);
        keys.iter().for_each(|keys| keys.extend(&mut rows, |key, index| self.row(key, index)));
        let room = 2 * rows.len() / count;
        let mut dealt: Vec<_> = (0..count).map(|_| Vec::with_capacity(room)).collect();
        for row in rows {
            dealt[((u64::from(row.hash) * count as u64) >> 32) as usize].push(row);
        }
        let mut busy = Vec::new();
        for (shard, rows) in self.shards.iter().zip(&dealt).filter(|(_, rows)| !rows.is_empty()) {
            match shard.try_lock() {
                Some(mut shard) => self.add(&mut shard, rows, words)?,
                None => busy.push((shard, rows)),
            }
        }
        busy.into_iter().try_for_each(|(shard, rows)| self.add(&mut shard.lock(), rows, words))
    }

    fn add(&self, shard: &mut Shard, rows: &[Row<'_>], words: &[u64]) -> Result<()> {
        if let Some(spilled) = &mut shard.spilled {
            return self.pack(spilled, rows.iter().copied(), words);
        }
        let left = self.absorb(&mut shard.table, rows, words);
        if left.is_empty() {
            return Ok(());
        }
        let (table, spilled) =
            (std::mem::take(&mut shard.table), shard.spilled.insert(Spilled::default()));
        self.pack(spilled, self.layout.rows(&table.entries, 0), &table.entries)?;
        self.release(table);
        self.pack(spilled, left.iter().copied(), words)
    }

    fn pack<'a>(
        &self,
        to: &mut Spilled,
        rows: impl Iterator<Item = Row<'a>>,
        words: &[u64],
    ) -> Result<()> {
        for row in rows {
            to.waiting.push(row.key, &words[row.at as usize..][..self.layout.width]);
            if to.waiting.len() >= PIECE_BYTES {
                to.pieces.push(to.waiting.flush(|piece| self.spill.write(piece))?);
            }
        }
        Ok(())
    }

    fn release(&self, table: Table) {
        self.memory.shrink(table.bytes());
    }

    fn absorb<'a, 'k>(
        &self,
        table: &mut Table,
        rows: &'a [Row<'k>],
        words: &[u64],
    ) -> &'a [Row<'k>] {
        table.absorb(&self.layout, rows, words, &|bytes| self.memory.try_grow(bytes).is_ok())
    }

    /// Folds the spilled rows that have these hashes into a table, and says whether they fitted.
    fn load(&self, spilled: &Spilled, hashes: &Range<u64>, table: &mut Table) -> Result<bool> {
        let (mut piece, mut words) = (Vec::new(), Vec::new());
        let mut absorb = |piece: &[u8]| {
            let keys = unpack(piece, self.layout.width, &mut words).ok_or_else(lost_records)?;
            let rows = keys.into_iter().enumerate().map(|(index, key)| self.row(key, index));
            let mut rows: Vec<_> = rows.collect();
            rows.retain(|row| hashes.contains(&row.hash.into()));
            Ok(self.absorb(table, &rows, &words).is_empty())
        };
        for &extent in &spilled.pieces {
            piece.resize(extent.bytes, 0);
            self.spill.read(extent, &mut piece)?;
            if !absorb(&piece)? {
                return Ok(false);
            }
        }
        spilled.waiting.clone().flush(absorb)
    }

    /// The results of some groups from the word `from` on, which moves past them.
    fn batch(&self, entries: &[u64], from: &mut usize) -> Result<RecordBatch> {
        let mut rows = Vec::with_capacity(BATCH_ROWS);
        let end = *from + HELD_BYTES / 8;
        for row in self.layout.rows(entries, *from).take(BATCH_ROWS) {
            *from += self.layout.words(&row);
            rows.push(row);
            if *from >= end {
                break;
            }
        }
        let keys = rows.iter().map(|row| row.key);
        let mut columns = if self.gives_keys { self.keys.columns(keys)? } else { Vec::new() };
        for (lane, at) in &self.layout.lanes {
            let states = rows.iter().map(|row| &entries[row.at as usize + at..]);
            columns.push(lane.finish(states, self.schema.field(columns.len()).data_type())?);
        }
        Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
    }
}

impl Filled {
    /// Shards in memory will go first, and make room for the others.
    pub fn new(shards: Arc<Shards>) -> Self {
        let mut left: Vec<_> =
            shards.shards.iter().map(|shard| std::mem::take(&mut *shard.lock())).collect();
        left.sort_by_key(|shard| shard.spilled.is_some());
        Self { shards, left: Mutex::new(Left { shards: left.into(), takers: 0 }) }
    }

    /// The groups of the shards that no other caller takes.
    pub fn drain(self: Arc<Self>) -> impl Iterator<Item = Result<RecordBatch>> {
        self.left.lock().takers += 1;
        let (mut table, mut from) = (Table::default(), 0);
        let mut next = move || {
            while from == table.entries.len() {
                from = 0;
                let Some(next) = self.take(std::mem::take(&mut table))? else { return Ok(None) };
                table = next;
            }
            self.shards.batch(&table.entries, &mut from).map(Some)
        };
        std::iter::from_fn(move || next().transpose()).fuse()
    }

    /// The table of the next shard. One that was spilled gets the room of `used`, since shards are
    /// of much the same size.
    fn take(&self, mut used: Table) -> Result<Option<Table>> {
        loop {
            let mut left = self.left.lock();
            let next = left.shards.pop_front();
            let Some(Shard { hashes, spilled: Some(spilled), .. }) = next else {
                self.shards.release(used);
                left.takers -= usize::from(next.is_none());
                return Ok(next.map(|shard| shard.table));
            };
            let alone = left.takers == 1;
            drop(left);
            used.clear();
            if self.shards.load(&spilled, &hashes, &mut used)? {
                return Ok(Some(used));
            }
            self.shards.release(std::mem::take(&mut used));

            let mut left = self.left.lock();
            let shared = left.takers > 1;
            let mut put_back = |hashes| {
                let spilled = Some(spilled.clone());
                left.shards.push_front(Shard { hashes, spilled, table: Table::default() });
            };
            if shared {
                // The others hold the memory, so they get the shard as well.
                put_back(hashes);
                left.takers -= 1;
                return Ok(None);
            } else if !alone {
                // They have gone since, and given it back.
                put_back(hashes);
            } else if hashes.end - hashes.start > FEWEST_HASHES {
                let middle = hashes.start.midpoint(hashes.end);
                put_back(hashes.start..middle);
                put_back(middle..hashes.end);
            } else {
                let cause = "the statement has too many groups for the memory limit, even with spilling; raise --memory";
                return Err(Error::new(ErrorKind::Exhausted, cause));
            }
        }
    }
}

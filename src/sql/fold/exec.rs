//! The operator: every input partition feeds the shards, then every output partition drains them.

use std::fmt;
use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::{DataFusionError, Result as DfResult};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
    execute_stream_partitioned,
};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::Fold;
use super::keys::Keys;
use super::lanes::Words;
use super::table::{Layout, Table};
use crate::sql::BATCH_ROWS;
use crate::sql::spill::{Extent, Spill};
use crate::{Error, ErrorKind, Result};

/// The groups of one shard have to fit in memory together.
const SHARDS: usize = 128;

/// A worker hands its rows to a shard once they fill this many words, so that all its buffers stay
/// in the cache.
const BUFFER_WORDS: usize = 192;

/// The least room for rows that wait in a shard, which the memory limit does not count.
const WAITING_WORDS: usize = 4096;

/// The most room for a shard's first rows. An input that fits is folded only at the end, one shard
/// at a time, so that no table ever grows or leaves the cache.
const FIRST_WORDS: usize = 48 << 10;

pub(super) struct FoldExec {
    fold: Fold,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    filled: Arc<OnceCell<Result<Arc<Shards>>>>,
}

struct Shards {
    keys: Keys,
    key_columns: usize,
    gives_keys: bool,
    layout: Layout,
    schema: SchemaRef,
    hasher: foldhash::fast::RandomState,
    shards: Vec<Mutex<Shard>>,
    /// About how many rows each shard will get, or zero where memory is short.
    shard_rows: usize,
    memory: MemoryReservation,
    spill: Spill,
}

#[derive(Default)]
struct Shard {
    table: Table,
    /// Rows that are not folded in yet, and how much of their room is counted.
    waiting: Vec<u64>,
    waiting_bytes: usize,
    /// Once there is one of these, all further rows follow it.
    spilled: Vec<Extent>,
}

impl Shards {
    async fn fill(
        fold: &Fold,
        input: Arc<dyn ExecutionPlan>,
        task: Arc<TaskContext>,
    ) -> Result<Arc<Self>> {
        let types = input.schema().fields()[..fold.keys]
            .iter()
            .map(|field| field.data_type().clone())
            .collect();
        let rows = scanned_records(&*input);
        let count = if rows <= BATCH_ROWS { 1 } else { SHARDS };
        let memory =
            MemoryConsumer::new("groups").with_can_spill(true).register(task.memory_pool());
        // Rows that wait must leave room for the tables that they become.
        let roomy = memory.try_grow(3 * 8 * FIRST_WORDS * count).is_ok();
        memory.free();
        let shards = Arc::new(Self {
            keys: Keys::new(types)?,
            key_columns: fold.keys,
            gives_keys: fold.gives_keys,
            layout: Layout::new(&fold.lanes),
            schema: fold.schema.inner().clone(),
            hasher: Default::default(),
            shards: (0..count).map(|_| Mutex::default()).collect(),
            shard_rows: if roomy { rows / count } else { 0 },
            memory,
            spill: Spill::default(),
        });
        let workers = execute_stream_partitioned(input, task)?.into_iter().map(|input| {
            let worker = SpawnedTask::spawn(shards.clone().feed(input));
            async move { worker.await? }
        });
        try_join_all(workers).await?;
        Ok(shards)
    }

    async fn feed(self: Arc<Self>, mut input: SendableRecordBatchStream) -> Result<()> {
        let mut buffers = vec![Vec::new(); self.shards.len()];
        let mut lanes = Vec::new();
        while let Some(batch) = input.try_next().await? {
            self.distribute(&batch, &mut lanes, &mut buffers)?;
            for (shard, buffer) in
                buffers.iter_mut().enumerate().filter(|(_, buffer)| buffer.len() >= BUFFER_WORDS)
            {
                self.flush(shard, buffer)?;
                buffer.clear();
            }
        }
        let mut left = buffers.iter().enumerate().filter(|(_, buffer)| !buffer.is_empty());
        left.try_for_each(|(shard, buffer)| self.flush(shard, buffer))
    }

    fn distribute(
        &self,
        batch: &RecordBatch,
        lanes: &mut Vec<u64>,
        buffers: &mut [Vec<u64>],
    ) -> Result<()> {
        let width = self.layout.key_at - 1;
        lanes.resize(batch.num_rows() * width, 0);
        for (lane, words) in &self.layout.lanes {
            lane.encode(batch, Words { rows: lanes, width, column: words.start - 1 })?;
        }
        let (mut rows, mask) = (lanes.chunks_exact(width), buffers.len() - 1);
        self.keys.each(&batch.columns()[..self.key_columns], |key| {
            let mut hasher = self.hasher.build_hasher();
            hasher.write(key.unwrap_or_default());
            let hash = hasher.finish();
            let buffer = &mut buffers[(hash >> 32) as usize & mask];
            self.layout.push(buffer, hash as u32, rows.next().unwrap_or_default(), key);
        })
    }

    fn grow(&self, bytes: usize) -> bool {
        self.memory.try_grow(bytes).is_ok()
    }

    fn release(&self, bytes: usize) {
        self.memory.shrink(bytes);
    }

    fn flush(&self, shard: usize, words: &[u64]) -> Result<()> {
        let shard = &mut *self.shards[shard].lock();
        if shard.waiting.len() + words.len() > shard.waiting.capacity() {
            self.settle(shard)?;
            let all = self.shard_rows.saturating_mul(self.layout.words(words[0])) / 8 * 9;
            let first = if shard.spilled.is_empty() { all.min(FIRST_WORDS) } else { 0 };
            let (wanted, had) = (shard.table.appetite().max(first), shard.waiting.capacity());
            if wanted > had + had / 4 && self.grow(8 * wanted) {
                self.release(std::mem::replace(&mut shard.waiting_bytes, 8 * wanted));
                shard.waiting = Vec::with_capacity(wanted);
            }
            shard.waiting.reserve_exact(words.len().max(WAITING_WORDS));
        }
        shard.waiting.extend_from_slice(words);
        Ok(())
    }

    /// Folds in the rows that wait. If memory runs out, the shard moves to disk.
    fn settle(&self, shard: &mut Shard) -> Result<()> {
        let mut left = &shard.waiting[..];
        if shard.spilled.is_empty() {
            left = shard.table.absorb(&self.layout, left, |bytes| self.grow(bytes));
        }
        if !left.is_empty() {
            let table = std::mem::take(&mut shard.table);
            for words in [&table.entries, left].into_iter().filter(|words| !words.is_empty()) {
                shard.spilled.push(self.spill.write(bytemuck::cast_slice(words))?);
            }
            self.release(table.bytes() + std::mem::take(&mut shard.waiting_bytes));
            shard.waiting.clear();
            shard.waiting.shrink_to(WAITING_WORDS);
        }
        shard.waiting.clear();
        Ok(())
    }

    /// Takes a shard that has groups. Those in memory go first, and make room for the others.
    fn take(&self) -> Option<(usize, Shard)> {
        let first = |wanted: fn(&Shard) -> bool| {
            self.shards
                .iter()
                .map(Mutex::lock)
                .enumerate()
                .find(|(_, shard)| wanted(shard))
                .map(|(index, mut shard)| (index, std::mem::take(&mut *shard)))
        };
        first(|shard| shard.spilled.is_empty() && !shard.waiting.is_empty())
            .or_else(|| first(|shard| !shard.spilled.is_empty()))
    }

    fn finish(&self, (index, mut shard): (usize, Shard)) -> Result<Vec<RecordBatch>> {
        let in_memory = shard.spilled.is_empty();
        self.settle(&mut shard)?;
        if in_memory && !shard.spilled.is_empty() {
            // It has only now run out of memory, which the others have yet to give back.
            *self.shards[index].lock() = shard;
            return Ok(Vec::new());
        }
        let Shard { mut table, waiting: mut words, waiting_bytes, spilled } = shard;
        for extent in spilled {
            words.resize(extent.bytes / 8, 0);
            self.spill.read(extent, bytemuck::cast_slice_mut(&mut words))?;
            if !table.absorb(&self.layout, &words, |bytes| self.grow(bytes)).is_empty() {
                let cause = "the statement has too many groups for the memory limit, even with spilling; raise --memory";
                return Err(Error::new(ErrorKind::Exhausted, cause));
            }
        }
        let entries: Vec<_> = self.layout.entries(&table.entries).collect();
        let batches = entries.chunks(BATCH_ROWS).map(|entries| {
            let keys = entries.iter().map(|entry| self.layout.key(entry));
            let mut columns = if self.gives_keys { self.keys.columns(keys)? } else { Vec::new() };
            for (lane, words) in &self.layout.lanes {
                let states = entries.iter().map(|entry| &entry[words.clone()]);
                columns.push(lane.finish(states, self.schema.field(columns.len()).data_type())?);
            }
            Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
        });
        let batches = batches.collect();
        self.release(table.bytes() + waiting_bytes);
        batches
    }
}

fn scanned_records(input: &dyn ExecutionPlan) -> usize {
    match input.downcast_ref::<crate::sql::scan::ScanExec>() {
        Some(scan) => scan.records(),
        None => input.children().into_iter().map(|child| scanned_records(&**child)).sum(),
    }
}

impl FoldExec {
    pub fn new(fold: Fold, input: Arc<dyn ExecutionPlan>, partitions: usize) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(fold.schema.inner().clone()),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Self { fold, input, properties: Arc::new(properties), filled: Arc::default() }
    }
}

impl fmt::Debug for FoldExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for FoldExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FoldExec: keys={}, aggregates={}", self.fold.keys, self.fold.lanes.len())
    }
}

impl ExecutionPlan for FoldExec {
    fn name(&self) -> &str {
        "FoldExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> DfResult<TreeNodeRecursion>,
    ) -> DfResult<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        let partitions = self.properties.partitioning.partition_count();
        Ok(Arc::new(Self::new(self.fold.clone(), children.swap_remove(0), partitions)))
    }

    fn execute(&self, _: usize, task: Arc<TaskContext>) -> DfResult<SendableRecordBatchStream> {
        let (fold, input, filled) = (self.fold.clone(), self.input.clone(), self.filled.clone());
        let drain = async move {
            let shards = filled.get_or_init(|| Shards::fill(&fold, input, task)).await.clone()?;
            let finished = std::iter::from_fn(move || Some(shards.finish(shards.take()?)));
            Ok::<_, Error>(
                stream::iter(finished)
                    .map_ok(|batches| stream::iter(batches).map(Ok::<_, Error>))
                    .try_flatten(),
            )
        };
        let batches = stream::once(drain).try_flatten().then(|batch| async {
            tokio::task::yield_now().await;
            batch.map_err(DataFusionError::from)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

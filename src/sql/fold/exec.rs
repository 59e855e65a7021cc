//! The operator: every input partition feeds the shards, then every output partition drains them.

use std::fmt;
use std::hash::BuildHasher;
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
use super::table::{Layout, Table};
use crate::sql::BATCH_ROWS;
use crate::sql::spill::{Extent, Spill};
use crate::{Error, ErrorKind, Result};

/// The groups of one shard have to fit in memory together.
const SHARDS: usize = 128;

/// A worker folds its rows for a shard once they fill this many words.
const BUFFER_WORDS: usize = 2048;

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
    hasher: foldhash::quality::RandomState,
    shards: Vec<Mutex<Shard>>,
    memory: MemoryReservation,
    spill: Spill,
}

#[derive(Default)]
struct Shard {
    table: Table,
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
        let small = input_is_small(&*input);
        let shards = Arc::new(Self {
            keys: Keys::new(types)?,
            key_columns: fold.keys,
            gives_keys: fold.gives_keys,
            layout: Layout::new(&fold.lanes),
            schema: fold.schema.inner().clone(),
            hasher: Default::default(),
            shards: (0..if small { 1 } else { SHARDS }).map(|_| Mutex::default()).collect(),
            memory: MemoryConsumer::new("groups").with_can_spill(true).register(task.memory_pool()),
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
        buffers.iter().enumerate().try_for_each(|(shard, buffer)| self.flush(shard, buffer))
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
            lane.encode(
                batch,
                lanes.chunks_exact_mut(width).map(|row| &mut row[words.start - 1..]),
            )?;
        }
        let (mut rows, mask) = (lanes.chunks_exact(width), buffers.len() - 1);
        self.keys.each(&batch.columns()[..self.key_columns], |key| {
            let hash = self.hasher.hash_one(key.unwrap_or_default());
            let buffer = &mut buffers[(hash >> 32) as usize & mask];
            self.layout.push(buffer, hash as u32, rows.next().unwrap_or_default(), key);
        })
    }

    /// Folds entries into a table, unless that would take more memory than there is.
    fn absorb(&self, table: &mut Table, words: &[u64]) -> bool {
        let rows = words.len() / self.layout.key_at;
        let fits = table.reserve(rows, words.len(), |bytes| self.memory.try_grow(bytes).is_ok());
        if fits {
            table.absorb(&self.layout, words);
        }
        fits
    }

    fn flush(&self, shard: usize, words: &[u64]) -> Result<()> {
        let shard = &mut *self.shards[shard].lock();
        if words.is_empty() || shard.spilled.is_empty() && self.absorb(&mut shard.table, words) {
            return Ok(());
        }
        let table = std::mem::take(&mut shard.table);
        for words in [&table.entries, words].into_iter().filter(|words| !words.is_empty()) {
            shard.spilled.push(self.spill.write(bytemuck::cast_slice(words))?);
        }
        self.release(&table);
        Ok(())
    }

    fn release(&self, table: &Table) {
        self.memory.shrink(table.bytes().min(self.memory.size()));
    }

    /// Takes a shard that has groups. Those in memory go first, and make room for the others.
    fn take(&self) -> Option<Shard> {
        let first = |wanted: fn(&Shard) -> bool| {
            self.shards
                .iter()
                .map(Mutex::lock)
                .find(|shard| wanted(shard))
                .map(|mut shard| std::mem::take(&mut *shard))
        };
        first(|shard| !shard.table.entries.is_empty())
            .or_else(|| first(|shard| !shard.spilled.is_empty()))
    }

    fn finish(&self, Shard { mut table, spilled }: Shard) -> Result<Vec<RecordBatch>> {
        let mut words = Vec::new();
        for extent in spilled {
            words.resize(extent.bytes / 8, 0);
            self.spill.read(extent, bytemuck::cast_slice_mut(&mut words))?;
            if !self.absorb(&mut table, &words) {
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
        self.release(&table);
        batches
    }
}

/// Whether the input is not worth many shards.
fn input_is_small(input: &dyn ExecutionPlan) -> bool {
    match input.downcast_ref::<crate::sql::scan::ScanExec>() {
        Some(scan) => scan.records() <= BATCH_ROWS,
        None => input.children().into_iter().all(|child| input_is_small(&**child)),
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

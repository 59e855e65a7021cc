//! A merge on a cluster, whose result never passes through the submitter.
//!
//! The result's rows are dealt to their runs and shuffled, together with one row that describes
//! each *slice* of neighbouring runs. An executor rebuilds a slice's runs as the submitter would,
//! and uploads those that it changed, since later statements and the rewrite may run elsewhere.
//! No HEAD ever names these uploads.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, AsArray, LargeBinaryBuilder, RecordBatch, UInt64Array, UInt64Builder,
};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::buckets::{Buckets, Dealer};
use super::survivors::Directory;
use super::{Edit, Edits, Job, Mode};
use crate::log::segment::Column;
use crate::log::{Destination, SettingValue, Snapshot, Store, Topic, TopicConfig};
use crate::policy::Program;
use crate::policy::select::Merge;
use crate::policy::statement::Kind;
use crate::sql::Engine;
use crate::sql::cluster::{Cluster, Host, MOST_TASKS, Output, Work, answer, wire};
use crate::sql::view::{Part, Run, Runs, View};
use crate::{Error, Result};

/// The most runs in a slice.
const SLICE_RUNS: usize = 16;

/// What an executor needs to plan the same program, and where it uploads.
#[derive(Serialize, Deserialize)]
pub(in crate::policy) struct Recipe {
    config: TopicConfig,
    settings: BTreeMap<String, SettingValue>,
    destination: Destination,
}

/// Turns a merge's result into rows of [`dealt`].
#[derive(Serialize, Deserialize)]
struct Deal {
    bounds: Vec<(i64, i64)>,
    implicit_offsets: bool,
    slice_runs: usize,
}

#[derive(Serialize, Deserialize)]
struct Rebuild {
    recipe: Arc<Recipe>,
    now: i64,
    statement: usize,
    end: i64,
    forgets: bool,
    bounds: Vec<(i64, i64)>,
    #[serde(with = "wire::schema")]
    result: SchemaRef,
}

#[derive(Serialize, Deserialize)]
struct Slice {
    /// The index of its first run.
    first: usize,
    runs: Runs,
}

/// What became of a slice.
#[derive(Serialize, Deserialize)]
struct Rebuilt {
    /// For each run, with whether the next of `slice.runs` takes its place.
    edits: Vec<(Edit, bool)>,
    slice: Slice,
}

impl Program {
    /// Lets the executors of its cluster, if it has one, upload what they merge for this snapshot.
    pub fn upload_merges(&mut self, topic: &Topic, snapshot: &Snapshot) {
        let settings = topic.settings();
        let value = |(name, _): (&str, _)| Some((name.into(), settings.get(name)?));
        let recipe = || Recipe {
            config: topic.config().clone(),
            settings: settings.iter().filter_map(value).collect(),
            destination: Destination::replacing(snapshot, settings, snapshot.bytes()),
        };
        self.recipe = self.engine.cluster().map(|_| Arc::new(recipe()));
    }
}

impl Host {
    pub(crate) fn with_merges(self) -> Self {
        self.with::<Deal>().with::<Rebuild>()
    }
}

/// Rows of the result and the index of their run or, where that is NULL, a [`Slice`].
fn dealt() -> SchemaRef {
    Arc::new(Schema::new(vec![
        Field::new("slice", DataType::UInt64, false),
        Field::new("run", DataType::UInt64, true),
        Field::new("bytes", DataType::LargeBinary, false),
    ]))
}

#[derive(Default)]
struct Dealt(UInt64Builder, UInt64Builder, LargeBinaryBuilder);

impl Dealt {
    fn push(&mut self, slice: usize, run: Option<usize>, bytes: &[u8]) {
        self.0.append_value(slice as u64);
        self.1.append_option(run.map(|run| run as u64));
        self.2.append_value(bytes);
    }

    fn finish(mut self) -> Result<RecordBatch> {
        let (slices, runs, bytes) = (self.0.finish(), self.1.finish(), self.2.finish());
        Ok(RecordBatch::try_new(dealt(), vec![Arc::new(slices), Arc::new(runs), Arc::new(bytes)])?)
    }
}

impl Job {
    pub(super) async fn merge_on(
        &self,
        (cluster, recipe): (&Cluster, &Arc<Recipe>),
        plan: &LogicalPlan,
        shape: &Merge,
        runs: Vec<(usize, Run)>,
        forgets: bool,
    ) -> Result<Edits> {
        let result = self.engine.distributed(cluster, plan, &self.sources()).await?;
        let tasks = result.output_partitioning().partition_count().max(runs.len() / SLICE_RUNS);
        let slice_runs = runs.len().div_ceil(tasks).min(SLICE_RUNS);
        let mut slices = Dealt::default();
        for (index, runs) in runs.chunks(slice_runs).enumerate() {
            let (first, runs) = (index * slice_runs, Runs::of(runs.iter().map(|(_, run)| run))?);
            slices.push(index, None, &wire::encode(&Slice { first, runs })?);
        }
        let rebuild = Rebuild {
            recipe: recipe.clone(),
            now: self.engine.now(),
            statement: self.statement.number,
            end: self.end,
            forgets,
            bounds: Directory::bounds(&runs),
            result: result.schema(),
        };
        let implicit_offsets = shape.implicit_offsets;
        let deal = Deal { bounds: Directory::bounds(&runs), implicit_offsets, slice_runs };
        let rows = UnionExec::try_new(vec![
            cluster.work(&deal, result, Some(dealt()))?,
            MemorySourceConfig::try_new_exec(&[vec![slices.finish()?]], dealt(), None)?,
        ])?;
        let by_slice = Partitioning::Hash(vec![col("slice", &dealt())?], tasks.min(MOST_TASKS));
        let plan =
            cluster.work(&rebuild, Arc::new(RepartitionExec::try_new(rows, by_slice)?), None)?;

        let mut answers = cluster.answers::<Rebuilt>(plan).await?;
        answers.sort_by_key(|rebuilt| rebuilt.slice.first);
        let mut all = Vec::new();
        for Rebuilt { edits, slice } in answers {
            if slice.first != all.len() {
                return Err(incomplete());
            }
            let mut new = slice.runs.open(self.store.objects()).await?.into_iter();
            for (edit, replaced) in edits {
                let run = replaced.then(|| new.next().ok_or_else(incomplete)).transpose()?;
                all.push(Edit { run, ..edit });
            }
        }
        if all.len() != runs.len() {
            return Err(incomplete());
        }
        Ok(runs.into_iter().zip(all).map(|((part, run), edit)| (part, run, edit)).collect())
    }
}

fn incomplete() -> Error {
    Error::corrupt("the cluster did not rebuild each row group once; nothing was changed")
}

impl Work for Deal {
    const NAME: &'static str = "deal a merge's rows";

    fn run(self, _: Store, result: SendableRecordBatchStream) -> Result<Output> {
        let dealer =
            Dealer::new(&result.schema(), self.implicit_offsets, Directory::of(&self.bounds))?;
        let batches = result.map(move |batch| {
            let mut rows = Dealt::default();
            dealer.deal(batch?, |run, bytes| {
                rows.push(run / self.slice_runs, Some(run), bytes);
                Ok(())
            })?;
            rows.finish()
        });
        Ok(batches.boxed())
    }
}

impl Work for Rebuild {
    const NAME: &'static str = "rebuild merged row groups";

    fn run(self, store: Store, mut rows: SendableRecordBatchStream) -> Result<Output> {
        let Self { recipe, now, statement, end, forgets, bounds, result } = self;
        let setting = |name: &str| recipe.settings.get(name).cloned();
        let program = Program::on(Engine::new(&store, now)?, &store, &recipe.config, &setting)?;
        let statement = program.statements.iter().find(|found| found.number == statement);
        let Some((statement, Kind::Merge(shape))) = statement.map(|found| (found, &found.kind))
        else {
            return Err(Error::sql("an executor planned the policy otherwise"));
        };
        let job = program.job(statement, View::default(), (end, end), Mode::Pass);
        let buckets = Buckets::new(&result, shape, Directory::of(&bounds), program.engine.shelf())?;
        let all = async move {
            let mut slices = Vec::new();
            while let Some(batch) = rows.try_next().await? {
                let runs: &UInt64Array = batch.column(1).as_primitive::<UInt64Type>();
                for (row, bytes) in batch.column(2).as_binary::<i64>().iter().flatten().enumerate()
                {
                    match runs.is_valid(row) {
                        true => buckets.add(runs.value(row) as usize, bytes)?,
                        false => slices.push(wire::decode(bytes)?),
                    }
                }
            }
            let mut rebuilt = Vec::new();
            for slice in slices {
                rebuilt.push(answer(&job.rebuild_slice(slice, &buckets, forgets, &recipe).await?));
            }
            Ok::<_, Error>(stream::iter(rebuilt))
        };
        Ok(stream::once(all).try_flatten().boxed())
    }
}

impl Job {
    async fn rebuild_slice(
        &self,
        Slice { first, runs }: Slice,
        buckets: &Buckets,
        forgets: bool,
        recipe: &Recipe,
    ) -> Result<Rebuilt> {
        let (objects, mut writer) = (self.store.objects(), recipe.destination.writer(&self.store));
        // `None` stands for the next of the row groups that are uploaded.
        let (mut edits, mut new) = (Vec::new(), Vec::new());
        for (index, run) in runs.open(objects).await?.iter().enumerate() {
            let mut edit =
                self.rebuild(run, buckets.take(first + index)?, buckets, forgets).await?;
            let replaced = edit.run.is_some();
            match edit.run.take() {
                Some(run) if run.is_stored() || run.records() == 0 => new.push(Some(run)),
                Some(run) => {
                    writer.write_group(run.read(&Column::ALL, &run.live).await?).await?;
                    new.push(None);
                }
                None => {}
            }
            edits.push((edit, replaced));
        }
        let parts = writer.finish().await?.iter().map(|new| Part::stored(objects, new)).collect();
        let uploaded = View { parts, ..View::default() }.runs(|_| true).await?;
        let mut uploaded = uploaded.into_iter().map(|(_, run)| run);
        let new: Vec<_> =
            new.into_iter().filter_map(|run| run.or_else(|| uploaded.next())).collect();
        Ok(Rebuilt { edits, slice: Slice { first, runs: Runs::of(&new)? } })
    }
}

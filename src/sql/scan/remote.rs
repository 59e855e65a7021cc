//! A scan on a cluster. The submitter prunes, and shares the remaining runs out among tasks in
//! their order. Each task is an ordinary scan of its share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::ExecutionPlan;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::reading::Reading;
use super::{ScanExec, Source};
use crate::Result;
use crate::log::Store;
use crate::sql::Engine;
use crate::sql::avro;
use crate::sql::body::{Body, Read};
use crate::sql::cluster::wire::{Bits, Blob};
use crate::sql::cluster::{Cluster, Codec, Output, Work, answer, items};
use crate::sql::messages::TableColumn;
use crate::sql::view::{Part, Runs, View};

#[derive(Serialize, Deserialize)]
pub(in crate::sql) struct Scan {
    projection: Vec<TableColumn>,
    filters: Vec<Blob>,
    limit: Option<usize>,
    sets_aside: bool,
    source: String,
    avro: BTreeMap<String, String>,
    reads: Vec<Read>,
    parses: bool,
    required: BTreeSet<Vec<String>>,
    survey: bool,
    /// Whether to answer with what was [`Found`], in place of the rows.
    reports: bool,
}

/// A task's share of one partition.
#[derive(Serialize, Deserialize)]
struct Share {
    partition: i32,
    next_offset: i64,
    cleaned: Vec<(i64, i64)>,
    runs: Runs,
}

/// What one task noticed.
#[derive(Serialize, Deserialize)]
struct Found {
    misfits: Vec<((i32, i64), Bits)>,
    decoded: BTreeSet<(i32, i64)>,
    first_misfit: Option<(i32, i64, String)>,
    unknown: BTreeSet<String>,
}

impl ScanExec {
    /// The same scan, with the same number of partitions, as work for executors.
    pub(in crate::sql) async fn on(&self, cluster: &Cluster) -> Result<Arc<dyn ExecutionPlan>> {
        cluster.work(&self.work(false)?, self.tasks().await?, Some(self.schema()))
    }

    /// Tells the source which values do not fit. Only rows come out of a stage, so this is a job of
    /// its own, which decodes the values once more.
    pub(in crate::sql) async fn survey(&self, cluster: &Cluster) -> Result<()> {
        if !self.reading.may_notice() {
            return Ok(());
        }
        let plan = cluster.work(&self.work(true)?, self.tasks().await?, None)?;
        for found in cluster.answers::<Found>(plan).await? {
            let noticed = &mut *self.reading.source.noticed.lock();
            for (run, rows) in found.misfits {
                noticed.add_misfits(run, rows.into_rows()?, found.first_misfit.clone());
            }
            noticed.decoded.extend(found.decoded);
            noticed.add_unknown(found.unknown);
        }
        Ok(())
    }

    fn work(&self, reports: bool) -> Result<Scan> {
        let Reading { source, body, projection, .. } = &*self.reading;
        Ok(Scan {
            projection: projection.clone(),
            filters: self.reading.conditions().map(Codec::encode_expr).collect::<Result<_>>()?,
            limit: self.limit,
            sets_aside: source.sets_aside,
            source: body.source.clone(),
            avro: body.avro.as_ref().map(|codec| codec.stored().clone()).unwrap_or_default(),
            reads: body.reads.clone(),
            parses: body.parses,
            required: body.required.clone(),
            survey: body.survey,
            reports,
        })
    }

    async fn tasks(&self) -> Result<Arc<dyn ExecutionPlan>> {
        let mut runs = Vec::new();
        for (index, view) in self.reading.source.views.iter().enumerate() {
            let may_pass = |stats: &_| self.reading.may_pass(index, stats);
            let all = view.runs(|part| part.records > 0 && may_pass(&part.stats)).await?;
            runs.extend(
                all.into_iter().filter(|(_, run)| may_pass(&run.stats)).map(|(_, run)| (view, run)),
            );
        }
        let count = self.properties.partitioning.partition_count();
        let mut tasks: Vec<Vec<Share>> = (0..count).map(|_| Vec::new()).collect();
        for (task, runs) in tasks.iter_mut().zip(runs.chunks(runs.len().div_ceil(count).max(1))) {
            for runs in runs.chunk_by(|a, b| a.0.partition == b.0.partition) {
                let View { partition, next_offset, ref cleaned, .. } = *runs[0].0;
                let runs = Runs::of(runs.iter().map(|(_, run)| run))?;
                task.push(Share { partition, next_offset, cleaned: cleaned.clone(), runs });
            }
        }
        Cluster::tasks(&tasks)
    }
}

impl Scan {
    async fn start(&self, store: &Store, shares: Vec<Share>) -> Result<Output> {
        let mut views = Vec::new();
        for Share { partition, next_offset, cleaned, runs } in shares {
            let parts = vec![Part::loose(runs.open(store.objects()).await?)];
            views.push(View { partition, parts, next_offset, cleaned, cursors: Vec::new() });
        }
        let source =
            Source { sets_aside: self.sets_aside, ..Source::new(store, &self.source, views) };
        let body = Body {
            source: self.source.clone(),
            schema: Default::default(),
            avro: avro::Codec::new(&self.avro)?.map(Arc::new),
            reads: self.reads.clone(),
            parses: self.parses,
            required: self.required.clone(),
            survey: self.survey,
        };
        // The conditions have their instant built in.
        let (engine, source) = (Engine::new(store, 0)?, Arc::new(source));
        let filters = self.filters.iter().map(|filter| Codec::decode_expr(filter, &engine.task()));
        let (filters, projection) = (filters.collect::<Result<Vec<_>>>()?, self.projection.clone());
        let reading =
            Reading::new(engine.state(), source.clone(), Arc::new(body), projection, &filters)?;
        let mut batches = ScanExec::new(reading, 1, self.limit).execute(0, engine.task())?;
        if !self.reports {
            return Ok(batches.err_into().boxed());
        }
        let mut wanted = self.limit.unwrap_or(usize::MAX);
        while wanted > 0
            && let Some(batch) = batches.try_next().await?
        {
            wanted = wanted.saturating_sub(batch.num_rows());
        }
        let noticed = std::mem::take(&mut *source.noticed.lock());
        let found = Found {
            misfits: noticed.misfits.iter().map(|(run, rows)| (*run, Bits::new(rows))).collect(),
            decoded: noticed.decoded,
            first_misfit: noticed.first_misfit,
            unknown: noticed.unknown,
        };
        Ok(stream::iter([answer(&found)]).boxed())
    }
}

impl Work for Scan {
    const NAME: &'static str = "scan";

    fn run(self, store: Store, tasks: SendableRecordBatchStream) -> Result<Output> {
        let all = async move {
            let shares = items::<Vec<Share>>(tasks).try_concat().await?;
            self.start(&store, shares).await
        };
        Ok(stream::once(all).try_flatten().boxed())
    }
}

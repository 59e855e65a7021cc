//! Writes the parts of a view that differ from their segments.
//!
//! Survivors are read by row selection, so a page without one is neither fetched nor decompressed,
//! and a row group that lost nothing is copied still compressed.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::common::runtime::SpawnedTask;
use futures::{StreamExt, TryStreamExt};

use crate::Result;
use crate::log::segment::{Column, Segment, record_schema};
use crate::log::{Destination, Pass, Store};
use crate::sql::Source;
use crate::sql::view::{Part, Run, View, unshared};

/// Few enough that their pages are still in the processor's cache when they are copied out.
const BATCH_ROWS: usize = 512;

/// The runs of neighbouring parts that are rewritten, each with the index of its part. They can
/// share new segments, none of which may span a segment that stays.
pub(super) type Stretch = Vec<(usize, Run)>;

pub(super) async fn stretches(view: &View) -> Result<Vec<Stretch>> {
    let runs = view.runs(|part| part.edited && part.segment().is_some()).await?;
    let stretches = runs.chunk_by(|a, b| view.parts[a.0..b.0].iter().all(|between| between.edited));
    Ok(stretches.map(<[_]>::to_vec).collect())
}

/// The live records of a run, which hold on to no page that they came from.
async fn survivors(run: Run) -> Result<Vec<RecordBatch>> {
    run.fetch(&Column::ALL, &run.live, BATCH_ROWS).await?.map(|batch| unshared(&batch?)).collect()
}

pub(super) async fn write(
    store: &Store,
    destination: &Destination,
    stretches: Vec<Stretch>,
) -> Result<Vec<Segment>> {
    let read = |(starts, run): (bool, Run)| async move {
        let batches = match run.intact() {
            Some(_) => Vec::new(),
            None => SpawnedTask::spawn(survivors(run.clone())).await??,
        };
        Ok::<_, crate::Error>((starts, run, batches))
    };
    let runs = stretches.into_iter().flat_map(|stretch| stretch.into_iter().enumerate());
    let reads: Vec<_> = runs.map(|(index, (_, run))| read((index == 0, run))).collect();
    let mut reads = futures::stream::iter(reads).buffered(Source::read_ahead(store) + 1);
    let mut writer = destination.writer(store);
    while let Some((starts, run, batches)) = reads.try_next().await? {
        if starts {
            writer.cut().await?;
        }
        if let Some((reader, group)) = run.intact() {
            writer.copy(reader, group).await?;
        }
        for batch in batches {
            writer.write(batch).await?;
        }
    }
    writer.finish().await
}

/// The segments that the view replaces, sorted by path, those that take their place, and its inserts.
pub(super) async fn changes(view: &View, written: Vec<Segment>) -> Result<Pass> {
    let mut inserts = Vec::new();
    for (_, run) in view.runs(|part| part.segment().is_none()).await? {
        inserts.push(run.read(&Column::ALL, &run.live).await?);
    }
    let replaced = view.parts.iter().filter(|part| part.edited).filter_map(Part::segment);
    let mut replaced: Vec<_> = replaced.map(|segment| segment.path.clone()).collect();
    replaced.sort();
    let inserts = Some(concat_batches(&record_schema(), &inserts)?);
    Ok(Pass { replaced, written, inserts, ..Pass::default() })
}

//! Writes the parts of a view that differ from their segments.
//!
//! Survivors are read by row selection, so a page without one is neither fetched nor decompressed,
//! and a row group that lost nothing is copied still compressed.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::common::runtime::SpawnedTask;
use futures::{StreamExt, TryStreamExt};

use crate::Result;
use crate::log::segment::{Column, record_schema};
use crate::log::{Pass, Snapshot, Topic};
use crate::sql::Source;
use crate::sql::view::{Part, Run, View, unshared};

/// Few enough that their pages are still in the processor's cache when they are copied out.
const BATCH_ROWS: usize = 512;

/// The live records of a run, which hold on to no page that they came from.
async fn survivors(run: Run) -> Result<Vec<RecordBatch>> {
    run.fetch(&Column::ALL, &run.live, BATCH_ROWS).await?.map(|batch| unshared(&batch?)).collect()
}

impl Topic {
    /// The segments that the view replaces, sorted by path, those that take their place, and its inserts.
    pub(super) async fn rewrite(&self, snapshot: &Snapshot, view: &View) -> Result<Pass> {
        let is_rewritten = |part: &Part| part.edited && part.segment().is_some();
        let read = |(part, run): (usize, Run)| async move {
            let batches = match run.intact() {
                Some(_) => Vec::new(),
                None => SpawnedTask::spawn(survivors(run.clone())).await??,
            };
            Ok::<_, crate::Error>((part, run, batches))
        };
        let reads: Vec<_> = view.runs(is_rewritten).await?.into_iter().map(read).collect();
        let mut reads = futures::stream::iter(reads).buffered(Source::read_ahead(self.store()) + 1);
        let (mut writer, mut previous) = (self.segment_writer(snapshot), 0);
        while let Some((part, run, batches)) = reads.try_next().await? {
            // Neighbours share a new segment, but none may span one that stays.
            if view.parts[previous..part].iter().any(|between| !between.edited) {
                writer.cut().await?;
            }
            previous = part;
            if let Some((reader, group)) = run.intact() {
                writer.copy(reader, group).await?;
            }
            for batch in batches {
                writer.write(batch).await?;
            }
        }
        let mut inserts = Vec::new();
        for (_, run) in view.runs(|part| part.segment().is_none()).await? {
            inserts.push(run.read(&Column::ALL, &run.live).await?);
        }
        let replaced = view.parts.iter().filter(|part| part.edited).filter_map(Part::segment);
        let mut replaced: Vec<_> = replaced.map(|segment| segment.path.clone()).collect();
        replaced.sort();
        let (written, inserts) =
            (writer.finish().await?, Some(concat_batches(&record_schema(), &inserts)?));
        Ok(Pass { replaced, written, inserts, ..Pass::default() })
    }
}

//! Writes the parts of a view that differ from their segments.
//!
//! Survivors are read by row selection, so a page without one is neither fetched nor decompressed,
//! and a row group that lost nothing is copied still compressed.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use futures::{StreamExt, TryStreamExt};

use crate::Result;
use crate::log::segment::{Column, Segment, record_schema};
use crate::log::{Destination, Pass, Store, ahead};
use crate::sql::view::{Batches, Part, Run, View};
use crate::sql::{BATCH_ROWS, Source};

/// The runs of neighbouring parts that are rewritten, each with the index of its part. They can
/// share new segments, none of which may span a segment that stays.
pub(super) type Stretch = Vec<(usize, Run)>;

pub(super) async fn stretches(view: &View) -> Result<Vec<Stretch>> {
    let runs = view.runs(|part| part.edited && part.segment().is_some()).await?;
    let stretches = runs.chunk_by(|a, b| view.parts[a.0..b.0].iter().all(|between| between.edited));
    Ok(stretches.map(<[_]>::to_vec).collect())
}

/// A run on its way to the writer.
struct Piece<T> {
    starts_stretch: bool,
    run: Run,
    /// Its live records, unless it can be copied.
    records: Option<T>,
}

async fn fetch(starts_stretch: bool, run: Run) -> Result<Piece<Batches>> {
    let records = match run.intact() {
        Some(_) => None,
        None => Some(run.fetch(&Column::ALL, &run.live, BATCH_ROWS).await?),
    };
    Ok(Piece { starts_stretch, run, records })
}

async fn decode(fetched: Result<Piece<Batches>>) -> Result<Piece<Vec<RecordBatch>>> {
    let Piece { starts_stretch, run, records } = fetched?;
    Ok(Piece { starts_stretch, run, records: records.map(Iterator::collect).transpose()? })
}

pub(super) async fn write(
    store: &Store,
    destination: &Destination,
    stretches: Vec<Stretch>,
) -> Result<Vec<Segment>> {
    // A pass often changes a single row group, which the cores then share.
    let edited = stretches.iter().flatten().filter(|(_, run)| run.intact().is_none()).count();
    let pieces = |(_, run): &(usize, Run)| run.split(store.threads() / edited.max(1));
    let runs = stretches.iter().flat_map(|stretch| stretch.iter().flat_map(pieces).enumerate());
    let fetches: Vec<_> = runs.map(|(index, run)| fetch(index == 0, run)).collect();
    // Requests run far ahead. Decoding does not, since records take far more room than their pages.
    let fetched = ahead(Source::read_ahead(store), futures::stream::iter(fetches));
    let mut decoded = ahead(store.threads() + 1, fetched.map(decode)).boxed();
    let mut writer = destination.writer(store);
    while let Some(Piece { starts_stretch, run, records }) = decoded.try_next().await? {
        if starts_stretch {
            writer.cut().await?;
        }
        if let Some((reader, group)) = run.intact() {
            writer.copy(reader, group).await?;
        }
        for batch in records.into_iter().flatten() {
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

//! The set of offsets that a plan returns, as one bitmap for each run.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::array::AsArray;
use datafusion::arrow::buffer::{BooleanBuffer, Buffer};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use parking_lot::Mutex;

use crate::sql::view::Run;
use crate::{Error, Result};

/// Finds the run that an offset belongs to.
#[cfg_attr(feature = "cluster", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Directory {
    firsts: Vec<i64>,
    lasts: Vec<i64>,
}

impl Directory {
    pub fn new(runs: &[(usize, Run)]) -> Self {
        let (firsts, lasts) =
            runs.iter().map(|(_, run)| (run.stats.first_offset, run.stats.last_offset)).unzip();
        Self { firsts, lasts }
    }

    pub fn runs(&self) -> usize {
        self.firsts.len()
    }

    #[inline]
    pub fn find(&self, offset: i64) -> Result<usize> {
        let run = self.lasts.partition_point(|&last| last < offset);
        if self.firsts.get(run).is_some_and(|&first| first <= offset) {
            Ok(run)
        } else {
            Err(invented(offset))
        }
    }
}

#[cold]
pub(super) fn invented(offset: i64) -> Error {
    Error::sql(format!(
        "it returns offset {offset}, which none of the records that it read has; nothing was changed"
    ))
}

#[cold]
pub(super) fn duplicate(offset: i64) -> Error {
    Error::sql(format!(
        "it returns offset {offset} twice; nothing was changed. Give each row the offset of a record of its own"
    ))
}

/// The rows of a run that have these ascending offsets, each of which must be among `allowed`.
pub(super) async fn rows_at(
    run: &Run,
    offsets: &[i64],
    allowed: &BooleanBuffer,
) -> Result<BooleanBuffer> {
    let mut rows = datafusion::arrow::array::BooleanBufferBuilder::new(allowed.len());
    rows.append_n(allowed.len(), false);
    let all = if offsets.is_empty() { Vec::new().into() } else { run.offsets().await? };
    let mut row = 0;
    for (index, &offset) in offsets.iter().enumerate() {
        if index > 0 && offsets[index - 1] == offset {
            return Err(duplicate(offset));
        }
        row += all[row..].iter().take_while(|&&other| other < offset).count();
        if all.get(row) != Some(&offset) || !allowed.value(row) {
            return Err(invented(offset));
        }
        rows.set_bit(row, true);
    }
    Ok(rows.finish())
}

pub(super) struct OffsetSet {
    directory: Directory,
    runs: Vec<Marks>,
}

enum Marks {
    /// A bit for each offset from the run's first to its last.
    Bits(Vec<AtomicU64>),
    /// For a run with such gaps that the bits would take more room.
    List(Mutex<Vec<i64>>),
}

impl OffsetSet {
    pub fn new(runs: &[(usize, Run)]) -> Self {
        let marks = runs.iter().map(|(_, run)| {
            match run.stats.last_offset.abs_diff(run.stats.first_offset) / 64 {
                words if words <= run.stats.records => {
                    Marks::Bits((0..=words).map(|_| AtomicU64::new(0)).collect())
                }
                _ => Marks::List(Mutex::default()),
            }
        });
        Self { directory: Directory::new(runs), runs: marks.collect() }
    }

    /// Adds the first column of each batch. A NULL stands for a group of no records.
    pub async fn fill(self: Arc<Self>, mut batches: SendableRecordBatchStream) -> Result<()> {
        while let Some(batch) = batches.try_next().await? {
            for offset in batch.column(0).as_primitive::<Int64Type>().iter().flatten() {
                let run = self.directory.find(offset)?;
                match &self.runs[run] {
                    Marks::Bits(words) => {
                        let at = (offset - self.directory.firsts[run]) as usize;
                        let bit = 1 << (at % 64);
                        if words[at / 64].fetch_or(bit, Relaxed) & bit != 0 {
                            return Err(duplicate(offset));
                        }
                    }
                    Marks::List(list) => list.lock().push(offset),
                }
            }
        }
        Ok(())
    }

    /// The rows of the `index`th run that are in the set. All must be among `allowed`.
    pub async fn rows(
        &self,
        index: usize,
        run: &Run,
        allowed: &BooleanBuffer,
    ) -> Result<BooleanBuffer> {
        let offsets = match &self.runs[index] {
            Marks::Bits(words) => {
                let span = (run.stats.last_offset - run.stats.first_offset) as usize + 1;
                let words: Vec<_> = words.iter().map(|word| word.load(Relaxed).to_le()).collect();
                let bits = BooleanBuffer::new(Buffer::from_vec(words), 0, span);
                if run.stats.is_dense() && (&bits & &!allowed).count_set_bits() == 0 {
                    return Ok(bits);
                }
                bits.set_indices().map(|at| run.stats.first_offset + at as i64).collect()
            }
            Marks::List(list) => {
                let mut offsets = std::mem::take(&mut *list.lock());
                offsets.sort_unstable();
                offsets
            }
        };
        rows_at(run, &offsets, allowed).await
    }
}

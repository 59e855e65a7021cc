//! Writes records as segments. Row groups are encoded side by side and uploaded in order.

use std::collections::VecDeque;

use bytes::Bytes;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use object_store::path::Path;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::KeyValue;
use xxhash_rust::xxh3::xxh3_64;

use super::group::{Encoded, FileWriter, Piece, file_writer, unwritable};
use super::values::LEAST_PAGE_BYTES;
use super::{
    Chunk, Column, GroupIndex, INDEX_KEY, MAGIC, Segment, SegmentReader, Stats, block_checksums,
    record_schema,
};
use crate::store::{Objects, Upload};
use crate::{Error, Result};

/// A row group is the unit of parallel work, so these two bound a worker's memory.
const GROUP_ROWS: usize = 128 * 1024;
const GROUP_BYTES: usize = 16 * 1024 * 1024;

/// A prepared piece is at most this share of a row group. A group can end only between two, and so
/// may be that much over its bytes.
const PIECES: usize = 8;

/// Keeps the footer small where records compress to almost nothing.
const SEGMENT_GROUPS: usize = 256;

/// Gives the next segment's name and target size, from the size of those before it.
type Next = Box<dyn FnMut(u64) -> (Path, u64) + Send>;

enum Group {
    Encoded(Box<Encoded>),
    Copied(Chunk),
}

impl Group {
    /// About its size in the file.
    fn bytes(&self) -> usize {
        match self {
            Self::Encoded(encoded) => encoded.bytes(),
            Self::Copied(chunk) => chunk.bytes.0.iter().map(|(_, bytes)| bytes.len()).sum(),
        }
    }
}

/// The segment that is being uploaded.
struct Open {
    path: Path,
    target_bytes: u64,
    upload: Upload,
    file: FileWriter,
    index: Vec<GroupIndex>,
}

/// Records on which [`SegmentWriter::preparer`] has done what it can.
pub(crate) enum Prepared {
    Pieces(Vec<Piece>),
    Untouched(RecordBatch),
}

pub(crate) struct SegmentWriter {
    objects: Objects,
    next: Next,
    group_bytes: usize,
    written: u64,
    threads: usize,
    buffer: Vec<Piece>,
    buffered_rows: usize,
    buffered_bytes: usize,
    last_offset: Option<i64>,
    encoding: VecDeque<SpawnedTask<Result<Group>>>,
    open: Option<Open>,
    /// The last segments become durable while the next is encoded.
    finishing: VecDeque<SpawnedTask<Result<()>>>,
    segments: Vec<Segment>,
}

impl SegmentWriter {
    /// A writer that starts a new segment whenever one reaches its target, which is at most `most`.
    pub fn new(objects: Objects, next: Next, most: u64, threads: usize) -> Self {
        Self {
            objects,
            next,
            group_bytes: most.clamp(1, GROUP_BYTES as u64) as usize,
            written: 0,
            threads,
            buffer: Vec::new(),
            buffered_rows: 0,
            buffered_bytes: 0,
            last_offset: None,
            encoding: VecDeque::new(),
            open: None,
            finishing: VecDeque::new(),
            segments: Vec::new(),
        }
    }

    /// Adds records that have [`record_schema`].
    pub async fn write(&mut self, mut batch: RecordBatch) -> Result<()> {
        check(&batch)?;
        while batch.num_rows() > 0 {
            let (rows, bytes) = (self.buffered_rows, self.buffered_bytes);
            self.push(Piece::take(&mut batch, GROUP_ROWS - rows, self.group_bytes - bytes)).await?;
        }
        Ok(())
    }

    /// Does most of the work of [`Self::write`], in any task, and leaves the rest to [`Self::add`].
    ///
    /// Whoever has just decoded records has them in the cache, and need keep only their pages.
    pub fn preparer(&self) -> impl Fn(RecordBatch) -> Result<Prepared> + Copy + use<> {
        let (rows, bytes) = (GROUP_ROWS / PIECES, self.group_bytes / PIECES);
        move |mut batch| {
            if bytes < LEAST_PAGE_BYTES {
                return Ok(Prepared::Untouched(batch));
            }
            check(&batch)?;
            let next = || (batch.num_rows() > 0).then(|| Piece::take(&mut batch, rows, bytes));
            std::iter::from_fn(next)
                .map(Piece::compressed)
                .collect::<Result<_>>()
                .map(Prepared::Pieces)
        }
    }

    pub async fn add(&mut self, records: Prepared) -> Result<()> {
        match records {
            Prepared::Untouched(batch) => self.write(batch).await?,
            Prepared::Pieces(pieces) => {
                for piece in pieces {
                    self.push(piece).await?;
                }
            }
        }
        Ok(())
    }

    async fn push(&mut self, piece: Piece) -> Result<()> {
        self.advance(piece.offsets())?;
        if self.buffered_rows + piece.stats.rows() > GROUP_ROWS {
            self.end_group().await?;
        }
        self.buffered_rows += piece.stats.rows();
        self.buffered_bytes += piece.bytes;
        self.buffer.push(piece);
        if self.buffered_rows >= GROUP_ROWS || self.buffered_bytes >= self.group_bytes {
            self.end_group().await?;
        }
        Ok(())
    }

    /// Adds records as exactly one row group, whatever its size.
    #[cfg(feature = "cluster")]
    pub async fn write_group(&mut self, mut batch: RecordBatch) -> Result<()> {
        self.end_group().await?;
        self.push(Piece::take(&mut batch, usize::MAX, usize::MAX)).await?;
        self.end_group().await
    }

    /// Adds a row group of another segment. One of a useful size is copied without decoding.
    pub async fn copy(&mut self, reader: &SegmentReader, group: usize) -> Result<()> {
        let stats = reader.groups()[group];
        let bytes = reader.plain_bytes(group) as usize;
        let small = stats.rows() < GROUP_ROWS / 4 && bytes < GROUP_BYTES / 4;
        if small || stats.rows() > 1 && bytes > 2 * GROUP_BYTES {
            return self.write(reader.read(group, &Column::ALL, None).await?).await;
        }
        self.advance(&[stats.first_offset])?;
        self.last_offset = Some(stats.last_offset);
        self.end_group().await?;
        let reader = reader.clone();
        self.enqueue(async move { Ok(Group::Copied(reader.fetch_whole(group).await?)) }).await
    }

    /// Encodes what is buffered, and hands it to the upload.
    pub async fn flush(&mut self) -> Result<()> {
        self.end_group().await?;
        self.drain(0).await
    }

    /// Ends the current segment, so that what follows can lie beyond other segments.
    pub async fn cut(&mut self) -> Result<()> {
        self.flush().await?;
        self.close().await
    }

    /// The segments that were written, all of them durable.
    pub async fn finish(mut self) -> Result<Vec<Segment>> {
        self.cut().await?;
        self.settle(0).await?;
        Ok(self.segments)
    }

    fn advance(&mut self, offsets: &[i64]) -> Result<()> {
        for &offset in offsets {
            if let Some(last) = self.last_offset.replace(offset).filter(|&last| last >= offset) {
                return Err(Error::invalid(format!("offset {offset} comes after offset {last}")));
            }
        }
        Ok(())
    }

    async fn end_group(&mut self) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let pieces = std::mem::take(&mut self.buffer);
        (self.buffered_rows, self.buffered_bytes) = (0, 0);
        let encode = || Ok(Group::Encoded(Box::new(Encoded::new(pieces).map_err(unwritable)?)));
        self.enqueue(async move { encode() }).await
    }

    async fn enqueue(
        &mut self,
        group: impl Future<Output = Result<Group>> + Send + 'static,
    ) -> Result<()> {
        self.encoding.push_back(SpawnedTask::spawn(group));
        self.drain(self.threads).await
    }

    /// Uploads finished row groups until at most `leave` are under way.
    async fn drain(&mut self, leave: usize) -> Result<()> {
        while self.encoding.len() > leave
            && let Some(task) = self.encoding.pop_front()
        {
            let group = task.await??;
            let open = match &mut self.open {
                Some(open) => open,
                none => {
                    let (path, target_bytes) = (self.next)(self.written);
                    let upload = self.objects.upload(&path);
                    let file = file_writer().map_err(unwritable)?;
                    none.insert(Open { path, target_bytes, upload, file, index: Vec::new() })
                }
            };
            let bytes = open.append(group).map_err(unwritable)?;
            open.upload.write(bytes).await?;
            if open.file.bytes_written() as u64 >= open.target_bytes
                || open.index.len() == SEGMENT_GROUPS
            {
                self.close().await?;
            }
        }
        Ok(())
    }

    async fn close(&mut self) -> Result<()> {
        let Some(Open { path, mut upload, mut file, index, .. }) = self.open.take() else {
            return Ok(());
        };
        let body_bytes = file.bytes_written() as u64;
        self.written += body_bytes;
        let text = serde_json::to_string(&index).map_err(Error::invalid)?;
        file.append_key_value_metadata(KeyValue::new(INDEX_KEY.into(), text));
        let footer = Bytes::from(file.into_inner().map_err(unwritable)?);
        self.segments.push(Segment {
            path: path.to_string(),
            bytes: body_bytes + footer.len() as u64,
            footer_bytes: footer.len() as u64,
            checksum: xxh3_64(&footer),
            stats: index.iter().map(|group| group.stats).fold(Stats::default(), Stats::then),
        });
        upload.write(footer).await?;
        self.finishing.push_back(SpawnedTask::spawn(upload.finish()));
        self.settle(self.threads + 1).await
    }

    /// Waits until at most `leave` segments are not yet durable.
    async fn settle(&mut self, leave: usize) -> Result<()> {
        while self.finishing.len() > leave
            && let Some(task) = self.finishing.pop_front()
        {
            task.await??;
        }
        Ok(())
    }
}

impl Open {
    /// Adds a row group to the file, and returns the bytes that the file has gained.
    fn append(&mut self, group: Group) -> ParquetResult<Bytes> {
        self.file.inner_mut().reserve(group.bytes() + MAGIC.len());
        let mut writer = self.file.next_row_group()?;
        let stats = match group {
            Group::Encoded(encoded) => encoded.append_to(&mut writer)?,
            Group::Copied(chunk) => chunk.append_to(&mut writer)?,
        };
        let metadata = writer.close()?;
        self.file.flush()?;
        let bytes = std::mem::take(self.file.inner_mut());
        let start = self.file.bytes_written() - bytes.len();
        let checksums = metadata.columns().iter().map(|column| {
            let (at, length) = column.byte_range();
            block_checksums(&bytes[at as usize - start..][..length as usize]).collect()
        });
        self.index.push(GroupIndex { stats, checksums: checksums.collect() });
        Ok(bytes.into())
    }
}

fn check(batch: &RecordBatch) -> Result<()> {
    if batch.schema_ref().fields() != record_schema().fields() {
        return Err(Error::invalid(format!("not a batch of records: {}", batch.schema_ref())));
    }
    Ok(())
}

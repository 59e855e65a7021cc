//! Writes records as segments. Row groups are encoded side by side and uploaded in order.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use object_store::path::Path;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{KeyValue, SortingColumn};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Chunk, Column, GroupIndex, INDEX_KEY, MAGIC, Records, Segment, SegmentReader, Stats,
    block_checksums, record_bytes, record_schema, values,
};
use crate::store::{Objects, Upload};
use crate::{Error, ErrorKind, Result};

/// A row group is the unit of parallel work, so these two bound a worker's memory.
const GROUP_ROWS: usize = 128 * 1024;
const GROUP_BYTES: usize = 16 * 1024 * 1024;

const ZSTD_LEVEL: i32 = 1;

/// Keeps the footer small where records compress to almost nothing.
const SEGMENT_GROUPS: usize = 256;

type FileWriter = SerializedFileWriter<Vec<u8>>;

/// Gives the next segment's name and target size, from the size of those before it.
type Next = Box<dyn FnMut(u64) -> (Path, u64) + Send>;

enum Group {
    /// The values, and the other leaf columns.
    Encoded(Stats, Box<(Bytes, ColumnCloseResult)>, Vec<ArrowColumnChunk>),
    Copied(Chunk),
}

impl Group {
    /// About its size in the file.
    fn bytes(&self) -> usize {
        match self {
            Self::Encoded(_, values, others) => {
                values.0.len()
                    + others.iter().map(|c| c.close().bytes_written as usize).sum::<usize>()
            }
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

pub(crate) struct SegmentWriter {
    objects: Objects,
    next: Next,
    group_bytes: usize,
    written: u64,
    threads: usize,
    buffer: Vec<RecordBatch>,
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
        if batch.schema_ref().fields() != record_schema().fields() {
            return Err(Error::invalid(format!("not a batch of records: {}", batch.schema_ref())));
        }
        self.advance(Records::new(&batch).offsets)?;
        let group_bytes = self.group_bytes;
        while batch.num_rows() > 0 {
            let mut rows = 0;
            for bytes in record_bytes(&batch).take(GROUP_ROWS - self.buffered_rows) {
                rows += 1;
                self.buffered_bytes += bytes;
                if self.buffered_bytes >= group_bytes {
                    break;
                }
            }
            self.buffered_rows += rows;
            self.buffer.push(batch.slice(0, rows));
            batch = batch.slice(rows, batch.num_rows() - rows);
            if self.buffered_rows == GROUP_ROWS || self.buffered_bytes >= group_bytes {
                self.end_group().await?;
            }
        }
        Ok(())
    }

    /// Adds records as exactly one row group, whatever its size.
    #[cfg(feature = "cluster")]
    pub async fn write_group(&mut self, batch: RecordBatch) -> Result<()> {
        self.end_group().await?;
        self.advance(Records::new(&batch).offsets)?;
        self.buffer.push(batch);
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
        // A last large group would be encoded with every other core idle.
        if self.threads > 1 && self.buffered_bytes > GROUP_BYTES / 2 {
            let rest = self.buffer.split_off(self.buffer.len() / 2);
            self.end_group().await?;
            self.buffer = rest;
        }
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

    async fn settle(&mut self, leave: usize) -> Result<()> {
        while self.finishing.len() > leave
            && let Some(task) = self.finishing.pop_front()
        {
            task.await??;
        }
        Ok(())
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
        let batches = std::mem::take(&mut self.buffer);
        (self.buffered_rows, self.buffered_bytes) = (0, 0);
        self.enqueue(async move { encode(&batches).map_err(unwritable) }).await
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
}

impl Open {
    /// Adds a row group to the file, and returns the bytes that the file has gained.
    fn append(&mut self, group: Group) -> ParquetResult<Bytes> {
        self.file.inner_mut().reserve(group.bytes() + MAGIC.len());
        let mut writer = self.file.next_row_group()?;
        let stats = match group {
            Group::Encoded(stats, values, mut before) => {
                let after = before.split_off(Column::Value.leaves().start);
                before.into_iter().try_for_each(|c| c.append_to_row_group(&mut writer))?;
                writer.append_column(&values.0, values.1)?;
                after.into_iter().try_for_each(|c| c.append_to_row_group(&mut writer))?;
                stats
            }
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

fn encode(batches: &[RecordBatch]) -> ParquetResult<Group> {
    let schema = record_schema();
    let file = file_writer()?;
    let mut writers =
        ArrowRowGroupWriterFactory::new(&file, schema.clone()).create_column_writers(0)?;
    for batch in batches {
        for column in Column::ALL.into_iter().filter(|&column| column != Column::Value) {
            let index = column as usize;
            let leaves = compute_leaves(schema.field(index), batch.column(index))?;
            for (writer, leaf) in writers[column.leaves()].iter_mut().zip(leaves) {
                writer.write(&leaf)?;
            }
        }
    }
    let leaf = Column::Value.leaves().start;
    writers.remove(leaf);
    let others = writers.into_iter().map(|writer| writer.close()).collect::<Result<_, _>>()?;
    let arrays = batches.iter().map(|batch| Records::new(batch).values);
    let values =
        values::encode(file.schema_descr().column(leaf), ZstdLevel::try_new(ZSTD_LEVEL)?, arrays)?;
    let stats = batches.iter().map(Stats::of).fold(Stats::default(), Stats::then);
    Ok(Group::Encoded(stats, Box::new(values), others))
}

fn file_writer() -> ParquetResult<FileWriter> {
    let by_offset = SortingColumn { column_idx: 0, descending: false, nulls_first: false };
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(ZSTD_LEVEL)?))
        .set_sorting_columns(Some(vec![by_offset]))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_write_batch_size(128)
        .set_column_dictionary_enabled("key".into(), false);
    for column in [Column::Offset, Column::Timestamp, Column::AppendedAt] {
        properties = properties
            .set_column_dictionary_enabled(column.name().into(), false)
            .set_column_encoding(column.name().into(), Encoding::DELTA_BINARY_PACKED);
    }

    let schema = ArrowSchemaConverter::new().convert(&record_schema())?;
    SerializedFileWriter::new(Vec::new(), schema.root_schema_ptr(), Arc::new(properties.build()))
}

fn unwritable(error: ParquetError) -> Error {
    Error::new(ErrorKind::Io, format!("cannot encode a segment: {error}"))
}

//! Encodes a row group from pieces: stretches of records that can be prepared side by side.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::SortingColumn;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};

use super::values::{self, Values};
use super::{Column, Stats, record_bytes, record_schema};
use crate::{Error, ErrorKind, Result};

pub(super) type FileWriter = SerializedFileWriter<Vec<u8>>;

/// Consecutive records, which go into one row group.
pub(crate) struct Piece {
    pub(super) stats: Stats,
    /// Their size before compression.
    pub(super) bytes: usize,
    values: Values,
    /// The other columns, in order.
    others: Vec<ArrayRef>,
}

impl Piece {
    /// Takes records off the front of a batch, until they are so many or so large.
    pub(super) fn take(batch: &mut RecordBatch, most_rows: usize, enough_bytes: usize) -> Self {
        let (mut rows, mut bytes) = (0, 0);
        for record in record_bytes(batch).take(most_rows) {
            (rows, bytes) = (rows + 1, bytes + record);
            if bytes >= enough_bytes {
                break;
            }
        }
        let taken = batch.slice(0, rows);
        *batch = batch.slice(rows, batch.num_rows() - rows);
        let mut others = taken.columns().to_vec();
        let values = Values::Plain(others.remove(Column::Value as usize).as_binary_view().clone());
        Self { stats: Stats::of(&taken), bytes, values, others }
    }

    /// The same records, with their values compressed now if they are enough for a page.
    pub(super) fn compressed(self) -> Result<Self> {
        Ok(Self { values: self.values.compressed().map_err(unwritable)?, ..self })
    }

    pub(super) fn offsets(&self) -> &[i64] {
        self.others[Column::Offset as usize].as_primitive::<Int64Type>().values()
    }
}

/// A row group that is ready for a file.
pub(super) struct Encoded {
    stats: Stats,
    values: (Bytes, ColumnCloseResult),
    /// The other leaf columns.
    others: Vec<ArrowColumnChunk>,
}

impl Encoded {
    pub fn new(pieces: Vec<Piece>) -> ParquetResult<Self> {
        let (schema, file) = (record_schema(), file_writer()?);
        let mut writers =
            ArrowRowGroupWriterFactory::new(&file, schema.clone()).create_column_writers(0)?;
        for piece in &pieces {
            let columns = Column::ALL.into_iter().filter(|&column| column != Column::Value);
            for (column, array) in columns.zip(&piece.others) {
                let leaves = compute_leaves(schema.field(column as usize), array)?;
                for (writer, leaf) in writers[column.leaves()].iter_mut().zip(leaves) {
                    writer.write(&leaf)?;
                }
            }
        }
        let leaf = Column::Value.leaves().start;
        writers.remove(leaf);
        let others = writers.into_iter().map(|writer| writer.close()).collect::<Result<_, _>>()?;
        let stats = pieces.iter().map(|piece| piece.stats).fold(Stats::default(), Stats::then);
        let values = pieces.into_iter().map(|piece| piece.values);
        Ok(Self { stats, values: values::chunk(file.schema_descr().column(leaf), values)?, others })
    }

    /// Its size in the file.
    pub fn bytes(&self) -> usize {
        let others = self.others.iter().map(|chunk| chunk.close().bytes_written as usize);
        self.values.0.len() + others.sum::<usize>()
    }

    pub fn append_to(
        self,
        writer: &mut SerializedRowGroupWriter<'_, Vec<u8>>,
    ) -> ParquetResult<Stats> {
        let Self { stats, values: (bytes, closed), others: mut before } = self;
        let after = before.split_off(Column::Value.leaves().start);
        before.into_iter().try_for_each(|chunk| chunk.append_to_row_group(writer))?;
        writer.append_column(&bytes, closed)?;
        after.into_iter().try_for_each(|chunk| chunk.append_to_row_group(writer))?;
        Ok(stats)
    }
}

pub(super) fn file_writer() -> ParquetResult<FileWriter> {
    let by_offset = SortingColumn { column_idx: 0, descending: false, nulls_first: false };
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(values::level()?))
        .set_sorting_columns(Some(vec![by_offset]))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_column_dictionary_enabled("key".into(), false);
    for column in [Column::Offset, Column::Timestamp, Column::AppendedAt] {
        properties = properties
            .set_column_dictionary_enabled(column.name().into(), false)
            .set_column_encoding(column.name().into(), Encoding::DELTA_BINARY_PACKED);
    }

    let schema = ArrowSchemaConverter::new().convert(&record_schema())?;
    SerializedFileWriter::new(Vec::new(), schema.root_schema_ptr(), Arc::new(properties.build()))
}

pub(super) fn unwritable(error: ParquetError) -> Error {
    Error::new(ErrorKind::Io, format!("cannot encode a segment: {error}"))
}

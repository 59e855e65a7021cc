//! Decodes the bytes that a reader has fetched and checked.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use datafusion::arrow::array::{
    ArrayRef, BinaryViewArray, Int64Array, RecordBatch, RecordBatchOptions,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::SchemaRef;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder, RowSelection, RowSelectionPolicy,
};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::writer::SerializedRowGroupWriter;

use super::pages::ByteColumn;
use super::{Column, SegmentReader, Stats, no_headers, record_schema, timestamps};
use crate::Result;

/// The mean length of a stretch of selected or skipped rows, below which a mask is cheaper.
const MASK_BELOW_ROWS: usize = 128;

/// The checked bytes of some columns and rows of a row group, not yet decoded.
pub(crate) struct Chunk {
    pub(super) reader: SegmentReader,
    pub(super) group: usize,
    pub(super) columns: Vec<Column>,
    /// The columns that have to be decoded, in the file's order.
    pub(super) stored: Vec<Column>,
    pub(super) rows: Option<BooleanBuffer>,
    /// The keys of those rows, if they were known beforehand.
    pub(super) keys: Option<ArrayRef>,
    pub(super) bytes: Sparse,
}

impl Chunk {
    pub(super) fn schema(&self) -> Result<SchemaRef> {
        let indices: Vec<_> = self.columns.iter().map(|&column| column as usize).collect();
        Ok(Arc::new(record_schema().project(&indices)?))
    }

    /// Decodes the rows in order, in batches of `batch_rows`.
    pub fn decode(
        self,
        batch_rows: usize,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        let (schema, stats) = (self.schema()?, self.reader.groups()[self.group]);
        let (bytes, others): (Vec<_>, Vec<_>) =
            self.stored.iter().partition(|column| matches!(column, Column::Key | Column::Value));
        let damaged = |error| self.reader.damaged(error);
        let byte_columns = bytes.iter().map(|&column| self.byte_column(column).map_err(damaged));
        let mut byte_columns = byte_columns.collect::<Result<Vec<_>>>()?;
        let general = (!others.is_empty()).then(|| self.general(&others, batch_rows));
        let mut general = general.transpose().map_err(damaged)?;
        let Self { reader, columns, rows, keys, .. } = self;

        let selected: Option<Vec<u32>> = rows.map(|rows| rows.set_indices_u32().collect());
        let total = selected.as_ref().map_or(stats.rows(), Vec::len);
        let offset = move |row: usize| stats.first_offset + row as i64;
        let mut batch = move |range: Range<usize>| {
            let known = keys.iter().map(|keys| (Column::Key, keys.slice(range.start, range.len())));
            let mut decoded: Vec<_> = known.collect();
            for (column, pages) in bytes.iter().zip(&mut byte_columns) {
                decoded.push((*column, pages.take(range.len())?));
            }
            if let Some(general) = &mut general {
                let short = || ParquetError::General("a column has too few rows".into());
                let batch = general.next().ok_or_else(short)??;
                decoded.extend(others.iter().copied().zip(batch.columns().iter().cloned()));
            }
            let arrays = columns.iter().map(|column| -> ArrayRef {
                match (decoded.iter().find(|(stored, _)| stored == column), column, &selected) {
                    (Some((_, array)), ..) => array.clone(),
                    (_, Column::Offset, None) => Arc::new(Int64Array::from(Vec::from_iter(
                        offset(range.start)..offset(range.end),
                    ))),
                    (_, Column::Offset, Some(rows)) => Arc::new(Int64Array::from_iter_values(
                        rows[range.clone()].iter().map(|&row| offset(row as usize)),
                    )),
                    (_, Column::AppendedAt, _) => {
                        timestamps(vec![stats.min_appended_at; range.len()])
                    }
                    (_, Column::Headers, _) => no_headers(range.len()),
                    _ => Arc::new(BinaryViewArray::new_null(range.len())),
                }
            });
            let options = RecordBatchOptions::new().with_row_count(Some(range.len()));
            Ok(RecordBatch::try_new_with_options(schema.clone(), arrays.collect(), &options)?)
        };
        Ok((0..total).step_by(batch_rows).map(move |start| {
            batch(start..total.min(start + batch_rows))
                .map_err(|error: ParquetError| reader.damaged(error))
        }))
    }

    fn byte_column(&self, column: Column) -> ParquetResult<ByteColumn> {
        let (group, leaf) = (self.group, column.leaves().start);
        let pages = self.reader.page_locations(group, leaf);
        let metadata = self.reader.metadata().metadata().row_group(group).column(leaf);
        let rows = self.reader.groups()[group].rows();
        ByteColumn::new(self.bytes.clone(), metadata, (pages, rows), self.rows.clone())
    }

    /// Parquet's own reader, for the other columns.
    fn general(
        &self,
        columns: &[Column],
        batch_rows: usize,
    ) -> ParquetResult<ParquetRecordBatchReader> {
        let metadata = self.reader.metadata().clone();
        let roots = columns.iter().map(|&column| column as usize);
        let projection = ProjectionMask::roots(metadata.parquet_schema(), roots);
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(self.bytes.clone(), metadata)
                .with_row_groups(vec![self.group])
                .with_projection(projection)
                .with_batch_size(batch_rows);
        let Some(rows) = &self.rows else { return builder.build() };
        // Decoding all and masking beats skipping a few rows at a time, but needs every page.
        let mut leaves = columns.iter().flat_map(|column| column.leaves());
        let whole =
            |leaf| self.reader.wanted_pages(self.group, leaf, rows).all(|(_, wanted)| wanted);
        let policy = match leaves.all(whole) {
            true => RowSelectionPolicy::Auto { threshold: MASK_BELOW_ROWS },
            false => RowSelectionPolicy::Selectors,
        };
        let selection = RowSelection::from_boolean_buffer(rows.clone());
        builder.with_row_selection_policy(policy).with_row_selection(selection).build()
    }

    /// Copies a whole row group into another file, still compressed.
    pub(super) fn append_to(
        self,
        writer: &mut SerializedRowGroupWriter<'_, Vec<u8>>,
    ) -> ParquetResult<Stats> {
        let stats = self.reader.groups()[self.group];
        let columns = self.reader.metadata().metadata().row_group(self.group).columns();
        for (leaf, metadata) in columns.iter().enumerate() {
            let column = ColumnCloseResult {
                bytes_written: metadata.compressed_size() as u64,
                rows_written: stats.records,
                metadata: metadata.clone(),
                bloom_filter: None,
                column_index: None,
                offset_index: self.reader.pages(self.group, leaf).cloned(),
            };
            writer.append_column(&self.bytes, column)?;
        }
        Ok(stats)
    }
}

/// Parts of a file, each at its position, in order.
#[derive(Clone)]
pub(super) struct Sparse(pub Arc<[(u64, Bytes)]>);

impl Sparse {
    fn rest(&self, start: u64, at_least: usize) -> ParquetResult<Bytes> {
        let parts = &self.0[..self.0.partition_point(|(at, _)| *at <= start)];
        parts
            .last()
            .map(|(at, bytes)| ((start - at) as usize, bytes))
            .filter(|(skip, bytes)| skip + at_least <= bytes.len())
            .map(|(skip, bytes)| bytes.slice(skip..))
            .ok_or_else(|| ParquetError::General(format!("byte {start} lies outside its pages")))
    }
}

impl Length for Sparse {
    fn len(&self) -> u64 {
        self.0.last().map_or(0, |(at, bytes)| at + bytes.len() as u64)
    }
}

impl ChunkReader for Sparse {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(self.rest(start, 0)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        Ok(self.rest(start, length)?.slice(..length))
    }
}

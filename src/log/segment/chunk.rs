//! Decodes the bytes that a reader has fetched and checked.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use datafusion::arrow::array::{
    ArrayRef, BinaryViewArray, Int64Array, RecordBatch, RecordBatchOptions,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::SchemaRef;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ParquetRecordBatchReaderBuilder, RowSelection, RowSelectionPolicy,
};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::writer::SerializedRowGroupWriter;

use super::{Column, SegmentReader, Stats, no_headers, record_schema, timestamps};
use crate::Result;

/// The mean length of a stretch of selected or skipped rows, below which a mask is cheaper.
const MASK_BELOW_ROWS: usize = 32;

/// The checked bytes of some columns and rows of a row group, not yet decoded.
pub(crate) struct Chunk {
    pub(super) reader: SegmentReader,
    pub(super) group: usize,
    pub(super) columns: Vec<Column>,
    /// The columns that have to be decoded, in the file's order.
    pub(super) stored: Vec<Column>,
    pub(super) rows: Option<BooleanBuffer>,
    pub(super) selection: Option<RowSelection>,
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
        let schema = self.schema()?;
        let Self { reader, group, columns, stored, rows, selection, bytes } = self;
        let stats = reader.groups()[group];
        let metadata = reader.metadata().clone();
        let roots = stored.iter().map(|&column| column as usize);
        let projection = ProjectionMask::roots(metadata.parquet_schema(), roots);
        // Decoding all and masking beats skipping a few rows at a time, but needs every page.
        let has_every_page = |selection: &RowSelection| {
            let mut pages = stored
                .iter()
                .flat_map(|column| column.leaves())
                .map(|leaf| reader.pages(group, leaf));
            pages.all(|pages| {
                pages.is_some_and(|pages| {
                    selection.scan_ranges(pages.page_locations()).len()
                        == pages.page_locations().len()
                })
            })
        };
        let policy = match selection.as_ref().is_some_and(has_every_page) {
            true => RowSelectionPolicy::Auto { threshold: MASK_BELOW_ROWS },
            false => RowSelectionPolicy::Selectors,
        };
        let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(bytes, metadata)
            .with_row_groups(vec![group])
            .with_projection(projection)
            .with_batch_size(batch_rows)
            .with_row_selection_policy(policy);
        if let Some(selection) = selection {
            builder = builder.with_row_selection(selection);
        }
        let batches = builder.build().map_err(|error| reader.damaged(error))?;
        let selected: Option<Vec<u32>> = rows.map(|rows| rows.set_indices_u32().collect());
        let mut done = 0;
        Ok(batches.map(move |batch| {
            let batch = batch.map_err(|error| reader.damaged(error))?;
            let range = done..done + batch.num_rows();
            done = range.end;
            let offset = |row: usize| stats.first_offset + row as i64;
            let arrays = columns.iter().map(|column| -> ArrayRef {
                match (stored.binary_search(column), column, &selected) {
                    (Ok(index), ..) => batch.column(index).clone(),
                    (_, Column::Offset, None) => {
                        Arc::new(Int64Array::from_iter_values(range.clone().map(offset)))
                    }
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
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            Ok(RecordBatch::try_new_with_options(schema.clone(), arrays.collect(), &options)?)
        }))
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
pub(super) struct Sparse(pub Vec<(u64, Bytes)>);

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

//! Encodes `value` as the pages that [`super::pages`] decodes.
//!
//! A general writer copies each value several times on its way to the compressor, and sees that a
//! page is full only after a batch. Here a value is copied once, into a page that stays in the cache.

use bytes::Bytes;
use datafusion::arrow::array::BinaryViewArray;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

/// A pass decompresses only the pages that hold a survivor, but each page has Zstandard tables of
/// its own: at 28 KiB a byte costs a sixth more to decompress. With its null marks, a page of this
/// size is still one Zstandard block.
const PAGE_BYTES: usize = 124 * 1024;
const PAGE_ROWS: usize = 20_000;

/// The bytes of a column chunk, and what the file is to say of it.
pub(super) fn encode<'a>(
    column: ColumnDescPtr,
    level: ZstdLevel,
    arrays: impl Iterator<Item = &'a BinaryViewArray>,
) -> ParquetResult<(Bytes, ColumnCloseResult)> {
    let mut compressor = zstd::bulk::Compressor::new(level.compression_level())?;
    let (mut chunk, mut index) = (TrackedWrite::new(Vec::new()), OffsetIndexBuilder::new());
    let (mut rows, mut plain_bytes) = (0, 0);
    let (mut values, mut of_page, mut page) = (arrays.flatten().peekable(), Vec::new(), Vec::new());
    while values.peek().is_some() {
        of_page.clear();
        let mut bytes = 0;
        while let Some(value) = values.next_if(|value| {
            bytes += value.map_or(0, |value| 4 + value.len());
            of_page.is_empty() || bytes <= PAGE_BYTES && of_page.len() < PAGE_ROWS
        }) {
            of_page.push(value);
        }
        fill(&mut page, &of_page);
        let compressed = Page::DataPage {
            buf: compressor.compress(&page)?.into(),
            num_values: of_page.len() as u32,
            encoding: Encoding::PLAIN,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        };
        let written = SerializedPageWriter::new(&mut chunk)
            .write_page(CompressedPage::new(compressed, page.len()))?;
        index.append_offset_and_size(written.offset as i64, written.compressed_size as i32);
        index.append_row_count(of_page.len() as i64);
        (rows, plain_bytes) = (rows + of_page.len(), plain_bytes + written.uncompressed_size);
    }
    let chunk = Bytes::from(chunk.into_inner()?);
    let metadata = ColumnChunkMetaData::builder(column)
        .set_compression(Compression::ZSTD(level))
        .set_encodings(vec![Encoding::PLAIN, Encoding::RLE])
        .set_num_values(rows as i64)
        .set_data_page_offset(0)
        .set_total_compressed_size(chunk.len() as i64)
        .set_total_uncompressed_size(plain_bytes as i64)
        .build()?;
    let closed = ColumnCloseResult {
        bytes_written: chunk.len() as u64,
        rows_written: rows as u64,
        metadata,
        bloom_filter: None,
        column_index: None,
        offset_index: Some(index.build()),
    };
    Ok((chunk, closed))
}

/// The null marks after their length, and then each value after its own.
fn fill(page: &mut Vec<u8>, values: &[Option<&[u8]>]) {
    page.clear();
    page.extend([0; 4]);
    if values.iter().all(Option::is_some) {
        // One run of ones, with its length in groups of seven bits.
        let mut header = values.len() << 1;
        while header >= 0x80 {
            page.push(header as u8 | 0x80);
            header >>= 7;
        }
        page.extend([header as u8, 1]);
    } else {
        // Runs of packed bits, as long as a header of one byte allows.
        for run in values.chunks(63 * 8) {
            page.push((run.len().div_ceil(8) << 1 | 1) as u8);
            let mark = |bits: u8, value: &Option<_>| bits << 1 | u8::from(value.is_some());
            page.extend(run.chunks(8).map(|eight| eight.iter().rev().fold(0, mark)));
        }
    }
    let marks = page.len() as u32 - 4;
    page[..4].copy_from_slice(&marks.to_le_bytes());
    for value in values.iter().flatten() {
        page.extend_from_slice(&(value.len() as u32).to_le_bytes());
        page.extend_from_slice(value);
    }
}

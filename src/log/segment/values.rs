//! Encodes `value` as the pages that [`super::pages`] decodes.
//!
//! A general writer copies each value several times on its way to the compressor, and sees that a
//! page is full only after a batch. Here a value is copied once, into a page that stays in the cache.

use std::cell::RefCell;

use bytes::Bytes;
use datafusion::arrow::array::BinaryViewArray;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;
use zstd::bulk::Compressor;

const ZSTD_LEVEL: i32 = 1;

/// A pass decompresses only the pages that hold a survivor, but each page has Zstandard tables of
/// its own: at 28 KiB a byte costs a sixth more to decompress. With its null marks, a page of this
/// size is still one Zstandard block.
const PAGE_BYTES: usize = 124 * 1024;
const PAGE_ROWS: usize = 20_000;

/// Fewer values than this had better share a page with their neighbours.
pub(super) const LEAST_PAGE_BYTES: usize = PAGE_BYTES / 2;

thread_local! {
    /// Setting one up takes fresh memory, which costs as much as compressing a page.
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
}

pub(super) fn level() -> ParquetResult<ZstdLevel> {
    ZstdLevel::try_new(ZSTD_LEVEL)
}

/// The values of some records.
pub(super) enum Values {
    Plain(BinaryViewArray),
    Pages(Vec<CompressedPage>),
}

impl Values {
    /// As pages, if they are enough for one.
    pub fn compressed(self) -> ParquetResult<Self> {
        let Self::Plain(array) = &self else { return Ok(self) };
        if array.lengths().map(|length| 4 + length as usize).sum::<usize>() < LEAST_PAGE_BYTES {
            return Ok(self);
        }
        pages(std::slice::from_ref(array)).map(Self::Pages)
    }
}

fn pages(arrays: &[BinaryViewArray]) -> ParquetResult<Vec<CompressedPage>> {
    let mut values = arrays.iter().flatten().peekable();
    let (mut pages, mut of_page, mut page) = (Vec::new(), Vec::new(), Vec::new());
    let mut compressed = Vec::new();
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
        compressed.clear();
        compressed.reserve(zstd::zstd_safe::compress_bound(page.len()));
        COMPRESSOR.with_borrow_mut(|compressor| {
            compressor.set_compression_level(ZSTD_LEVEL)?;
            compressor.compress_to_buffer(&page, &mut compressed)
        })?;
        let described = Page::DataPage {
            buf: Bytes::copy_from_slice(&compressed),
            num_values: of_page.len() as u32,
            encoding: Encoding::PLAIN,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        };
        pages.push(CompressedPage::new(described, page.len()));
    }
    Ok(pages)
}

/// The bytes of a column chunk, and what the file is to say of it.
pub(super) fn chunk(
    column: ColumnDescPtr,
    values: impl Iterator<Item = Values>,
) -> ParquetResult<(Bytes, ColumnCloseResult)> {
    const HEADER_BYTES: usize = 32;
    let (mut all, mut plain) = (Vec::new(), Vec::new());
    for values in values {
        match values {
            Values::Plain(array) => plain.push(array),
            Values::Pages(next) => {
                all.extend(pages(&std::mem::take(&mut plain))?.into_iter().chain(next));
            }
        }
    }
    all.extend(pages(&plain)?);

    let room = all.iter().map(|page| HEADER_BYTES + page.compressed_size()).sum();
    let mut chunk = TrackedWrite::new(Vec::with_capacity(room));
    let (mut index, mut rows, mut plain_bytes) = (OffsetIndexBuilder::new(), 0, 0);
    for page in all {
        let written = SerializedPageWriter::new(&mut chunk).write_page(page)?;
        index.append_offset_and_size(written.offset as i64, written.compressed_size as i32);
        index.append_row_count(written.num_values.into());
        (rows, plain_bytes) = (rows + written.num_values, plain_bytes + written.uncompressed_size);
    }
    let chunk = Bytes::from(chunk.into_inner()?);
    let metadata = ColumnChunkMetaData::builder(column)
        .set_compression(Compression::ZSTD(level()?))
        .set_encodings(vec![Encoding::PLAIN, Encoding::RLE])
        .set_num_values(rows.into())
        .set_data_page_offset(0)
        .set_total_compressed_size(chunk.len() as i64)
        .set_total_uncompressed_size(plain_bytes as i64)
        .build()?;
    let closed = ColumnCloseResult {
        bytes_written: chunk.len() as u64,
        rows_written: rows.into(),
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

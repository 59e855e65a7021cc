//! Decodes `key` and `value`, which are most of a segment's bytes.
//!
//! Both are plain byte arrays: after a page's null marks, each value follows its length. A pass
//! wants a few scattered rows of each page, which a general reader either skips to one call at a
//! time or decodes with all the rest. Here they are picked out in one walk over the page.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, BinaryViewArray, BooleanBufferBuilder, MAX_INLINE_VIEW_LEN, new_empty_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::DataType;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{Page, PageReader};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::page_index::offset_index::PageLocation;
use parquet::file::serialized_reader::SerializedPageReader;
use zstd::zstd_safe::{DCtx, get_frame_content_size};

use super::chunk::Sparse;

/// The longest value that a view holds in itself.
const INLINE_BYTES: usize = MAX_INLINE_VIEW_LEN as usize;

/// The most room for a page that a thread keeps.
const KEPT_BYTES: usize = 1 << 20;

/// How many values ahead a walk over a page starts to load.
const LOOK_AHEAD: usize = 4;

thread_local! {
    /// A decompressor, and the room of the last page unless its rows took it. Both stay in the cache.
    static SCRATCH: RefCell<(DCtx<'static>, Vec<u8>)> = RefCell::new((DCtx::create(), Vec::new()));
}

fn malformed() -> ParquetError {
    ParquetError::General("a page of keys or values is malformed".into())
}

/// The rows of each page, in a row group of so many.
pub(super) fn page_rows(pages: &[PageLocation], rows: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = pages.iter().map(move |page| (page.first_row_index as usize).min(rows));
    starts.clone().zip(starts.skip(1).chain([rows])).map(|(start, end)| start..end.max(start))
}

/// The wanted rows of one column of a row group.
pub(super) struct ByteColumn {
    reader: SerializedPageReader<Sparse>,
    pages: std::vec::IntoIter<Range<usize>>,
    wanted: Option<BooleanBuffer>,
    /// No page is larger than the column.
    plain_bytes: usize,
    /// What is left of the last page.
    rest: ArrayRef,
}

impl ByteColumn {
    pub fn new(
        bytes: Sparse,
        column: &ColumnChunkMetaData,
        (pages, rows): (&[PageLocation], usize),
        wanted: Option<BooleanBuffer>,
    ) -> ParquetResult<Self> {
        if !matches!(column.compression(), Compression::ZSTD(_)) {
            return Err(malformed());
        }
        // The reader would set up a decompressor for each column, and fresh memory for each page.
        let raw =
            column.clone().into_builder().set_compression(Compression::UNCOMPRESSED).build()?;
        Ok(Self {
            plain_bytes: column.uncompressed_size() as usize,
            reader: SerializedPageReader::new(Arc::new(bytes), &raw, rows, Some(pages.to_vec()))?,
            pages: page_rows(pages, rows).collect::<Vec<_>>().into_iter(),
            wanted,
            rest: new_empty_array(&DataType::BinaryView),
        })
    }

    /// The next `rows` of them, at least one.
    pub fn take(&mut self, mut rows: usize) -> ParquetResult<ArrayRef> {
        let mut pieces = Vec::new();
        while rows > 0 {
            if self.rest.is_empty() {
                self.rest = Arc::new(self.next_page()?);
            }
            let some = rows.min(self.rest.len());
            pieces.push(self.rest.slice(0, some));
            (self.rest, rows) = (self.rest.slice(some, self.rest.len() - some), rows - some);
        }
        Ok(concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    }

    fn next_page(&mut self) -> ParquetResult<BinaryViewArray> {
        for rows in &mut self.pages {
            let wanted = self.wanted.as_ref().map(|all| all.slice(rows.start, rows.len()));
            if wanted.as_ref().is_some_and(|wanted| !wanted.has_true()) {
                self.reader.skip_next_page()?;
                continue;
            }
            return match self.reader.get_next_page()? {
                Some(Page::DataPage {
                    buf,
                    num_values,
                    encoding: Encoding::PLAIN,
                    def_level_encoding: Encoding::RLE,
                    ..
                }) if num_values as usize == rows.len() => {
                    let decode = |page: &mut Vec<u8>| decode(page, rows.len(), wanted);
                    with_decompressed(&buf, self.plain_bytes, decode).ok_or_else(malformed)
                }
                _ => break,
            };
        }
        Err(malformed())
    }
}

/// Gives `read` a page of at most `most` bytes, in this thread's room for one, which it may take.
fn with_decompressed<T>(
    compressed: &[u8],
    most: usize,
    read: impl FnOnce(&mut Vec<u8>) -> Option<T>,
) -> Option<T> {
    let length = get_frame_content_size(compressed).ok()?? as usize;
    SCRATCH.with_borrow_mut(|(context, page)| {
        page.clear();
        if page.capacity() < length || page.capacity() > 2 * length {
            *page = Vec::new();
            page.try_reserve_exact((length <= most).then_some(length + length / 8)?).ok()?;
        }
        context.decompress(page, compressed).ok()?;
        let result = read(page);
        if page.capacity() > KEPT_BYTES {
            *page = Vec::new();
        }
        result
    })
}

/// The wanted rows of a page. They take its bytes, unless they would use less than half of them.
fn decode(
    page: &mut Vec<u8>,
    rows: usize,
    wanted: Option<BooleanBuffer>,
) -> Option<BinaryViewArray> {
    let (length, rest) = page.split_first_chunk()?;
    let marks = rest.get(..u32::from_le_bytes(*length) as usize)?;
    let present = NullBuffer::new(null_marks(marks, rows)?);
    let (bytes, first) = (&page[..], 4 + marks.len());
    u32::try_from(bytes.len()).ok()?;

    let (views, own, nulls) = match wanted {
        None => {
            let shared = |value: Range<usize>| view(bytes, value.clone(), value.start);
            (walk(bytes, first, &present, shared)?, None, present)
        }
        Some(wanted) => {
            let wanted: Vec<_> = wanted.set_indices().collect();
            let reached = present.slice(0, wanted.last().map_or(0, |last| last + 1));
            let values =
                walk(bytes, first, &reached, |value| (value.start as u32, value.end as u32))?;
            let values = wanted.iter().map(|&row| values[row].0 as usize..values[row].1 as usize);
            let nulls = match present.null_count() {
                0 => NullBuffer::new_valid(wanted.len()),
                _ => wanted.iter().map(|&row| present.is_valid(row)).collect(),
            };
            let used: usize = values.clone().map(|value| value.len()).sum();
            let mut own = (2 * used < bytes.len()).then(|| Vec::with_capacity(used));
            let views = values.map(|value| {
                let offset = own.as_ref().map_or(value.start, Vec::len);
                if let Some(own) = own.as_mut().filter(|_| value.len() > INLINE_BYTES) {
                    own.extend_from_slice(&bytes[value.clone()]);
                }
                view(bytes, value, offset)
            });
            (views.collect(), own, nulls)
        }
    };
    let buffers = Arc::<[_]>::from([Buffer::from(own.unwrap_or_else(|| std::mem::take(page)))]);
    let nulls = Some(nulls).filter(|nulls| nulls.null_count() > 0);
    // SAFETY: there is one view for each null mark. It is zero, or `view` made it from a slice of
    // the page that the buffer has at the view's offset.
    Some(unsafe { BinaryViewArray::new_unchecked(views.into(), buffers, nulls) })
}

/// What `make` gives for the place of each row's value, from `at` on, or the default for a NULL.
#[inline(always)]
fn walk<T: Clone + Default>(
    page: &[u8],
    mut at: usize,
    present: &NullBuffer,
    make: impl Fn(Range<usize>) -> T,
) -> Option<Vec<T>> {
    let length =
        |bytes: &[u8]| bytes.first_chunk().map(|length| u32::from_le_bytes(*length) as usize);
    // Keys are often all of one length. Then no step has to wait for the one before.
    if let (0, Some(first)) = (present.null_count(), length(page.get(at..)?))
        && let Some(all) = page[at..].get(..present.len() * (4 + first))
        && all.chunks_exact(4 + first).all(|row| length(row) == Some(first))
    {
        let start = |row: usize| at + row * (4 + first) + 4;
        return Some((0..present.len()).map(|row| make(start(row)..start(row) + first)).collect());
    }
    let mut rows = Vec::with_capacity(present.len());
    for (start, end) in present.valid_slices() {
        rows.resize(start, T::default());
        for _ in start..end {
            let start = at + 4;
            at = start + length(page.get(at..start)?)?;
            // Each length waits for the one before, so load one that is likely to follow.
            std::hint::black_box(page.get(at + LOOK_AHEAD * (at + 4 - start)).copied());
            rows.push((at <= page.len()).then(|| make(start..at))?);
        }
    }
    rows.resize(present.len(), T::default());
    Some(rows)
}

/// Arrow's view of a value, which buffer 0 has at `offset` unless it is short.
#[inline(always)]
fn view(page: &[u8], value: Range<usize>, offset: usize) -> u128 {
    let (length, rest) = (value.len(), &page[value.start..]);
    if let (Some(prefix), true) = (rest.first_chunk(), length > INLINE_BYTES) {
        return length as u128
            | u128::from(u32::from_le_bytes(*prefix)) << 32
            | (offset as u128) << 96;
    }
    let head = match rest.first_chunk() {
        Some(head) => u128::from_le_bytes(*head),
        None => rest.iter().rev().fold(0, |head, &byte| head << 8 | u128::from(byte)),
    };
    length as u128 | (head & ((1 << (8 * length)) - 1)) << 32
}

/// Which rows have a value, from runs that each repeat one bit or pack eight to a byte.
fn null_marks(mut runs: &[u8], rows: usize) -> Option<BooleanBuffer> {
    let mut marks = BooleanBufferBuilder::new(rows);
    while marks.len() < rows {
        let digits = runs.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
        let digits = runs.split_off(..digits)?.iter().rev();
        let header = digits.fold(0, |all, digit| all << 7 | usize::from(digit & 0x7f));
        let (count, room) = (header >> 1, rows - marks.len());
        match header & 1 {
            0 => marks.append_n(count.min(room), *runs.split_off_first()? == 1),
            _ => marks.append_packed_range(0..room.min(8 * count), runs.split_off(..count)?),
        }
    }
    Some(marks.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_page_is_refused_or_gives_a_valid_array() {
        let values = [&b""[..], b"short", b"longer than a view can hold", b"thirteen long"];
        // Eight marks packed in a byte, and then a run of two NULLs.
        let mut page = vec![4, 0, 0, 0, 3, 0b0101_0011, 4, 0];
        for value in values {
            page.extend((value.len() as u32).to_le_bytes().iter().chain(value));
        }
        let [a, b, c, d] = values.map(Some);
        let rows = [a, b, None, None, c, None, d, None, None, None];
        assert!(decode(&mut page.clone(), 10, None).unwrap().iter().eq(rows));

        let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let mut page = page.clone();
            let at = random.usize(..page.len());
            page[at] = random.u8(..) >> random.u8(..8);
            page.truncate(page.len() - random.usize(..8) / 7);
            let wanted = random.bool().then(|| (0..10).map(|_| random.bool()).collect());
            match decode(&mut page, 10, wanted) {
                Some(array) => array.to_data().validate_full().unwrap(),
                None => refused += 1,
            }
        }
        assert!((500..4000).contains(&refused), "{refused}");
    }
}

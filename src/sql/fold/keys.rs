//! Group keys as bytes. A single column of text or bytes is used as it is.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, LargeStringArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, Rows, SortField};

use crate::Result;

pub(super) enum Keys {
    Plain(DataType),
    Composite(RowConverter),
}

/// The keys of one batch.
pub(super) enum Encoded {
    Bytes(BinaryViewArray),
    Json(LargeStringArray),
    Composite(Rows),
}

impl Keys {
    pub fn new(types: Vec<DataType>) -> Result<Self> {
        Ok(match &types[..] {
            [plain @ (DataType::BinaryView | DataType::Utf8View | DataType::LargeUtf8)] => {
                Self::Plain(plain.clone())
            }
            _ => {
                Self::Composite(RowConverter::new(types.into_iter().map(SortField::new).collect())?)
            }
        })
    }

    pub fn encode(&self, columns: &[ArrayRef]) -> Result<Encoded> {
        let column = &columns[0];
        Ok(match self {
            Self::Plain(DataType::BinaryView) => Encoded::Bytes(column.as_binary_view().clone()),
            Self::Plain(DataType::Utf8View) => {
                Encoded::Bytes(column.as_string_view().clone().to_binary_view())
            }
            Self::Plain(_) => Encoded::Json(column.as_string().clone()),
            Self::Composite(rows) => Encoded::Composite(rows.convert_columns(columns)?),
        })
    }

    pub fn columns<'a>(
        &self,
        keys: impl Iterator<Item = Option<&'a [u8]>>,
    ) -> Result<Vec<ArrayRef>> {
        Ok(match self {
            Self::Plain(data_type) => {
                let bytes: ArrayRef = Arc::new(keys.collect::<BinaryViewArray>());
                let text =
                    if data_type.is_string() { cast(&bytes, &DataType::Utf8View)? } else { bytes };
                vec![cast(&text, data_type)?]
            }
            Self::Composite(rows) => {
                let parser = rows.parser();
                rows.convert_rows(keys.flatten().map(|key| parser.parse(key)))?
            }
        })
    }
}

impl Encoded {
    /// Adds what `make` gives for each key and for its index in `out`.
    #[inline(always)]
    pub fn extend<'a, T>(&'a self, out: &mut Vec<T>, make: impl Fn(Option<&'a [u8]>, usize) -> T) {
        let start = out.len();
        let indices = |count: usize| (0..count).map(|row| (row, start + row));
        match self {
            Self::Bytes(keys) if keys.null_count() == 0 => out
                .extend(keys.bytes_iter().zip(start..).map(|(key, index)| make(Some(key), index))),
            Self::Bytes(keys) => out.extend(
                indices(keys.len())
                    .map(|(row, index)| make(keys.is_valid(row).then(|| keys.value(row)), index)),
            ),
            Self::Json(keys) => out.extend(indices(keys.len()).map(|(row, index)| {
                make(keys.is_valid(row).then(|| keys.value(row).as_bytes()), index)
            })),
            Self::Composite(keys) => out.extend(
                indices(keys.num_rows())
                    .map(|(row, index)| make(Some(keys.row(row).data()), index)),
            ),
        }
    }
}

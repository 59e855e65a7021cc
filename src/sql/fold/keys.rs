//! Group keys as bytes. A single column of text or bytes is used as it is.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BinaryViewArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, SortField};

use crate::Result;

pub(super) enum Keys {
    Plain(DataType),
    Composite(RowConverter),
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

    /// Calls `visit` with each row's key, in order.
    #[inline(always)]
    pub fn each(&self, columns: &[ArrayRef], mut visit: impl FnMut(Option<&[u8]>)) -> Result<()> {
        let column = &columns[0];
        match self {
            Self::Plain(DataType::BinaryView) => column.as_binary_view().iter().for_each(visit),
            Self::Plain(DataType::Utf8View) => {
                column.as_string_view().iter().for_each(|key| visit(key.map(str::as_bytes)))
            }
            Self::Plain(_) => {
                column.as_string::<i64>().iter().for_each(|key| visit(key.map(str::as_bytes)))
            }
            Self::Composite(rows) => {
                rows.convert_columns(columns)?.iter().for_each(|row| visit(Some(row.data())))
            }
        }
        Ok(())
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

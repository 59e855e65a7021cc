//! A record as reports show it.

use std::fmt;

use datafusion::arrow::array::RecordBatch;
use serde::Serialize;

use crate::log::segment::Records;
use crate::words::excerpt;

/// Bytes that are not UTF-8 are replaced: this is for reading, and `fetch` is for exact bytes.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Shown {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<String>,
    pub value: Option<String>,
}

impl Shown {
    pub fn all(batch: &RecordBatch) -> Vec<Self> {
        let records = Records::new(batch);
        let text =
            |bytes: Option<&[u8]>| bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        let show = |row: usize| Self {
            offset: records.offsets[row],
            timestamp: records.timestamps[row],
            key: text(records.key(row)),
            value: text(records.value(row)),
        };
        (0..batch.num_rows()).map(show).collect()
    }

    pub fn value(&self) -> String {
        self.value.as_ref().map_or("(tombstone)".into(), |value| excerpt(value.as_bytes()))
    }
}

impl fmt::Display for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.key.as_ref().map_or("(no key)".into(), |key| excerpt(key.as_bytes()));
        write!(f, "offset {}: {key} = {}", self.offset, self.value())
    }
}

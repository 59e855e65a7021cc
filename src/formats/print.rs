//! Records as JSON lines: what `fetch` prints, and `append` reads back byte for byte.

use base64::prelude::{BASE64_STANDARD, Engine};
use datafusion::arrow::array::{Array, AsArray, RecordBatch};

use crate::Result;
use crate::log::segment::Records;
use crate::sql::json::write_string;

/// Writes a line for each record of a batch that has the record schema.
pub(crate) fn write_records(partition: i32, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    let records = Records::new(batch);
    let headers = records.headers.values().as_struct();
    let (names, values) =
        (headers.column(0).as_string::<i32>(), headers.column(1).as_binary::<i32>());
    let start = format!("{{\"partition\":{partition},\"offset\":");
    let mut digits = itoa::Buffer::new();
    for (row, bounds) in records.headers.value_offsets().windows(2).enumerate() {
        out.extend_from_slice(start.as_bytes());
        out.extend_from_slice(digits.format(records.offsets[row]).as_bytes());
        out.extend_from_slice(b",\"timestamp\":");
        out.extend_from_slice(digits.format(records.timestamps[row]).as_bytes());
        write_member("key", records.key(row), out);
        write_member("value", records.value(row), out);
        out.extend_from_slice(b",\"headers\":[");
        for header in bounds[0] as usize..bounds[1] as usize {
            if header > bounds[0] as usize {
                out.push(b',');
            }
            out.extend_from_slice(b"{\"key\":");
            write_string(names.value(header), out);
            write_member("value", values.is_valid(header).then(|| values.value(header)), out);
            out.push(b'}');
        }
        out.extend_from_slice(b"]}\n");
    }
    Ok(())
}

fn write_member(name: &str, bytes: Option<&[u8]>, out: &mut Vec<u8>) {
    out.extend_from_slice(b",\"");
    out.extend_from_slice(name.as_bytes());
    let Some(bytes) = bytes else { return out.extend_from_slice(b"\":null") };
    if let Ok(text) = simdutf8::basic::from_utf8(bytes) {
        out.extend_from_slice(b"\":");
        write_string(text, out);
    } else {
        out.extend_from_slice(b"_base64\":");
        write_string(&BASE64_STANDARD.encode(bytes), out);
    }
}

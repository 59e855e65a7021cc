//! Files and Kafka, in and out.
//!
//! In: [`Input::open`] looks at the start of each source and decides what it is, before any topic
//! is touched; [`Input::append`] then streams it into a topic, all of it or none.
//! Out: [`write_records`] prints records as JSON lines that `append` reads back without loss, and
//! [`export()`] writes rows as Parquet.

mod digits;
mod export;
mod infer;
#[cfg(feature = "kafka")]
pub(crate) mod kafka;
mod print;
mod read;
mod token;

pub(crate) use export::{ExportOptions, export};
pub(crate) use print::write_records;
pub(crate) use read::{Input, ReadOptions, Source};

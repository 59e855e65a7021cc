//! Compacts Kafka-style topics with SQL.
//!
//! A [`Store`] is a directory or a prefix in an object store. Its [`Topic`]s are partitioned logs
//! of keyed records, kept as immutable Parquet segments. Each has a [`Policy`]: SQL that says what
//! a partition holds after a pass. Any number of processes may append, compact and read at once.
//!
//! ```
//! use std::sync::Arc;
//!
//! use lithify::arrow::array::{ArrayRef, RecordBatch, StringArray};
//! use lithify::object_store::memory::InMemory;
//! use lithify::{Policy, Store, TopicOptions};
//!
//! # #[tokio::main] async fn main() -> lithify::Result<()> {
//! let store = Store::new(Arc::new(InMemory::new()));
//! let mut options = TopicOptions::default();
//! options.policy = Some(Policy::load("compact")?);
//! let (topic, _warnings) = store.create_topic("prices", options).await?;
//!
//! let column = |texts: [&str; 3]| Arc::new(StringArray::from_iter_values(texts)) as ArrayRef;
//! let columns = [("key", column(["tea", "jam", "tea"])), ("value", column(["1", "2", "3"]))];
//! topic.append(RecordBatch::try_from_iter(columns)?, Default::default()).await?;
//!
//! let report = topic.compact(Default::default()).await?;
//! assert_eq!((report.records_before, report.records_after), (3, 2));
//! # Ok(()) }
//! ```
//!
//! [`Topic::fetch`] reads records, [`Store::query`] and [`Store::register`] offer them to SQL, and a
//! [`Maintainer`] runs passes and collects garbage in the background. Everything needs a Tokio
//! runtime. The crates whose types appear in this API are re-exported.
//!
//! Every [`Error`] has an [`ErrorKind`], and says whether a retry can help. A future can be dropped at
//! any point, which leaves each partition in its old state or its new.
//!
//! | cargo feature | default | adds |
//! |---|---|---|
//! | `cloud` | yes | `s3://`, `gs://` and `az://` in [`Store::open`] |
//! | `wasm` | yes | policies with `CREATE FUNCTION` |
//! | `cli`, `kafka` | yes | the `lithify` binary, and its `kafka` command |
//! | `cluster` | no | [`CompactOptions::cluster`], [`QueryOptions::cluster`] and the binary's servers |

#![warn(missing_docs)]
// Much of the reporting serves only the command line.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used))]

#[cfg(all(feature = "cluster", feature = "cli"))]
mod cluster;
mod compact;
mod error;
#[cfg(feature = "cli")]
mod formats;
mod log;
mod maintain;
mod policy;
mod sql;
mod store;
mod words;

#[cfg(feature = "cli")]
#[doc(hidden)]
#[allow(rustdoc::invalid_html_tags, reason = "its doc comments are the help text")]
pub mod cli;

pub use compact::{CompactOptions, Report};
pub use datafusion;
pub use datafusion::arrow;
pub use error::{Error, ErrorKind, Result};
pub use log::{
    AppendOptions, Appended, AppendedRange, Appender, FetchOptions, Fetched, OffsetMode, Offsets,
    Position, Reader, Start, Store, Topic,
};
pub use maintain::{GcOptions, GcReport, MaintainOptions, Maintainer, Round, Verification};
pub use object_store;
pub use policy::{Policy, QueryOptions, TopicOptions};
pub use sql::Rows;
pub use store::{Clock, FixedClock, SystemClock};

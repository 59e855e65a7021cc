//! Compacts Kafka-style topics with SQL.

#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used))]

mod compact;
mod error;
mod formats;
mod log;
mod maintain;
mod policy;
mod sql;
mod store;

#[cfg(feature = "cli")]
#[doc(hidden)]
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

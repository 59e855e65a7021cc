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

pub use datafusion;
pub use datafusion::arrow;
pub use error::{Error, ErrorKind, Result};
pub use object_store;

//! Partitions as DataFusion tables, and lithify's dialect of SQL over them.
//!
//! A statement is parsed ([`dialect`]), planned against schemas alone ([`planner`]) and optimized
//! once. Only when it runs ([`engine`]) are its tables bound to records ([`scan::Source`]), so one
//! plan serves every partition of a topic, and what a partition's statistics settle is never read.

pub(crate) mod avro;
pub(crate) mod body;
#[cfg(feature = "cluster")]
pub(crate) mod cluster;
pub(crate) mod dialect;
mod engine;
mod exact;
mod fields;
mod fold;
pub(crate) mod functions;
pub(crate) mod json;
mod messages;
mod metadata;
mod planner;
pub(crate) mod prune;
mod rows;
mod scan;
mod schema;
mod shortcuts;
pub(crate) mod spill;
mod top_one;
mod typing;
pub(crate) mod view;
pub(crate) mod wasm;

use datafusion::arrow::datatypes::DataType;

#[cfg(not(feature = "cluster"))]
pub(crate) use engine::no_clusters;
pub(crate) use engine::{Engine, Sources};
pub(crate) use messages::{expressions, messages_of, table_scans};
pub(crate) use metadata::Metadata;
pub(crate) use planner::{Purpose, Relation};
pub use rows::Rows;
pub(crate) use scan::Source;
pub(crate) use schema::{Schema, type_name};
pub(crate) use top_one::{beneath, with_keys};

/// The Arrow type of JSON, which is held as text in canonical form. Other text is `Utf8View` or
/// `Utf8`. A type of its own survives every operator, as a field's metadata would not.
pub(crate) const JSON: DataType = DataType::LargeUtf8;

/// Rows in a batch.
pub(crate) const BATCH_ROWS: usize = 8192;

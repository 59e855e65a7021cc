//! Every integration test, in one binary: linking DataFusion once is slow enough.

mod docs;
mod formats;
#[cfg(feature = "kafka")]
mod kafka;
mod scripts;
mod session;
mod support;
mod terminal;
#[cfg(feature = "cloud")]
mod fleet;
mod api;
mod model;
mod processes;
mod policies;

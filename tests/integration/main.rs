//! Every integration test, in one binary: linking DataFusion once is slow enough.

mod api;
mod docs;
#[cfg(feature = "cloud")]
mod fleet;
mod formats;
#[cfg(feature = "kafka")]
mod kafka;
mod model;
mod policies;
mod processes;
mod scripts;
mod session;
mod support;
mod terminal;

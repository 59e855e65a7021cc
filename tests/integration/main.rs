//! Every integration test, in one binary: linking DataFusion once is slow enough.

mod docs;
mod scripts;
mod session;
mod support;

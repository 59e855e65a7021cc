//! Kafka, in and out.
//!
//! A [`Mirror`] keeps no state of its own, in Kafka or anywhere else: records keep their offsets,
//! so each partition's HEAD already says where to go on. A [`Replay`] produces the log again.
//! [`Schemas`] copies Avro writer schemas from a registry to the topic whose values name them.

mod cluster;
mod columns;
mod mirror;
mod registry;
mod replay;
mod resume;
mod schemas;

use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use cluster::Cluster;
pub(crate) use mirror::{Mirror, MirrorOptions, Mirrored};
pub(crate) use registry::Registry;
pub(crate) use replay::Replay;
pub(crate) use schemas::Schemas;

/// Counts records for a progress bar.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn increment(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

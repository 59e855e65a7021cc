//! What keeps a store in shape: passes when they are due, garbage collection and verification.
//!
//! Any number of identical maintainers share one store, and know of each other only through it. In
//! a round, each reads every HEAD, works out what is due ([`schedule`]), and takes the partitions
//! most urgent first, passing over those whose [`lease`] another holds. Then it collects ([`gc`]).
//!
//! Nothing here is needed for safety, which the log's commits provide alone. A lease that is broken
//! or a clock that is wrong wastes work, and that is all.

mod gc;
mod job;
mod lease;
mod maintainer;
mod metrics;
mod outlook;
mod schedule;
#[cfg(test)]
mod simulation;
mod sweeper;
#[cfg(test)]
mod tests;
mod verify;

pub use gc::{GcOptions, GcReport};
pub use maintainer::{MaintainOptions, Maintainer, Round};
pub(crate) use outlook::Outlook;
pub use verify::Verification;

/// How many small requests are on their way at a time.
const FAN_OUT: usize = 32;

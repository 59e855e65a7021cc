//! Policies: what a file of SQL statements means, and what it does to a partition.
//!
//! A [`Policy`] is text. A [`Program`] is that text planned for one topic at one instant, each
//! statement classified by following its output back to the records ([`lineage`]). Applying it
//! ([`apply`]) turns one view of a partition into another and writes nothing, so a pass, a dry
//! run, the state and the law check are all the same code.

mod apply;
mod check;
mod configure;
mod due;
mod embed;
mod lineage;
mod program;
mod query;
mod select;
mod source;
mod state;
mod statement;

pub(crate) use apply::{Applied, Mode, Step};
pub(crate) use check::Shown;
pub use configure::TopicOptions;
pub(crate) use program::Program;
pub use query::QueryOptions;
pub use source::Policy;

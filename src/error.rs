//! The one error type: a kind for programs, and a message for people.

use std::fmt;

use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;

/// The result of every fallible operation in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in terms that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a record or an input file is not acceptable.
    Invalid,
    /// The topic, partition, cursor, checkpoint or object does not exist.
    NotFound,
    /// The name is taken.
    AlreadyExists,
    /// A query or a policy is wrong, or failed on the data.
    Sql,
    /// Another writer got there first, and nothing was changed.
    Conflict,
    /// A commit was sent, and the store can no longer tell whether it was applied.
    OutcomeUnknown,
    /// The reader's position no longer holds: it must start again.
    PositionRefused,
    /// A stored object is damaged.
    Corrupt,
    /// The store has a newer format, or lacks something that safety rests on.
    Unsupported,
    /// The memory limit or the temporary disk was exhausted.
    Exhausted,
    /// The object store, the file system or a broker failed.
    Io,
}

/// An error whose message names the place, the cause and, where there is one, the way out.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn sql(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Sql, message)
    }

    pub(crate) fn corrupt(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Corrupt, message)
    }

    /// Puts the place in front of the message.
    pub(crate) fn at(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the same call can succeed later. An append that failed with [`ErrorKind::Io`] may
    /// have reached some partitions, so repeat it only under the same id.
    pub fn is_retryable(&self) -> bool {
        matches!(self.kind, ErrorKind::Conflict | ErrorKind::Io)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

/// Recovers an error of this crate that travelled through DataFusion, with its kind.
impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        let root = error.find_root();
        match root {
            DataFusionError::External(inner) => {
                inner.downcast_ref::<Self>().cloned().unwrap_or_else(|| Self::sql(inner))
            }
            DataFusionError::ResourcesExhausted(cause) => Self::new(
                ErrorKind::Exhausted,
                format!("the statement does not fit in the memory limit; raise --memory ({cause})"),
            ),
            DataFusionError::IoError(cause) => Self::new(ErrorKind::Io, cause),
            _ => Self::sql(root.message()),
        }
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

//! How a command ends when it does not succeed, and the exit status that says so.

use std::io;

use super::output;
use crate::{Error, ErrorKind};

pub(super) type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub(super) enum Failure {
    Error(Error),
    /// Arguments that parse, but make no sense together.
    Usage(String),
    /// The command has printed its result, and the result is bad news.
    Reported,
    /// Whoever read stdout has seen enough.
    ClosedPipe,
    /// A signal came first. The status is the signal's.
    Interrupted,
}

impl Failure {
    /// Says what there is to say, and gives the exit status.
    pub(super) fn report(&self) -> u8 {
        match self {
            Self::Error(error) => {
                output::note(format_args!("error: {error}"));
                if error.kind() == ErrorKind::PositionRefused { 3 } else { 1 }
            }
            Self::Usage(message) => {
                output::note(format_args!("error: {message}"));
                2
            }
            Self::Reported | Self::Interrupted => 1,
            Self::ClosedPipe => 0,
        }
    }

    /// The outcome of printing a result that is `good` or not. A closed pipe hides no bad news.
    pub(super) fn unless(good: bool, printed: Outcome) -> Outcome {
        match printed {
            Ok(()) | Err(Self::ClosedPipe) if !good => Err(Self::Reported),
            printed => printed,
        }
    }

    pub(super) fn stdout(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Error::from(error).at("cannot write to stdout").into(),
        }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}

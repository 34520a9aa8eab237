//! Exit statuses, which batch scripts rely on.

use std::{io, process::ExitCode};

use umbel_host::UsageError;

pub const HELP: &str =
    "Exit status: 0 completed, 1 failed, 2 usage, 3 stopped, 4 timed out, 5 server unreachable.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Completed = 0,
    Failed = 1,
    Usage = 2,
    Stopped = 3,
    TimedOut = 4,
    Unreachable = 5,
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}

/// An error that has an exit status of its own. Any other means [`Status::Failed`].
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub status: Status,
    pub message: String,
}

impl Status {
    pub fn because(self, message: impl std::fmt::Display) -> anyhow::Error {
        Failure { status: self, message: message.to_string() }.into()
    }

    pub fn of(error: &anyhow::Error) -> Self {
        if error.is::<UsageError>() {
            return Self::Usage;
        }
        error.downcast_ref::<Failure>().map_or(Self::Failed, |failure| failure.status)
    }
}

pub fn report(error: anyhow::Error) -> Status {
    // A reader such as `head` has seen enough, and needs no word about it.
    if error.downcast_ref::<io::Error>().is_none_or(|e| e.kind() != io::ErrorKind::BrokenPipe) {
        eprintln!("error: {error:#}");
    }
    Status::of(&error)
}

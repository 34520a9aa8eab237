//! Exit statuses, which batch scripts rely on.

use std::process::ExitCode;

use umbel_host::UsageError;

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
struct Failure {
    status: Status,
    message: String,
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

//! Exit statuses, which batch scripts rely on.

use std::process::ExitCode;

use umbel_host::UsageError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Completed,
    Failed,
    Usage,
    Stopped,
    TimedOut,
    Unreachable,
    /// The one that a script has ended with.
    Script(u8),
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status.code())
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
    pub fn code(self) -> u8 {
        match self {
            Self::Completed => 0,
            Self::Failed => 1,
            Self::Usage => 2,
            Self::Stopped => 3,
            Self::TimedOut => 4,
            Self::Unreachable => 5,
            Self::Script(code) => code,
        }
    }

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

//! What a node answers in the place of a ClientApp that gave no reply.

use crate::{frames::Batch, transfer::TransferError};
use tonic::{Code, Status};
use umbel_wire::{
    flower::{self, CLIENT_APP_CRASHED},
    umbel::runner::TRACEBACK,
};

use super::{line::Failure, worker::Death};

/// The error code for a failure that is the ClientApp's own.
const CLIENT_APP_RAISED: i64 = 2;

/// Why a message gets no reply from its ClientApp.
#[derive(Clone)]
pub enum Unanswered {
    /// The server wants none.
    Refused(Status),
    /// The node answers with this code and reason.
    Error(i64, String),
}

impl From<Status> for Unanswered {
    fn from(status: Status) -> Self {
        Self::Refused(status)
    }
}

/// Trouble that is not the app's makes the run short, so that a campaign tries it again.
impl From<anyhow::Error> for Unanswered {
    fn from(error: anyhow::Error) -> Self {
        Self::Error(CLIENT_APP_CRASHED, format!("{error:#}"))
    }
}

impl From<TransferError> for Unanswered {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::Refused(status) => status.into(),
            TransferError::Unusable(error) => error.context("the message is unusable").into(),
        }
    }
}

impl From<Failure> for Unanswered {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NotStarted(error) => {
                error.context("the ClientApp could not be started").into()
            }
            Failure::Rejected(cause) => Self::Error(CLIENT_APP_CRASHED, cause),
            Failure::Died(Death { exit: None, .. }) => Self::Error(
                CLIENT_APP_CRASHED,
                "the ClientApp's parent process was killed".to_owned(),
            ),
            Failure::Died(Death { exit: Some(exit), traceback }) => {
                let code =
                    if exit.is_from_outside() { CLIENT_APP_CRASHED } else { CLIENT_APP_RAISED };
                // Python lists the frames of the thread at fault last, and the innermost first.
                let frames = traceback.lines().filter(|line| line.starts_with("  File "));
                let mut frames: Vec<_> =
                    frames.take_while(|line| !line.contains("/worker.py\"")).collect();
                frames.reverse();
                let heading = if frames.is_empty() { "" } else { TRACEBACK };
                Self::Error(code, format!("the ClientApp {exit}{heading}{}", frames.join("\n")))
            }
        }
    }
}

impl Unanswered {
    pub fn unsendable(error: anyhow::Error) -> Self {
        Self::Error(CLIENT_APP_RAISED, format!("its reply cannot be sent: {error:#}"))
    }

    /// `None` if the server has settled the message, and would refuse an error reply too.
    pub fn error_reply(self, to: &flower::Metadata, node: &str) -> Option<Batch> {
        let run_id = to.run_id;
        let (code, reason) = match self {
            // Like the server's own error replies, these name the node.
            Self::Error(code @ CLIENT_APP_CRASHED, reason) => {
                (code, format!("on {node}, {reason}"))
            }
            Self::Error(code, reason) => (code, reason),
            Self::Refused(status)
                if matches!(status.code(), Code::PermissionDenied | Code::Unauthenticated) =>
            {
                tracing::info!("run {run_id}: dropped a message: {}", status.message());
                return None;
            }
            Self::Refused(status) => {
                (CLIENT_APP_RAISED, format!("the server refused the reply: {}", status.message()))
            }
        };
        tracing::warn!("run {run_id}: {reason}");
        Some(bare_reply(to, Some((code, reason))))
    }
}

pub fn bare_reply(to: &flower::Metadata, error: Option<(i64, String)>) -> Batch {
    Batch::bare_reply(to, error, chrono::Utc::now().timestamp_micros() as f64 / 1e6)
}

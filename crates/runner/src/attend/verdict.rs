//! What the end of a ServerApp's process says about its run.

use umbel_host::{Exit, output_tail};
use umbel_run_state::Blame;

use super::{
    files::{AppEnding, AppFiles},
    reports,
};

/// How a run has ended. The default is a completion that needs no words.
#[derive(Default)]
pub struct Verdict {
    /// `None` if the run has completed.
    pub blame: Option<Blame>,
    pub details: String,
}

impl Verdict {
    pub fn failed(blame: Blame, details: String) -> Self {
        Self { blame: Some(blame), details }
    }

    /// What the end of the shim means for a run that has not ended.
    pub fn of_ending(files: &AppFiles) -> Self {
        let tail = output_tail(&files.output);
        let ending = files.read();
        let blame = match &ending {
            Some(AppEnding::Exited(exit)) if exit.is_from_outside() => Blame::Infrastructure,
            Some(AppEnding::Exited(_)) if !reports::was_signalled(files) => Blame::App,
            _ => Blame::Infrastructure,
        };
        let details = match ending {
            Some(AppEnding::Exited(Exit::Status(0)))
                if reports::has_returned(files) && !reports::was_signalled(files) =>
            {
                let details = format!("its ServerApp finished while the server was away{tail}");
                return Self { blame: None, details };
            }
            Some(AppEnding::Exited(exit @ Exit::Status(0))) => {
                format!("the ServerApp {exit} before the end of its work{tail}")
            }
            Some(AppEnding::Exited(exit)) => format!("the ServerApp {exit}{tail}"),
            Some(AppEnding::NotStarted(cause)) => {
                format!("its ServerApp could not be started: {cause}")
            }
            Some(AppEnding::Orphaned { seconds }) => {
                format!(
                    "its ServerApp was ended because the server stayed away for {seconds} s (--orphan-timeout)"
                )
            }
            None => format!(
                "the ServerApp's shim was killed, or its host went down, and no exit status was left{tail}"
            ),
        };
        Self::failed(blame, details)
    }
}

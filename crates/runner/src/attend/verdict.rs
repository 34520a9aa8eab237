//! What the end of a ServerApp's process says about its run.

use umbel_host::{Exit, output_tail};

use super::{
    files::{AppEnding, AppFiles},
    reports,
};

/// What a ServerApp's failure is put down to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Culprit {
    App,
    Infrastructure,
}

/// What the end of the shim means for a run that has not ended.
pub fn verdict(files: &AppFiles) -> Result<String, (Culprit, String)> {
    let tail = output_tail(&files.output);
    let ending = files.read();
    let culprit = match &ending {
        Some(AppEnding::Exited(exit)) if exit.is_from_outside() => Culprit::Infrastructure,
        // Another attempt would ask for the same resources.
        Some(AppEnding::LostNodes(exit)) if *exit == Exit::Status(1) => Culprit::App,
        Some(AppEnding::Exited(_)) if !reports::was_signalled(files) => Culprit::App,
        _ => Culprit::Infrastructure,
    };
    let details = match ending {
        Some(AppEnding::Exited(Exit::Status(0)))
            if reports::has_returned(files) && !reports::was_signalled(files) =>
        {
            return Ok(format!("its ServerApp finished while the server was away{tail}"));
        }
        Some(AppEnding::Exited(exit @ Exit::Status(0))) => {
            format!("the ServerApp {exit} before the end of its work{tail}")
        }
        Some(AppEnding::Exited(exit)) => format!("the ServerApp {exit}{tail}"),
        Some(AppEnding::NotStarted(cause)) => {
            format!("its ServerApp could not be started: {cause}")
        }
        Some(AppEnding::LostNodes(exit)) => {
            format!("the process of its virtual nodes {exit}{tail}")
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
    Err((culprit, details))
}

//! What the end of a ServerApp's process says about its run.

use std::time::Duration;

use umbel_host::{
    Exit, Signal,
    app::files::{AppFiles, Ending},
    python::flwr::{
        output_tail, {self},
    },
};
use umbel_run_state::{Blame, Span};

const OUTSIDE_SIGNALS: [Signal; 4] = [Signal::TERM, Signal::KILL, Signal::INT, Signal::HUP];

/// What the end of the shim means for a run that has not ended.
pub(crate) fn verdict(files: &AppFiles) -> Result<String, (Blame, String)> {
    let tail = output_tail(&files.output);
    let ending = files.read();
    let blame = match &ending {
        // These come from outside: an operator, the batch system, or the kernel out of memory.
        Some(Ending::Exited(Exit::Signal(signal)))
            if OUTSIDE_SIGNALS.map(Signal::as_raw).contains(signal) =>
        {
            Blame::Infrastructure
        }
        Some(Ending::Exited(_)) if !flwr::was_signalled(&files.output) => Blame::App,
        _ => Blame::Infrastructure,
    };
    let details = match ending {
        Some(Ending::Exited(Exit::Status(0))) if flwr::completed_unheard(&files.output) => {
            return Ok(format!("its ServerApp finished while the server was away{tail}"));
        }
        Some(Ending::Exited(exit @ Exit::Status(0))) => {
            format!("the ServerApp {exit} before the end of its work{tail}")
        }
        Some(Ending::Exited(exit)) => format!("the ServerApp {exit}{tail}"),
        Some(Ending::NotStarted(cause)) => format!("its ServerApp could not be started: {cause}"),
        Some(Ending::Orphaned { seconds }) => {
            let absence = Span(Duration::from_secs(seconds));
            format!(
                "its ServerApp was ended because the server stayed away for {absence} (--orphan-timeout)"
            )
        }
        None => format!(
            "the ServerApp's shim was killed, or its host went down, and no exit status was left{tail}"
        ),
    };
    Err((blame, details))
}

//! What the end of a ServerApp's process says about its run.

use std::time::Duration;

use umbel_host::{
    Exit, Signal,
    app::files::{AppEnding, AppFiles},
    output_tail,
    python::runner,
};
use umbel_run_state::{Blame, HumanDuration};

const OUTSIDE_SIGNALS: [Signal; 4] = [Signal::TERM, Signal::KILL, Signal::INT, Signal::HUP];

/// What the end of the shim means for a run that has not ended.
pub(crate) fn verdict(files: &AppFiles) -> Result<String, (Blame, String)> {
    let tail = output_tail(&files.output);
    let ending = files.read();
    let blame = match &ending {
        // These come from outside: an operator, the batch system, or the kernel out of memory.
        Some(AppEnding::Exited(Exit::Signal(signal)))
            if OUTSIDE_SIGNALS.map(Signal::as_raw).contains(signal) =>
        {
            Blame::Infrastructure
        }
        Some(AppEnding::Exited(_)) if !runner::was_signalled(files) => Blame::App,
        _ => Blame::Infrastructure,
    };
    let details = match ending {
        Some(AppEnding::Exited(Exit::Status(0)))
            if runner::has_returned(files) && !runner::was_signalled(files) =>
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
        Some(AppEnding::Orphaned { seconds }) => {
            let absence = HumanDuration(Duration::from_secs(seconds));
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

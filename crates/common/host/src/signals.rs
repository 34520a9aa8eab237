//! The signals that ask a process to end.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

pub const TERMINATE: &str = "SIGTERM";

/// Catches them from now on. The future gives the name of the first.
pub fn termination() -> io::Result<impl Future<Output = &'static str>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => TERMINATE,
            _ = interrupt.recv() => "SIGINT",
        }
    })
}

/// What a batch system is asked to send some time before it ends a job.
pub const WARNING: &str = "SIGUSR1";

pub fn termination_or_warning() -> io::Result<impl Future<Output = &'static str>> {
    let (termination, mut warning) = (termination()?, signal(SignalKind::user_defined1())?);
    Ok(async move {
        tokio::select! {
            name = termination => name,
            _ = warning.recv() => WARNING,
        }
    })
}

/// Makes a write past `ulimit -f` fail like one to a full disk, instead of killing the process.
pub fn survive_file_size_limit() -> io::Result<()> {
    signal(SignalKind::from_raw(crate::Signal::XFSZ.as_raw())).map(drop)
}

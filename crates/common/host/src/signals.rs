//! The signals that ask a process to end.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::IntoStaticStr)]
pub enum EndSignal {
    #[strum(serialize = "SIGTERM")]
    Terminate,
    #[strum(serialize = "SIGINT")]
    Interrupt,
    /// What a batch system is asked to send some time before it ends a job.
    #[strum(serialize = "SIGUSR1")]
    Warning,
}

/// Catches them from now on. The future gives the first.
pub fn termination() -> io::Result<impl Future<Output = EndSignal>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => EndSignal::Terminate,
            _ = interrupt.recv() => EndSignal::Interrupt,
        }
    })
}

pub fn termination_or_warning() -> io::Result<impl Future<Output = EndSignal>> {
    let (termination, mut warning) = (termination()?, signal(SignalKind::user_defined1())?);
    Ok(async move {
        tokio::select! {
            first = termination => first,
            _ = warning.recv() => EndSignal::Warning,
        }
    })
}

/// Makes a write past `ulimit -f` fail like one to a full disk, instead of killing the process.
pub fn survive_file_size_limit() -> io::Result<()> {
    signal(SignalKind::from_raw(crate::Signal::XFSZ.as_raw())).map(drop)
}

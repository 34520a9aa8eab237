//! What Umbel does with the host that it runs on. All that is particular to Linux is here.

pub mod below;
pub mod breakpoints;
pub mod channel;
pub mod confine;
pub mod disk;
mod file_version;
mod gpus;
pub mod inputs;
pub mod locks;
pub mod no_proxy;
mod output;
pub mod preload;
pub mod process;
pub mod python;
pub mod reaper;
pub mod resources;
pub mod signals;
mod sockets;
pub mod stacks;

use std::{fs::DirBuilder, io, os::unix::fs::DirBuilderExt, path::Path};

pub use file_version::FileVersion;
pub use output::{output_tail, quote_tail, read_chunk};
pub use process::{Exit, Process, Signal};
pub use sockets::Socket;

/// This path still works after an upgrade has replaced the file.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

/// Differs after each boot of the host.
pub fn this_boot() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Also makes the folders above it. Those that exist keep their modes.
pub fn make_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Raises the soft limit on open files to the hard one, if that is allowed.
pub fn allow_most_open_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A mistake in what the user asked for. The command ends with the exit status for wrong usage.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(String);

pub fn usage_error(message: impl std::fmt::Display) -> anyhow::Error {
    UsageError(format!("{message:#}")).into()
}

//! What Umbel does with the host that it runs on. All that is particular to Linux is here.

pub mod app;
pub mod process;
pub mod python;
pub mod reaper;
pub mod signals;
mod sockets;

pub use process::{Exit, Process, Signal};
pub use sockets::Socket;

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

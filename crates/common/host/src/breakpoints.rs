//! Joins a debugger in any of a run's processes to the terminal of the command that follows the run.
//! `app/debugging.py` is the other side.
//!
//! They meet at abstract sockets that are named after the run, so nothing between the two needs to
//! know of them. The debugger sends its output, and a zero byte for each line that it wants.

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Write},
    os::{
        fd::AsFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream},
    },
    thread,
};

use rustix::{
    net::{Shutdown, shutdown, sockopt::socket_peercred},
    process::geteuid,
};

fn address(purpose: &str, run: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("umbel-{purpose}-{run}"))
}

/// Whether a process of the run on this host stands at a debugger's prompt.
pub fn is_at_prompt(run: u64) -> bool {
    let probe = || UnixDatagram::unbound()?.connect_addr(&address("prompt", run)?);
    probe().is_ok()
}

/// Serves a run's debuggers until it is dropped.
pub struct Terminal(UnixListener);

impl Terminal {
    /// `None` unless this process reads from a terminal, and no other command serves the run.
    pub fn lend(run: u64) -> Option<Self> {
        let bind = || UnixListener::bind_addr(&address("terminal", run)?);
        let listener = io::stdin().is_terminal().then(bind)?.ok()?;
        let own = listener.try_clone().ok()?;
        thread::spawn(move || {
            for debugger in own.incoming().map_while(Result::ok) {
                // Anyone on the host can connect, and must not get what the user types.
                if socket_peercred(&debugger).is_ok_and(|peer| peer.uid == geteuid()) {
                    let _ = converse(debugger);
                }
            }
        });
        Some(Self(listener))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = shutdown(&self.0, Shutdown::Both);
    }
}

fn converse(mut debugger: UnixStream) -> io::Result<()> {
    // Without a buffer, a line that was typed ahead stays for the next breakpoint or the shell.
    let mut keyboard = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut buffer = [0; 4096];
    while let count @ 1.. = debugger.read(&mut buffer)? {
        for piece in buffer[..count].split_inclusive(|&byte| byte == 0) {
            let text = piece.strip_suffix(&[0]);
            io::stderr().write_all(text.unwrap_or(piece))?;
            let mut letter = [0];
            while text.is_some() && letter != *b"\n" {
                keyboard.read_exact(&mut letter)?;
                debugger.write_all(&letter)?;
            }
        }
    }
    Ok(())
}

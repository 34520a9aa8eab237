//! `umbel confine`, which gives up all that lies outside a boundary and then becomes the app.

use std::{
    ffi::OsString,
    io,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Boundary, Extent, Hiding, mounts};
use crate::{THIS_PROGRAM, preload, process};

/// Whether the confined program loads the library of [`preload`]. It cannot use its parent's copy.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Preload {
    Library,
    Nothing,
}

/// The argument of `umbel confine`. It is no file, since another app might be able to change that.
#[derive(Serialize, Deserialize)]
enum Order {
    Enter(Boundary, Preload),
    Move { pid: u32, from: Boundary, to: Boundary },
    CoverAgain { pid: u32, boundary: Boundary },
}

impl Order {
    fn words(&self) -> io::Result<Vec<OsString>> {
        Ok([THIS_PROGRAM, "confine", &serde_json::to_string(self)?, "--"].map(Into::into).into())
    }

    /// In a process of its own. Blocks.
    fn carry_out(&self) -> io::Result<()> {
        let words = self.words()?;
        let output = Command::new(THIS_PROGRAM).args(&words[1..]).stdin(Stdio::null()).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        let cause = said.trim().trim_start_matches("error: ");
        output.status.success().then_some(()).ok_or_else(|| io::Error::other(cause))
    }
}

impl Boundary {
    /// The words to put before a command.
    pub fn prefix(&self, preload: Preload) -> io::Result<Vec<OsString>> {
        Order::Enter(self.clone(), preload).words()
    }

    /// Whether a process on this host can be confined so, and why not. Blocks.
    pub fn try_out(&self) -> io::Result<()> {
        Order::Enter(self.clone(), Preload::Nothing).carry_out()
    }

    /// Landlock's rules are final, but mounts can be changed from outside.
    pub fn can_become(&self, other: &Self) -> bool {
        let has_mounts = |it: &Self| it.extent == Extent::Everything(Hiding::Mounts);
        has_mounts(self)
            && has_mounts(other)
            && self.protected == other.protected
            && self.covered == other.covered
    }

    /// Moves a child that was started inside this boundary to one that it [can become](Self::can_become).
    /// After an error, the child must be ended. Blocks.
    pub fn move_process(&self, pid: u32, to: &Self) -> io::Result<()> {
        Order::Move { pid, from: self.clone(), to: to.clone() }.carry_out()
    }

    /// Covers the protected paths for all confined processes below this one, where another file has
    /// taken the place of a covered one. A process for which that fails is killed. Blocks.
    pub fn cover_again(&self) -> io::Result<()> {
        let mut outcome = Ok(());
        for process in mounts::covered_descendants() {
            match (Order::CoverAgain { pid: process.pid, boundary: self.clone() }).carry_out() {
                Ok(()) => {}
                // Others may live on in its namespace.
                Err(_) if !process.is_running() => return self.cover_again().and(outcome),
                Err(error) => {
                    process::end(|| process.tree(), Duration::ZERO);
                    outcome = Err(error);
                }
            }
        }
        outcome
    }
}

/// Replaces this process with the command, confined. Returns if there is no command.
pub fn exec(order: &str, command: &[OsString]) -> io::Result<()> {
    let (boundary, preload) = match serde_json::from_str(order)? {
        Order::Enter(boundary, preload) => (boundary, preload),
        Order::Move { pid, from, to } => return mounts::replace_exceptions(pid, &from, &to),
        Order::CoverAgain { pid, boundary } => return mounts::cover_again(pid, &boundary),
    };
    let failed = |error| io::Error::other(format!("cannot confine the app: {error}"));
    boundary.enforce().map_err(failed)?;
    let Some((program, arguments)) = command.split_first() else { return Ok(()) };
    let library = (preload == Preload::Library).then(preload::variable_for_exec).transpose()?;
    let error = Command::new(program).args(arguments).envs(library).exec();
    Err(io::Error::other(format!("cannot start {}: {error}", program.display())))
}

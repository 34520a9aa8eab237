//! `umbel link`: makes a Python environment's `flower-superlink` start Umbel, and undoes that.

use std::{
    env, fs,
    io::{self, ErrorKind, Write},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::Context;
use umbel_client::{Status, usage};

const SCRIPT: &str = "flower-superlink";
const SET_ASIDE: &str = "flower-superlink.stock";

#[derive(clap::Args)]
pub struct Args {
    /// The environment's folder, which holds bin/flwr [default: that of the flwr on PATH]
    #[arg(long, value_name = "DIR")]
    env: Option<PathBuf>,
    /// Put flwr's own flower-superlink back
    #[arg(long)]
    undo: bool,
}

/// What bears the name `flower-superlink`.
enum NameHolder {
    Stock,
    Umbel,
    /// After flwr was uninstalled, or this command was interrupted.
    Nobody,
}

fn holder(script: &Path, umbel: &Path) -> anyhow::Result<NameHolder> {
    // The program that an earlier link led to may be gone.
    let is_umbel = |target: PathBuf| target.ends_with("umbel") || target == umbel;
    if fs::read_link(script).is_ok_and(is_umbel) {
        return Ok(NameHolder::Umbel);
    }
    match fs::read(script) {
        Ok(text) if String::from_utf8_lossy(&text).contains("\nfrom flwr.") => {
            Ok(NameHolder::Stock)
        }
        // Such as a shim of pyenv, which would be written anew through the link.
        Ok(_) => Err(usage(format!(
            "{} is not the script that flwr installs; name flwr's environment with --env",
            script.display()
        ))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(NameHolder::Nobody),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", script.display())),
    }
}

fn bin_dir(environment: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    let named = environment.map(|dir| dir.join("bin"));
    named
        .or_else(|| Some(which::which("flwr").ok()?.parent()?.to_owned()))
        .ok_or_else(|| usage("flwr is not on PATH; activate its environment, or give --env"))
}

pub fn run(Args { env: environment, undo }: Args) -> anyhow::Result<Status> {
    let bin = bin_dir(environment)?;
    let (script, set_aside) = (bin.join(SCRIPT), bin.join(SET_ASIDE));
    let umbel = env::current_exe().context("cannot find this program's own file")?;
    let holder = holder(&script, &umbel)?;
    let (shown, has_stock) = (script.display(), set_aside.symlink_metadata().is_ok());

    let (change, outcome) = match (holder, undo) {
        (NameHolder::Nobody, _) if !has_stock => {
            return Err(usage(format!("there is no {shown}; install flwr there")));
        }
        (NameHolder::Stock, false) => (
            fs::rename(&script, &set_aside).and_then(|()| symlink(&umbel, &script)),
            linked(&umbel),
        ),
        (NameHolder::Umbel, false) => {
            (fs::remove_file(&script).and_then(|()| symlink(&umbel, &script)), linked(&umbel))
        }
        (NameHolder::Nobody, false) => (symlink(&umbel, &script), linked(&umbel)),
        (NameHolder::Umbel | NameHolder::Nobody, true) if has_stock => {
            (fs::rename(&set_aside, &script), "is flwr's own again".to_owned())
        }
        (NameHolder::Umbel | NameHolder::Nobody, true) => {
            (fs::remove_file(&script), "is gone; reinstall flwr to get its own".to_owned())
        }
        // A reinstalled flwr has replaced the link, and what was set aside may be out of date.
        (NameHolder::Stock, true) if has_stock => {
            (fs::remove_file(&set_aside), "is flwr's own already".to_owned())
        }
        (NameHolder::Stock, true) => (Ok(()), "is flwr's own already".to_owned()),
    };
    change.with_context(|| format!("cannot replace {shown}"))?;
    writeln!(io::stdout(), "{shown} {outcome}")?;
    Ok(Status::Completed)
}

fn linked(umbel: &Path) -> String {
    format!("now starts {}. `umbel link --undo` puts flwr's own back", umbel.display())
}

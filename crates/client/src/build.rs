//! Turns an app folder into a FAB: what the installed `flwr build` packs, less Umbel's own files.

use std::{fs, path::Path, process::Stdio};

use anyhow::Context;
use bytes::Bytes;
use tokio::process::Command;
use umbel_campaign::CampaignFile;
use umbel_host::python::flwr::python_of;
use umbel_wire::{flower::repack, state_files};

use crate::usage;

const BUILD: &str = include_str!("build.py");

pub async fn fab(app: &Path, state_dir: &Path) -> anyhow::Result<Bytes> {
    let unreadable = |error| usage(format!("cannot read {}: {error}", app.display()));
    let app = app.canonicalize().map_err(unreadable)?;
    if app.is_file() {
        return fs::read(&app).map(Bytes::from).map_err(unreadable);
    }
    if !app.join("pyproject.toml").is_file() {
        return Err(usage(format!(
            "{} is not a Flower app: it has no pyproject.toml",
            app.display()
        )));
    }

    const NO_FLWR: &str = "cannot start `flwr build`; is flwr installed and on PATH?";
    let built = tempfile::NamedTempFile::new()?;
    let output = Command::new(python_of(&which::which("flwr").ok().context(NO_FLWR)?))
        .args(["-c", BUILD])
        .args([&app, built.path()])
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await
        .context(NO_FLWR)?;
    let packed = Bytes::from(fs::read(built)?);
    if !output.status.success() || packed.is_empty() {
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        return Err(usage(format!("`flwr build` failed:\n{}", said.trim_end())));
    }
    let state_dir = state_dir.canonicalize().ok();
    let fab = repack::without(packed, |name| is_foreign(&app, name.as_ref(), state_dir.as_deref()));
    fab.map_err(usage)
}

/// Whether a file or folder below the app's folder is no part of the app.
pub(crate) fn is_foreign(app: &Path, name: &Path, state_dir: Option<&Path>) -> bool {
    let path = app.join(name);
    let in_state =
        state_dir.and_then(|dir| path.strip_prefix(dir).ok().filter(|_| dir.starts_with(app)));
    let is_state =
        in_state.and_then(|inside| inside.iter().next()?.to_str()).is_some_and(state_files::is_own);
    let mut folders = path.ancestors().take_while(|&folder| folder != app);
    // Or a longer sweep would be a changed app.
    let is_campaign =
        name.extension().is_some_and(|end| end == "toml") && CampaignFile::read(&path).is_ok();
    let is_marked = |folder: &Path| {
        ["pyvenv.cfg", state_files::RUN_MARK].iter().any(|mark| folder.join(mark).exists())
    };
    is_state || is_campaign || folders.any(is_marked)
}

//! Turns an app folder into a FAB, with the installed `flwr build`.
//!
//! That packs every file of certain types below the app, so it is given a copy without Umbel's state
//! and campaign files.

use std::{fs, os::unix::fs::symlink, path::Path, process::Stdio};

use anyhow::Context;
use tokio::process::Command;
use umbel_campaign::CampaignFile;
use walkdir::{DirEntry, WalkDir};

use crate::exit::Status;

/// What any release packs or consults. Data sets and checkpoints need not be copied.
const EXTENSIONS: &[&str] = &["py", "toml", "md", "yaml", "yml", "json", "jsonl"];
const NAMES: &[&str] = &["LICENSE", ".gitignore"];

pub async fn fab(app: &Path, state_dir: &Path) -> anyhow::Result<Vec<u8>> {
    let usage = |error| Status::Usage.because(format!("cannot read {}: {error}", app.display()));
    let app = app.canonicalize().map_err(usage)?;
    if app.is_file() {
        return fs::read(&app).map_err(usage);
    }
    if !app.join("pyproject.toml").is_file() {
        return Err(Status::Usage
            .because(format!("{} is not a Flower app: it has no pyproject.toml", app.display())));
    }

    let scratch = tempfile::tempdir()?;
    let staged = scratch.path().join("app");
    stage(&app, &staged, state_dir).with_context(|| format!("cannot copy {}", app.display()))?;
    let output = Command::new("flwr")
        .args(["build", "--app"])
        .arg(&staged)
        .current_dir(&scratch)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await
        .context("cannot start `flwr build`; is flwr installed and on PATH?")?;
    let mut built = fs::read_dir(&scratch)?.flatten().map(|entry| entry.path());
    match built.find(|path| path.extension().is_some_and(|end| end == "fab")) {
        Some(fab) if output.status.success() => Ok(fs::read(fab)?),
        _ => {
            let said =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            let said = said.replace(&*staged.to_string_lossy(), &app.to_string_lossy());
            Err(Status::Usage.because(format!("`flwr build` failed:\n{}", said.trim_end())))
        }
    }
}

fn stage(app: &Path, staged: &Path, state_dir: &Path) -> anyhow::Result<()> {
    let state_dir = state_dir.canonicalize().ok();
    let is_foreign = |entry: &DirEntry| {
        let path = entry.path();
        entry.depth() > 0
            && entry.file_type().is_dir()
            && (Some(path) == state_dir.as_deref()
                || [".umbel", ".git"].iter().any(|name| entry.file_name() == *name)
                || path.join("pyvenv.cfg").exists())
    };
    for entry in WalkDir::new(app).into_iter().filter_entry(|entry| !is_foreign(entry)) {
        let entry = entry?;
        let is_packed =
            entry.path().extension().is_some_and(|end| EXTENSIONS.iter().any(|e| end == *e))
                || NAMES.iter().any(|name| entry.file_name() == *name);
        // Or a longer sweep would be a changed app.
        let is_campaign = || {
            entry.path().extension().is_some_and(|end| end == "toml")
                && CampaignFile::read(entry.path()).is_ok()
        };
        if entry.file_type().is_dir() || !is_packed || is_campaign() {
            continue;
        }
        let copy = staged.join(entry.path().strip_prefix(app)?);
        fs::create_dir_all(copy.parent().unwrap_or(staged))?;
        // Releases differ on whether they follow links, so a link stays one.
        if entry.path_is_symlink() {
            symlink(entry.path(), copy)?
        } else {
            _ = fs::copy(entry.path(), copy)?
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_has_the_app_without_state_environments_or_data() {
        let (app, staged) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let kept = ["pkg/task.py", "pyproject.toml"];
        let left =
            [".umbel/server.json", "state/server.json", "env/pyvenv.cfg", "env/a.py", "data.npy"];
        for name in kept.iter().chain(&left) {
            fs::create_dir_all(app.path().join(name).parent().unwrap()).unwrap();
            fs::write(app.path().join(name), "").unwrap();
        }
        stage(&app.path().canonicalize().unwrap(), staged.path(), &app.path().join("state"))
            .unwrap();
        let files = WalkDir::new(&staged)
            .sort_by_file_name()
            .into_iter()
            .flatten()
            .filter(|e| e.file_type().is_file());
        let files: Vec<_> =
            files.map(|e| e.path().strip_prefix(&staged).unwrap().display().to_string()).collect();
        assert_eq!(files, kept);
    }
}

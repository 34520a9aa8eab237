//! Fills a folder of the user's, and never replaces what is in it.

use std::{fs, io, path::Path};

use anyhow::Context;
use serde::Serialize;
use umbel_run_state::RunId;
use umbel_wire::state_files::RUN_MARK;

#[derive(Serialize)]
pub struct PulledFile {
    /// Its path in the folder.
    pub name: String,
    pub bytes: u64,
}

impl PulledFile {
    pub(super) fn new(name: &Path, bytes: u64) -> Self {
        Self { name: name.display().to_string(), bytes }
    }
}

/// What a folder was filled with.
#[derive(Serialize)]
pub struct Pulled {
    pub run: String,
    pub folder: String,
    pub files: Vec<PulledFile>,
    left_out: Vec<String>,
    /// The round of the checkpoint whose model is among the files.
    pub model_round: Option<u32>,
}

impl Pulled {
    pub(super) fn new(
        run: RunId,
        folder: &Path,
        files: Vec<PulledFile>,
        left_out: Vec<String>,
    ) -> Self {
        let (run, folder) = (run.to_string(), folder.display().to_string());
        Self { run, folder, files, left_out, model_round: None }
    }

    /// Whether the folder holds nothing of the user's own.
    pub fn is_all_of(&self, folder: &Path) -> bool {
        let is_pulled = |entry: fs::DirEntry| {
            self.files.iter().any(|file| Path::new(&file.name).starts_with(entry.file_name()))
        };
        fs::read_dir(folder).is_ok_and(|entries| entries.flatten().all(is_pulled))
    }
}

/// Never writing into a folder that was there keeps its links from leading anywhere.
pub(super) fn require_free(folder: &Path, name: &Path) -> io::Result<()> {
    let top = name.iter().next().unwrap_or_default();
    match folder.join(top).symlink_metadata() {
        Ok(_) => Err(io::Error::other(format!("it has {top:?} already; name another with --to"))),
        Err(_) => Ok(()),
    }
}

/// `write` fills a draft, and what it puts `within` that appears in the folder only when it is done.
pub(super) fn fill(
    folder: &Path,
    within: &Path,
    write: impl FnOnce(&Path) -> io::Result<Vec<PulledFile>>,
) -> anyhow::Result<Vec<PulledFile>> {
    let is_new = !folder.exists();
    let filled = fs::create_dir_all(folder).and_then(|()| {
        let draft = tempfile::Builder::new().prefix(".umbel-pull-").tempdir_in(folder)?;
        let files = write(draft.path())?;
        let entries = fs::read_dir(draft.path().join(within)).into_iter().flatten();
        let entries = entries.collect::<io::Result<Vec<_>>>()?;
        entries.iter().try_for_each(|entry| require_free(folder, entry.file_name().as_ref()))?;
        entries
            .iter()
            .try_for_each(|entry| fs::rename(entry.path(), folder.join(entry.file_name())))?;
        Ok(files)
    });
    if is_new {
        // Only if it stayed empty.
        let _ = fs::remove_dir(folder);
    }
    filled.with_context(|| format!("cannot fill {}", folder.display()))
}

/// Says whose files a folder has, which also keeps them out of an app that it lies in. `what` is a
/// run's id if they are all its outputs.
pub fn mark(folder: &Path, what: impl std::fmt::Display) -> anyhow::Result<()> {
    let path = folder.join(RUN_MARK);
    fs::write(&path, format!("{what}\n"))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn has_files(folder: &Path) -> bool {
    fs::read_dir(folder).into_iter().flatten().flatten().any(|entry| entry.file_name() != RUN_MARK)
}

pub fn marked_run(folder: &Path) -> Option<RunId> {
    fs::read_to_string(folder.join(RUN_MARK)).ok()?.trim().parse().ok()
}

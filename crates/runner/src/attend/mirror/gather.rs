//! Turns what a run wrote in its mirror into outputs.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufRead, BufReader},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use super::{Mirror, change_time, is_tool_folder, stamp};
use crate::attend::own_copy::is_byproduct;

/// How many entries one search for changes looks at.
const MOST_SEARCHED: usize = 100_000;
const MOST_NAMED: usize = 5;
/// Holds an output whose name the app has also used in its output folder.
const NAME_TAKEN: &str = "_cwd";

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    /// The ServerApp's exit handlers may still be running, so its files stay where they are.
    First { has_completed: bool },
    /// The mirror goes.
    Last,
}

/// For the run's log.
#[derive(Default)]
pub struct Gathered {
    pub remarks: Vec<String>,
    pub warning: Option<String>,
}

fn listed(names: &[PathBuf]) -> String {
    let named: Vec<_> =
        names.iter().take(MOST_NAMED).map(|name| name.display().to_string()).collect();
    match names.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().map(|meta| (meta.dev(), meta.ino())).ok();
    identity(a).is_some_and(|a| identity(b) == Some(a))
}

fn has_same_bytes(a: &Path, b: &Path) -> bool {
    let compare = || {
        let (mut a, mut b) = (BufReader::new(File::open(a)?), BufReader::new(File::open(b)?));
        loop {
            let (x, y) = (a.fill_buf()?, b.fill_buf()?);
            let len = x.len().min(y.len());
            if len == 0 || x[..len] != y[..len] {
                return io::Result::Ok(x.is_empty() && y.is_empty());
            }
            a.consume(len);
            b.consume(len);
        }
    };
    is_same_file(a, b) || compare().unwrap_or(false)
}

/// Not every file system has hard links, and none has them to another.
fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::hard_link(from, to).or_else(|_| fs::copy(from, to).map(drop))
}

/// The library copies a file that is opened for writing, even if nothing is written then.
fn is_unchanged_copy(copy: &Path, real: &Path) -> bool {
    let time = |path: &Path| path.metadata().and_then(|meta| meta.modified()).ok();
    time(copy) == time(real) && has_same_bytes(copy, real)
}

/// Gives later runs a shared folder that this run was the first to make, whole or not at all.
fn share(made: &Path, real: &Path) -> io::Result<()> {
    if !made.symlink_metadata()?.is_dir() || real.exists() {
        return Ok(());
    }
    let parent = real.with_file_name("");
    fs::create_dir_all(&parent)?;
    let draft = tempfile::TempDir::with_prefix_in(".umbel-shared-", parent)?;
    for entry in WalkDir::new(made).min_depth(1) {
        let entry = entry?;
        let to = draft.path().join(entry.path().strip_prefix(made).map_err(io::Error::other)?);
        match entry.file_type() {
            kind if kind.is_dir() => fs::create_dir(to)?,
            kind if kind.is_symlink() => {
                std::os::unix::fs::symlink(fs::read_link(entry.path())?, to)?
            }
            _ => link_or_copy(entry.path(), &to)?,
        }
    }
    fs::rename(draft.path(), real)
}

impl Mirror {
    /// Blocks.
    pub fn gather(&mut self, outputs: &Path, pass: Pass) -> Gathered {
        let mut gather = Gathered::default();
        if let Some(root) = self.root() {
            if pass == (Pass::First { has_completed: true }) {
                self.shared_places().iter().for_each(|(real, made)| _ = share(made, real));
            }
            match self.keep_written(root, outputs) {
                Ok(()) if pass == Pass::Last => _ = fs::remove_dir_all(root),
                Ok(()) => {}
                Err(error) => {
                    let root = root.display();
                    let text = format!("not all that it wrote could be kept ({error}); see {root}");
                    gather.warning = Some(text);
                }
            }
        }
        // Only once: by a second pass, the next run may be writing already.
        if self.working_dir().is_some() && !std::mem::replace(&mut self.is_checked, true) {
            gather.remarks.extend(self.remark_on_shared());
        }
        gather
    }

    fn keep_written(&self, root: &Path, outputs: &Path) -> io::Result<()> {
        if !root.exists() {
            return Ok(());
        }
        let copied: HashMap<_, _> =
            self.copied.iter().map(|(name, stamp)| (Path::new(name), stamp)).collect();
        let (entries, shared) = (WalkDir::new(root).into_iter(), self.shared_places());
        for entry in entries.filter_entry(|entry| !is_byproduct(entry.path())) {
            let entry = match entry {
                // The app's exit handlers may be removing their temporary files.
                Err(error)
                    if error.io_error().is_some_and(|e| e.kind() == io::ErrorKind::NotFound) =>
                {
                    continue;
                }
                other => other?,
            };
            let (path, Ok(meta)) = (entry.path(), entry.metadata()) else { continue };
            let name = self.name_of(path);
            if !meta.is_file() || copied.get(&*name) == Some(&&stamp(&meta)) {
                continue;
            }
            let is_shared = shared.iter().any(|(real, place)| {
                path.strip_prefix(place).is_ok_and(|rest| has_same_bytes(path, &real.join(rest)))
            });
            let real = self.real_path_of(path);
            if !is_shared && !real.is_some_and(|real| is_unchanged_copy(path, &real)) {
                keep(path, outputs, &name)?;
            }
        }
        Ok(())
    }

    /// The real files below these names that have changed since the run began.
    fn changed(&self, names: impl IntoIterator<Item: AsRef<Path>>) -> Vec<PathBuf> {
        let Some(began) = self.began else { return Vec::new() };
        let (mut changed, mut seen) = (Vec::new(), 0);
        for name in names {
            let entries = WalkDir::new(self.real().join(&name)).into_iter().filter_entry(|entry| {
                let may_be_folder = !entry.file_type().is_file();
                !(self.is_state(entry.path()) || may_be_folder && is_tool_folder(entry.path()))
            });
            for entry in entries.flatten() {
                seen += 1;
                if seen > MOST_SEARCHED {
                    return changed;
                }
                let path = entry.path();
                let meta = path.metadata().ok().filter(|meta| meta.is_file());
                if meta.is_some_and(|meta| change_time(&meta) > began) {
                    changed.extend(path.strip_prefix(self.real()).map(Path::to_owned));
                }
            }
        }
        changed.sort();
        changed
    }

    fn remark_on_shared(&self) -> Option<String> {
        let names = Some(self.changed(&self.shared)).filter(|names| !names.is_empty())?;
        let names = listed(&names);
        Some(format!("written to what all runs share, and so not kept with this one: {names}"))
    }
}

/// Puts a file among the outputs, without replacing one that the app put there itself.
fn keep(from: &Path, outputs: &Path, name: &Path) -> io::Result<()> {
    let (usual, aside) = (outputs.join(name), outputs.join(NAME_TAKEN).join(name));
    match usual.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => link_or_copy(from, &usual),
        _ if has_same_bytes(from, &usual) => Ok(()),
        _ => {
            let _ = fs::remove_file(&aside);
            link_or_copy(from, &aside)
        }
    }
}

//! Turns what a run wrote in its mirror into outputs, and finds the writes that got past it.

use std::{
    collections::HashMap,
    fs::{
        File, {self},
    },
    io::{
        BufRead, BufReader, {self},
    },
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use super::{Mirror, change_time, is_tool_folder, stamp};

/// How many entries one search for changes looks at.
const MOST_SEARCHED: usize = 100_000;
const MOST_NAMED: usize = 5;
/// Stands for `..` in the name of an output.
const UP: &str = "_up";
/// Holds an output whose name the app has also used in its output folder.
const NAME_TAKEN: &str = "_cwd";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pass {
    /// The ServerApp's exit handlers may still be running, so its files stay where they are.
    First { has_completed: bool },
    /// The mirror goes.
    Last,
}

/// For the run's log.
#[derive(Default)]
pub(crate) struct Gathered {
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

/// Where a batch system or a shell puts what programs print, which changes all the time.
fn is_console(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    (name.starts_with("slurm-") && name.ends_with(".out"))
        || ["/proc/self/fd/1", "/proc/self/fd/2"].iter().any(|own| is_same_file(path, own.as_ref()))
}

impl Mirror {
    /// Blocks.
    pub fn gather(&mut self, outputs: &Path, pass: Pass) -> Gathered {
        let mut gather = Gathered::default();
        let mut warnings = Vec::new();
        if let Some((root, here)) = &self.built {
            let (root, here) = (Path::new(root), Path::new(here));
            if pass == (Pass::First { has_completed: true }) {
                self.shared.iter().for_each(|name| _ = self.share(here, name.as_ref()));
            }
            match self.keep_written(root, here, outputs) {
                Ok(()) if pass == Pass::Last => _ = fs::remove_dir_all(root),
                Ok(()) => {}
                Err(error) => warnings.push(format!(
                    "not all that it wrote could be kept ({error}); see {}",
                    here.display()
                )),
            }
            // Only once: by a second pass, the next run may be writing already.
            if !std::mem::replace(&mut self.is_checked, true) {
                warnings.extend(self.check_links(outputs, &mut gather.remarks));
            }
        }
        Gathered { warning: (!warnings.is_empty()).then(|| warnings.join("; ")), ..gather }
    }

    /// Gives later runs a shared folder that this run was the first to make, whole or not at all.
    fn share(&self, here: &Path, name: &Path) -> io::Result<()> {
        let (made, real) = (here.join(name), self.real().join(name));
        if !made.symlink_metadata()?.is_dir() || real.exists() {
            return Ok(());
        }
        let parent = real.with_file_name("");
        fs::create_dir_all(&parent)?;
        let draft = tempfile::TempDir::with_prefix_in(".umbel-shared-", parent)?;
        for entry in WalkDir::new(&made).min_depth(1) {
            let entry = entry?;
            let to = draft.path().join(entry.path().strip_prefix(&made).map_err(io::Error::other)?);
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

    fn keep_written(&self, root: &Path, here: &Path, outputs: &Path) -> io::Result<()> {
        if !root.exists() {
            return Ok(());
        }
        let copied: HashMap<_, _> =
            self.copied.iter().map(|(name, stamp)| (Path::new(name), stamp)).collect();
        let entries = WalkDir::new(root).into_iter();
        for entry in entries.filter_entry(|entry| entry.file_name() != "__pycache__") {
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
            let mut bases = here.ancestors().enumerate();
            let (ups, inside) = bases
                .find_map(|(ups, base)| Some((ups, path.strip_prefix(base).ok()?)))
                .expect("all is below the root");
            let name_with =
                |up: &str| std::iter::repeat_n(up, ups).collect::<PathBuf>().join(inside);
            let name = name_with("..");
            let is_shared = || {
                self.shared.iter().any(|shared| name.starts_with(shared))
                    && has_same_bytes(path, &self.real().join(&name))
            };
            if meta.is_file() && copied.get(&*name) != Some(&&stamp(&meta)) && !is_shared() {
                keep(path, outputs, &name_with(UP), link_or_copy)?;
            }
        }
        Ok(())
    }

    /// The files below these names that have changed since the run began, and the name at which
    /// the search was given up, if it was.
    fn changed(
        &self,
        names: impl IntoIterator<Item: AsRef<Path>>,
    ) -> (Vec<PathBuf>, Option<PathBuf>) {
        let (mut changed, mut seen) = (Vec::new(), 0);
        for name in names {
            let entries = WalkDir::new(self.real().join(&name)).into_iter().filter_entry(|entry| {
                let may_be_folder = !entry.file_type().is_file();
                !(self.is_state(entry.path()) || may_be_folder && is_tool_folder(entry.path()))
            });
            for entry in entries.flatten() {
                seen += 1;
                if seen > MOST_SEARCHED {
                    return (changed, Some(name.as_ref().to_owned()));
                }
                let path = entry.path();
                let meta = path.metadata().ok().filter(|meta| meta.is_file());
                if meta.is_some_and(|meta| change_time(&meta) > self.began) && !is_console(path) {
                    changed.extend(path.strip_prefix(self.real()).map(Path::to_owned));
                }
            }
        }
        changed.sort();
        (changed, None)
    }

    /// The warning, if a file behind a link has changed.
    fn check_links(&self, outputs: &Path, remarks: &mut Vec<String>) -> Option<String> {
        let (shared, _) = self.changed(&self.shared);
        if !shared.is_empty() {
            remarks.push(format!(
                "written to what all runs share, and so not kept with this one: {}",
                listed(&shared)
            ));
        }
        let (mut changed, unseen) = self.changed(&self.linked);
        changed.retain(|name| !self.shared.iter().any(|shared| name.starts_with(shared)));
        remarks.extend(unseen.map(|name| {
            format!("{} has too many files to check whether this run wrote there; name it under `shared` if it is data", name.display())
        }));
        if changed.is_empty() {
            return None;
        }
        // A later run would write through a hard link.
        let copy = |from: &Path, to: &Path| {
            to.parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::copy(from, to))
                .map(drop)
        };
        let save = |name: &PathBuf| keep(&self.real().join(name), outputs, name, copy).is_ok();
        let fate = match self.is_alone && changed.iter().all(save) {
            true => "its outputs have a copy",
            false => "other runs may have written there too",
        };
        Some(format!(
            "{} changed in {} itself, being too large to give each run its own, and {fate}",
            listed(&changed),
            self.real().display()
        ))
    }
}

/// Puts a file among the outputs, without replacing one that the app put there itself.
fn keep(
    from: &Path,
    outputs: &Path,
    name: &Path,
    put: impl Fn(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    let (usual, aside) = (outputs.join(name), outputs.join(NAME_TAKEN).join(name));
    match usual.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => put(from, &usual),
        _ if has_same_bytes(from, &usual) => Ok(()),
        _ => {
            let _ = fs::remove_file(&aside);
            put(from, &aside)
        }
    }
}

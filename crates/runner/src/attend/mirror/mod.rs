//! Gives each run a tree of its own, which looks like the app's folder and, in a campaign, like the
//! server's working directory.
//!
//! The tree has the stored code, and [borrows](umbel_host::preload) all else from the real folders.
//! So a read finds what it would have found there, and a write stays with the run.

mod build;
mod gather;

use std::{
    ffi::OsString,
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

pub use build::Code;
use build::join;
pub use gather::{Gathered, Pass};
use serde::{Deserialize, Serialize};
use umbel_run_state::{MIRRORED_PARENTS, Policy};
use umbel_wire::state_files;

use super::{
    files::{AppFile, AppFiles},
    own_copy::{APP_FOLDER, AppTree},
};

/// Stands for `..` in the name of an output.
const UP: &str = "_up";

/// Paths are kept as `OsString`s, since JSON cannot hold a `PathBuf` that is not UTF-8.
#[derive(Serialize, Deserialize)]
pub struct Mirror {
    /// The server's working directory.
    real: OsString,
    state_dir: OsString,
    /// The whole mirror, and the place of `real` in it if the run works there.
    built: Option<(OsString, Option<OsString>)>,
    pub app: Option<AppTree>,
    /// By the clock of the file system, which may be another host's. `None` outside a campaign.
    began: Option<ChangeTime>,
    /// The shared paths have been checked for writes.
    is_checked: bool,
    /// Relative to `real`.
    shared: Vec<OsString>,
    /// The stored files, by [`Self::name_of`].
    copied: Vec<(OsString, Stamp)>,
}

impl AppFile for Mirror {
    const NAME: &str = "mirror";
}

type ChangeTime = (i64, i64);

fn change_time(meta: &Metadata) -> ChangeTime {
    (meta.ctime(), meta.ctime_nsec())
}

/// Differs once a copy has been written to or replaced.
type Stamp = (u64, u64, i64, i64);

fn stamp(meta: &Metadata) -> Stamp {
    (meta.ino(), meta.size(), meta.mtime(), meta.mtime_nsec())
}

/// Holds a great many files that an app does not write results to.
fn is_tool_folder(path: &Path) -> bool {
    let names = [".git", "__pycache__", "node_modules"];
    path.file_name().is_some_and(|name| names.iter().any(|known| name == *known))
        || ["pyvenv.cfg", "conda-meta"].iter().any(|sign| path.join(sign).exists())
}

impl Mirror {
    pub fn of(
        real: PathBuf,
        state_dir: &Path,
        policy: Option<&Policy>,
        files: &AppFiles,
    ) -> io::Result<Self> {
        Ok(Self {
            real: real.into(),
            state_dir: state_dir.canonicalize()?.into(),
            built: None,
            app: None,
            began: policy.and(Some(change_time(&files.token().metadata()?))),
            shared: Vec::from_iter(
                policy.unwrap_or(&Policy::default()).shared.iter().map(|it| it.0.clone().into()),
            ),
            is_checked: false,
            copied: Vec::new(),
        })
    }

    pub fn root(&self) -> Option<&Path> {
        self.built.as_ref().map(|(root, _)| root.as_ref())
    }

    pub fn working_dir(&self) -> Option<PathBuf> {
        self.built.as_ref()?.1.as_ref().map(Into::into)
    }

    /// The whole mirror, and the paths in it that all runs share.
    pub fn root_and_shared(&self) -> Option<(OsString, Vec<OsString>)> {
        let shared = self.shared_places().into_iter().map(|(_, place)| place.into());
        Some((self.root()?.into(), shared.collect()))
    }

    /// Each real folder that the mirror shows, and its place.
    fn trees(&self) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        let app = self.app.clone().and_then(|app| Some((app.source?.into(), app.folder.into())));
        app.into_iter().chain(self.working_dir().map(|here| (self.real().to_owned(), here)))
    }

    /// The highest folder above the working directory that the mirror shows, and its place.
    fn top(&self) -> Option<(PathBuf, PathBuf)> {
        let here = self.working_dir()?;
        let levels = self.real().ancestors().zip(here.ancestors()).skip(1).take(MIRRORED_PARENTS);
        levels.last().map(|(real, place)| (real.into(), place.into()))
    }

    fn place_of(&self, real: &Path) -> Option<PathBuf> {
        self.trees().find_map(|(base, place)| Some(join(&place, real.strip_prefix(base).ok()?)))
    }

    fn real_path_of(&self, path: &Path) -> Option<PathBuf> {
        let mut trees = self.trees().chain(self.top());
        trees.find_map(|(base, place)| Some(join(&base, path.strip_prefix(place).ok()?)))
    }

    /// Each real path that all runs share, and its place.
    fn shared_places(&self) -> Vec<(PathBuf, PathBuf)> {
        let mut places = Vec::new();
        for name in self.shared.iter().map(Path::new) {
            let real = join(self.real(), name);
            let by_name = self.working_dir().map(|here| join(&here, name));
            let both = by_name.into_iter().chain(self.place_of(&real));
            places.extend(both.map(|place| (real.clone(), place)));
        }
        places.sort();
        places.dedup();
        places
    }

    /// What a path in the mirror is called among the run's outputs.
    fn name_of(&self, path: &Path) -> PathBuf {
        let (root, here) = (self.root().unwrap_or(path), self.working_dir());
        let is_in_app = path.starts_with(root.join(APP_FOLDER));
        let base = here.as_deref().filter(|_| !is_in_app).unwrap_or(root);
        let name = base.ancestors().enumerate().find_map(|(ups, base)| {
            let above: PathBuf = std::iter::repeat_n(UP, ups).collect();
            Some(above.join(path.strip_prefix(base).ok()?))
        });
        name.unwrap_or_default()
    }

    fn real(&self) -> &Path {
        self.real.as_ref()
    }

    /// Whether a path below `real` is Umbel's own.
    fn is_state(&self, path: &Path) -> bool {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let state_dir = Path::new(&self.state_dir);
        match path.parent() {
            _ if name == state_files::DIR => true,
            Some(parent) if parent == state_dir => state_files::is_own(name),
            // The server of one campaign has its directory inside the one that its user named.
            _ => path == state_dir || path.join("campaigns") == state_dir.with_file_name(""),
        }
    }
}

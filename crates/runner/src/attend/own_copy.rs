//! A run's own copy of its app, on a host that has no mirror for it.
//!
//! The copy begins as a folder of borrowed links to the installed app. So it costs nothing, and what the run
//! writes beside its code never reaches another run.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use umbel_host::preload;
use walkdir::WalkDir;

use super::files::AppFile;

/// Holds the app among a run's files and outputs, unless it lies in or near the working directory.
pub const APP_FOLDER: &str = "_app";

/// Where a run's code is. `tree.py` reads its variables.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AppTree {
    pub folder: OsString,
    /// The submitter's folder, if `folder` mirrors it.
    pub source: Option<OsString>,
    /// The mirror that the run works in, and the real folder that it shows.
    #[serde(default)]
    pub workplace: Option<(OsString, OsString)>,
    /// For `places.c` in the preloaded library.
    #[serde(default)]
    pub places: OsString,
}

/// The bytes of [`AppTree::variables`], for `client/stock.py`.
#[derive(Serialize, Deserialize)]
pub struct TreeVariables(BTreeMap<String, Vec<u8>>);

impl AppFile for TreeVariables {
    const NAME: &str = "tree";
}

impl From<&AppTree> for TreeVariables {
    fn from(tree: &AppTree) -> Self {
        Self(tree.variables().map(|(name, value)| (name.into(), value.into_encoded_bytes())).into())
    }
}

impl AppTree {
    pub fn variables(&self) -> [(&'static str, OsString); 5] {
        let source = self.source.clone().unwrap_or_default();
        let (mirrored, real) = self.workplace.clone().unwrap_or_default();
        [
            ("UMBEL_APP_DIR", self.folder.clone()),
            ("UMBEL_APP_SOURCE", source),
            ("UMBEL_MIRROR_DIR", mirrored),
            ("UMBEL_MIRROR_SOURCE", real),
            ("UMBEL_PLACES", self.places.clone()),
        ]
    }
}

/// Keeps a copy that is there, since a node may have restarted in the middle of the run.
pub fn make(installed: &Path, copy: &Path) -> io::Result<AppTree> {
    copy.parent().map_or(Ok(()), umbel_host::make_private_dir)?;
    if !copy.exists() {
        let draft = tempfile::TempDir::with_prefix_in(preload::DRAFT, copy.with_file_name(""))?;
        for entry in fs::read_dir(installed)? {
            let name = entry?.file_name();
            preload::borrow(&installed.join(&name), &draft.path().join(name))?;
        }
        fs::rename(draft.path(), copy)?;
    }
    Ok(AppTree { folder: copy.into(), ..AppTree::default() })
}

/// The files that the run has written there, relative to `copy`.
pub fn written(copy: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(copy).follow_root_links(false).into_iter();
    let entries = entries.filter_entry(|entry| !is_byproduct(entry.path())).flatten();
    let files = entries.filter(|entry| entry.file_type().is_file());
    files.filter_map(|file| Some(file.path().strip_prefix(copy).ok()?.to_owned())).collect()
}

/// Whether Python or the preloaded library made it, and not the app.
pub fn is_byproduct(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name == b"__pycache__" || name.starts_with(preload::DRAFT.as_bytes())
}

use std::{os::unix::fs::MetadataExt, path::PathBuf, time::SystemTime};

use serde::{Deserialize, Serialize};

/// What a confined app may use, and what it may not.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Boundary {
    pub extent: Extent,
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// Out of reach even where they lie inside something that is allowed. A readable or writable
    /// path inside one of these is an exception to it.
    pub protected: Vec<PathBuf>,
    /// Which file each protected path was when the boundary was drawn. A mount covers a file and not
    /// its name, so it is gone once someone puts another file in that place.
    #[serde(skip)]
    pub covered: Vec<Option<(u64, Option<SystemTime>)>>,
    pub network: Network,
    /// TCP ports at which the server's user might be let in without a secret.
    pub closed_ports: Vec<u16>,
}

/// What an app may use beside the paths that its boundary lists.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Extent {
    /// The system's programs and libraries, and GPUs.
    #[default]
    System,
    /// All that its user may, apart from what is protected.
    Everything(Hiding),
}

/// How protected paths are kept from an app that may use everything else.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Hiding {
    /// They are covered in a mount namespace. Containers and some distributions allow none.
    Mounts,
    /// Landlock allows all that lies beside them. The app can then add nothing directly to a folder
    /// above a protected path, since that right would reach down to the path.
    Rules,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Network {
    #[default]
    Open,
    Closed,
}

/// What would allow an access that was denied. Each continues a sentence about that access.
#[derive(Serialize)]
pub struct Remedies {
    /// Names what denies, as the subject of that sentence.
    pub denier: String,
    pub read: String,
    pub write: String,
    pub network: Option<String>,
}

impl Boundary {
    pub fn note_covered(&mut self) {
        let files = self.protected.iter().map(|path| path.metadata().ok());
        self.covered = files.map(|file| file.map(|it| (it.ino(), it.created().ok()))).collect();
    }

    /// The variable from which `denials.py` explains an error.
    pub fn explanation(&self, remedies: Remedies) -> (&'static str, String) {
        let protected = self.protected.iter().map(|path| path.to_string_lossy());
        let facts =
            serde_json::json!({"remedies": remedies, "protected": Vec::from_iter(protected)});
        ("UMBEL_DENIALS", facts.to_string())
    }

    /// The protected paths without links. One that does not exist yet, such as a database's log, has
    /// a folder that does.
    pub(super) fn resolve_protected(&self) -> Vec<PathBuf> {
        let resolve = |path: &PathBuf| {
            path.canonicalize()
                .ok()
                .or_else(|| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)))
        };
        self.protected.iter().filter_map(resolve).collect()
    }
}

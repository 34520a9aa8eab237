//! The files through which a person at the site and the node talk: what waits, what was decided, and
//! whether the node is paused. They need no running node and no account.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use umbel_run_state::FabHash;

use crate::NodeFiles;

pub struct Desk(PathBuf);

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "decision", rename_all = "snake_case")]
pub enum Decision {
    Approved { time: String },
    Refused { time: String, reason: String },
}

/// A run whose app the site has yet to decide on. All but the hash and the time is the server's word.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    pub hash: FabHash,
    pub run: String,
    pub submitter: String,
    pub since: String,
    pub overrides: serde_json::Map<String, serde_json::Value>,
}

/// A reader finds the old content or the new one, also after a power cut.
pub(super) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let folder = path.with_file_name("");
    let write = || {
        umbel_host::make_private_dir(&folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
        draft.write_all(content)?;
        draft.as_file().sync_data()?;
        // The node must be able to read what root has decided for it.
        let owner = std::os::unix::fs::MetadataExt::uid(&folder.metadata()?);
        std::os::unix::fs::fchown(draft.as_file(), Some(owner), None)?;
        draft.persist(path).map(drop).map_err(io::Error::from)
    };
    write().map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))
}

fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        content => content.map(Some),
    }
}

impl Desk {
    pub fn of(files: &NodeFiles) -> Self {
        Self(files.site())
    }

    fn decision_file(&self, app: FabHash) -> PathBuf {
        self.0.join(format!("{app}.decision"))
    }

    pub fn decision(&self, app: FabHash) -> io::Result<Option<Decision>> {
        let content = read(&self.decision_file(app))?;
        Ok(content.map(|content| serde_json::from_slice(&content)).transpose()?)
    }

    pub fn decide(&self, app: FabHash, decision: &Decision) -> io::Result<()> {
        replace(&self.decision_file(app), &serde_json::to_vec(decision)?)
    }

    /// The site's reason, while it is paused. A file that cannot be read is a pause too.
    pub fn pause(&self) -> Option<String> {
        let reason = read(&self.0.join("paused")).unwrap_or(Some(Vec::new()))?;
        Some(String::from_utf8_lossy(&reason).into_owned())
    }

    pub fn begin_pause(&self, reason: &str) -> io::Result<()> {
        replace(&self.0.join("paused"), reason.as_bytes())
    }

    pub fn end_pause(&self) -> io::Result<()> {
        fs::remove_file(self.0.join("paused"))
    }

    /// As the node last heard from its server.
    pub fn waiting(&self) -> io::Result<Vec<Waiting>> {
        let content = read(&self.0.join("waiting"))?;
        Ok(content.map_or(Ok(Vec::new()), |content| serde_json::from_slice(&content))?)
    }

    pub(crate) fn set_waiting(&self, waiting: &[Waiting]) -> io::Result<()> {
        replace(&self.0.join("waiting"), &serde_json::to_vec(waiting)?)
    }
}

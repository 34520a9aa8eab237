//! Where an attempt keeps what the next one goes on from.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use umbel_host::{below, make_private_dir, python::runner};
use umbel_wire::{
    state_files::checkpoints::{APP, NODES, PARTS, SAVED_WORK, WRITES},
    umbel::runner::Attempt,
};

use super::files::{AppFile, AppFiles};

/// Written before the shim starts. `attempt.py` reads its fields.
#[derive(Clone, Serialize, Deserialize)]
pub struct AttemptFolders {
    /// `None` for a run that takes no checkpoints.
    pub attempt: Option<Attempt>,
    /// The lineage's folder, or else one that goes with the run.
    pub checkpoints: OsString,
    /// The server has the lineage's own folder, and this is a copy.
    pub is_copy: bool,
    /// The whole mirror that the run works in, and the paths in it that all runs share.
    pub mirror: Option<(OsString, Vec<OsString>)>,
}

impl AppFile for AttemptFolders {
    const NAME: &str = "attempt";
}

impl AttemptFolders {
    /// `lineage` has the attempt, and the folder of its lineage.
    pub fn new(files: &AppFiles, lineage: Option<(Attempt, PathBuf)>) -> io::Result<Self> {
        let (attempt, folder) = lineage.unzip();
        let folder = std::path::absolute(folder.unwrap_or_else(|| files.dir.join("checkpoints")))?;
        for part in if attempt.is_some() { &PARTS[..] } else { &[APP] } {
            make_private_dir(&folder.join(part))?;
        }
        Ok(Self { attempt, checkpoints: folder.into(), is_copy: false, mirror: None })
    }

    pub fn folder(&self) -> &Path {
        self.checkpoints.as_ref()
    }

    /// For the nodes that share the ServerApp's files.
    pub fn node_states(&self) -> PathBuf {
        self.folder().join(NODES)
    }

    /// Deletes what earlier attempts have saved, if this one was told to start over.
    pub(crate) fn clear_for_starting_over(&self) -> io::Result<()> {
        if self.attempt.as_ref().is_some_and(|attempt| attempt.starts_over) {
            for part in SAVED_WORK.map(|part| self.folder().join(part)) {
                fs::remove_dir_all(&part)?;
                make_private_dir(&part)?;
            }
        }
        Ok(())
    }

    /// Notes that the ServerApp may write for `lease` from now, by the file system's clock. A later
    /// change to its files is someone else's. Fails unless `writes.py` has made the file, which it
    /// does only for a run that may write to the user's real files.
    pub(crate) fn note_life(&self, run: u64, lease: Duration) -> io::Result<()> {
        const DIGITS: usize = 20;
        // A confined ServerApp could have put a link there, to a file that it may not write.
        let name = format!("{WRITES}/alive/{run}");
        let file = below::open_to_write(self.folder(), name.as_ref())?;
        let file = file.ok_or(io::ErrorKind::NotFound)?;
        file.write_all_at(b"\n", DIGITS as u64)?;
        let meta = file.metadata()?;
        let end = Duration::new(meta.ctime().unsigned_abs(), meta.ctime_nsec() as u32) + lease;
        file.write_all_at(format!("{:0DIGITS$}", end.as_nanos()).as_bytes(), 0)
    }

    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let number = self.attempt.as_ref().map_or(1, |attempt| attempt.number);
        let mut variables = vec![
            ("UMBEL_CHECKPOINT_DIR", self.folder().join(APP).into()),
            ("UMBEL_ATTEMPT", number.to_string().into()),
        ];
        variables.extend(runner::hash_seed());
        variables
    }
}

/// Asks the runner to take a checkpoint at the end of its round, and then to end the run.
pub fn warn_of_the_end(files: &AppFiles) -> io::Result<()> {
    File::create(files.dir.join("warned")).map(drop)
}

//! Keeps the records of what each try has written under `--node-gpus auto`. `trial.py` is the other
//! side, and sets the files back.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
};

use tempfile::TempDir;

use super::{Seq, dealer::Node};

/// Has an empty file `RECORD/NODE` for each path that a node has written in a try that counted.
const WRITTEN: &str = "written";

pub(super) struct TrialRecords(TempDir);

impl TrialRecords {
    pub fn new() -> io::Result<Self> {
        TempDir::with_prefix("umbel-").map(Self)
    }

    /// The folder is made only if the message writes anything. All tries of a message share it.
    pub fn folder(&self, node: Node, seq: Seq) -> PathBuf {
        self.0.path().join(format!("{seq}/{node}"))
    }

    /// The message will not be done again, so only the names of its records are still needed.
    pub fn settle(&self, node: Node, seq: Seq) -> io::Result<()> {
        let Ok(records) = fs::read_dir(self.folder(node, seq)) else { return Ok(()) };
        for record in records {
            let writers = self.0.path().join(WRITTEN).join(record?.file_name());
            fs::create_dir_all(&writers)?;
            File::create(writers.join(node.to_string()))?;
        }
        fs::remove_dir_all(self.0.path().join(seq.to_string()))
    }
}

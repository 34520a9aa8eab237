//! What a node keeps on its host. All of it lies beside its key, and starts with the key's name.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use crate::Name;

const FOLDER: &str = "nodes";

#[derive(Clone)]
pub struct NodeFiles {
    key: PathBuf,
}

impl NodeFiles {
    pub fn in_dir(dir: &Path, name: &Name) -> Self {
        Self::with_key(Self::folder_in(dir).join(format!("{name}.key")))
    }

    pub fn with_key(key: PathBuf) -> Self {
        Self { key }
    }

    /// Has the files of all nodes that share this directory.
    pub fn folder_in(dir: &Path) -> PathBuf {
        dir.join(FOLDER)
    }

    /// The nodes that have a key there.
    pub fn names_in(dir: &Path) -> Vec<Name> {
        let entries = fs::read_dir(Self::folder_in(dir)).into_iter().flatten().flatten();
        entries
            .filter_map(|it| it.file_name().to_str()?.strip_suffix(".key")?.parse().ok())
            .collect()
    }

    /// Makes their folder, and names it without links, which an app might redirect.
    pub fn created(self) -> io::Result<Self> {
        let key = std::path::absolute(self.key)?;
        let (folder, name) =
            key.parent().zip(key.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        umbel_host::make_private_dir(folder)?;
        Ok(Self { key: folder.canonicalize()?.join(name) })
    }

    pub fn key(&self) -> &Path {
        &self.key
    }

    /// It lies in a folder that apps cannot use, since a new file is begun when it is moved away.
    pub fn audit(&self) -> PathBuf {
        match self.key.parent().is_some_and(|folder| folder.ends_with(FOLDER)) {
            true => self.key.with_extension("audit.jsonl"),
            false => self.site().join("audit.jsonl"),
        }
    }

    /// The apps that the node was sent, packed and installed.
    pub(crate) fn apps(&self) -> PathBuf {
        self.key.with_extension("apps")
    }

    /// The dependencies that those have installed.
    pub(crate) fn environments(&self) -> PathBuf {
        self.key.with_extension("envs")
    }

    pub(crate) fn runs(&self) -> PathBuf {
        self.key.with_extension("runs")
    }

    /// What `umbel site` and the node tell each other.
    pub(crate) fn site(&self) -> PathBuf {
        self.key.with_extension("site")
    }

    pub fn states(&self) -> PathBuf {
        self.key.with_extension("states")
    }

    pub fn transfers(&self) -> PathBuf {
        self.key.with_extension("transfers")
    }

    fn all_tries(&self) -> PathBuf {
        self.key.with_file_name("umbel.tries")
    }

    /// Its parent is shared by the nodes of this folder, which may write to the same files in a run.
    pub(crate) fn tries(&self, run: u64) -> PathBuf {
        self.all_tries().join(run.to_string()).join(self.key.file_name().unwrap_or_default())
    }

    pub(crate) fn runs_with_tries(&self) -> impl Iterator<Item = u64> {
        let entries = fs::read_dir(self.all_tries()).into_iter().flatten().flatten();
        let runs = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        runs.filter(|&run| self.tries(run).exists())
    }

    pub(crate) fn folders(&self) -> [PathBuf; 7] {
        let (apps, runs, tries) = (self.apps(), self.runs(), self.all_tries());
        [apps, self.environments(), runs, self.site(), self.states(), self.transfers(), tries]
    }
}

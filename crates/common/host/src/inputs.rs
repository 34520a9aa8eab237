//! Finds and hashes the files that a pattern in a campaign's `inputs` matches.

use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use umbel_wire::{
    flower::object::{Hasher, digest, digest_of},
    umbel::Files,
};
use walkdir::WalkDir;

pub struct Input {
    folder: PathBuf,
    files: BTreeMap<PathBuf, Metadata>,
}

impl Input {
    /// `folder` is the campaign file's.
    pub fn find(folder: &Path, pattern: &str) -> anyhow::Result<Self> {
        let whole = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
        let mut files = BTreeMap::new();
        for matched in glob::glob(&whole.to_string_lossy())? {
            for entry in WalkDir::new(matched?).follow_links(true) {
                let entry = entry?;
                if entry.file_type().is_file() {
                    files.insert(entry.path().to_owned(), entry.metadata()?);
                }
            }
        }
        anyhow::ensure!(!files.is_empty(), "it matches no file");
        Ok(Self { folder: folder.to_owned(), files })
    }

    /// Changes whenever the hash does, and needs no file to be read.
    pub fn stamp(&self) -> String {
        let mut hasher = Hasher::default();
        for (path, meta) in &self.files {
            let facts = (path, meta.ino(), meta.size(), meta.ctime(), meta.ctime_nsec());
            hasher.update(format!("{facts:?}").as_bytes());
        }
        hex::encode(hasher.finish())
    }

    /// One hash over the files' names and contents, and the files too if they fit into `room` bytes.
    pub fn read(&self, room: usize) -> anyhow::Result<(String, Option<Files>)> {
        let bytes: u64 = self.files.values().map(Metadata::len).sum();
        let mut kept = (bytes <= room as u64).then(Files::default);
        let mut hasher = Hasher::default();
        for path in self.files.keys() {
            // The folder may be moved.
            let name = path.strip_prefix(&self.folder).unwrap_or(path);
            let hash = match &mut kept {
                // It is read once, so the copy is what was hashed.
                Some(files) => fs::read(path).map(|content| {
                    let hash = digest(&content);
                    files.contents.insert(name.to_string_lossy().into(), content.into());
                    hash
                }),
                None => File::open(path).and_then(digest_of),
            };
            hasher.update(name.as_os_str().as_bytes());
            hasher.update(&[0]);
            hasher.update(&hash.map_err(|error| anyhow::anyhow!("{}: {error}", path.display()))?);
        }
        Ok((hex::encode(hasher.finish()), kept))
    }
}

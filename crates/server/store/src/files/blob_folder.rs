//! The folder on this host that holds blobs, one file each. Calls that are not async block.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use umbel_run_state::BlobName;

use crate::{
    BlobNames, Error,
    error::{at, blocking},
    files::blob_names::Author,
};

/// What uploads leave free on the disk, or a tenth of a small one.
const RESERVED_BYTES: u64 = 512 << 20;

#[derive(Clone)]
pub struct BlobFolder {
    pub(super) dir: Arc<Path>,
    pub(super) names: Arc<BlobNames>,
}

impl BlobFolder {
    pub(crate) fn path(&self, name: BlobName) -> PathBuf {
        self.dir.join(name.to_string())
    }

    pub fn new_name(&self) -> BlobName {
        self.names.next()
    }

    pub(crate) fn author(&self, name: BlobName) -> Author {
        self.names.author(name)
    }

    /// How many more bytes the disk can take before the database might lack room to commit.
    pub fn room(&self) -> u64 {
        // Trouble with the folder shows when the blob is written, and is reported then.
        let space = umbel_host::disk::space(&self.dir).ok().flatten();
        space.map_or(u64::MAX, |disk| disk.free.saturating_sub(RESERVED_BYTES.min(disk.total / 10)))
    }

    pub fn create(&self, name: BlobName) -> io::Result<File> {
        File::create_new(self.path(name))
    }

    pub fn read(&self, name: BlobName) -> io::Result<File> {
        File::open(self.path(name))
    }

    pub(crate) async fn find_here(&self, name: BlobName, size: u64) -> Result<Option<File>, Error> {
        let blobs = self.clone();
        let found = blocking(move || match blobs.read(name) {
            Ok(file) => Ok((file.metadata()?.len() == size).then_some(file)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        });
        found.await.map_err(|error| at(self.path(name))(error))
    }

    /// Whether the blob has a file of this size.
    pub fn is_here(&self, name: BlobName, size: u64) -> bool {
        self.path(name).metadata().is_ok_and(|meta| meta.size() == size)
    }

    pub(crate) fn delete_file(&self, name: BlobName) {
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                tracing::warn!("cannot delete {}: {error}", self.path(name).display());
            }
            _ => {}
        }
    }
}

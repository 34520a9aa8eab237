//! Large objects, one file each. Calls that are not async block.
//!
//! With a bucket, the files are a cache: a blob is published before an object refers to it, and
//! fetched when it is wanted and not here.

use std::{
    collections::HashSet,
    fs::{
        DirBuilder, File, {self},
    },
    io::{
        ErrorKind, {self},
    },
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use umbel_run_state::{BlobName, ObjectId};

use crate::{
    BlobNames, Bucket, Error,
    error::{at, blocking},
    files::{blob_names::Author, bucket_blobs::BucketBlobs},
};

/// What uploads leave free on the disk, or a tenth of a small one.
const RESERVED_BYTES: u64 = 512 << 20;

#[derive(Clone)]
pub struct Blobs {
    dir: Arc<Path>,
    names: Arc<BlobNames>,
    bucket: Option<Arc<BucketBlobs>>,
    /// Present while deletions are put off.
    postponed: Arc<Mutex<Option<Vec<BlobName>>>>,
}

/// No blob is deleted while this lives.
pub struct Reprieve(Blobs);

impl Drop for Reprieve {
    fn drop(&mut self) {
        let blobs = self.0.clone();
        let names = blobs.postponed.lock().take().unwrap_or_default();
        tokio::task::spawn_blocking(move || names.into_iter().for_each(|name| blobs.delete(name)));
    }
}

impl Blobs {
    pub fn create_dir(dir: &Path) -> Result<(), Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(at(dir))
    }

    pub(crate) fn new(dir: &Path, names: BlobNames, bucket: Option<Bucket>) -> Self {
        let (dir, names) = (dir.into(), Arc::new(names));
        let here = Self { dir, names, bucket: None, postponed: Arc::default() };
        Self { bucket: bucket.map(|bucket| BucketBlobs::start(bucket, here.clone())), ..here }
    }

    pub fn bucket(&self) -> Option<&BucketBlobs> {
        self.bucket.as_deref()
    }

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
        let Ok(disk) = rustix::fs::statvfs(&*self.dir) else { return u64::MAX };
        let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
        match bytes(disk.f_blocks) {
            // Some network file systems give no figures.
            0 => u64::MAX,
            size => bytes(disk.f_bavail).saturating_sub(RESERVED_BYTES.min(size / 10)),
        }
    }

    pub fn create(&self, name: BlobName) -> io::Result<File> {
        File::create_new(self.path(name))
    }

    pub fn read(&self, name: BlobName) -> io::Result<File> {
        File::open(self.path(name))
    }

    /// Makes a written blob outlast this host, if there is a bucket.
    pub async fn publish(&self, name: BlobName, size: u64) -> Result<(), Error> {
        let Some(bucket) = self.bucket() else { return Ok(()) };
        bucket.put(name, self.read(name).map_err(at(self.path(name)))?, size).await
    }

    /// The blob of an object. `None` if it is gone or found damaged.
    pub async fn find(
        &self,
        name: BlobName,
        id: ObjectId,
        size: u64,
    ) -> Result<Option<File>, Error> {
        match (self.find_here(name, size).await?, self.bucket()) {
            (None, Some(bucket)) => bucket.fetch(name, id, size).await,
            (found, _) => Ok(found),
        }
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

    /// For one caller at a time.
    pub fn postpone_deletions(&self) -> Reprieve {
        self.postponed.lock().get_or_insert_default();
        Reprieve(self.clone())
    }

    /// One that cannot be deleted now is swept at the next start.
    pub fn delete(&self, name: BlobName) {
        if let Some(postponed) = &mut *self.postponed.lock() {
            return postponed.push(name);
        }
        self.delete_file(name);
        self.bucket.iter().for_each(|bucket| bucket.delete(name));
    }

    pub(crate) fn delete_file(&self, name: BlobName) {
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                tracing::warn!("cannot delete {}: {error}", self.path(name).display());
            }
            _ => {}
        }
    }

    /// Deletes the files that this database's servers left behind, but for those named. With a
    /// bucket every file is only a copy, and goes.
    pub fn sweep(&self, keep: &HashSet<BlobName>) -> Result<(), Error> {
        let mut foreign = 0;
        for entry in fs::read_dir(&self.dir).map_err(at(&*self.dir))? {
            let name = entry.map_err(at(&*self.dir))?.file_name();
            let Some(name) = name.to_str().and_then(|name| name.parse().ok()) else { continue };
            match self.author(name) {
                _ if self.bucket.is_some() => self.delete_file(name),
                _ if keep.contains(&name) => {}
                Author::ThisServer | Author::EarlierServer => self.delete_file(name),
                Author::OtherCopy | Author::Unknown => foreign += 1,
            }
        }
        if foreign > 0 {
            let dir = self.dir.display();
            tracing::warn!("{foreign} blobs in {dir} are not this database's, and were left alone");
        }
        Ok(())
    }
}

//! Large objects, one file each. Calls that are not async block.
//!
//! With a bucket, the files are a cache: a blob is published before an object refers to it, and
//! fetched when it is wanted and not here.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use umbel_run_state::{BlobName, ObjectId};

use crate::{
    Bucket, Error,
    bucket_blobs::BucketBlobs,
    error::{at, blocking},
};

#[derive(Clone)]
pub struct Blobs {
    dir: Arc<Path>,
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
    pub fn open(dir: &Path) -> Result<Self, Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(at(dir))?;
        Ok(Self { dir: dir.into(), bucket: None, postponed: Arc::default() })
    }

    pub(crate) fn backed_by(self, bucket: Option<Bucket>) -> Self {
        Self { bucket: bucket.map(|bucket| BucketBlobs::start(bucket, self.clone())), ..self }
    }

    pub fn bucket(&self) -> Option<&BucketBlobs> {
        self.bucket.as_deref()
    }

    pub(crate) fn path(&self, name: BlobName) -> PathBuf {
        self.dir.join(name.to_string())
    }

    pub fn fresh_name() -> BlobName {
        BlobName(uuid::Uuid::new_v4().into_bytes())
    }

    /// A fresh name, which a sweep of the bucket can tell from those of other servers.
    pub fn new_name(&self) -> BlobName {
        self.bucket().map_or_else(Self::fresh_name, BucketBlobs::new_name)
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

    /// Deletes the file of every blob but those named. Files with other names are left alone.
    pub fn sweep(&self, keep: &HashSet<BlobName>) -> Result<(), Error> {
        for entry in fs::read_dir(&self.dir).map_err(at(&*self.dir))? {
            let name = entry.map_err(at(&*self.dir))?.file_name();
            if let Some(name) = name.to_str().and_then(|name| name.parse().ok())
                && !keep.contains(&name)
            {
                self.delete_file(name);
            }
        }
        Ok(())
    }
}

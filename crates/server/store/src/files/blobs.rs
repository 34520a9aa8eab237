//! Large objects, one file each. Calls that are not async block.
//!
//! With a bucket, the files are a cache: a blob is published before an object refers to it, and
//! fetched when it is wanted and not here.

use std::{
    collections::HashSet,
    fs::{self, File},
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use umbel_run_state::{BlobName, ObjectId};

use crate::{
    BlobNames, Bucket, Error,
    error::at,
    files::{blob_folder::BlobFolder, blob_names::Author, bucket_blobs::BucketBlobs},
};

#[derive(Clone)]
pub struct Blobs {
    folder: BlobFolder,
    bucket: Option<Arc<BucketBlobs>>,
    /// Present while deletions are put off.
    postponed: Arc<Mutex<Option<Vec<BlobName>>>>,
}

/// No blob is deleted while this lives.
pub struct DeletionPause(Blobs);

impl Drop for DeletionPause {
    fn drop(&mut self) {
        let blobs = self.0.clone();
        let names = blobs.postponed.lock().take().unwrap_or_default();
        tokio::task::spawn_blocking(move || names.into_iter().for_each(|name| blobs.delete(name)));
    }
}

impl std::ops::Deref for Blobs {
    type Target = BlobFolder;

    fn deref(&self) -> &BlobFolder {
        &self.folder
    }
}

impl Blobs {
    pub fn create_dir(dir: &Path) -> Result<(), Error> {
        umbel_host::make_private_dir(dir).map_err(at(dir))
    }

    pub(crate) fn new(dir: &Path, names: BlobNames, bucket: Option<Bucket>) -> Self {
        let folder = BlobFolder { dir: dir.into(), names: Arc::new(names) };
        let bucket = bucket.map(|bucket| BucketBlobs::start(bucket, folder.clone()));
        Self { folder, bucket, postponed: Arc::default() }
    }

    pub fn bucket(&self) -> Option<&BucketBlobs> {
        self.bucket.as_deref()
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

    /// For one caller at a time.
    pub fn postpone_deletions(&self) -> DeletionPause {
        self.postponed.lock().get_or_insert_default();
        DeletionPause(self.clone())
    }

    /// One that cannot be deleted now is swept at the next start.
    pub fn delete(&self, name: BlobName) {
        if let Some(postponed) = &mut *self.postponed.lock() {
            return postponed.push(name);
        }
        self.delete_file(name);
        self.bucket.iter().for_each(|bucket| bucket.delete(name));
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

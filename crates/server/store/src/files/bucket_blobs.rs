//! The blobs in a bucket, which outlast the host of the server that wrote them.

use std::{fs::File, io::Write, sync::Arc, time::Duration};

use aws_lc_rs::digest::{Context, SHA256};
use backon::Retryable;
use futures_util::TryStreamExt;
use object_store::path::Path as Key;
use tempfile::NamedTempFile;
use tokio::{
    sync::{Mutex, mpsc},
    time::timeout,
};
use umbel_run_state::{BlobName, ObjectId};
use umbel_wire::retry::pauses;

use crate::{
    Bucket, Error,
    error::{at, blocking},
    files::{blob_folder::BlobFolder, blob_names::Author, bucket_transport::PATIENCE},
};

pub(crate) const FOLDER: &str = "blobs";
const RETRY: Duration = Duration::from_secs(2);
const DELETED_AT_ONCE: usize = 100;

pub(crate) fn key(bucket: &Bucket, name: BlobName) -> Key {
    bucket.key([FOLDER, &name.to_string()])
}

pub struct BucketBlobs {
    shared: Arc<BucketState>,
    deletions: mpsc::UnboundedSender<BlobName>,
}

struct BucketState {
    bucket: Bucket,
    cache: BlobFolder,
    /// All nodes ask for the same blob at once, and one of them fetches it.
    turns: [Mutex<()>; 32],
}

impl BucketState {
    fn key(&self, name: BlobName) -> Key {
        key(&self.bucket, name)
    }

    fn turn(&self, name: BlobName) -> &Mutex<()> {
        &self.turns[usize::from(name.0[15]) % self.turns.len()]
    }

    async fn delete_all(self: Arc<Self>, mut queue: mpsc::UnboundedReceiver<BlobName>) {
        let mut names = Vec::new();
        while queue.recv_many(&mut names, DELETED_AT_ONCE).await > 0 {
            let delete = || self.bucket.delete(names.iter().map(|&name| self.key(name)).collect());
            if let Err(error) = delete().await {
                tracing::warn!("cannot delete blobs, and will keep trying: {error}");
                let _ = delete.retry(pauses(RETRY, RETRY)).when(|_| !queue.is_closed()).await;
            }
            // A fetch that was under way has put its file back.
            for name in names.drain(..) {
                let _turn = self.turn(name).lock().await;
                self.cache.delete_file(name);
            }
        }
    }
}

impl BucketBlobs {
    pub(crate) fn start(bucket: Bucket, cache: BlobFolder) -> Arc<Self> {
        let shared = Arc::new(BucketState { bucket, cache, turns: Default::default() });
        let (deletions, queue) = mpsc::unbounded_channel();
        tokio::spawn(shared.clone().delete_all(queue));
        Arc::new(Self { shared, deletions })
    }

    pub(crate) async fn put(&self, name: BlobName, file: File, size: u64) -> Result<(), Error> {
        self.shared.bucket.put(&self.shared.key(name), file, size).await
    }

    pub(crate) fn delete(&self, name: BlobName) {
        // A copy of a database refers to blobs that the original may still need.
        if self.shared.cache.author(name) != Author::OtherCopy {
            let _ = self.deletions.send(name);
        }
    }

    /// Copies a blob into the cache. `None` if it is not in the bucket, or is not that object.
    pub(crate) async fn fetch(
        &self,
        name: BlobName,
        id: ObjectId,
        size: u64,
    ) -> Result<Option<File>, Error> {
        let BucketState { bucket, cache, .. } = &*self.shared;
        let _turn = (timeout(PATIENCE, self.shared.turn(name).lock()).await)
            .map_err(|_| bucket.trouble("it is too slow for the downloads that wait"))?;
        if let Some(file) = cache.find_here(name, size).await? {
            return Ok(Some(file));
        }
        let source = bucket.get(&self.shared.key(name)).await?;
        let Some(mut source) = source.filter(|source| source.size == size) else { return Ok(None) };

        // Named like a blob, so that the next start sweeps it if this server is killed.
        let path = cache.path(cache.new_name());
        let file = File::create_new(&path).map_err(at(&path))?;
        let draft = tempfile::TempPath::try_from_path(&path).map_err(at(&path))?;
        let mut sink = (NamedTempFile::from_parts(file, draft), Context::new(&SHA256));
        while let Some(piece) = source.pieces.try_next().await? {
            let absorbed = blocking(move || {
                sink.1.update(&piece);
                sink.0.write_all(&piece).map(|()| sink)
            });
            sink = absorbed.await.map_err(at(&path))?;
        }
        let (draft, hasher) = sink;
        if hasher.finish().as_ref() != id.0 {
            return Ok(None);
        }
        draft.persist(cache.path(name)).map_err(|failure| at(path)(failure.error))?;
        cache.find_here(name, size).await
    }

    /// The blobs that this database's earlier servers have named.
    pub async fn of_earlier_servers(&self) -> Result<Vec<BlobName>, Error> {
        let bucket = &self.shared.bucket;
        let listed = bucket.list(&bucket.key([FOLDER])).await?;
        let names = listed.iter().filter_map(|blob| str::from_utf8(&blob.name).ok()?.parse().ok());
        Ok(names.filter(|&name| self.shared.cache.author(name) == Author::EarlierServer).collect())
    }
}

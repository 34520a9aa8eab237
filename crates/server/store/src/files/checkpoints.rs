//! The folders in which lineages keep their checkpoints.
//!
//! The runner writes them, so nothing in one is trusted, and no link is followed. With a bucket, the
//! bucket has what counts, and the folder is the working copy of the attempt in progress.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::OsString,
    fs::{self, File},
    io::{ErrorKind, Read, Seek, SeekFrom},
    ops::Range,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path as Key;
use rustix::fs::renameat;
use tokio::io::AsyncWriteExt;
use umbel_host::{FileVersion, below, make_private_dir};
use umbel_run_state::{Outcome, RunId, RunRecord};
use umbel_wire::state_files::checkpoints::{FOLDER, MODELS, is_draft, may_change, upload_stage};
use umbel_wire::umbel::runner::Piece;

use crate::{
    Bucket, Error,
    error::{at, blocking},
    files::{
        archive::{FileStream, is_plain},
        outputs::{remove_folder, walk},
    },
};

const AT_ONCE: usize = 8;
const DRAFT: &str = "upload.draft";

/// Sizes by names relative to a lineage's folder.
type Sizes = BTreeMap<PathBuf, u64>;

#[derive(Clone)]
pub struct Checkpoints {
    dir: Arc<Path>,
    bucket: Option<Bucket>,
    /// The files that may change, as they were when they went into the bucket.
    uploaded: Arc<parking_lot::Mutex<HashMap<RunId, HashMap<PathBuf, FileVersion>>>>,
}

/// The model in a run's last checkpoint. It is open, so a later checkpoint cannot take it away.
pub struct Model {
    pub round: u32,
    pub(crate) source: FileStream,
}

impl Model {
    /// Its name among the run's outputs.
    pub fn name(&self) -> PathBuf {
        format!("umbel_model_round_{}.npz", self.round).into()
    }
}

impl Checkpoints {
    pub fn new(state_dir: &Path, bucket: Option<Bucket>) -> Self {
        Self { dir: state_dir.join(FOLDER).into(), bucket, uploaded: Arc::default() }
    }

    pub fn folder(&self, lineage: RunId) -> PathBuf {
        self.dir.join(lineage.to_string())
    }

    fn key(bucket: &Bucket, lineage: RunId, name: &Path) -> Key {
        let path = Path::new(FOLDER).join(lineage.to_string()).join(name);
        bucket.key(path.iter().map(OsStrExt::as_bytes))
    }

    /// The lineages that have anything here or in the bucket.
    pub async fn lineages(&self) -> Result<BTreeSet<RunId>, Error> {
        let here = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let mut names: Vec<_> = here.map(|entry| entry.file_name().into_vec()).collect();
        if let Some(bucket) = &self.bucket {
            names.extend(
                bucket.list(&bucket.key([FOLDER])).await?.into_iter().map(|file| file.name),
            );
        }
        let first_part = |name: &[u8]| {
            str::from_utf8(name.split(|&byte| byte == b'/').next()?).ok()?.parse().ok()
        };
        Ok(names.iter().filter_map(|name| first_part(name)).collect())
    }

    async fn list_here(&self, lineage: RunId) -> Result<Sizes, Error> {
        let folder = self.folder(lineage);
        let mut files =
            blocking(move || walk(&folder)).await.map_err(at(self.folder(lineage)))?.files;
        files.retain(|name, _| !is_draft(name));
        Ok(files)
    }

    async fn list_in_bucket(&self, lineage: RunId) -> Result<Sizes, Error> {
        let Some(bucket) = &self.bucket else { return Ok(Sizes::new()) };
        let listed = bucket.list(&Self::key(bucket, lineage, Path::new(""))).await?;
        let files =
            listed.into_iter().map(|file| (OsString::from_vec(file.name).into(), file.size));
        Ok(files.filter(|(name, _): &(PathBuf, _)| is_plain(name)).collect())
    }

    /// What a later attempt starts from.
    pub async fn list_kept(&self, lineage: RunId) -> Result<Sizes, Error> {
        match self.bucket {
            Some(_) => self.list_in_bucket(lineage).await,
            None => self.list_here(lineage).await,
        }
    }

    /// All that is here or in the bucket.
    pub async fn list(&self, lineage: RunId) -> Result<Sizes, Error> {
        let mut files = self.list_in_bucket(lineage).await?;
        files.extend(self.list_here(lineage).await?);
        Ok(files)
    }

    async fn open(&self, lineage: RunId, name: &Path) -> Result<Option<File>, Error> {
        let (dir, inside) = (self.dir.clone(), Path::new(&lineage.to_string()).join(name));
        let open = move || if is_plain(&inside) { below::open(&dir, &inside) } else { Ok(None) };
        blocking(open).await.map_err(at(self.folder(lineage).join(name)))
    }

    /// `None` for a run that has completed, or whose last checkpoint is gone or has no model.
    pub async fn model_of(&self, run: &RunRecord) -> Result<Option<Model>, Error> {
        let attempt = run.options.attempt.as_ref();
        let attempt = attempt.filter(|_| run.outcome() != Some(Outcome::Completed));
        let Some((attempt, checkpoint)) = attempt.zip(run.last_checkpoint()) else {
            return Ok(None);
        };
        let name = Path::new(MODELS).join(format!("{checkpoint}.npz"));
        let source = match &self.bucket {
            Some(bucket) => bucket.get(&Self::key(bucket, attempt.lineage, &name)).await?,
            None => {
                let file = self.open(attempt.lineage, &name).await?;
                file.map(|file| FileStream::file(file, name)).transpose()?
            }
        };
        Ok(source.map(|source| Model { round: checkpoint.round, source }))
    }

    /// Makes the folder equal to what is in the bucket, if there is one.
    pub async fn fetch(&self, lineage: RunId) -> Result<(), Error> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let names = self.list_in_bucket(lineage).await?.into_keys();
        self.remove_here(lineage).await?;
        let download = |name: PathBuf| async move {
            let path = self.folder(lineage).join(&name);
            let Some(mut source) = bucket.get(&Self::key(bucket, lineage, &name)).await? else {
                return Ok(());
            };
            make_private_dir(&path.with_file_name("")).map_err(at(&path))?;
            let mut file = tokio::fs::File::create(&path).await.map_err(at(&path))?;
            while let Some(piece) = source.pieces.try_next().await? {
                file.write_all(&piece).await.map_err(at(&path))?;
            }
            file.flush().await.map_err(at(&path))
        };
        stream::iter(names).map(Ok).try_for_each_concurrent(AT_ONCE, download).await
    }

    /// Brings the bucket up to the folder. If `wanted` is given, exactly those files are kept, here
    /// and there.
    pub async fn secure(&self, lineage: RunId, wanted: Option<&Sizes>) -> Result<(), Error> {
        // A folder that is gone says nothing about what the bucket should have.
        if wanted.is_none() && (self.bucket.is_none() || !self.folder(lineage).exists()) {
            return Ok(());
        }
        let mut here = self.list_here(lineage).await?;
        let is_unwanted =
            |name: &PathBuf, _: &mut u64| wanted.is_some_and(|all| !all.contains_key(name));
        for (name, _) in here.extract_if(.., is_unwanted) {
            let _ = fs::remove_file(self.folder(lineage).join(name));
        }
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let there = self.list_in_bucket(lineage).await?;
        for stage in 0..=1 {
            let due = here.iter().filter(|&(name, size)| {
                upload_stage(name) == stage && (may_change(name) || there.get(name) != Some(size))
            });
            let due: Vec<_> = due.map(|(name, _)| name.clone()).collect();
            let upload = |name| self.upload(bucket, lineage, name);
            stream::iter(due).map(Ok).try_for_each_concurrent(AT_ONCE, upload).await?;
        }
        let gone = there.keys().filter(|name| !wanted.unwrap_or(&here).contains_key(*name));
        bucket.delete(gone.map(|name| Self::key(bucket, lineage, name)).collect()).await?;
        // An executor has the working copy.
        if wanted.is_some() { self.remove_here(lineage).await } else { Ok(()) }
    }

    async fn upload(&self, bucket: &Bucket, lineage: RunId, name: PathBuf) -> Result<(), Error> {
        let Some(file) = self.open(lineage, &name).await? else { return Ok(()) };
        let meta = file.metadata().map_err(at(&name))?;
        let known = self.uploaded.lock().get(&lineage).and_then(|all| all.get(&name).copied());
        if known != Some(FileVersion::of(&meta)) {
            bucket.put(&Self::key(bucket, lineage, &name), file, meta.size()).await?;
            if may_change(&name) {
                self.uploaded
                    .lock()
                    .entry(lineage)
                    .or_default()
                    .insert(name, FileVersion::of(&meta));
            }
        }
        Ok(())
    }

    /// For when the attempt has ended. What is in the bucket leaves the disk.
    pub async fn put_away(&self, lineage: RunId) -> Result<(), Error> {
        if self.bucket.is_some() { self.remove_here(lineage).await } else { Ok(()) }
    }

    /// Reads a piece of a file for a ServerApp on another host. It is empty if the file is gone.
    pub async fn read(
        &self,
        lineage: RunId,
        name: &Path,
        range: Range<u64>,
    ) -> Result<Bytes, Error> {
        if let Some(bucket) = &self.bucket {
            return bucket.get_range(&Self::key(bucket, lineage, name), range).await;
        }
        let Some(mut file) = self.open(lineage, name).await? else { return Ok(Bytes::new()) };
        let read = move || {
            let mut piece = Vec::new();
            file.seek(SeekFrom::Start(range.start))?;
            file.take(range.end.saturating_sub(range.start)).read_to_end(&mut piece)?;
            Ok(piece.into())
        };
        blocking(read).await.map_err(at(name))
    }

    /// Writes a piece of a file for a ServerApp on another host. The file takes its name once it is
    /// whole. A piece that would leave a gap is dropped.
    pub async fn write(&self, lineage: RunId, piece: Piece) -> Result<(), Error> {
        let (folder, name) =
            (self.folder(lineage), PathBuf::from(OsString::from_vec(piece.name.into())));
        let path = folder.join(&name);
        let write = move || {
            let last =
                name.file_name().filter(|_| is_plain(&name)).ok_or(ErrorKind::InvalidFilename)?;
            let draft = folder.join(DRAFT);
            if piece.offset == 0 {
                let _ = fs::remove_file(&draft);
            }
            make_private_dir(&folder)?;
            // An earlier attempt on this host may have left a link in the way.
            let parent = below::make_folder(&folder, &name.with_file_name(""))?;
            let top = below::make_folder(&folder, "".as_ref())?;
            if below::write_at(&top, DRAFT.as_ref(), piece.offset, &piece.content)? == piece.size {
                File::open(draft)?.sync_all()?;
                renameat(top, DRAFT, parent, last)?;
            }
            Ok(())
        };
        blocking(write).await.map_err(at(path))
    }

    async fn remove_here(&self, lineage: RunId) -> Result<(), Error> {
        self.uploaded.lock().remove(&lineage);
        remove_folder(self.folder(lineage)).await
    }

    pub async fn remove(&self, lineage: RunId) -> Result<(), Error> {
        self.remove_here(lineage).await?;
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let listed = bucket.list(&Self::key(bucket, lineage, Path::new(""))).await?;
        bucket.delete(listed.into_iter().map(|file| file.key).collect()).await
    }
}

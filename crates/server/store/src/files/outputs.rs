//! The folders in which ServerApps leave their results.
//!
//! A folder's content is the app's, so only regular files count and no link is followed. With a
//! bucket, a file moves there once its ServerApp has gone, and readers look in both places.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, ErrorKind},
    os::fd::OwnedFd,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use object_store::path::Path as Key;
use rustix::fs::{Access, Mode, OFlags, access, renameat};
use umbel_host::{FileVersion, below};
use umbel_run_state::RunId;
use umbel_wire::lineage_paths::LineagePaths;
use walkdir::WalkDir;

use crate::{
    Bucket, Error, Model, Pieces,
    error::{at, blocking},
    files::archive::{FileStream, Packer, is_plain, pack},
};

pub(crate) const FOLDER: &str = "outputs";

/// The files of one run that are in the bucket as they are here.
type Uploaded = Arc<tokio::sync::Mutex<HashMap<PathBuf, FileVersion>>>;

#[derive(Clone)]
pub struct Outputs {
    dir: Arc<Path>,
    consoles: Arc<Path>,
    bucket: Option<Bucket>,
    uploaded: Arc<parking_lot::Mutex<HashMap<RunId, Uploaded>>>,
}

/// Names are relative to the run's folder.
#[derive(Debug, Default)]
pub struct Listing {
    /// With their sizes.
    pub files: BTreeMap<PathBuf, u64>,
    /// Links, devices and whatever cannot be read.
    pub left_out: Vec<PathBuf>,
}

impl Listing {
    /// Whether the model may be added. It never takes the place of what the app wrote.
    pub fn has_room_for(&self, model: &Model) -> bool {
        !self.files.keys().any(|name| name.starts_with(model.name()))
    }

    /// Keeps only what is in this folder.
    pub fn narrow(&mut self, folder: &Path) {
        self.files.retain(|name, _| name.starts_with(folder));
        self.left_out.retain(|name| name.starts_with(folder));
    }
}

pub struct FilePiece {
    pub name: PathBuf,
    /// Of the whole file.
    pub size: u64,
    pub offset: u64,
    pub content: bytes::Bytes,
}

impl Outputs {
    pub fn new(state_dir: &Path, bucket: Option<Bucket>) -> Self {
        Self {
            dir: state_dir.join(FOLDER).into(),
            consoles: state_dir.join("runs").into(),
            bucket,
            uploaded: Arc::default(),
        }
    }

    pub fn folder(&self, run: RunId) -> PathBuf {
        self.dir.join(run.to_string())
    }

    /// Returns the folder. Blocks.
    pub fn create(&self, run: RunId) -> io::Result<PathBuf> {
        let folder = self.folder(run);
        umbel_host::make_private_dir(&folder).map(|()| folder)
    }

    /// Writes a piece of a file from another host, and returns the file's size. The piece at 0
    /// replaces the file. One that would leave a gap is dropped, so that a file whose start went to
    /// another replica never has its full size.
    pub async fn write(
        &self,
        run: RunId,
        name: PathBuf,
        offset: u64,
        content: bytes::Bytes,
    ) -> Result<u64, Error> {
        self.in_folder_of(run, name, move |folder, name| {
            below::write_at(folder, name, offset, &content)
        })
        .await
    }

    /// Like [`Self::write`], for a sender that may break off. Until all `size` bytes have come, the
    /// file has another name, and an earlier one stays whole.
    pub async fn replace(
        &self,
        run: RunId,
        FilePiece { name, size, offset, content }: FilePiece,
    ) -> Result<u64, Error> {
        self.in_folder_of(run, name, move |folder, name| {
            let mut draft = name.to_owned();
            draft.push(".umbel-partial");
            let stored = below::write_at(folder, &draft, offset, &content)?;
            if stored == size {
                renameat(folder, &draft, folder, name)?;
            }
            Ok(stored)
        })
        .await
    }

    async fn in_folder_of(
        &self,
        run: RunId,
        name: PathBuf,
        write: impl FnOnce(&OwnedFd, &OsStr) -> io::Result<u64> + Send + 'static,
    ) -> Result<u64, Error> {
        let (outputs, path) = (self.clone(), self.folder(run).join(&name));
        let work = move || {
            let last = name.file_name().filter(|_| is_plain(&name));
            let last = last.ok_or(ErrorKind::InvalidFilename)?;
            outputs.create(run)?;
            let inside = Path::new(&run.to_string()).join(name.with_file_name(""));
            write(&below::make_folder(&outputs.dir, &inside)?, last)
        };
        blocking(work).await.map_err(at(path))
    }

    fn key(bucket: &Bucket, run: RunId, name: &Path) -> Key {
        let path = Path::new(FOLDER).join(run.to_string()).join(name);
        bucket.key(path.iter().map(OsStrExt::as_bytes))
    }

    async fn list_here(&self, run: RunId) -> Result<Listing, Error> {
        let folder = self.folder(run);
        blocking(move || walk(&folder)).await.map_err(at(self.folder(run)))
    }

    pub async fn list(&self, run: RunId) -> Result<Listing, Error> {
        // In the order in which files move, so that none is missed.
        let mut listing = self.list_here(run).await?;
        let Some(bucket) = &self.bucket else { return Ok(listing) };
        for file in bucket.list(&Self::key(bucket, run, Path::new(""))).await? {
            let name = PathBuf::from(OsString::from_vec(file.name));
            if is_plain(&name) && Self::key(bucket, run, &name) == file.key {
                listing.files.entry(name).or_insert(file.size);
            } else {
                listing.left_out.push(name);
            }
        }
        Ok(listing)
    }

    async fn open_here(&self, run: RunId, name: &Path) -> Result<Option<File>, Error> {
        let (dir, inside) = (self.dir.clone(), Path::new(&run.to_string()).join(name));
        let opened = blocking(move || below::open(&dir, &inside)).await;
        opened.map_err(at(self.folder(run).join(name)))
    }

    /// Adds the listed files below `within`, apart from those that a running app has since removed.
    pub(crate) async fn pack_into(
        &self,
        packer: &mut Packer,
        within: &Path,
        run: RunId,
        listing: &Listing,
    ) -> Result<(), Error> {
        for name in listing.files.keys() {
            let source = match (self.open_here(run, name).await?, &self.bucket) {
                (Some(file), _) => Some(FileStream::file(file, self.folder(run).join(name))?),
                (None, Some(bucket)) => bucket.get(&Self::key(bucket, run, name)).await?,
                (None, None) => None,
            };
            if let Some(source) = source {
                packer.add(within.join(name), source).await?;
            }
        }
        Ok(())
    }

    /// A tar archive of the listed files and the model, with their names below `within`.
    pub fn archive(
        &self,
        run: RunId,
        listing: Listing,
        model: Option<Model>,
        within: PathBuf,
    ) -> Pieces {
        let outputs = self.clone();
        pack(async move |mut packer| {
            if let Some(model) = model {
                packer.add(within.join(model.name()), model.source).await?;
            }
            outputs.pack_into(&mut packer, &within, run, &listing).await?;
            packer.finish().await
        })
    }

    /// Makes what the folder holds now outlast a power cut and, with a bucket, this host.
    pub async fn secure(&self, run: RunId) -> Result<(), Error> {
        let listing = self.list_here(run).await?;
        if listing.files.is_empty() {
            return Ok(());
        }
        let (dir, names) = (self.dir.clone(), listing.files.keys().cloned().collect());
        blocking(move || sync(&dir, run, names)).await.map_err(at(self.folder(run)))?;

        let Some(bucket) = &self.bucket else { return Ok(()) };
        let uploaded = self.uploaded.lock().entry(run).or_default().clone();
        let mut uploaded = uploaded.lock().await;
        for name in listing.files.into_keys() {
            let key = Self::key(bucket, run, &name);
            let Some(file) = self.open_here(run, &name).await? else { continue };
            let meta = file.metadata().map_err(at(&name))?;
            if !Bucket::fits(&key) {
                tracing::warn!(
                    "output {name:?} of run {run} stays here: its name is too long for S3"
                );
            } else if uploaded.get(&name) != Some(&FileVersion::of(&meta)) {
                bucket.put(&key, file, meta.size()).await?;
                uploaded.insert(name, FileVersion::of(&meta));
            }
        }
        Ok(())
    }

    /// Like [`Self::secure`], when nothing writes to the folder any more. What is in the bucket
    /// then leaves the disk.
    pub async fn put_away(&self, run: RunId) -> Result<(), Error> {
        self.secure(run).await?;
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let uploaded = self.uploaded.lock().entry(run).or_default().clone();
        let mut uploaded = uploaded.lock().await;
        let mut moved = Vec::new();
        let mut withdrawn = Vec::new();
        for name in uploaded.keys() {
            match self.open_here(run, name).await? {
                Some(_) => moved.push(name.clone()),
                // The app removed it on its way out.
                None => withdrawn.push(Self::key(bucket, run, name)),
            }
        }
        bucket.delete(withdrawn).await?;
        uploaded.clear();
        self.uploaded.lock().remove(&run);
        let folder = self.folder(run);
        blocking(move || clear(&folder, &moved)).await.map_err(at(self.folder(run)))
    }

    /// Also removes what the launcher kept of the process's own output.
    pub async fn remove(&self, run: RunId) -> Result<(), Error> {
        if let Some(bucket) = &self.bucket {
            let listed = bucket.list(&Self::key(bucket, run, Path::new(""))).await?;
            bucket.delete(listed.into_iter().map(|file| file.key).collect()).await?;
        }
        remove_folder(self.folder(run)).await?;
        remove_folder(self.consoles.join(run.to_string())).await?;
        LineagePaths::new(&self.dir.with_file_name(""), run.0).remove_if_unused();
        Ok(())
    }
}

/// A folder that is not there counts as removed.
pub(super) async fn remove_folder(folder: PathBuf) -> Result<(), Error> {
    match tokio::fs::remove_dir_all(&folder).await {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(at(folder)(error)),
        _ => Ok(()),
    }
}

pub(super) fn walk(folder: &Path) -> io::Result<Listing> {
    let mut listing = Listing::default();
    let name = |path: &Path| path.strip_prefix(folder).unwrap_or(path).to_owned();
    for entry in WalkDir::new(folder).follow_root_links(false).min_depth(1) {
        match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
            Ok((meta, _)) if meta.is_dir() => {}
            Ok((meta, path)) if meta.is_file() && access(&path, Access::READ_OK).is_ok() => {
                listing.files.insert(name(&path), meta.size());
            }
            Ok((_, path)) => listing.left_out.push(name(&path)),
            Err(error) => match error.io_error().map(io::Error::kind) {
                Some(ErrorKind::NotFound) => {}
                Some(ErrorKind::PermissionDenied | ErrorKind::InvalidFilename) => {
                    listing.left_out.extend(error.path().map(name));
                }
                _ => return Err(error.into()),
            },
        }
    }
    listing.left_out.sort();
    Ok(listing)
}

/// The files, and every folder from theirs up to the state directory.
fn sync(dir: &Path, run: RunId, names: Vec<PathBuf>) -> io::Result<()> {
    let mut folders = std::collections::BTreeSet::from([dir.join("..")]);
    for name in names {
        let inside = Path::new(&run.to_string()).join(name);
        if let Some(file) = below::open(dir, &inside)? {
            file.sync_all()?;
            folders.extend(inside.ancestors().skip(1).map(|folder| dir.join(folder)));
        }
    }
    folders.iter().try_for_each(|folder| {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        File::from(rustix::fs::open(folder, flags, Mode::empty())?).sync_all()
    })
}

/// Removes these files, and then every folder that is empty.
fn clear(folder: &Path, names: &[PathBuf]) -> io::Result<()> {
    names.iter().try_for_each(|name| fs::remove_file(folder.join(name)))?;
    let entries = WalkDir::new(folder).follow_root_links(false).contents_first(true);
    entries.into_iter().flatten().for_each(|entry| _ = fs::remove_dir(entry.path()));
    Ok(())
}

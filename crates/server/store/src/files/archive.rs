//! Tar archives of regular files, made and taken apart piece by piece.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read},
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_lc_rs::digest::Context;
use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tar::{EntryType, Header};
use tokio::sync::mpsc;

use crate::{
    Error,
    error::{at, blocking},
};

pub(crate) const BLOCK: usize = 512;
const PIECE_BYTES: u64 = 256 << 10;
/// A receiver that stalls must not hold files and a database snapshot for good.
const STALL: Duration = Duration::from_mins(1);

pub type Pieces = BoxStream<'static, Result<Bytes, Error>>;

/// A file on its way. Its pieces add up to `size`, or end in an error.
pub(crate) struct FileStream {
    pub size: u64,
    pub modified: SystemTime,
    pub pieces: Pieces,
}

impl FileStream {
    pub fn bytes(bytes: impl Into<Bytes>, modified: SystemTime) -> Self {
        let bytes = bytes.into();
        Self { size: bytes.len() as u64, modified, pieces: stream::iter([Ok(bytes)]).boxed() }
    }

    /// `path` is for messages.
    pub fn file(file: File, path: PathBuf) -> Result<Self, Error> {
        let meta = file.metadata().map_err(at(&path))?;
        let (size, file) = (meta.len(), Arc::new(file));
        let offsets = stream::iter((0..size).step_by(PIECE_BYTES as usize));
        let pieces = offsets.then(move |offset| {
            let file = file.clone();
            blocking(move || {
                let mut piece = vec![0; PIECE_BYTES.min(size - offset) as usize];
                file.read_exact_at(&mut piece, offset).map(|()| piece.into())
            })
        });
        let pieces = pieces.map_err(move |error| match error.kind() {
            ErrorKind::UnexpectedEof => at(&path)(io::Error::other("it shrank while it was read")),
            _ => at(&path)(error),
        });
        let modified = meta.modified().unwrap_or(SystemTime::UNIX_EPOCH);
        Ok(Self { size, modified, pieces: pieces.boxed() })
    }
}

pub(crate) struct Packer {
    sender: mpsc::Sender<Bytes>,
    /// Of all that has been sent, if anyone wants that.
    pub hasher: Option<Context>,
}

/// Runs `write` in a task of its own, which goes no faster than the archive is read.
pub(crate) fn pack<F>(write: impl FnOnce(Packer) -> F) -> Pieces
where
    F: Future<Output = Result<(), Error>> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(2);
    let task = tokio::spawn(write(Packer { sender, hasher: None }));
    let outcome = stream::once(async { task.await.unwrap_or(Err(Error::Abandoned)) });
    let failure = outcome.filter_map(async |outcome| outcome.err().map(Err));
    stream::poll_fn(move |cx| receiver.poll_recv(cx)).map(Ok).chain(failure).boxed()
}

impl Packer {
    async fn send(&mut self, bytes: Bytes) -> Result<(), Error> {
        self.hasher.iter_mut().for_each(|hasher| hasher.update(&bytes));
        self.sender.send_timeout(bytes, STALL).await.map_err(|_| Error::Abandoned)
    }

    pub async fn add(&mut self, name: impl AsRef<Path>, source: FileStream) -> Result<(), Error> {
        self.begin(name.as_ref(), source.size, source.modified).await?;
        self.fill(source).await
    }

    pub async fn begin(
        &mut self,
        name: &Path,
        size: u64,
        modified: SystemTime,
    ) -> Result<(), Error> {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::Regular);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        header
            .set_mtime(modified.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |t| t.as_secs()));
        // Given no content, the builder writes only the header, and a long name before it.
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_data(&mut header, name, io::empty()).map_err(at(name))?;
        let blocks = std::mem::take(builder.get_mut());
        self.send(blocks.into()).await
    }

    pub async fn fill(&mut self, mut source: FileStream) -> Result<(), Error> {
        while let Some(piece) = source.pieces.try_next().await? {
            self.send(piece).await?;
        }
        let padding = source.size.next_multiple_of(BLOCK as u64) - source.size;
        self.send(Bytes::from_static(&[0; BLOCK][..padding as usize])).await
    }

    pub async fn finish(mut self) -> Result<(), Error> {
        self.send(Bytes::from_static(&[0; 2 * BLOCK])).await
    }
}

/// Whether the name leads to something below a folder, and nowhere else.
pub(crate) fn is_plain(name: &Path) -> bool {
    name.components().next().is_some()
        && name.components().all(|part| matches!(part, Component::Normal(_)))
        && !name.as_os_str().as_bytes().contains(&0)
}

/// An entry's name. Links, devices and names that lead out of the archive are refused.
pub(crate) fn name_of(entry: &tar::Entry<impl Read>) -> io::Result<PathBuf> {
    let name = entry.path()?;
    if entry.header().entry_type() != EntryType::Regular || !is_plain(&name) {
        let text = format!("the archive holds {name:?}, which is not a regular file inside it");
        return Err(io::Error::other(text));
    }
    Ok(name.into_owned())
}

/// Writes an entry to a file that must not exist.
pub(crate) fn extract(entry: &mut tar::Entry<impl Read>, path: &Path) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let mut file = File::create_new(path)?;
    if io::copy(entry, &mut file)? != entry.size() {
        return Err(io::Error::other("the archive ends within a file"));
    }
    let age = Duration::from_secs(entry.header().mtime()?);
    SystemTime::UNIX_EPOCH.checked_add(age).map_or(Ok(()), |time| file.set_modified(time))
}

/// Writes an archive's files into a new folder, and returns their names and sizes. `check` sees
/// each name first. Blocks.
pub fn unpack(
    archive: impl Read,
    folder: &Path,
    mut check: impl FnMut(&Path) -> io::Result<()>,
) -> io::Result<Vec<(PathBuf, u64)>> {
    let mut archive = tar::Archive::new(archive);
    let files = archive.entries()?.map(|entry| {
        let mut entry = entry?;
        let name = name_of(&entry)?;
        check(&name)?;
        extract(&mut entry, &folder.join(&name))?;
        Ok((name, entry.size()))
    });
    files.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An archive of one entry, with a name that the library would not write.
    fn forged(name: &str, kind: EntryType, size: u64) -> Vec<u8> {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mtime(0);
        header.set_cksum();
        header.as_bytes().to_vec()
    }

    #[test]
    fn nothing_is_written_outside_the_folder_and_no_link_inside_it() {
        let outer = tempfile::tempdir().unwrap();
        let folder = outer.path().join("inner");
        let absolute = outer.path().join("absolute");
        for (name, kind) in [
            ("../escaped", EntryType::Regular),
            ("a/../../escaped", EntryType::Regular),
            (absolute.to_str().unwrap(), EntryType::Regular),
            ("link", EntryType::Symlink),
            ("link", EntryType::Link),
            ("pipe", EntryType::Fifo),
        ] {
            let error = unpack(&forged(name, kind, 0)[..], &folder, |_| Ok(())).unwrap_err();
            assert!(error.to_string().contains("not a regular file inside it"), "{name}: {error}");
        }
        assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_file_that_is_cut_off_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let archive = [forged("file", EntryType::Regular, 5), b"abc".to_vec()].concat();
        let error = unpack(&archive[..], folder.path(), |_| Ok(())).unwrap_err();
        assert_eq!(error.to_string(), "the archive ends within a file");
    }
}

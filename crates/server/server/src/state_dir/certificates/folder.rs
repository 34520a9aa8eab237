//! A state directory's `tls/`. Each file is replaced in one step, and in the order of the calls.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use anyhow::Context;
use tempfile::NamedTempFile;

use crate::state_dir::secrets::Secrets;

#[derive(Clone, Copy)]
pub(super) enum TlsFile {
    /// The CAs that clients trust: one, or two during a rotation.
    Cas,
    CaKey,
    /// Exists only during a rotation.
    NextCaKey,
    Server,
    ServerKey,
}

pub(super) struct Folder {
    path: PathBuf,
    /// Locked, so that two commands take turns.
    handle: File,
    /// How many more changes a test allows.
    #[cfg(test)]
    pub changes_left: std::cell::Cell<usize>,
}

impl Folder {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let path = Secrets(dir).tls("");
        let handle = File::open(&path)?;
        // Some cluster file systems have no locks.
        let _ = handle.lock();
        Ok(Self {
            path,
            handle,
            #[cfg(test)]
            changes_left: usize::MAX.into(),
        })
    }

    pub fn path(&self, file: TlsFile) -> PathBuf {
        self.path.join(match file {
            TlsFile::Cas => "ca.pem",
            TlsFile::CaKey => "ca.key",
            TlsFile::NextCaKey => "ca-next.key",
            TlsFile::Server => "server.pem",
            TlsFile::ServerKey => "server.key",
        })
    }

    /// `None` if it does not exist.
    pub fn read(&self, file: TlsFile) -> anyhow::Result<Option<String>> {
        let path = self.path(file);
        match fs::read(&path) {
            Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// The file keeps its owner and mode, so the server can still read what root has renewed.
    pub fn write(&self, file: TlsFile, text: &str) -> anyhow::Result<()> {
        let path = self.path(file);
        let write = || {
            let (like, mode) = match (fs::metadata(&path), file) {
                (Ok(old), _) => (old.clone(), old.mode() & 0o777),
                (Err(_), TlsFile::Cas | TlsFile::Server) => (self.handle.metadata()?, 0o644),
                (Err(_), _) => (self.handle.metadata()?, 0o600),
            };
            let mut draft = NamedTempFile::new_in(&self.path)?;
            // Only root can give a file away.
            let _ = fchown(&draft, Some(like.uid()), Some(like.gid()));
            draft.as_file().set_permissions(Permissions::from_mode(mode))?;
            draft.write_all(text.as_bytes())?;
            draft.as_file().sync_all()?;
            self.commit(|| Ok(draft.persist(&path).map(drop)?))
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn rename(&self, from: TlsFile, to: TlsFile) -> anyhow::Result<()> {
        let (from, to) = (self.path(from), self.path(to));
        let renamed = self.commit(|| fs::rename(&from, &to));
        renamed.with_context(|| format!("cannot rename {} to {}", from.display(), to.display()))
    }

    fn commit(&self, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        #[cfg(test)]
        self.changes_left
            .set(self.changes_left.get().checked_sub(1).ok_or(io::ErrorKind::Interrupted)?);
        change()?;
        // Some file systems cannot sync a folder.
        let _ = self.handle.sync_all();
        Ok(())
    }
}

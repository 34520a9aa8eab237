//! Large objects, one file each. All calls block.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use umbel_run_state::BlobName;

use crate::{Error, error::at};

#[derive(Clone)]
pub struct Blobs {
    dir: Arc<Path>,
}

impl Blobs {
    pub fn open(dir: &Path) -> Result<Self, Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(at(dir))?;
        Ok(Self { dir: dir.into() })
    }

    fn path(&self, name: BlobName) -> PathBuf {
        self.dir.join(name.to_string())
    }

    pub fn fresh_name() -> BlobName {
        BlobName(uuid::Uuid::new_v4().into_bytes())
    }

    pub fn create(&self, name: BlobName) -> io::Result<File> {
        File::create_new(self.path(name))
    }

    pub fn read(&self, name: BlobName) -> io::Result<File> {
        File::open(self.path(name))
    }

    /// One that cannot be deleted now is swept at the next start.
    pub fn delete(&self, name: BlobName) {
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                tracing::warn!("cannot delete {}: {error}", self.path(name).display());
            }
            _ => {}
        }
    }

    /// Deletes every blob but those named. Files that are not named like blobs are left alone.
    pub fn sweep(&self, keep: &HashSet<BlobName>) -> Result<(), Error> {
        for entry in fs::read_dir(&self.dir).map_err(at(&*self.dir))? {
            let name = entry.map_err(at(&*self.dir))?.file_name();
            if let Some(name) = name.to_str().and_then(|name| name.parse().ok())
                && !keep.contains(&name)
            {
                self.delete(name);
            }
        }
        Ok(())
    }
}

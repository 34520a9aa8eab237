//! The temporary folder that is an executor's state directory for one run.
//!
//! Its path depends only on the user and the lineage, so a path that the app has kept in a
//! checkpoint is right in the next attempt too.

use std::{
    env,
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, ensure};
use tokio::time::sleep;

use crate::attend::{confine, files::AppFiles, shim_handle::Shim};

const POLL: Duration = Duration::from_millis(100);

/// Holds the folders of all this user's executors.
pub fn parent() -> PathBuf {
    let temporary = env::temp_dir();
    let temporary = temporary.canonicalize().unwrap_or(temporary);
    temporary.join(format!("umbel-executor-{}", umbel_host::user_id()))
}

pub(super) struct LineageFolder {
    pub path: PathBuf,
    lock: Option<File>,
}

impl LineageFolder {
    pub fn of(lineage: u64) -> Self {
        Self { path: parent().join(lineage.to_string()), lock: None }
    }

    pub fn is_taken(&self) -> bool {
        self.lock.is_some()
    }

    /// Waits until no earlier attempt uses the folder, and empties it. It is removed on drop.
    pub async fn take(&mut self) -> anyhow::Result<()> {
        let make = |path: &PathBuf| {
            let made = umbel_host::make_private_dir(path);
            made.with_context(|| format!("cannot make {}", path.display()))
        };
        make(&parent())?;
        let is_own = parent().symlink_metadata()?.uid() == umbel_host::user_id();
        ensure!(is_own, "{} is another user's; set TMPDIR", parent().display());
        while self.lock.is_none() {
            make(&self.path)?;
            // The last holder removes the folder before it lets go of the lock.
            self.lock = File::open(&self.path).ok().filter(|folder| {
                let is_free = !matches!(folder.try_lock(), Err(TryLockError::WouldBlock));
                let inodes = [folder.metadata(), self.path.metadata()].map(|it| it.ok());
                is_free && matches!(inodes, [Some(held), Some(now)] if held.ino() == now.ino())
            });
            if self.lock.is_none() {
                sleep(POLL).await;
            }
        }
        // The ServerApp of a killed executor lives on for a few seconds.
        for run in AppFiles::list(&self.path) {
            let files = AppFiles::new(&self.path, run);
            Shim::adopt(&files)?.end().await;
            confine::clean_up(&files);
        }
        Ok(fs::read_dir(&self.path)?.try_for_each(|entry| fs::remove_dir_all(entry?.path()))?)
    }
}

impl Drop for LineageFolder {
    fn drop(&mut self) {
        if self.is_taken() {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

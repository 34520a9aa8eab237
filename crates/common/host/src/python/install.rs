//! Installs an app where flwr will look for it, in one step.
//!
//! flwr makes the app's folder first and fills it afterwards, and takes any such folder for a whole
//! app. So of two ServerApps that start together, the second could run half of the files.

use std::{
    fs, io,
    path::{self, Path, PathBuf},
};

use umbel_wire::flower::{Run, fab};

/// How much of a FAB's hash flwr puts into the folder's name.
const HASH_DIGITS: usize = 8;

/// The absolute path of a run's app below flwr's home.
pub fn folder(home: &Path, run: &Run) -> io::Result<PathBuf> {
    let hash = run.fab_hash.get(..HASH_DIGITS).ok_or(io::ErrorKind::InvalidData)?;
    let name = format!("{}.{}.{hash}", run.fab_id, run.fab_version).replace('/', ".");
    path::absolute(home.join("apps").join(name))
}

/// Does nothing if the folder exists. Blocks.
pub fn install(fab: &[u8], folder: &Path) -> io::Result<()> {
    if folder.exists() {
        return Ok(());
    }
    let apps = folder.with_file_name("");
    fs::create_dir_all(&apps)?;
    let draft = tempfile::TempDir::with_prefix_in(".umbel-", apps)?;
    fab::unpack(fab, draft.path())?;
    // The rename fails if another process has just installed the same app.
    fs::rename(draft.path(), folder).or_else(|error| folder.exists().then_some(()).ok_or(error))
}

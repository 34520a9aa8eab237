//! Installs an app where flwr will look for it, in one step.
//!
//! flwr makes the app's folder first and fills it afterwards, and takes any such folder for a whole
//! app. So of two ServerApps that start together, the second could run half of the files.

use std::{fs, io};

use umbel_host::python::flwr;
use umbel_run_state::App;
use umbel_wire::flower::{fab, releases::Release};

/// How much of a FAB's hash flwr puts into the folder's name.
const HASH_DIGITS: usize = 8;

/// Blocks.
pub(crate) fn install(app: &App, fab: &[u8], release: Option<Release>) -> io::Result<()> {
    let apps = flwr::home(release).ok_or(io::ErrorKind::NotFound)?.join("apps");
    let hash = &app.fab.to_string()[..HASH_DIGITS];
    let folder = apps.join(format!("{}.{}.{hash}", app.name, app.version).replace('/', "."));
    if folder.exists() {
        return Ok(());
    }
    fs::create_dir_all(&apps)?;
    let draft = tempfile::TempDir::with_prefix_in(".umbel-", apps)?;
    fab::unpack(fab, draft.path())?;
    // The rename fails if another server has just installed the same app.
    fs::rename(draft.path(), &folder).or_else(|error| folder.exists().then_some(()).ok_or(error))
}

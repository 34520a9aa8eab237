//! Keeps the ServerApp of an account that is not an admin away from all that is Umbel's.
//!
//! The ServerApp runs as the user of its server or executor. So `umbel confine` first gives up, for itself and
//! all that it starts, whatever the app has no need of, and then becomes the ServerApp.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{self, Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use umbel_host::{
    THIS_PROGRAM,
    confine::{Boundary, Preload, Remedies},
    python::{flwr::python_of, folders::PythonFolders},
};
use umbel_wire::{flower::Run, state_files};

use super::files::{AppFile, AppFiles};
use crate::frames::{ENVIRONMENTS, environments_of};

/// The boundary of one ServerApp.
#[derive(Serialize, Deserialize)]
struct Confinement {
    boundary: Boundary,
    /// Its TMPDIR. The path of a socket in the state directory could be too long.
    temporary: PathBuf,
}

impl AppFile for Confinement {
    const NAME: &str = "confinement";
}

/// Makes the app's own folders, and returns the variables that lead it to them.
pub async fn prepare(
    mut boundary: Boundary,
    program: &Path,
    run: &Run,
    files: &AppFiles,
) -> io::Result<Vec<(&'static str, OsString)>> {
    let PythonFolders { user_base, code } = PythonFolders::of(&python_of(program)).await?;
    let home = files.work.clone();
    let environments = environments_of(run, &files.state_dir.join(state_files::ENVIRONMENTS));
    umbel_host::make_private_dir(&environments)?;
    fs::create_dir_all(home.join(".flwr"))?;
    let _ = symlink(path::absolute(&environments)?, home.join(".flwr").join(ENVIRONMENTS));
    let private = fs::Permissions::from_mode(0o700);
    let temporary = tempfile::Builder::new().prefix("umbel-").permissions(private).tempdir()?;
    boundary.readable.extend(code);
    boundary.readable.extend([program.to_owned(), files.token(), files.runner()]);
    // A simulation's workers are started by a process of this program.
    boundary.readable.push(THIS_PROGRAM.into());
    boundary.writable.extend([
        files.reports(),
        files.signals(),
        home.clone(),
        environments,
        temporary.path().into(),
    ]);
    let (name, explanation) = boundary.explanation(Remedies {
        denier: "the confinement of submitters' apps".to_owned(),
        read: "an admin can allow that with --app-readable".to_owned(),
        write: "an admin can allow that with --app-writable".to_owned(),
        network: None,
    });
    files.write(&Confinement { boundary, temporary: temporary.path().to_owned() })?;
    let folders = [
        ("FLWR_HOME", home.join(".flwr")),
        ("XDG_CACHE_HOME", home.join(".cache")),
        ("XDG_CONFIG_HOME", home.join(".config")),
        ("XDG_DATA_HOME", home.join(".local/share")),
        ("UV_CACHE_DIR", home.join(".cache/uv")),
        ("HOME", home),
        ("PYTHONUSERBASE", user_base),
        ("TMPDIR", temporary.keep()),
    ];
    let folders = folders.into_iter().map(|(name, folder)| (name, folder.into()));
    Ok(folders.chain([(name, explanation.into())]).collect())
}

pub fn is_confined(files: &AppFiles) -> bool {
    files.read::<Confinement>().is_some()
}

/// The words to put before a command of the run. There are none unless the run is confined.
pub fn prefix(files: &AppFiles, preload: Preload) -> io::Result<Vec<OsString>> {
    files.read().map_or(Ok(Vec::new()), |Confinement { boundary, .. }| boundary.prefix(preload))
}

/// Removes the folders that a confined ServerApp had to itself.
pub fn clean_up(files: &AppFiles) {
    if let Some(Confinement { temporary, .. }) = files.read() {
        let _ = (fs::remove_dir_all(temporary), fs::remove_dir_all(&files.work));
    }
}

//! Keeps the ServerApp of an account that is not an admin away from all that is Umbel's.
//!
//! The ServerApp runs as the user of its server or executor. So `umbel confine` first gives up, for itself and
//! all that it starts, whatever the app has no need of, and then becomes the ServerApp.

use std::{
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Stdio,
};

use serde::{Deserialize, Serialize};
use tokio::process::Command;
use umbel_host::{THIS_PROGRAM, confine::Boundary, python::flwr::python_of};

use super::files::{AppFile, AppFiles};

const PRINT_PYTHON_PATHS: &str = "import os, site, sys
paths = [site.getuserbase(), sys.prefix, sys.base_prefix, *filter(None, sys.path)]
sys.stdout.buffer.write(b'\\0'.join(os.fsencode(os.path.abspath(path)) for path in paths))";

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
    files: &AppFiles,
) -> io::Result<Vec<(&'static str, PathBuf)>> {
    let mut python = Command::new(python_of(program));
    let answer = python.args(["-c", PRINT_PYTHON_PATHS]).stdin(Stdio::null()).output().await?;
    let mut paths =
        answer.stdout.split(|&byte| byte == 0).map(OsStr::from_bytes).map(PathBuf::from);
    let Some(user_base) = paths.next().filter(|_| answer.status.success()) else {
        let said = String::from_utf8_lossy(&answer.stderr);
        return Err(io::Error::other(format!("cannot ask Python for its folders: {said}")));
    };

    let home = files.work.clone();
    fs::create_dir_all(&home)?;
    let private = fs::Permissions::from_mode(0o700);
    let temporary = tempfile::Builder::new().prefix("umbel-").permissions(private).tempdir()?;
    boundary.readable.extend(paths.chain([program.to_owned(), files.token(), files.runner()]));
    // A simulation's workers are started by a process of this program.
    boundary.readable.push(THIS_PROGRAM.into());
    boundary.writable.extend([
        files.reports(),
        files.signals(),
        home.clone(),
        temporary.path().into(),
    ]);
    files.write(&Confinement { boundary, temporary: temporary.path().to_owned() })?;
    Ok(vec![
        ("FLWR_HOME", home.join(".flwr")),
        ("XDG_CACHE_HOME", home.join(".cache")),
        ("XDG_CONFIG_HOME", home.join(".config")),
        ("XDG_DATA_HOME", home.join(".local/share")),
        ("UV_CACHE_DIR", home.join(".cache/uv")),
        ("HOME", home),
        ("PYTHONUSERBASE", user_base),
        ("TMPDIR", temporary.keep()),
    ])
}

/// The words to put before another command of the run, so that it is confined like the ServerApp.
pub fn prefix(files: &AppFiles) -> Vec<OsString> {
    let words = [
        THIS_PROGRAM.into(),
        "confine".into(),
        files.state_dir.clone().into(),
        files.run.to_string().into(),
        "--".into(),
    ];
    files.read::<Confinement>().map_or(Vec::new(), |_| words.into())
}

/// Removes the folders that a confined ServerApp had to itself.
pub fn clean_up(files: &AppFiles) {
    if let Some(Confinement { temporary, .. }) = files.read() {
        let _ = (fs::remove_dir_all(temporary), fs::remove_dir_all(&files.work));
    }
}

/// Replaces this process with the command, confined. Returns only if that fails.
pub fn exec(state_dir: &Path, run: u64, command: &[OsString]) -> io::Error {
    let confined = || {
        let recorded = AppFiles::new(state_dir, run).read();
        let Confinement { boundary, .. } = recorded.ok_or(io::ErrorKind::NotFound)?;
        boundary.enforce()?;
        command.split_first().ok_or(io::Error::from(io::ErrorKind::InvalidInput))
    };
    match confined() {
        Ok((program, arguments)) => std::process::Command::new(program).args(arguments).exec(),
        Err(error) => io::Error::other(format!("cannot confine the ServerApp: {error}")),
    }
}

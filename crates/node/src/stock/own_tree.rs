//! Flower's program imports an app from the copy that flwr installs, which all runs share. On the
//! nodes of a job, a stand-in for that program makes it import from the run's own tree, work
//! where the ServerApp does, and tell which files it uses.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt, fs::symlink},
    path::{self, Path, PathBuf},
};

use umbel_host::{
    preload,
    python::{environments::AppEnv, flwr::python_of, runner},
};

const CLIENT_APP: &str = "flwr-clientapp";

/// For `sh`.
fn quoted(word: impl AsRef<OsStr>) -> Vec<u8> {
    let parts: Vec<_> = word.as_ref().as_bytes().split(|&byte| byte == b'\'').collect();
    [&b" '"[..], &parts.join(&br"'\''"[..]), b"'"].concat()
}

/// Returns the folder to put first on the SuperNode's `PATH`. It works while this process lives.
pub fn write_stand_in(
    env: &AppEnv,
    state_dir: &Path,
    folder: &Path,
) -> io::Result<Option<PathBuf>> {
    let (program, folder) = (env.bin.join(CLIENT_APP), path::absolute(folder)?);
    if runner::is_entry_point(&program) != Ok(true) {
        return Ok(None);
    }
    // The supervisor knows a ClientApp's process by this name in its command line.
    let (sources, stand_in) = (folder.join("runner").join(CLIENT_APP), folder.join(CLIENT_APP));
    runner::write_sources(&sources)?;
    let (name, library) = preload::variable()?;
    let mut script = format!("#!/bin/sh\nexport {name}=").into_bytes();
    script.extend(&quoted(library)[1..]);
    script.extend(b"\nexec");
    let role = "client.stock".into();
    let words = [python_of(&program), sources, role, path::absolute(state_dir)?, program];
    script.extend(words.iter().flat_map(quoted));
    script.extend(b" \"$@\"\n");
    let _ = fs::remove_file(&stand_in);
    symlink(preload::in_memory(&script)?, &stand_in)?;
    // `PATH` would lead on to Flower's program, so a host that lets no such file run must fail here.
    fs::set_permissions(&stand_in, fs::Permissions::from_mode(0o700))?;
    Ok(Some(folder))
}

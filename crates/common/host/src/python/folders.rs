//! The folders that an interpreter loads its code from.

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use tokio::process::Command;

/// With `-c`, the first entry of the path is the working directory, from which nothing is to be loaded.
const PRINT: &str = "import sys
sys.path = list(filter(None, sys.path))
import os, site
paths = [site.getuserbase(), sys.prefix, sys.base_prefix, *sys.path]
sys.stdout.buffer.write(b'\\0'.join(os.fsencode(os.path.abspath(path)) for path in paths))";

#[derive(Clone)]
pub struct PythonFolders {
    /// `PYTHONUSERBASE`
    pub user_base: PathBuf,
    pub code: Vec<PathBuf>,
}

impl PythonFolders {
    pub async fn of(python: &Path) -> io::Result<Self> {
        let answer = Command::new(python).args(["-c", PRINT]).stdin(Stdio::null()).output().await?;
        let mut paths =
            answer.stdout.split(|&byte| byte == 0).map(OsStr::from_bytes).map(PathBuf::from);
        let Some(user_base) = paths.next().filter(|_| answer.status.success()) else {
            let said = String::from_utf8_lossy(&answer.stderr);
            return Err(io::Error::other(format!("cannot ask Python for its folders: {said}")));
        };
        Ok(Self { user_base, code: paths.collect() })
    }
}

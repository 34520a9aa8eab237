//! Keeps the ServerApp of an account that is not an admin away from all that is the server's.
//!
//! The ServerApp runs as the server's own user. So `umbel confine` first gives up, for itself and
//! all that it starts, whatever the app has no need of, and then becomes the ServerApp.

mod boundary;
mod landlock;
mod seccomp;

use std::{
    env,
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Stdio,
};

use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

pub use self::boundary::Boundary;
use self::landlock::KernelSupport;
use crate::{
    app::{
        files::{AppFile, AppFiles},
        shim_handle::THIS_PROGRAM,
    },
    python::flwr::python_of,
};

/// Programs, libraries, and what they read about the host.
const SYSTEM: &[&str] = &[
    "/bin",
    "/etc",
    "/etc/resolv.conf",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/opt/intel",
    "/opt/nvidia",
    "/opt/rocm",
    "/proc",
    "/sbin",
    "/sys",
    "/usr",
];
/// These hold lists of paths that programs load from.
const PATH_VARIABLES: &[&str] =
    &["PATH", "LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"];
/// The starts of the names in `/dev` that an app may use. A disk would give every file away.
const DEVICES: &[&str] =
    &["dri", "full", "kfd", "null", "nvidia", "random", "shm", "urandom", "zero"];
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

impl Boundary {
    /// What this host lacks to enforce it, if anything.
    pub fn missing_support(&self) -> Option<&'static str> {
        let support = KernelSupport::of_kernel();
        if !support.files {
            Some("Linux 6.2 or newer with Landlock enabled")
        } else if !support.ports && !self.closed_ports.is_empty() {
            Some("Linux 6.7 or newer, whose Landlock can close a port")
        } else {
            None
        }
    }

    /// Makes the app's own folders, and returns the variables that lead it to them.
    pub async fn prepare(
        &self,
        program: &Path,
        files: &AppFiles,
        (outputs, checkpoints): (&Path, &Path),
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
        let mut boundary = self.clone();
        boundary.readable.extend(paths.chain([program.to_owned(), files.token(), files.runner()]));
        // A simulation's virtual nodes are a process of this program.
        boundary.readable.push(THIS_PROGRAM.into());
        boundary.writable.extend([files.reports(), files.signals()]);
        boundary
            .writable
            .extend([outputs, checkpoints, &home, temporary.path()].map(Path::to_owned));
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
}

/// The words to put before another command of the run, so that it is confined like the ServerApp.
pub fn prefix(state_dir: &Path, run: u64) -> Vec<OsString> {
    let words = [
        THIS_PROGRAM.into(),
        "confine".into(),
        state_dir.into(),
        run.to_string().into(),
        "--".into(),
    ];
    AppFiles::new(state_dir, run).read::<Confinement>().map_or(Vec::new(), |_| words.into())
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
        let Confinement { mut boundary, .. } = recorded.ok_or(io::ErrorKind::NotFound)?;
        if let Some(missing) = boundary.missing_support() {
            return Err(io::Error::other(format!("that needs {missing}")));
        }
        boundary.add_system();
        let support = KernelSupport::of_kernel();
        landlock::restrict(&boundary).map_err(io::Error::other)?;
        seccomp::restrict(support, !boundary.closed_ports.is_empty()).map_err(io::Error::other)?;
        // Landlock has made sure that not even root gets these back from running a program.
        let none = CapabilitySet::empty();
        set_capabilities(
            None,
            CapabilitySets { effective: none, permitted: none, inheritable: none },
        )?;
        command.split_first().ok_or(io::ErrorKind::InvalidInput.into())
    };
    match confined() {
        Ok((program, arguments)) => std::process::Command::new(program).args(arguments).exec(),
        Err(error) => io::Error::other(format!("cannot confine the ServerApp: {error}")),
    }
}

impl Boundary {
    fn add_system(&mut self) {
        self.readable.extend(SYSTEM.iter().map(PathBuf::from));
        for list in PATH_VARIABLES.iter().filter_map(env::var_os) {
            self.readable.extend(env::split_paths(&list).filter(|path| path.is_absolute()));
        }
        let devices = fs::read_dir("/dev").into_iter().flatten().flatten().filter(|entry| {
            DEVICES.iter().any(|start| entry.file_name().as_bytes().starts_with(start.as_bytes()))
        });
        self.writable.extend(devices.map(|entry| entry.path()));
        // CUDA names its threads by writing there.
        self.writable.push("/proc/self/task".into());
        // What is not for everyone to read may be a secret of the server's user.
        let settings = walkdir::WalkDir::new("/etc").into_iter().flatten();
        let private = settings.filter(|entry| {
            entry.metadata().is_ok_and(|meta| meta.permissions().mode() & 0o004 == 0)
        });
        self.protected.extend(private.map(walkdir::DirEntry::into_path));
    }
}

//! The files through which a server and a shim know of each other.
//!
//! None is named like something that `flwr build` packs, since the state directory often lies
//! inside an app.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use umbel_host::{Exit, Process};

use super::own_copy::AppTree;

/// Names the file in which a server tells the processes of a campaign's run which files count.
pub const SCOPE: &str = "scope";

/// Written before the shim starts.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    /// Where a launched ServerApp calls its server.
    pub address: Option<SocketAddr>,
    /// Process ids mean something only during the boot of the host that gave them out.
    pub boot: String,
}

/// How a ServerApp reaches its server.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    /// `HOST:PORT`
    pub address: String,
    pub trust: Trust,
}

/// Whose certificate a server must show.
#[derive(Clone, Serialize, Deserialize)]
pub enum Trust {
    Plaintext,
    /// One signed by any CA that the system trusts.
    System,
    /// One signed by the CA in this file.
    Authority(OsString),
}

/// Written before the shim starts, if Umbel's runner calls the ServerApp. The shim then makes the
/// app's calls to the server.
#[derive(Serialize, Deserialize)]
pub struct Native {
    pub server: Contact,
    pub flwr_release: Option<String>,
    pub installs_dependencies: bool,
    /// Its messages go to a pool of workers.
    #[serde(default)]
    pub is_simulation: bool,
}

/// Written by the server before it starts the shim, for nodes that share its files.
#[derive(Serialize, Deserialize)]
pub struct Folders {
    /// `None` if the ServerApp works in the server's own working directory.
    pub working: Option<OsString>,
    /// `UMBEL_RUN_DIR`
    pub outputs: OsString,
    /// `None` for a confined ServerApp, which installs the app in a home of its own.
    pub app: Option<AppTree>,
}

/// Written by the shim once the ServerApp has started.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Processes {
    pub shim: Process,
    pub app: Process,
}

/// Written in the place of taking [`AppFiles::watch_lock`], where the file system has no locks.
#[derive(Serialize, Deserialize)]
pub struct Watcher(pub Option<Process>);

/// Written by the shim as its last act.
#[derive(Debug, Serialize, Deserialize)]
pub enum AppEnding {
    Exited(Exit),
    NotStarted(String),
    /// No server came back in time.
    Orphaned {
        seconds: u64,
    },
}

#[derive(Clone)]
pub struct AppFiles {
    pub state_dir: PathBuf,
    pub run: u64,
    /// Exists while the ServerApp may be running.
    pub dir: PathBuf,
    /// Stays after the run.
    pub output: PathBuf,
    /// The home of a confined ServerApp. Goes when the ServerApp has.
    pub work: PathBuf,
    /// The compiled runner and apps, which all runs share. A confined one cannot reach it.
    pub bytecode: PathBuf,
}

impl AppFiles {
    pub fn new(state_dir: &Path, run: u64) -> Self {
        let output = state_dir.join(format!("runs/{run}/output.log"));
        let work = output.with_file_name("work");
        Self {
            state_dir: state_dir.to_owned(),
            run,
            dir: state_dir.join(format!("apps/{run}")),
            output,
            work,
            bytecode: state_dir.join("umbel.bytecode"),
        }
    }

    pub fn list(state_dir: &Path) -> Vec<u64> {
        let entries = fs::read_dir(state_dir.join("apps")).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    pub fn create(&self) -> io::Result<()> {
        let dirs = self.output.parent().into_iter().chain([&*self.dir]);
        { dirs }.try_for_each(umbel_host::make_private_dir)
    }

    pub fn token(&self) -> PathBuf {
        self.dir.join("token")
    }

    /// The folder of the runner's Python code.
    pub fn runner(&self) -> PathBuf {
        self.dir.join("runner")
    }

    /// The runner appends a line of JSON for each thing that it has to tell.
    pub fn reports(&self) -> PathBuf {
        self.dir.join("reports")
    }

    /// The runner appends a byte for each signal that Python handles.
    pub fn signals(&self) -> PathBuf {
        self.dir.join("signals")
    }

    /// A server holds its lock for as long as it watches the ServerApp.
    pub fn watch_lock(&self) -> io::Result<File> {
        File::options().create(true).append(true).open(self.dir.join("watched"))
    }

    pub fn write<R: AppFile>(&self, record: &R) -> io::Result<()> {
        let draft = self.dir.join(R::NAME).with_extension("draft");
        fs::write(&draft, serde_json::to_vec(record)?)?;
        fs::rename(draft, self.dir.join(R::NAME))
    }

    pub fn remove<R: AppFile>(&self) -> io::Result<()> {
        fs::remove_file(self.dir.join(R::NAME))
    }

    pub fn read<R: AppFile>(&self) -> Option<R> {
        serde_json::from_slice(&fs::read(self.dir.join(R::NAME)).ok()?).ok()
    }
}

pub trait AppFile: Serialize + DeserializeOwned {
    const NAME: &str;
}

impl AppFile for Launch {
    const NAME: &str = "launch";
}

impl AppFile for Native {
    const NAME: &str = "native";
}

impl AppFile for Folders {
    const NAME: &str = "folders";
}

impl AppFile for Processes {
    const NAME: &str = "processes";
}

impl AppFile for Watcher {
    const NAME: &str = "watcher";
}

impl AppFile for AppEnding {
    const NAME: &str = "ending";
}

//! Umbel's runner: the Python code that calls an app, or watches Flower's own program call it.

use std::{
    collections::BTreeMap,
    fmt,
    fs::{self, DirBuilder, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read},
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, SystemTime},
};

use tokio::{process::Command, sync::Mutex};
use umbel_wire::flower::releases::Release;

use crate::{
    Exit,
    python::{
        environments::{AppEnv, SERVER_APP},
        flwr::python_of,
    },
};

macro_rules! sources {
    ($($name:literal),+) => {
        [$(($name, include_str!(concat!("../../../../../python/umbel/runner/", $name)))),+]
    };
}

const SOURCES: &[(&str, &str)] = &sources!(
    "__init__.py",
    "__main__.py",
    "adapters.py",
    "anchors.py",
    "attempt.py",
    "attributes.py",
    "caches.py",
    "call_stack.py",
    "changes.py",
    "check.py",
    "checkpoints.py",
    "circumstances.py",
    "clocks.py",
    "dated_names.py",
    "dependencies.py",
    "digests.py",
    "entropy.py",
    "exiting.py",
    "figures.py",
    "flower.py",
    "fork_server.py",
    "forking.py",
    "frames.py",
    "generators.py",
    "grid.py",
    "histories.py",
    "hooks.py",
    "imports.py",
    "journal.py",
    "kind.py",
    "kinds.py",
    "loops.py",
    "main_locals.py",
    "model.py",
    "node_states.py",
    "noise.py",
    "observer.py",
    "open_files.py",
    "ordering.py",
    "own_loops.py",
    "pickling.py",
    "planning.py",
    "platforms.py",
    "preloading.py",
    "process_state.py",
    "project.py",
    "recorder.py",
    "records.py",
    "references.py",
    "repeats.py",
    "replies.py",
    "reports.py",
    "run_files.py",
    "scope.py",
    "scratch.py",
    "server_app.py",
    "sets.py",
    "shared_paths.py",
    "simulations.py",
    "snapshot.py",
    "sources.py",
    "stock.py",
    "stored_modules.py",
    "strategies.py",
    "strays.py",
    "streams.py",
    "traces.py",
    "tracking.py",
    "tree.py",
    "tries.py",
    "undo.py",
    "usage.py",
    "variables.py",
    "waiting.py",
    "worker.py",
    "wrapping.py",
    "writes.py"
);

/// The script that pip writes for an entry point is far shorter.
const SCRIPT_BYTES: u64 = 4096;

/// The result of the self-check, by interpreter and flwr version.
type Checks = BTreeMap<(PathBuf, String), Result<(), String>>;
static CHECKS: Mutex<Checks> = Mutex::const_new(BTreeMap::new());

/// What calls an app.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Runner {
    /// Umbel does, and each message to a ClientApp has a process of its own.
    #[default]
    Fresh,
    /// Umbel does, and a ClientApp keeps its process for the run.
    Warm,
    /// Flower's own programs do.
    Stock,
}

impl fmt::Display for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fresh => "fresh",
            Self::Warm => "warm",
            Self::Stock => "stock",
        })
    }
}

/// Python runs the folder as a program, whose first argument names one of these modules.
pub fn write_sources(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    SOURCES.iter().try_for_each(|(name, source)| fs::write(folder.join(name), source))
}

/// Lets the runs of a server share the compiled form of the sources in `folder`, which saves each a
/// tenth of a second. Python knows a source by its size and time, so their time is their hash.
pub fn share_bytecode(folder: &Path, shared: &Path) -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    SOURCES.hash(&mut hasher);
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(hasher.finish() >> 34);
    for (name, _) in SOURCES {
        File::open(folder.join(name))?.set_modified(time)?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(shared)?;
    symlink(std::path::absolute(shared)?, folder.join("__pycache__"))
}

/// Whether the program is flwr's own Python script. A wrapper around that must be run as it is.
pub(crate) fn is_entry_point(program: &Path) -> Result<bool, String> {
    let mut script = Vec::new();
    File::open(program)
        .and_then(|file| file.take(SCRIPT_BYTES).read_to_end(&mut script))
        .map_err(|error| format!("{}: {error}", program.display()))?;
    Ok(script.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"from flwr.")))
}

/// The interpreter with which the runner can call apps in this environment, or why there is none.
pub async fn interpreter(env: &AppEnv) -> Result<PathBuf, String> {
    let program = env.bin.join(SERVER_APP);
    if !is_entry_point(&program)? {
        return Err(format!("{} is a wrapper", program.display()));
    }
    let (python, oldest) = (python_of(&program), Release::OLDEST_ON_RUNNER);
    let version = env.version().unwrap_or_else(|| "of unknown release".to_owned());
    match env.release() {
        Some(release) if release < oldest => {
            return Err(format!("the runner needs flwr {oldest} or newer, and this is {version}"));
        }
        Some(release) if release <= Release::newest_tested() => return Ok(python),
        _ => {}
    }
    let (mut checks, key) = (CHECKS.lock().await, (python.clone(), version.clone()));
    if !checks.contains_key(&key) {
        checks.insert(key.clone(), self_check(&python).await);
    }
    let failed = |cause| format!("flwr {version} fails the runner's self-check: {cause}");
    checks[&key].clone().map(|()| python).map_err(failed)
}

async fn self_check(python: &Path) -> Result<(), String> {
    let run = async {
        let folder = tempfile::TempDir::with_prefix("umbel-")?;
        write_sources(folder.path())?;
        let mut check = Command::new(python);
        check.arg(folder.path()).arg("check").stdin(Stdio::null()).kill_on_drop(true).output().await
    };
    let output = run.await.map_err(|error| error.to_string())?;
    if output.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let exit = || format!("it {}", Exit::from(output.status));
    Err(said.trim().lines().last().map_or_else(exit, str::to_owned))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_binary_carries_every_module_of_the_runner() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../python/umbel/runner");
        let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = names.filter_map(|name| name.into_string().ok()).collect();
        names.retain(|name| name.ends_with(".py"));
        names.sort();
        assert_eq!(names, SOURCES.iter().map(|&(name, _)| name).collect::<Vec<_>>());
    }
}

//! Umbel's runner: the Python code that calls an app, or watches Flower's own program call it.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    io::{self, Read},
    os::unix::fs::symlink,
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

#[derive(rust_embed::Embed)]
#[folder = "../../../python/umbel/runner"]
#[include = "*.py"]
struct Sources;

/// The script that pip writes for an entry point is far shorter.
const SCRIPT_BYTES: u64 = 4096;

/// The result of the self-check, by interpreter and flwr version.
type Checks = BTreeMap<(PathBuf, String), Result<(), String>>;
static CHECKS: Mutex<Checks> = Mutex::const_new(BTreeMap::new());

/// What calls an app.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[strum(serialize_all = "lowercase")]
pub enum Runner {
    /// Umbel does, and each message to a ClientApp has a process of its own.
    #[default]
    Fresh,
    /// Umbel does, and a ClientApp keeps its process for the run.
    Warm,
    /// Flower's own programs do.
    Stock,
}

/// The variable that gives a set of strings one order in every attempt and on every worker, unless
/// the user has chosen another.
pub fn hash_seed() -> Option<(&'static str, OsString)> {
    const NAME: &str = "PYTHONHASHSEED";
    let is_chosen = std::env::var(NAME).is_ok_and(|seed| seed.parse::<u32>().is_ok());
    (!is_chosen).then(|| (NAME, "1".into()))
}

/// Python runs the folder as a program, whose first argument names one of its modules.
pub fn write_sources(folder: &Path) -> io::Result<()> {
    super::write_embedded::<Sources>(folder)
}

/// Lets the runs of a server share the compiled form of the sources in `folder`, which saves each a
/// tenth of a second. Python knows a source by its size and time, so their time is their hash.
pub fn share_bytecode(folder: &Path, shared: &Path) -> io::Result<()> {
    for name in Sources::iter() {
        let hash = Sources::get(&name).ok_or(io::ErrorKind::NotFound)?.metadata.sha256_hash();
        let seconds = u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]]) >> 2;
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into());
        File::open(folder.join(&*name))?.set_modified(time)?;
        if let Some(package) = name.strip_suffix("__init__.py") {
            let compiled = std::path::absolute(shared.join(package))?;
            crate::make_private_dir(&compiled)?;
            symlink(compiled, folder.join(package).join("__pycache__"))?;
        }
    }
    Ok(())
}

/// Whether the program is flwr's own Python script. A wrapper around that must be run as it is.
pub fn is_entry_point(program: &Path) -> Result<bool, String> {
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

/// The same for a script, which may have a release from before the runner's oldest.
pub async fn script_interpreter(env: &AppEnv) -> Result<PathBuf, String> {
    let oldest = Release::OLDEST_FOR_SCRIPTS;
    match env.release() {
        Some(release) if release < oldest => {
            return Err(format!("a script needs flwr {oldest} or newer, and this is {release}"));
        }
        Some(release) if release > Release::newest_tested() => _ = interpreter(env).await?,
        _ => {}
    }
    let mut programs = ["python", "python3"].into_iter().map(|name| env.bin.join(name));
    programs
        .find(|path| path.is_file())
        .ok_or_else(|| format!("{} has no python", env.bin.display()))
}

async fn self_check(python: &Path) -> Result<(), String> {
    let run = async {
        let folder = tempfile::TempDir::with_prefix("umbel-")?;
        write_sources(folder.path())?;
        let mut check = Command::new(python);
        check
            .arg(folder.path())
            .arg("server.check")
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await
    };
    let output = run.await.map_err(|error| error.to_string())?;
    if output.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let exit = || format!("it {}", Exit::from(output.status));
    Err(said.trim().lines().last().map_or_else(exit, str::to_owned))
}

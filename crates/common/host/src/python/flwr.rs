//! What Umbel has to know about the installed `flwr`.

use std::{
    env,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use umbel_wire::flower::releases::{self, DependencyInstallation, Release};

use crate::python::environments::AppEnv;

/// The interpreter that runs one of flwr's programs.
pub fn python_of(program: &Path) -> PathBuf {
    let mut first_line = String::new();
    let _ = File::open(program)
        .and_then(|file| BufReader::new(file.take(4096)).read_line(&mut first_line));
    let named = first_line.strip_prefix("#!").map(|rest| PathBuf::from(rest.trim()));
    // Where the first line would be too long, or a version manager is in between, it names a shell.
    let beside = program.canonicalize().ok().map(|real| real.with_file_name("python3"));
    let mut candidates = named.into_iter().chain(beside).filter(|path| path.is_file());
    let is_python = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
    };
    candidates.find(is_python).unwrap_or("python3".into())
}

/// Such as `3.11.7`. Blocks.
pub fn python_version(python: &Path) -> Option<String> {
    let said = std::process::Command::new(python).arg("--version").output().ok()?.stdout;
    Some(str::from_utf8(&said).ok()?.trim().strip_prefix("Python ")?.to_owned())
}

/// Whether ServerApps install the dependencies that their apps declare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Installation {
    Never,
    /// As the server of the ServerApp's own release would have it.
    AsStock,
    Always,
}

impl Installation {
    pub fn applies(self, stock: DependencyInstallation) -> bool {
        match stock {
            DependencyInstallation::Never => false,
            DependencyInstallation::IfAsked => self == Self::Always,
            DependencyInstallation::ByDefault => self != Self::Never,
        }
    }
}

/// Flower's own program for a simulation.
pub fn simulation_program(env: &AppEnv) -> Result<PathBuf, String> {
    if env.release().is_none_or(|release| release.facts().simulates) {
        return Ok(env.bin.join("flwr-simulation"));
    }
    let version = env.version().unwrap_or_default();
    Err(format!("{}, and environment {} has {version}", releases::simulations_need(), env.name))
}

/// The folder under which flwr installs apps.
pub fn home(release: Option<Release>) -> io::Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let data = variable("XDG_DATA_HOME")
        .filter(|_| release.is_some_and(|release| release.facts().follows_xdg));
    let home = variable("FLWR_HOME").or_else(|| Some(data.or_else(env::home_dir)?.join(".flwr")));
    home.ok_or_else(|| io::Error::other("neither FLWR_HOME nor HOME is set"))
}

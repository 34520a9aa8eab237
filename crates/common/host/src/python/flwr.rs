//! What the launcher has to know about the installed `flwr`.

use crate::app::files::{Contact, Trust};
use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    process::Stdio,
};

use tokio::process::Command;
use umbel_wire::flower::releases::{
    DependencyInstallation, Release, {self},
};

use crate::{
    Exit,
    output::quote_tail,
    python::environments::{AppEnv, SERVER_APP},
};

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

pub fn program(env: &AppEnv, is_simulation: bool) -> Result<PathBuf, String> {
    match is_simulation {
        false => Ok(env.bin.join(SERVER_APP)),
        true if env.release().is_none_or(|release| release.facts().simulates) => {
            Ok(env.bin.join("flwr-simulation"))
        }
        true => Err(format!(
            "{}, and environment {} has {}",
            releases::simulations_need(),
            env.name,
            env.version().unwrap_or_default()
        )),
    }
}

/// The folder under which flwr installs apps.
pub fn home(release: Option<Release>) -> io::Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let data = variable("XDG_DATA_HOME")
        .filter(|_| release.is_some_and(|release| release.facts().follows_xdg));
    let home = variable("FLWR_HOME").or_else(|| Some(data.or_else(env::home_dir)?.join(".flwr")));
    home.ok_or_else(|| io::Error::other("neither FLWR_HOME nor HOME is set"))
}

/// The flags that a ServerApp's program takes, which differ between releases.
pub struct ServerAppFlags {
    address: &'static str,
    token_file: bool,
    installs_dependencies: DependencyInstallation,
}

const TOKEN_FILE: &str = "--token-file";
const INSTALL: &str = "--allow-runtime-dependency-installation";

impl ServerAppFlags {
    /// A program of unknown release, such as a wrapper script, is asked for its `--help`. That takes seconds.
    pub async fn of(program: &Path, release: Option<Release>) -> Result<Self, String> {
        if let Some(facts) = release.map(Release::facts) {
            let (token_file, installs_dependencies) =
                (facts.token_file, facts.installs_dependencies);
            return Ok(Self {
                address: &facts.server_app_address_flag,
                token_file,
                installs_dependencies,
            });
        }
        let mut command = Command::new(program);
        let output = command.arg("--help").stdin(Stdio::null()).kill_on_drop(true).output().await;
        let output = output.map_err(|error| format!("{}: {error}", program.display()))?;
        if !output.status.success() {
            let exit = Exit::from(output.status);
            return Err(format!("{} {exit}{}", program.display(), quote_tail(&output.stderr)));
        }
        let help = String::from_utf8_lossy(&output.stdout);
        let [newest, oldest] = [Release::newest_known(), Release::oldest()]
            .map(|release| &release.facts().server_app_address_flag);
        Ok(Self {
            address: if help.contains(newest) { newest } else { oldest },
            token_file: help.contains(TOKEN_FILE),
            installs_dependencies: match help.contains(INSTALL) {
                true => DependencyInstallation::ByDefault,
                false => DependencyInstallation::Never,
            },
        })
    }

    /// `token_file` keeps the token out of the process list, where the release allows.
    pub fn words(
        &self,
        server: &Contact,
        token: &str,
        token_file: &Path,
        installation: Installation,
    ) -> Vec<OsString> {
        let mut words: Vec<OsString> = vec![self.address.into(), server.address.clone().into()];
        match &server.trust {
            Trust::Plaintext => words.push("--insecure".into()),
            Trust::System => {}
            Trust::Authority(file) => words.extend(["--root-certificates".into(), file.into()]),
        }
        match self.token_file {
            true => words.extend([TOKEN_FILE.into(), token_file.into()]),
            false => words.extend(["--token".into(), token.into()]),
        }
        let installs = installation.applies(self.installs_dependencies);
        words.extend(installs.then(|| INSTALL.into()));
        words
    }
}

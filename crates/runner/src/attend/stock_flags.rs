//! The command line of Flower's own program for a ServerApp.

use std::{ffi::OsString, path::Path, process::Stdio};

use tokio::process::Command;
use umbel_host::{Exit, python::flwr::Installation, quote_tail};
use umbel_wire::flower::releases::{DependencyInstallation, Release};

use super::files::{Contact, Trust};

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

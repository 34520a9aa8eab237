//! What the launcher has to know about the installed `flwr`.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{
        BufRead, BufReader, Read, Seek, SeekFrom, {self},
    },
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::SystemTime,
};

use tokio::process::Command;
use umbel_wire::flower::releases::Release;

use crate::{
    Exit,
    python::environments::{AppEnv, SERVER_APP},
};

const TAIL_BYTES: u64 = 4000;
/// Older releases print 30 lines between the name of a missing module and their exit.
const TAIL_LINES: usize = 40;

pub fn find_on_path(program: &str) -> Option<PathBuf> {
    let is_executable = |path: &PathBuf| {
        path.metadata().is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0)
    };
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(is_executable)
}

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
    pub fn applies_in(self, env: &AppEnv) -> bool {
        match self {
            Self::AsStock => env.release().is_none_or(|release| release >= Release(32)),
            other => other == Self::Always,
        }
    }
}

pub fn program(env: &AppEnv, is_simulation: bool) -> Result<PathBuf, String> {
    match is_simulation {
        false => Ok(env.bin.join(SERVER_APP)),
        true if env.release().is_none_or(|release| release >= Release(28)) => {
            Ok(env.bin.join("flwr-simulation"))
        }
        true => Err(format!(
            "simulations need flwr 1.28 or newer, and environment {} has {}",
            env.name,
            env.version().unwrap_or_default()
        )),
    }
}

/// How to start a ServerApp. Its flags differ between releases, and its help says which it takes.
#[derive(Clone)]
pub struct ServerAppCommand {
    program: PathBuf,
    installed_at: Option<SystemTime>,
    help: String,
}

impl ServerAppCommand {
    /// Asks the program, unless it is the one already `known`.
    pub async fn find(program: PathBuf, known: Option<Self>) -> Result<Self, String> {
        let installed_at = program.metadata().and_then(|meta| meta.modified()).ok();
        if let Some(known) = known.filter(|known| known.installed_at == installed_at) {
            return Ok(known);
        }
        let mut command = Command::new(&program);
        let output = command.arg("--help").stdin(Stdio::null()).kill_on_drop(true).output().await;
        let output = output.map_err(|error| format!("{}: {error}", program.display()))?;
        if !output.status.success() {
            let exit = Exit::from(output.status);
            return Err(format!(
                "{} {exit}{}",
                program.display(),
                quote(&last_lines(&output.stderr))
            ));
        }
        Ok(Self {
            program,
            installed_at,
            help: String::from_utf8_lossy(&output.stdout).into_owned(),
        })
    }

    fn takes(&self, flag: &str) -> bool {
        self.help.contains(flag)
    }

    /// `token_file` keeps the token out of the process list, where the release allows.
    pub fn words(
        &self,
        address: SocketAddr,
        token: &str,
        token_file: &Path,
        install: bool,
    ) -> Vec<OsString> {
        const ADDRESS: &str = "--runtime-api-address";
        const INSTALL: &str = "--allow-runtime-dependency-installation";
        let address_flag = if self.takes(ADDRESS) { ADDRESS } else { "--serverappio-api-address" };
        let mut words: Vec<OsString> = vec![
            self.program.clone().into(),
            "--insecure".into(),
            address_flag.into(),
            address.to_string().into(),
        ];
        match self.takes("--token-file") {
            true => words.extend(["--token-file".into(), token_file.into()]),
            false => words.extend(["--token".into(), token.into()]),
        }
        words.extend((install && self.takes(INSTALL)).then(|| INSTALL.into()));
        words
    }
}

/// Whether a ServerApp that exited with status 0 and reported nothing ran to its end.
///
/// Newer releases try only once to report, and also exit with 0 on a signal or `sys.exit`.
pub fn completed_unheard(output: &Path) -> bool {
    ends_with_words(output, "Failed to push task output") && !was_signalled(output)
}

/// Newer releases catch the signal, and report a failure of their own.
pub fn was_signalled(output: &Path) -> bool {
    ends_with_words(output, "Task stopped by user")
}

fn ends_with_words(output: &Path, words: &str) -> bool {
    String::from_utf8_lossy(&read_end(output, 64 << 10).unwrap_or_default()).contains(words)
}

fn read_end(path: &Path, bytes: u64) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes)))?;
    let mut end = Vec::new();
    file.take(bytes).read_to_end(&mut end)?;
    Ok(end)
}

fn last_lines(output: &[u8]) -> String {
    let text = String::from_utf8_lossy(&output[output.len().saturating_sub(TAIL_BYTES as usize)..]);
    let lines: Vec<_> = text.trim().lines().collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

fn quote(tail: &str) -> String {
    if tail.is_empty() {
        " and printed nothing".to_owned()
    } else {
        format!(". Its output ended:\n{tail}")
    }
}

/// The end of a process's output, worded to follow "exited with status 1".
pub fn output_tail(path: &Path) -> String {
    quote(&last_lines(&read_end(path, TAIL_BYTES).unwrap_or_default()))
}

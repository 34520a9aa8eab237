//! What the launcher has to know about the installed `flwr`.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::SystemTime,
};

use tokio::process::Command;
use umbel_process::Exit;

const PROGRAM: &str = "flwr-serverapp";
const TAIL_BYTES: u64 = 4000;
/// Older releases print 30 lines between the name of a missing module and their exit.
const TAIL_LINES: usize = 40;

pub fn find_on_path(program: &str) -> Option<PathBuf> {
    let is_executable = |path: &PathBuf| {
        path.metadata().is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0)
    };
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(is_executable)
}

/// How to start a ServerApp. Its flags differ between releases, and its help says which it takes.
#[derive(Clone)]
pub struct ServerAppCommand {
    program: PathBuf,
    installed_at: Option<SystemTime>,
    help: String,
}

impl ServerAppCommand {
    /// Asks the program on `PATH`, unless that is the one already `known`.
    pub async fn find(known: Option<Self>) -> Result<Self, String> {
        // Absolute, since a ServerApp may be started in its output folder.
        let program = find_on_path(PROGRAM).and_then(|found| std::path::absolute(found).ok()).ok_or_else(|| {
            format!("{PROGRAM} is not on the server's PATH; install flwr and start the server in that environment")
        })?;
        let installed_at = program.metadata().and_then(|meta| meta.modified()).ok();
        if let Some(known) =
            known.filter(|k| k.program == program && k.installed_at == installed_at)
        {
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

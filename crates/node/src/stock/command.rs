//! The user's `flower-supernode` command, and what the supervisor adds to it.

use std::{
    env,
    ffi::OsString,
    iter,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use umbel_host::{Exit, python::environments::AppEnv};
use umbel_wire::flower::releases::Release;

use crate::site::Confiner;

/// Unlike the older flag for the same purpose, this one takes no host.
const PORT_FLAG: &str = "--port";
const SUPERNODE: &str = "flower-supernode";
pub(crate) const SUPEREXEC: &str = "flower-superexec";

/// Python can take minutes to start from a busy cluster file system.
pub(crate) const START_LIMIT: Duration = Duration::from_secs(300);

pub struct SuperNodeCommand {
    program: String,
    /// Without `--superlink` and `--insecure`.
    arguments: Vec<String>,
    /// The server that the command named.
    pub superlink: Option<String>,
    pub insecure: bool,
    /// A folder to put first on its `PATH`.
    pub stand_ins: Option<PathBuf>,
}

impl SuperNodeCommand {
    pub fn parse(words: Vec<String>) -> anyhow::Result<Self> {
        let mut words = words.into_iter();
        let program = words.next().context("give the flower-supernode command after --")?;
        let mut command = Self {
            program,
            arguments: Vec::new(),
            superlink: None,
            insecure: false,
            stand_ins: None,
        };
        while let Some(word) = words.next() {
            let (flag, value) = word.split_once('=').map_or((&*word, None), |(f, v)| (f, Some(v)));
            match flag {
                "--insecure" => command.insecure = true,
                "--superlink" => {
                    let value = value.map(str::to_owned).or_else(|| words.next());
                    command.superlink = Some(value.context("--superlink needs an address")?);
                }
                "--root-certificates" => bail!("give {flag} to `umbel node`, before the --"),
                "--auth-supernode-private-key" | "--auth-supernode-public-key" => {
                    bail!("remove {flag}: `umbel node` signs for the SuperNode with its own key")
                }
                "--rest" | "--grpc-adapter" => bail!("remove {flag}: Umbel does not serve it"),
                _ => command.arguments.push(word),
            }
        }
        Ok(command)
    }

    /// Its Python environment, unless it is a wrapper.
    pub fn env(&self) -> Option<AppEnv> {
        AppEnv::of_program(&self.program).filter(|_| Path::new(&self.program).ends_with(SUPERNODE))
    }

    fn value_of(&self, flag: &str) -> Option<&str> {
        let mut words = self.arguments.iter();
        while let Some(word) = words.next() {
            match word.split_once('=') {
                Some((name, value)) if name == flag => return Some(value),
                None if word == flag => return words.next().map(String::as_str),
                _ => {}
            }
        }
        None
    }

    /// `before` are the words of a program that goes on to become the SuperNode.
    fn base(&self, before: &[OsString]) -> Command {
        let mut words = before.iter().cloned().chain([self.program.clone().into()]);
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).args(&self.arguments).stdin(Stdio::null());
        if let Some(path) = self.path_with_own_environment().or_else(|| env::var_os("PATH")) {
            let folders = self.stand_ins.clone().into_iter().chain(env::split_paths(&path));
            command.env("PATH", env::join_paths(folders).unwrap_or(path));
        }
        // It calls the relay, and its ClientApps call it at the address where it serves them.
        let own = ["--host", &Release::oldest().facts().supernode_api_flag];
        let own = own.into_iter().filter_map(|flag| self.value_of(flag));
        let direct: Vec<_> = iter::once("127.0.0.1").chain(own).collect();
        command.envs(umbel_host::no_proxy::variables(&direct));
        command
    }

    /// A SuperNode finds its SuperExec on `PATH`, which may lack the environment it was named in.
    fn path_with_own_environment(&self) -> Option<OsString> {
        let bin = Path::new(&self.program).parent()?.canonicalize().ok()?;
        let inherited = env::var_os("PATH")?;
        let path = iter::once(bin.clone()).chain(env::split_paths(&inherited));
        env::join_paths(path).ok().filter(|_| bin.join(SUPEREXEC).exists())
    }

    /// Finds out which flags the SuperNode takes. A wrapper does not show its release, so it is asked
    /// for its `--help`, which takes seconds.
    pub(crate) async fn probe(self) -> anyhow::Result<SuperNodeStart> {
        if let Some(release) = self.env().and_then(|env| env.release()) {
            return Ok(self.of_release(release));
        }
        let mut help = tokio::process::Command::from(self.base(&[]));
        let output =
            tokio::time::timeout(START_LIMIT, help.arg("--help").kill_on_drop(true).output())
                .await
                .with_context(|| format!("`{} --help` did not end", self.program))?
                .with_context(|| format!("cannot start {}", self.program))?;
        ensure!(
            output.status.success(),
            "cannot start {}: with --help it {}\n{}",
            self.program,
            Exit::from(output.status),
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        self.with_help(&String::from_utf8_lossy(&output.stdout))
    }

    fn with_help(self, help: &str) -> anyhow::Result<SuperNodeStart> {
        let lists = |flag: &str| help.split_whitespace().any(|word| word == flag);
        ensure!(
            lists("--superlink"),
            "{} is not flower-supernode, or does not pass its arguments on: its --help lists no \
             --superlink",
            self.program
        );
        let is_old = lists(&Release::oldest().facts().supernode_api_flag);
        Ok(self.of_release(if is_old { Release::oldest() } else { Release::newest_known() }))
    }

    fn of_release(self, release: Release) -> SuperNodeStart {
        let flags = [Release::oldest(), release, Release::newest_known()]
            .map(|release| &*release.facts().supernode_api_flag);
        let is_given = flags.iter().any(|flag| self.value_of(flag).is_some());
        let api_flag = (!is_given).then_some(&*release.facts().supernode_api_flag);
        // SuperExecs came with the oldest release that is served.
        let has_superexec =
            release >= Release::oldest() && self.value_of("--isolation") != Some("process");
        SuperNodeStart { command: self, api_flag, has_superexec }
    }
}

pub(crate) struct SuperNodeStart {
    command: SuperNodeCommand,
    /// The flag that tells the SuperNode where to serve its ClientApps, unless the user has given it.
    api_flag: Option<&'static str>,
    /// Whether the SuperNode starts a SuperExec, which starts the ClientApps.
    pub has_superexec: bool,
}

impl SuperNodeStart {
    pub fn command(
        &self,
        relay: SocketAddr,
        confiner: Option<&Confiner>,
    ) -> std::io::Result<Command> {
        let mut command = self.command.base(&confiner.map_or(Ok(Vec::new()), Confiner::prefix)?);
        confiner.iter().flat_map(|it| it.withheld()).for_each(|name| _ = command.env_remove(name));
        command.args(["--insecure", "--superlink", &relay.to_string()]);
        // If another process takes the port first, the SuperNode exits and is given a new one.
        let free = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr();
        match self.api_flag {
            None => &mut command,
            Some(PORT_FLAG) => command.args([PORT_FLAG, &free()?.port().to_string()]),
            Some(flag) => command.args([flag, &free()?.to_string()]),
        };
        Ok(command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = "--superlink A --clientappio-api-address B";
    const NEW: &str = "--superlink A --port B";

    fn parse(line: &str) -> anyhow::Result<SuperNodeCommand> {
        SuperNodeCommand::parse(line.split(' ').map(str::to_owned).collect())
    }

    fn arguments(line: &str, help: &str) -> String {
        let launch = parse(line).unwrap().with_help(help).unwrap();
        let command = launch.command("127.0.0.1:7".parse().unwrap(), None).unwrap();
        command.get_args().map(|word| word.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_server_address_gives_way_to_the_relay() {
        for line in ["n --superlink hub:1 --insecure --port 5", "n --superlink=hub:1 --port 5"] {
            assert_eq!(parse(line).unwrap().superlink.as_deref(), Some("hub:1"));
            assert_eq!(arguments(line, NEW), "--port 5 --insecure --superlink 127.0.0.1:7");
        }
    }

    #[test]
    fn the_local_api_gets_the_flag_that_the_release_lists() {
        assert!(arguments("n", OLD).contains(" --clientappio-api-address 127.0.0.1:"));
        assert!(arguments("n", NEW).contains(" --port "));
    }

    #[test]
    fn a_superexec_is_expected_only_where_the_supernode_starts_one() {
        let expects = |line, help| parse(line).unwrap().with_help(help).unwrap().has_superexec;
        assert!(expects("n", OLD));
        assert!(!expects("n --isolation process", NEW));
        assert!(!expects("n --isolation=process", NEW));
        assert!(expects("n", NEW));
        assert!(!parse("n").unwrap().of_release(Release(20)).has_superexec);
        assert!(parse("n").unwrap().of_release(Release(99)).has_superexec);
    }

    #[test]
    fn what_the_relay_cannot_honour_is_refused() {
        for line in
            ["n --superlink", "n --root-certificates ca", "n --auth-supernode-private-key=k"]
        {
            assert!(parse(line).is_err(), "{line}");
        }
        assert!(parse("sleep").unwrap().with_help("Usage: sleep NUMBER").is_err());
    }
}

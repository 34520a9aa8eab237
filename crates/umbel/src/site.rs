//! A server in this process with supervised SuperNodes beside it, for as long as one command takes.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail};
use clap::{CommandFactory, FromArgMatches};
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep, timeout_at},
};
use umbel_coordinator::Token;
use umbel_host::{
    Exit, Process, Signal,
    python::flwr::{find_on_path, output_tail},
};
use umbel_run_state::{Actor, CredentialRecord, Grant, State};

use crate::{
    exit::Status,
    logging,
    secrets::write_private,
    serve::{Flags, Server, storage},
};

const START_TIMEOUT: Duration = Duration::from_mins(5);
const END_TIMEOUT: Duration = Duration::from_secs(10);
const REVIVE_AFTER: Duration = Duration::from_secs(10);

const JOIN_TOKEN: &str = "join.token";
const JOIN_TOKEN_NAME: &str = "the nodes of a job";
/// Where these flags are set through variables, they are meant for a standing server. With its
/// database, this server would take over that one's queue.
const NOT_FROM_VARIABLES: [&str; 4] =
    ["database", "admin_token_file", "health_server_address", "retention"];

/// Accounts keep the host's other users from submitting code and from joining as nodes. The nodes
/// use this environment as it is, so the ServerApp does too.
const SERVE: &str =
    "serve --auth --port 0 --disable-runtime-dependency-installation --orphan-timeout 5s --dir";

struct Member {
    name: String,
    /// `umbel node`, or something that runs it on another host.
    command: Command,
    process: Child,
    log: PathBuf,
}

pub struct Site {
    pub server: Server,
    pub dir: PathBuf,
    members: Vec<Member>,
}

/// The arguments of `umbel node` for a member, up to those of its SuperNode.
pub fn node_words(dir: &Path, name: &str) -> Vec<OsString> {
    let token = ["--join-token-file".into(), dir.join(JOIN_TOKEN).into()];
    [&["node".into(), "--name".into(), name.into(), "--dir".into(), dir.into()][..], &token]
        .concat()
}

/// Starts a SuperNode for one partition of the data. `config` is more node config.
pub fn supernode_words(partition: usize, count: usize, config: &[String]) -> [String; 4] {
    let own = format!("partition-id={partition} num-partitions={count}");
    let config = [&[own], config].concat().join(" ");
    ["--".into(), "flower-supernode".into(), "--node-config".into(), config]
}

pub fn local_name(partition: usize) -> String {
    format!("local-{partition}")
}

/// `umbel node` on this host, which ends when this process does.
pub fn local_node(dir: &Path, name: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("umbel").args(node_words(dir, name));
    command.args(["--parent", &std::process::id().to_string()]);
    command
}

pub fn require_flwr() -> anyhow::Result<()> {
    find_on_path("flower-supernode")
        .map(drop)
        .context("flower-supernode is not on PATH; install flwr")
}

impl Site {
    /// `extra` are flags of `umbel serve`.
    pub async fn start(dir: &Path, extra: &[OsString]) -> anyhow::Result<Self> {
        let words = SERVE.split(' ').map(OsStr::new).chain([dir.as_os_str()]);
        let mut command = NOT_FROM_VARIABLES
            .into_iter()
            .fold(Flags::command(), |command, flag| command.mut_arg(flag, |flag| flag.env(None)));
        let flags = (command
            .try_get_matches_from_mut(words.chain(extra.iter().map(OsString::as_os_str))))
        .and_then(|matches| Flags::from_arg_matches(&matches));
        let mut flags = flags.map_err(|error| {
            let text = error.to_string();
            let first = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
            Status::Usage.because(format!("a flag for the server: {first}"))
        })?;
        flags.is_hosted = true;
        storage::create_dir(dir)?;
        logging::start(false, Some(&dir.join("server.log")), flags.log_format)?;
        let server = Server::start(&flags).await?;
        let site = Self { server, dir: std::path::absolute(dir)?, members: Vec::new() };
        site.renew_join_token().await.map(|()| site)
    }

    /// The nodes and the join token of an earlier job count for nothing in this one.
    async fn renew_join_token(&self) -> anyhow::Result<()> {
        let token = umbel_auth::new_token();
        write_private(&self.dir.join(JOIN_TOKEN), &token.0)?;
        let renewed = self.server.coordinator.transact(|state, now| {
            for id in state.nodes().map(|node| node.record.id).collect::<Vec<_>>() {
                state.unregister(id, "its job has ended", Actor::Server, now);
            }
            let old = state.credentials(now).filter(|token| token.name == JOIN_TOKEN_NAME);
            for id in old.map(CredentialRecord::id).collect::<Vec<_>>() {
                state.revoke_credential(&id, now)?;
            }
            let record = CredentialRecord {
                hash: Token::hash(token.0.as_bytes()),
                name: JOIN_TOKEN_NAME.to_owned(),
                grant: Grant::Join { labels: Default::default(), uses_left: None },
                created_at: now,
                expires_at: None,
                parent: None,
            };
            state.add_credential(record, now);
            Ok(())
        });
        Ok(renewed.await?)
    }

    pub fn add(&mut self, name: String, mut command: Command) -> anyhow::Result<()> {
        let log = self.dir.join(format!("{name}.log"));
        let output = File::options().create(true).append(true).open(&log)?;
        command.process_group(0).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        self.server.withheld.iter().for_each(|name| _ = command.env_remove(name));
        let program = command.as_std().get_program().to_string_lossy().into_owned();
        let process = command.spawn().with_context(|| format!("cannot start {program}"))?;
        self.members.push(Member { name, command, process, log });
        Ok(())
    }

    /// Waits until every node has pulled, so that a run starts with all of them.
    pub async fn ready(&mut self) -> anyhow::Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        for Member { name, process, log, .. } in &mut self.members {
            let has_pulled = |state: &State, _| {
                let node = state.find_node(name).ok().and_then(|id| state.node(id));
                node.is_some_and(|node| node.pulse.last_pull.is_some())
            };
            while !self.server.coordinator.read(has_pulled).await? {
                if let Some(status) = process.try_wait()? {
                    bail!("node {name} {}{}", Exit::from(status), output_tail(log));
                }
                if Instant::now() > deadline {
                    bail!("node {name} did not connect in time{}", output_tail(log));
                }
                sleep(Duration::from_millis(50)).await;
            }
        }
        Ok(())
    }

    /// Starts a supervisor again when it has ended, as it does when its job step is killed.
    pub async fn keep_members<T>(&mut self, say: impl Fn(String)) -> anyhow::Result<T> {
        loop {
            sleep(REVIVE_AFTER).await;
            for Member { name, command, process, log } in &mut self.members {
                if let Some(status) = process.try_wait()? {
                    let (exit, log) = (Exit::from(status), log.display());
                    say(format!("node {name} {exit} (see {log}); starting it again"));
                    *process = command.spawn()?;
                }
            }
        }
    }

    /// Ends everything. Runs and logs stay in the state directory; the nodes do not.
    pub async fn shut_down(mut self, cause: &str) {
        // `srun` passes this signal on, where SIGTERM would make it kill its step outright.
        let processes = self.members.iter().filter_map(|node| Process::find(node.process.id()?));
        processes.for_each(|process| process.signal(Signal::USR1));
        let deadline = Instant::now() + END_TIMEOUT;
        for node in &mut self.members {
            if timeout_at(deadline, node.process.wait()).await.is_err() {
                let _ = node.process.kill().await;
            }
        }
        let forgotten = self.server.coordinator.transact(|state, now| {
            for node in &self.members {
                if let Ok(id) = state.find_node(&node.name) {
                    state.unregister(id, cause, Actor::Operator, now);
                }
            }
            Ok(())
        });
        let _ = forgotten.await;
        self.server.shut_down(cause).await;
    }
}

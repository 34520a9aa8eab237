//! The nodes that one command starts beside its server.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail};
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep, timeout_at},
};
use umbel_coordinator::Coordinator;
use umbel_host::{Exit, Process, Signal, output_tail, python::runner::Runner};
use umbel_run_state::State;
use umbel_runner::{
    attend::files::{Contact, Trust},
    exchange::JobHosts,
    relay::{Dialler, socket_of},
    workers::host::{Door, HostSettings},
};

use super::{hosts::Job, layout::Role};
use crate::run_config::Overrides;

const START_TIMEOUT: Duration = Duration::from_mins(5);
const END_TIMEOUT: Duration = Duration::from_secs(10);
const REVIVE_AFTER: Duration = Duration::from_secs(10);

struct Member {
    name: String,
    /// `umbel node`, or something that runs it on another host.
    command: Command,
    process: Child,
    log: PathBuf,
    /// Of one that has workers: it is ready once this is there.
    socket: Option<PathBuf>,
}

/// What every node of a job is started with.
#[derive(Default)]
pub struct NodeSettings {
    pub runner: Runner,
    /// Whether each starts its Python anew between runs.
    pub recycle: bool,
    /// Node config beside `partition-id` and `num-partitions`.
    pub config: Vec<String>,
    /// Their `PATH`, if it is not this process's.
    pub path: Option<OsString>,
}

/// How a job's processes reach its server, and are let in.
pub(super) struct Access {
    /// `None` on the server's own host.
    pub server: Option<Contact>,
    pub token_file: PathBuf,
    /// Takes the sockets at which simulations reach their workers.
    pub sockets: PathBuf,
}

impl Access {
    /// For `umbel node`.
    fn flags(&self) -> Vec<OsString> {
        let mut words = vec!["--join-token-file".into(), self.token_file.clone().into()];
        if let Some(Contact { address, trust }) = self.server.clone() {
            words.extend(["--server".into(), address.into()]);
            match trust {
                Trust::Authority(ca) => words.extend(["--root-certificates".into(), ca]),
                Trust::Plaintext | Trust::System => words.push("--insecure".into()),
            }
        }
        words
    }
}

pub struct JobNodes {
    coordinator: Coordinator,
    /// The server's state directory, which takes their logs and keys.
    dir: PathBuf,
    /// The variables with the server's secrets.
    withheld: Vec<OsString>,
    members: Vec<Member>,
}

impl JobNodes {
    pub fn new(coordinator: Coordinator, dir: PathBuf, withheld: Vec<OsString>) -> Self {
        Self { coordinator, dir, withheld, members: Vec::new() }
    }

    /// Starts a process for each of the job's places, and waits until all are ready.
    pub(super) async fn start(
        &mut self,
        job: &Job,
        settings: &NodeSettings,
        access: &Access,
    ) -> anyhow::Result<()> {
        let here = std::env::var("SLURMD_NODENAME").unwrap_or_default();
        let mut teams = BTreeMap::<_, Vec<_>>::new();
        for (place, number) in job.places.iter().zip(0..) {
            let (mut command, mut socket) = (job.node_command(place)?, None);
            match (&place.role, job.simulation) {
                (Role::Workers { team, seats, most_cpus }, Some(mut plan)) => {
                    plan.most_cpus = *most_cpus;
                    let path = socket.insert(socket_of(&access.sockets, number));
                    let door = match access
                        .server
                        .clone()
                        .filter(|_| place.host.as_ref().is_some_and(|host| host.name != here))
                    {
                        Some(server) => Door::Relay(Dialler {
                            server,
                            token_file: access.token_file.clone().into(),
                            host: number,
                        }),
                        None => Door::Socket(path.clone()),
                    };
                    let config = Overrides::of_node(&settings.config).map_err(crate::usage)?;
                    let node_config =
                        config.into_iter().map(|(key, it)| (key, it.into())).collect();
                    let (seats, recycle) = (Some(seats.clone()), settings.recycle);
                    let own =
                        HostSettings { door, python: None, plan, seats, node_config, recycle };
                    command.arg(serde_json::to_string(&own)?);
                    teams.entry(team).or_default().push((number, place.name.clone()));
                }
                _ => {
                    let own = format!("partition-id={number} num-partitions={}", job.places.len());
                    let config = [vec![own], settings.config.clone()].concat().join(" ");
                    command
                        .args(["--name", &place.name, "--dir"])
                        .arg(&self.dir)
                        .args(access.flags());
                    command.arg(format!("--runner={}", settings.runner));
                    command.args(settings.recycle.then_some("--recycle"));
                    command.args([format!("--in-job={number}"), format!("--node-config={config}")]);
                }
            }
            // A job's hosts call one another directly, whatever proxy the shell has for the internet.
            let server = access.server.iter();
            command.envs(server.flat_map(|it| umbel_host::no_proxy::variables(&[&it.address])));
            command.envs(settings.path.iter().map(|path| ("PATH", path)));
            self.add(place.name.clone(), command, socket)?;
        }
        if job.simulation.is_some() {
            let (job, folder) = (Process::find(std::process::id()), access.sockets.clone());
            JobHosts { job, folder, teams: teams.into_values().collect() }.publish(&self.dir)?;
        }
        self.ready().await
    }

    fn add(
        &mut self,
        name: String,
        mut command: Command,
        socket: Option<PathBuf>,
    ) -> anyhow::Result<()> {
        let log = self.dir.join(format!("{name}.log"));
        let output = File::options().create(true).append(true).open(&log)?;
        command.process_group(0).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        self.withheld.iter().for_each(|name| _ = command.env_remove(name));
        let program = command.as_std().get_program().to_string_lossy().into_owned();
        let process = command.spawn().with_context(|| format!("cannot start {program}"))?;
        self.members.push(Member { name, command, process, log, socket });
        Ok(())
    }

    /// Waits until every node has pulled, so that a run starts with all of them.
    async fn ready(&mut self) -> anyhow::Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        for Member { name, process, log, socket, .. } in &mut self.members {
            let has_pulled = |state: &State, _| {
                let node = state.nodes().find(name).ok().and_then(|id| state.nodes().get(id));
                node.is_some_and(|node| node.liveness.last_pull.is_some())
            };
            while !socket.as_deref().is_some_and(Path::exists)
                && !self.coordinator.read(has_pulled).await?
            {
                if let Some(status) = process.try_wait()? {
                    bail!("node {name} {}{}", Exit::from(status), output_tail(log));
                }
                if Instant::now() > deadline {
                    bail!("node {name} did not connect in time{}", output_tail(log));
                }
                sleep(Duration::from_millis(10)).await;
            }
        }
        Ok(())
    }

    /// Starts a node again when it has ended, as it does when its job step is killed.
    pub async fn keep_running<T>(&mut self, say: impl Fn(&str)) -> anyhow::Result<T> {
        loop {
            sleep(REVIVE_AFTER).await;
            for Member { name, command, process, log, .. } in &mut self.members {
                if let Some(status) = process.try_wait()? {
                    let (exit, log) = (Exit::from(status), log.display());
                    say(&format!("node {name} {exit} (see {log}); starting it again"));
                    *process = command.spawn()?;
                }
            }
        }
    }

    /// Ends the nodes, and has the server forget them.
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
        let names: Vec<_> = self.members.iter().map(|node| &*node.name).collect();
        let _ = self.coordinator.remove_job_nodes(&names, cause).await;
    }
}

//! The nodes that one command starts beside its server.

use std::{ffi::OsString, fs::File, path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Context, bail};
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep, timeout_at},
};
use umbel_coordinator::Coordinator;
use umbel_host::{Exit, Process, Signal, output_tail};
use umbel_run_state::{NodeState, State};

use super::{hosts::Job, layout::Role};

const START_TIMEOUT: Duration = Duration::from_mins(5);
const END_TIMEOUT: Duration = Duration::from_secs(10);
const REVIVE_AFTER: Duration = Duration::from_secs(10);

struct Member {
    name: String,
    /// `umbel node`, or something that runs it on another host.
    command: Command,
    process: Child,
    log: PathBuf,
}

/// What every node of a job is started with.
#[derive(Default)]
pub struct NodeSettings {
    /// The flags with which `umbel node` finds the server and is let in.
    pub flags: Vec<OsString>,
    /// Node config beside `partition-id` and `num-partitions`.
    pub config: Vec<String>,
    /// Their `PATH`, if it is not this process's.
    pub path: Option<OsString>,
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

    /// Starts a node for each partition of the data, and waits until all are ready.
    pub async fn start(&mut self, job: &Job, settings: &NodeSettings) -> anyhow::Result<()> {
        for (partition, place) in job.places.iter().enumerate() {
            let own = format!("partition-id={partition} num-partitions={}", job.places.len());
            let own = Vec::from_iter(matches!(place.role, Role::Real(_)).then_some(own));
            let config = [own, settings.config.clone()].concat().join(" ");
            let mut command = job.node_command(place)?;
            command.args(["--name", &place.name, "--dir"]).arg(&self.dir).args(&settings.flags);
            command
                .arg(format!("--in-job={partition}"))
                .args((!config.is_empty()).then(|| format!("--node-config={config}")));
            command.envs(settings.path.iter().map(|path| ("PATH", path)));
            self.add(place.name.clone(), command)?;
        }
        self.ready().await
    }

    fn add(&mut self, name: String, mut command: Command) -> anyhow::Result<()> {
        let log = self.dir.join(format!("{name}.log"));
        let output = File::options().create(true).append(true).open(&log)?;
        command.process_group(0).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        self.withheld.iter().for_each(|name| _ = command.env_remove(name));
        let program = command.as_std().get_program().to_string_lossy().into_owned();
        let process = command.spawn().with_context(|| format!("cannot start {program}"))?;
        self.members.push(Member { name, command, process, log });
        Ok(())
    }

    /// Waits until every node has pulled, so that a run starts with all of them.
    async fn ready(&mut self) -> anyhow::Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        for Member { name, process, log, .. } in &mut self.members {
            let has_pulled = |state: &State, _| {
                let node = state.nodes().find(name).ok().and_then(|id| state.nodes().get(id));
                node.is_some_and(|node| match node.record.is_group() {
                    // It pulls only for a run.
                    true => {
                        node.liveness.last_heartbeat.is_some()
                            && node.record.state == NodeState::Ready
                    }
                    false => node.liveness.last_pull.is_some(),
                })
            };
            while !self.coordinator.read(has_pulled).await? {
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
            for Member { name, command, process, log } in &mut self.members {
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

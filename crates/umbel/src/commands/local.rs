//! `umbel run --local`: a server in this process, and supervised SuperNodes beside it.

use std::{
    ffi::OsStr,
    fs::File,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail};
use clap::Parser;
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep, timeout_at},
};
use umbel_launcher::{find_on_path, output_tail};
use umbel_process::{Exit, Process, Signal};
use umbel_run_state::Actor;

use crate::{
    logging,
    serve::{Flags, Server, storage},
};

const START_TIMEOUT: Duration = Duration::from_mins(5);
const END_TIMEOUT: Duration = Duration::from_secs(10);

struct LocalNode {
    name: String,
    supervisor: Child,
    log: PathBuf,
}

pub struct Federation {
    server: Server,
    nodes: Vec<LocalNode>,
}

impl Federation {
    pub async fn start(dir: &Path) -> anyhow::Result<Self> {
        find_on_path("flower-supernode")
            .context("flower-supernode is not on PATH; install flwr")?;
        storage::create_dir(dir)?;
        logging::start(false, Some(&dir.join("server.log")))?;
        // Accounts keep the host's other users from submitting code.
        // The nodes use this environment as it is, so the ServerApp does too.
        let words = "serve --insecure --auth --port 0 --disable-runtime-dependency-installation --orphan-timeout 5s --dir";
        let flags =
            Flags::try_parse_from(words.split(' ').map(OsStr::new).chain([dir.as_os_str()]))?;
        Ok(Self { server: Server::start(&flags).await?, nodes: Vec::new() })
    }

    pub fn add_nodes(&mut self, dir: &Path, count: u16) -> anyhow::Result<()> {
        for partition in 0..count {
            let name = format!("local-{partition}");
            let log = dir.join(format!("{name}.log"));
            let output = File::create(&log)?;
            let supervisor = Command::new("/proc/self/exe")
                .arg0("umbel")
                .args([
                    "node",
                    "--name",
                    &name,
                    "--parent",
                    &std::process::id().to_string(),
                    "--dir",
                ])
                .arg(dir)
                .args(["--", "flower-supernode", "--node-config"])
                .arg(format!("partition-id={partition} num-partitions={count}"))
                .process_group(0)
                .stdin(Stdio::null())
                .stdout(output.try_clone()?)
                .stderr(output)
                .spawn()?;
            self.nodes.push(LocalNode { name, supervisor, log });
        }
        Ok(())
    }

    /// Waits until every node has pulled, so that the run starts with all of them.
    pub async fn ready(&mut self) -> anyhow::Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        for LocalNode { name, supervisor, log } in &mut self.nodes {
            let has_pulled = |state: &umbel_run_state::State, _| {
                let node = state.find_node(name).ok().and_then(|id| state.node(id));
                node.is_some_and(|node| node.pulse.last_pull.is_some())
            };
            while !self.server.coordinator.read(has_pulled).await? {
                if let Some(status) = supervisor.try_wait()? {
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

    /// Ends everything. Runs and logs stay in the state directory; the nodes do not.
    pub async fn shut_down(mut self, cause: &str) {
        let supervisors = self.nodes.iter().filter_map(|node| Process::find(node.supervisor.id()?));
        supervisors.for_each(|supervisor| supervisor.signal(Signal::TERM));
        let deadline = Instant::now() + END_TIMEOUT;
        for node in &mut self.nodes {
            if timeout_at(deadline, node.supervisor.wait()).await.is_err() {
                let _ = node.supervisor.kill().await;
            }
        }
        let forgotten = self.server.coordinator.transact(|state, now| {
            for node in &self.nodes {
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

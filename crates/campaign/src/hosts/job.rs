//! The hosts that one command has for its nodes, and for how long.

use std::{num::NonZeroU32, time::Duration};

use anyhow::Context;
use tokio::{process::Command, time::sleep};
use umbel_coordinator::Coordinator;
use umbel_host::usage_error;
use umbel_run_state::{Hosting, Placement};

use super::{local, slurm::Allocation};

/// An administrator may give the job more time.
const ASK_TIME_EVERY: Duration = Duration::from_mins(5);

pub enum Job {
    /// So many nodes on this host.
    Local(usize),
    Slurm(Allocation),
}

impl Job {
    pub fn names(&self) -> Vec<String> {
        match self {
            Self::Local(count) => (0..*count).map(local::name).collect(),
            Self::Slurm(allocation) => allocation.other_hosts.clone(),
        }
    }

    /// Asks for all the job's nodes unless the placement says otherwise, and refuses one that they
    /// cannot meet: nobody else will come.
    pub fn fit(&self, mut placement: Placement) -> anyhow::Result<Placement> {
        let names = self.names();
        let stranger = placement.nodes.iter().flatten().find(|name| !names.contains(name));
        let wish = match (stranger, placement.min_nodes) {
            (Some(name), _) => format!("node {name}"),
            (_, Some(least)) if least.get() as usize > names.len() => format!("{least} nodes"),
            _ if placement.federation.is_some() => "a federation".to_owned(),
            _ if !placement.labels.is_empty() => "labels".to_owned(),
            _ => {
                let all = NonZeroU32::new(names.len() as u32).filter(|_| placement.nodes.is_none());
                placement.min_nodes = placement.min_nodes.or(all);
                return Ok(placement);
            }
        };
        let names = names.join(", ");
        Err(usage_error(format!("the placement asks for {wish}, but this job has only {names}")))
    }

    pub(super) fn node_command(&self, name: &str) -> anyhow::Result<Command> {
        match self {
            Self::Local(_) => Ok(local::node_command()),
            Self::Slurm(allocation) => allocation.node_command(name),
        }
    }

    /// Lets the campaign start its runs, and keeps it told of when the job will end. Never returns.
    pub async fn keep_time<T>(&self, coordinator: &Coordinator, say: impl Fn(String)) -> T {
        let mut ends_at = None;
        loop {
            if let Self::Slurm(allocation) = self {
                match allocation.time_left().await {
                    Ok(left) => ends_at = left.map(|left| coordinator.now() + left),
                    Err(error) => say(format!("cannot tell the job's time left: {error:#}")),
                }
            }
            // After trouble with the database, the next turn tries again.
            let told = coordinator.host(Hosting::Ready { ends_at }).await;
            sleep(if told.is_ok() { ASK_TIME_EVERY } else { Duration::from_secs(1) }).await;
        }
    }
}

pub fn require_flwr() -> anyhow::Result<()> {
    which::which("flower-supernode")
        .ok()
        .context("flower-supernode is not on PATH; install flwr")
        .map(drop)
}

//! The hosts that one command has for its nodes, and for how long.

use std::{
    num::{NonZeroU16, NonZeroU32},
    time::Duration,
};

use anyhow::Context;
use tokio::{process::Command, time::sleep};
use umbel_campaign::CampaignFile;
use umbel_coordinator::Coordinator;
use umbel_host::{THIS_PROGRAM, resources::Capacity};
use umbel_messages::simulation_plan;
use umbel_run_state::{Hosting, Placement};
use umbel_wire::umbel::runner::SimulationPlan;

use super::{
    layout::{self, Packing, Place, Role},
    slurm::{Allocation, Claim, Host, SlurmOptions},
};
use crate::usage;

/// An administrator may give the job more time.
const ASK_TIME_EVERY: Duration = Duration::from_mins(5);

/// Where a job's nodes are to run.
pub enum Hosts {
    /// So many nodes on this host.
    Local(u16),
    Slurm(SlurmOptions),
}

pub struct Job {
    /// `None` under `--local`.
    pub(super) allocation: Option<Allocation>,
    pub(super) places: Vec<Place>,
    /// Set if its places have the workers of simulations.
    pub(super) simulation: Option<SimulationPlan>,
}

impl Job {
    /// The job for a campaign, whose `[simulation]` must be complete.
    pub async fn plan(hosts: Hosts, packing: Packing, file: &CampaignFile) -> anyhow::Result<Self> {
        let (allocation, count) = match hosts {
            Hosts::Local(count) => (None, count),
            Hosts::Slurm(options) => (Some(Allocation::find(options).await?), 0),
        };
        let job = match (file.execution.simulation.as_ref().map(simulation_plan), allocation) {
            (Some(plan), allocation) if plan.is_for_ray => Self::without_nodes(allocation),
            (Some(plan), allocation) => {
                let runs = file.sweep.configs().map_or(1, |all| all.len().max(1) as u32);
                let teams = file.policy.concurrency.get().min(runs) as usize;
                let most =
                    SimulationPlan { nodes: file.most_nodes().unwrap_or(plan.nodes), ..plan };
                let job = Self::simulation(allocation, most, packing.nodes_per_host, teams).await?;
                Self { simulation: Some(plan), ..job }
            }
            (None, Some(allocation)) => Self::slurm(allocation, packing).await?,
            (None, None) => Self::local(count, packing)?,
        };
        file.script.as_ref().map_or_else(require_flwr, |_| Ok(())).map(|()| job)
    }

    /// For simulations that start their own workers.
    pub(crate) fn without_nodes(allocation: Option<Allocation>) -> Self {
        Self { allocation, places: Vec::new(), simulation: None }
    }

    pub fn local(count: u16, packing: Packing) -> anyhow::Result<Self> {
        let places = packing.local(count.into(), &Capacity::of_this_process())?;
        Ok(Self { places, ..Self::without_nodes(None) })
    }

    async fn slurm(allocation: Allocation, packing: Packing) -> anyhow::Result<Self> {
        let whole = |host: &Host| Place {
            name: host.name.clone(),
            host: Some(host.clone()),
            role: Role::Real(None),
        };
        let places = match packing.is_given() {
            true => {
                let needs_gpus = packing.gpus.is_some_and(|share| share > 0.0);
                packing.spread(&allocation.survey(needs_gpus).await?)?
            }
            false => allocation.hosts.iter().map(whole).collect(),
        };
        Ok(Self { places, ..Self::without_nodes(Some(allocation)) })
    }

    async fn simulation(
        allocation: Option<Allocation>,
        plan: SimulationPlan,
        workers_per_host: Option<NonZeroU16>,
        teams: usize,
    ) -> anyhow::Result<Self> {
        let hosts = match &allocation {
            Some(allocation) => {
                let hosts = allocation.survey(plan.gpus > 0.0).await?.into_iter();
                hosts.map(|(host, capacity)| (Some(host), capacity)).collect()
            }
            None => vec![(None, Capacity::of_this_process())],
        };
        let places = layout::workers(hosts, plan, workers_per_host, teams)?;
        Ok(Self { allocation, places, simulation: Some(plan) })
    }

    pub fn node_count(&self) -> u32 {
        self.simulation.map_or(self.places.len() as u32, |plan| plan.nodes)
    }

    /// Asks for all the job's nodes unless the placement says otherwise, and refuses one that they
    /// cannot meet: nobody else will come. A simulation always has all its nodes.
    pub fn fit(&self, mut placement: Placement) -> anyhow::Result<Placement> {
        let names: Vec<_> = self.places.iter().map(|place| &*place.name).collect();
        let is_stranger =
            |name: &&String| self.simulation.is_some() || !names.contains(&name.as_str());
        let stranger = placement.nodes.iter().flatten().find(is_stranger);
        let wish = match (stranger, placement.min_nodes) {
            (Some(name), _) => format!("node {name}"),
            (_, Some(least)) if least.get() > self.node_count() => format!("{least} nodes"),
            _ if placement.federation.is_some() => "a federation".to_owned(),
            _ if !placement.labels.is_empty() => "labels".to_owned(),
            _ => {
                let all = NonZeroU32::new(self.node_count()).filter(|_| placement.nodes.is_none());
                placement.min_nodes =
                    placement.min_nodes.filter(|_| self.simulation.is_none()).or(all);
                return Ok(placement);
            }
        };
        let nodes = self
            .simulation
            .map_or(names.join(", "), |plan| format!("{} virtual nodes", plan.nodes));
        Err(usage(format!("the placement asks for {wish}, but this job has only {nodes}")))
    }

    /// The command for a place, without its settings. On this host, it ends when this process does.
    pub(super) fn node_command(
        &self,
        Place { host, role, name }: &Place,
    ) -> anyhow::Result<Command> {
        let step = self.allocation.as_ref().zip(host.as_ref());
        let mut command = match (step, role) {
            (Some((allocation, host)), Role::Real(None)) => {
                allocation.step(host, name, Claim::AsAsked)?
            }
            (Some((allocation, host)), _) => allocation.step(host, name, Claim::WholeHost)?,
            (None, _) => {
                let mut own = Command::new(THIS_PROGRAM);
                own.arg0("umbel");
                own
            }
        };
        match role {
            Role::Real(None) => command.arg("node"),
            Role::Real(Some(pin)) => command.arg("pin").args(pin).args(["--", "node"]),
            Role::Workers { .. } => command.arg("workers"),
        };
        command.args(step.is_none().then(|| format!("--parent={}", std::process::id())));
        Ok(command)
    }

    /// Lets the campaign start its runs, and keeps it told of when the job will end. Never returns.
    pub async fn keep_time<T>(&self, coordinator: &Coordinator, say: impl Fn(&str)) -> T {
        let mut ends_at = None;
        loop {
            if let Some(allocation) = &self.allocation {
                match allocation.time_left().await {
                    Ok(left) => ends_at = left.map(|left| coordinator.now() + left),
                    Err(error) => say(&format!("cannot tell the job's time left: {error:#}")),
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

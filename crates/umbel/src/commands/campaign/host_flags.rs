//! The flags that give a campaign a job of its own: `--local`, `--slurm`, and those that go with them.

use std::{
    ffi::OsString,
    num::{NonZeroU16, NonZeroU32},
};

use umbel_campaign::CampaignFile;
use umbel_client::{
    job::{Hosts, Job, JobOptions, Packing, SlurmOptions},
    simulation::{Defaults, Federation},
    usage,
};
use umbel_host::python::runner::Runner;
use umbel_run_state::Simulation;

use crate::{commands::serve::flags::Flags, runner_flag, simulation_flags::SimulationFlags};

#[derive(clap::Args)]
#[command(next_help_heading = "A server and nodes for this campaign alone")]
#[command(group = clap::ArgGroup::new("hosted").conflicts_with("server"))]
pub struct HostFlags {
    /// Start a server and N nodes on this host; a [simulation] takes N unless it has a number
    #[arg(long, group = "hosted", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    local: Option<u16>,
    /// Inside an allocation: start a server here, and a node on each other host
    #[arg(long, group = "hosted")]
    slurm: bool,
    /// Node config beside partition-id and num-partitions, as in 'data="/scratch/x"'; may be repeated
    #[arg(long, requires = "hosted", value_name = "PAIRS")]
    node_config: Vec<String>,
    /// What calls the app [default: fresh, or warm in a simulation]
    #[arg(long, requires = "hosted", value_parser = runner_flag::parser())]
    runner: Option<Runner>,
    /// Start each node's Python anew between runs, to free what it holds
    #[arg(long, requires = "hosted")]
    recycle: bool,
    /// Keep the large objects of messages in this folder on the server's host
    #[arg(long, requires = "hosted", value_name = "FOLDER")]
    scratch: Option<String>,
    /// A word for `umbel serve`, as in --serve-arg=--answer-timeout=1h; may be repeated
    #[arg(long, requires = "hosted", value_name = "WORD", allow_hyphen_values = true)]
    serve_arg: Vec<OsString>,
    /// For a [simulation]: take the options of this federation in the app's pyproject.toml or
    /// Flower's config.toml
    #[arg(long, value_name = "NAME")]
    federation: Option<String>,
    #[command(flatten)]
    simulation: SimulationFlags,
    /// Start N nodes on each host, each with its share of the cores; of virtual nodes, N work at once
    #[arg(long, requires = "slurm", value_name = "N")]
    nodes_per_host: Option<NonZeroU16>,
    #[command(flatten)]
    slurm_flags: SlurmOptions,
}

impl HostFlags {
    pub fn is_asked_for(&self) -> bool {
        self.local.is_some() || self.slurm
    }

    pub fn lacks_allocation(&self) -> bool {
        self.slurm && std::env::var_os("SLURM_JOB_ID").is_none()
    }

    /// Completes the file's `[simulation]` from the flags and the app, or refuses flags that need one.
    pub fn settle_simulation(&self, file: &mut CampaignFile) -> anyhow::Result<()> {
        let Some(given) = file.execution.simulation.take() else {
            if self.federation.is_some() {
                let text =
                    "--federation is for a simulation; name one of the server's under [placement]";
                return Err(usage(text));
            }
            return match self.is_asked_for() {
                true => self.simulation.require_only_gpus(),
                false => self.simulation.require_none(),
            };
        };
        let count = self
            .local
            .and_then(|count| NonZeroU32::new(count.into()))
            .filter(|_| !given.is_script());
        let given = Simulation { num_supernodes: given.num_supernodes.or(count), ..given };
        let mut defaults = Defaults::find(&file.app, self.federation.as_deref())?;
        defaults.require_flowers()?;
        if let (None, Some(name)) = (&self.federation, &file.placement.federation) {
            defaults.federation = Federation::Servers(name.clone());
        }
        let mut settings = self.simulation.settings(given, self.runner, &defaults)?;
        if self.is_asked_for() {
            settings.engine.get_or_insert(self.options()?.server.config.settings.engine);
        }
        file.execution.simulation = Some(settings);
        Ok(())
    }

    /// `None` if the campaign goes to a standing server.
    pub async fn job(&self, file: &CampaignFile) -> anyhow::Result<Option<Job>> {
        let hosts = match (self.local, self.slurm) {
            (Some(count), _) => Hosts::Local(count),
            (None, true) => Hosts::Slurm(self.slurm_flags.clone()),
            (None, false) => return Ok(None),
        };
        let nodes_per_host = self.nodes_per_host;
        let packing = Packing { nodes_per_host, gpus: self.simulation.node_gpus() };
        Job::plan(hosts, packing, file).await.map(Some)
    }

    pub fn options(&self) -> anyhow::Result<JobOptions> {
        let mut server = Flags::for_job(&self.serve_arg)?;
        let blob_store = &mut server.config.stores.blob_store;
        *blob_store = self.scratch.clone().or(blob_store.take());
        let (runner, recycle) = (self.runner, self.recycle);
        Ok(JobOptions { server, node_config: self.node_config.clone(), runner, recycle })
    }
}

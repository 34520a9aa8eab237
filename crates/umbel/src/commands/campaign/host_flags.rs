//! The flags that give a campaign a job of its own: `--local`, `--slurm`, and those that go with them.

use std::{
    ffi::OsString,
    num::{NonZeroU16, NonZeroU32},
    time::Duration,
};

use umbel_campaign::CampaignFile;
use umbel_client::{
    job::{Hosts, Job, JobOptions, Packing, SlurmOptions},
    simulation::{Defaults, Federation},
    usage,
};
use umbel_host::python::runner::Runner;
use umbel_run_state::Simulation;

use crate::{
    commands::serve::flags::Flags, durations::duration, runner_flag,
    simulation_flags::SimulationFlags,
};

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
    #[command(flatten)]
    slurm_flags: SlurmFlags,
}

#[derive(Clone, clap::Args)]
struct SlurmFlags {
    /// Start N nodes on each host, each with its share of the cores; of virtual nodes, N work at once
    #[arg(long, requires = "slurm", value_name = "N")]
    nodes_per_host: Option<NonZeroU16>,
    /// Start nodes on the server's host too
    #[arg(long, requires = "slurm")]
    use_server_host: bool,
    /// A word for each node's srun, as in --srun-arg=--gpus=1; may be repeated
    #[arg(long, requires = "slurm", value_name = "WORD", allow_hyphen_values = true)]
    srun_arg: Vec<OsString>,
    /// The network interface, such as ib0, by which nodes reach the server [default: by host name]
    #[arg(long, requires = "slurm", value_name = "NAME")]
    interface: Option<String>,
    /// Put the job back in SLURM's queue when its time is up and runs are left
    #[arg(long, requires = "slurm")]
    requeue: bool,
    /// Plan no run into the job's last so long, in which the warning signal may come
    /// [default: 3m, or a tenth of the time left if that is less]
    #[arg(long, requires = "slurm", value_name = "TIME", value_parser = duration)]
    time_margin: Option<Duration>,
}

impl From<SlurmFlags> for SlurmOptions {
    fn from(flags: SlurmFlags) -> Self {
        let SlurmFlags { srun_arg, interface, requeue, time_margin, use_server_host, .. } = flags;
        Self {
            srun_words: srun_arg,
            interface,
            requeue,
            time_margin,
            uses_server_host: use_server_host,
        }
    }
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
        let count = self.local.and_then(|count| NonZeroU32::new(count.into()));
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
            (None, true) => Hosts::Slurm(self.slurm_flags.clone().into()),
            (None, false) => return Ok(None),
        };
        let nodes_per_host = self.slurm_flags.nodes_per_host;
        let packing = Packing { nodes_per_host, gpus: self.simulation.node_gpus };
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

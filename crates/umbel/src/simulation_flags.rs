//! The flags for simulations and for sharing GPUs, which `umbel run` and campaigns both take.

use std::{num::NonZeroU32, path::Path};

use umbel_campaign::federations::simulation_defaults;
use umbel_host::{python::runner::Runner, resources::gpu_share};
use umbel_run_state::{Engine, Simulation};

use crate::{exit::Status, runner_flag};

#[derive(clap::Args)]
pub struct SimulationFlags {
    /// What plays the nodes of a simulation [default: umbel]
    #[arg(long, value_parser = runner_flag::engine_parser())]
    engine: Option<Engine>,
    /// The cores that a virtual node has while it works [default: 2]
    #[arg(long, value_name = "N")]
    node_cpus: Option<NonZeroU32>,
    /// The GPUs that each node has, such as 1 or 0.25
    #[arg(long, value_name = "N", value_parser = gpu_share)]
    pub node_gpus: Option<f32>,
}

impl SimulationFlags {
    /// The flags win over what was `given`, and that over the app's own defaults.
    pub fn settings(
        &self,
        given: Simulation,
        runner: Option<Runner>,
        app: &Path,
    ) -> anyhow::Result<Simulation> {
        let usage = |text: &str| Status::Usage.because(text);
        let is_stock = runner == Some(Runner::Stock);
        if is_stock && self.engine.or(given.engine) == Some(Engine::Umbel) {
            return Err(usage(
                "virtual nodes need the runner; --runner stock goes with --engine ray",
            ));
        }
        let flags = Simulation {
            engine: self.engine.or(is_stock.then_some(Engine::Ray)),
            warm: runner.filter(|_| !is_stock).map(|runner| runner == Runner::Warm),
            client_resources_num_cpus: self.node_cpus.map(NonZeroU32::get),
            client_resources_num_gpus: self.node_gpus,
            ..Simulation::default()
        };
        let settings =
            flags.over(given).over(simulation_defaults(app).map_err(|text| usage(&text))?);
        settings.check().map(|()| settings).map_err(usage)
    }

    /// For work on real nodes. `starts_them` says whether this command does.
    pub fn require_none(&self, starts_them: bool) -> anyhow::Result<()> {
        let text = match self {
            Self { engine: Some(_), .. } => "--engine is for a simulation",
            Self { node_cpus: Some(_), .. } => "--node-cpus is for a simulation",
            Self { node_gpus: Some(_), .. } if !starts_them => {
                "--node-gpus is for a simulation, or for nodes that this command starts"
            }
            _ => return Ok(()),
        };
        Err(Status::Usage.because(text))
    }
}

//! The flags for simulations and for sharing GPUs, which `umbel run` and campaigns both take.

use std::num::NonZeroU32;

use umbel_client::{run_config::Overrides, simulation::Defaults, usage};
use umbel_host::{python::runner::Runner, resources::gpu_share};
use umbel_run_state::{ConfigValue, Devices, Engine, GpuShare, Simulation};

use crate::runner_flag;

#[derive(clap::Args)]
pub struct SimulationFlags {
    /// What plays the nodes of a simulation [default: umbel]
    #[arg(long, value_parser = runner_flag::engine_parser())]
    engine: Option<Engine>,
    /// The cores that a virtual node has while it works [default: 2]
    #[arg(long, value_name = "N")]
    node_cpus: Option<NonZeroU32>,
    /// The GPUs that each node has, such as 1 or 0.25; `auto` fills each GPU with a simulation's workers
    #[arg(long, value_name = "N", value_parser = share_or_auto)]
    node_gpus: Option<GpuShare>,
    /// Turn on simulated time, with a CSV file of devices or pairs such as
    /// 'seconds-per-example="lognormal(-3, 1)" dropout=0.1'; may be repeated
    #[arg(long, value_name = "FILE|PAIRS")]
    devices: Vec<String>,
}

fn share_or_auto(text: &str) -> Result<GpuShare, String> {
    match text {
        "auto" => Ok(GpuShare::Auto),
        _ => gpu_share(text).map(GpuShare::Fixed).map_err(|advice| format!("{advice}, or `auto`")),
    }
}

impl SimulationFlags {
    /// The flags win over what was `given`, and that over Flower's own settings.
    pub fn settings(
        &self,
        given: Simulation,
        runner: Option<Runner>,
        defaults: &Defaults,
    ) -> anyhow::Result<Simulation> {
        let is_stock = runner == Some(Runner::Stock);
        if is_stock && self.engine.or(given.engine) == Some(Engine::Umbel) {
            return Err(usage(
                "virtual nodes need the runner; --runner stock goes with --engine ray",
            ));
        }
        let flags = Simulation {
            devices: self.devices(given.devices.clone())?,
            engine: self.engine.or(is_stock.then_some(Engine::Ray)),
            warm: runner.filter(|_| !is_stock).map(|runner| runner == Runner::Warm),
            client_resources_num_cpus: self.node_cpus.map(NonZeroU32::get),
            client_resources_num_gpus: self.node_gpus,
            ..Simulation::default()
        };
        let settings = flags.over(given);
        if settings.is_script() {
            settings.check_for_script().map_err(usage)?;
            // A job expects this until the script says what it wants.
            let (num_supernodes, client_resources_num_cpus) = (Some(NonZeroU32::MIN), Some(1));
            let engine = Some(Engine::Umbel);
            return Ok(Simulation {
                num_supernodes,
                client_resources_num_cpus,
                engine,
                ..settings
            });
        }
        let settings = defaults.complete(settings).map_err(usage)?;
        settings.check().map(|()| settings).map_err(usage)
    }

    fn devices(&self, mut given: Option<Devices>) -> anyhow::Result<Option<Devices>> {
        for text in &self.devices {
            let own = match text.contains('=') && !std::path::Path::new(text).is_file() {
                true => Overrides::of_devices(text).map_err(usage)?,
                false => {
                    // A campaign's own names are from its file's folder.
                    let path = std::path::absolute(text)?.display().to_string();
                    [(Devices::FILE.to_owned(), ConfigValue::Text(path))].into()
                }
            };
            given.get_or_insert_default().0.extend(own);
        }
        Ok(given)
    }

    /// Of each real node that this command starts.
    pub fn node_gpus(&self) -> Option<f32> {
        self.node_gpus.map(GpuShare::number)
    }

    /// For work on real nodes that this command starts.
    pub fn require_only_gpus(&self) -> anyhow::Result<()> {
        match self {
            Self { engine: Some(_), .. } => Err(usage("--engine is for a simulation")),
            _ if !self.devices.is_empty() => Err(usage("--devices is for a simulation")),
            Self { node_cpus: Some(_), .. } => Err(usage("--node-cpus is for a simulation")),
            Self { node_gpus: Some(GpuShare::Auto), .. } => {
                Err(usage("--node-gpus auto is for a simulation; give real nodes a number"))
            }
            _ => Ok(()),
        }
    }

    /// For work on a standing server's nodes.
    pub fn require_none(&self) -> anyhow::Result<()> {
        self.require_only_gpus()?;
        let text = "--node-gpus is for a simulation, or for nodes that this command starts";
        self.node_gpus.map_or(Ok(()), |_| Err(usage(text)))
    }
}

//! The flags for simulations and for sharing GPUs, which `umbel run` and campaigns both take.

use std::{num::NonZeroU32, path::Path};

use umbel_campaign::federations::{Chosen, FlowerSettings};
use umbel_host::{
    python::{flwr, runner::Runner},
    resources::gpu_share,
};
use umbel_run_state::{Engine, Simulation};

use crate::{exit::Status, output::one_line, runner_flag};

/// What a simulation's `--federation` has turned out to mean.
pub enum Federation {
    Unnamed,
    /// One in Flower's own files.
    Flowers(Box<Chosen>),
    /// A name that only a server can know.
    Servers(String),
}

/// Flower's settings for an app, and the command's choice among them.
pub struct Defaults {
    flower: FlowerSettings,
    pub federation: Federation,
}

impl Defaults {
    pub fn find(app: &Path, federation: Option<&str>) -> anyhow::Result<Self> {
        let flower = FlowerSettings::read(app, flwr::home(None).ok().as_deref());
        let federation = match federation {
            None => Federation::Unnamed,
            Some(name) => match flower.named(name).map_err(|text| Status::Usage.because(text))? {
                Some(chosen) => Federation::Flowers(Box::new(chosen)),
                None => Federation::Servers(name.to_owned()),
            },
        };
        Ok(Self { flower, federation })
    }

    /// For a command whose `--federation` cannot mean one of a server's.
    pub fn require_flowers(&self) -> anyhow::Result<()> {
        let Federation::Servers(name) = &self.federation else { return Ok(()) };
        let known = match self.flower.names().join(", ") {
            names if names.is_empty() => "none".to_owned(),
            names => names,
        };
        Err(Status::Usage.because(one_line(&format!(
            "no federation `{name}` simulates; the app's pyproject.toml and Flower's config.toml have {known}"
        ))))
    }

    /// Fills in what `given` leaves open, and says where that came from.
    fn complete(&self, given: Simulation) -> Result<Simulation, String> {
        let chosen = match &self.federation {
            Federation::Unnamed => self.flower.usual(&given)?,
            Federation::Flowers(chosen) => Some(Chosen::clone(chosen)),
            Federation::Servers(_) => self.flower.of_app()?,
        };
        let mut settings = given.clone();
        if let Some(Chosen { settings: own, name, file }) = chosen {
            settings = settings.over(own);
            if settings != given {
                let place = one_line(&format!("`{name}` in {}", file.display()));
                eprintln!("simulating with the options of federation {place}");
            }
        }
        if settings.num_supernodes.is_none() {
            eprintln!(
                "no number of nodes is given, so the server's applies, which is 2 by default"
            );
        }
        Ok(settings)
    }
}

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
    /// The flags win over what was `given`, and that over Flower's own settings.
    pub fn settings(
        &self,
        given: Simulation,
        runner: Option<Runner>,
        defaults: &Defaults,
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
        let settings = defaults.complete(flags.over(given)).map_err(|text| usage(&text))?;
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

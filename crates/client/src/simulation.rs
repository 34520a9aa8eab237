//! A simulation's options, where they come from Flower's own files.

use std::path::Path;

use umbel_campaign::federations::{Chosen, FlowerSettings};
use umbel_host::python::flwr;
use umbel_run_state::Simulation;

use crate::{text::one_line, usage};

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
            Some(name) => match flower.named(name).map_err(usage)? {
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
        Err(usage(one_line(&format!(
            "no federation `{name}` simulates; the app's pyproject.toml and Flower's config.toml have {known}"
        ))))
    }

    /// Fills in what `given` leaves open, and says where that came from.
    pub fn complete(&self, given: Simulation) -> Result<Simulation, String> {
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

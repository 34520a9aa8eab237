//! What a submitter chooses for a run: its config, where it may go, and how its ServerApp is started.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
};

use serde::{Deserialize, Deserializer, Serialize};
use strum::{Display, EnumString};

use crate::{Attempt, Checkout, Labels, Timeout};

/// Flower's ids of federations start with an account. Here all federations are the server's.
pub const FEDERATION_PREFIX: &str = "@none/";

/// Text is displayed bare, and a float always looks like one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, derive_more::Display)]
#[serde(untagged)]
pub enum ConfigValue {
    Bool(bool),
    Integer(i64),
    #[display("{_0:?}")]
    Float(f64),
    Text(String),
}

/// Overrides for an app's run config.
pub type RunConfig = BTreeMap<String, ConfigValue>;

/// What a run's submitter asks for, beyond its app and config.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunOptions {
    pub placement: Placement,
    pub execution: Execution,
    /// The name of the campaign that it is an attempt of.
    pub campaign: Option<String>,
    /// It fails as soon as it is short, or a ClientApp answers with an error.
    pub needs_all_nodes: bool,
    /// Its placement gives no number of nodes, so it waits for those that were there lately.
    pub awaits_known_nodes: bool,
    /// Of an attempt: the id of its campaign's fingerprint.
    pub fingerprint: Option<String>,
    pub working_folder: WorkingFolder,
    /// Its code is not an admin's, so its ServerApp is kept away from all that is the server's.
    pub confined: bool,
    /// `None` for a run that takes no checkpoints, and cannot be resumed.
    pub attempt: Option<Attempt>,
    pub checkout: Option<Checkout>,
}

/// Where a launched ServerApp works.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum WorkingFolder {
    /// The server's own working directory, as with stock Flower.
    #[default]
    Server,
    /// The run's output folder.
    Outputs,
    /// A folder of its own that looks like the server's. What it writes there becomes output.
    Mirror,
}

/// A node must meet every condition that is given. This is also its form in TOML.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Placement {
    /// How many nodes must be ready. Defaults to all named or federated nodes, or to one.
    pub min_nodes: Option<NonZeroU32>,
    /// Names or ids.
    pub nodes: Option<BTreeSet<String>>,
    #[serde(deserialize_with = "bare_name")]
    pub federation: Option<String>,
    pub wait: Option<Timeout>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

/// `flwr` prints a federation's name with an account in front.
fn bare_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let id = String::deserialize(deserializer)?;
    Ok(Some(id.strip_prefix(FEDERATION_PREFIX).unwrap_or(&id).to_owned()))
}

impl Placement {
    /// Such a run starts with whatever nodes there are, even none.
    pub fn is_anywhere(&self) -> bool {
        *self == Self::default()
    }

    /// Takes from `base` each setting that it lacks.
    pub fn over(self, base: Self) -> Self {
        Self {
            min_nodes: self.min_nodes.or(base.min_nodes),
            nodes: self.nodes.or(base.nodes),
            federation: self.federation.or(base.federation),
            wait: self.wait.or(base.wait),
            labels: base.labels.into_iter().chain(self.labels).collect(),
        }
    }

    /// Why no nodes could ever meet it.
    pub fn check(&self) -> Result<(), String> {
        match (self.nodes.as_ref().map(BTreeSet::len), self.min_nodes) {
            (Some(0), _) => Err("`nodes` is empty; leave it out to use any node".to_owned()),
            (Some(named), Some(least)) if least.get() as usize > named => {
                Err(format!("`min-nodes` is {least}, but `nodes` names only {named}"))
            }
            _ => Ok(()),
        }
    }
}

/// This is also its form in TOML.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Execution {
    /// The name of one of the server's environments.
    pub app_env: Option<String>,
    pub simulation: Option<Simulation>,
    /// Of a run: what Umbel seeds its generators with.
    pub seed: Option<u32>,
    /// Of a campaign: each run has its seed under the config key [`SEED_KEY`].
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_seeds: bool,
    /// Of an attempt under halving: the round after which it stops.
    pub pause_after: Option<u32>,
    /// The ServerApp's process calls the ClientApps too, and its Python gets these arguments.
    pub debug: Option<Vec<String>>,
}

pub const SEED_KEY: &str = "seed";
const NODES_KEY: &str = "simulation.num-supernodes";
const DEVICES_KEY: &str = "simulation.devices";

impl Execution {
    /// Whether a campaign's config key is a setting of Umbel's, unless the app has that key itself.
    pub fn is_setting(&self, key: &str) -> bool {
        key == NODES_KEY || Devices::is_key(key) || (key == SEED_KEY && self.has_seeds)
    }

    /// Parts the config of a campaign's run into the run's settings and the app's own overrides.
    /// `defaults` has the keys of the app.
    pub fn for_run(
        &self,
        config: &RunConfig,
        defaults: &RunConfig,
    ) -> Result<(Self, RunConfig), String> {
        let (mut own, mut overrides) = (Self { has_seeds: false, ..self.clone() }, config.clone());
        overrides.retain(|key, _| defaults.contains_key(key) || !self.is_setting(key));
        for (key, value) in config {
            // The app's own key for a seed is set too.
            if self.is_setting(key) && (key == SEED_KEY || !defaults.contains_key(key)) {
                own.set(key, value)?;
            }
        }
        Ok((own, overrides))
    }

    fn set(&mut self, key: &str, value: &ConfigValue) -> Result<(), String> {
        let number = value.to_string().parse::<u32>().ok();
        if key == SEED_KEY {
            self.seed = Some(number.ok_or("a seed is a whole number from 0 to 4,294,967,295")?);
            return Ok(());
        }
        let simulation = (self.simulation.as_mut())
            .ok_or_else(|| format!("`{key}` is for a campaign with a [simulation] table"))?;
        match key.strip_prefix(DEVICES_KEY) {
            Some(column) => {
                let column = column.strip_prefix('.').unwrap_or(Devices::FILE).to_owned();
                simulation.devices.get_or_insert_default().0.insert(column, value.clone());
            }
            None if simulation.is_script() => return Err(Simulation::FOR_SCRIPT.to_owned()),
            None => {
                let count = number.and_then(NonZeroU32::new);
                let rule = || format!("`{key}` must be a whole number from 1");
                simulation.num_supernodes = Some(count.ok_or_else(rule)?);
            }
        }
        Ok(simulation.check()?)
    }
}

/// The settings of simulated devices, by their columns. The crate `umbel-devices` reads them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "GivenDevices")]
pub struct Devices(pub RunConfig);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected the name of a CSV file, or a table of single values")]
enum GivenDevices {
    File(String),
    Table(RunConfig),
}

impl From<GivenDevices> for Devices {
    fn from(given: GivenDevices) -> Self {
        match given {
            GivenDevices::File(name) => Self([(Self::FILE.into(), ConfigValue::Text(name))].into()),
            GivenDevices::Table(table) => Self(table),
        }
    }
}

impl Devices {
    /// The key of the file that has a row for each node.
    pub const FILE: &str = "file";

    /// Whether a campaign's config key varies the devices.
    pub fn is_key(key: &str) -> bool {
        key.strip_prefix(DEVICES_KEY).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }
}

/// What plays the nodes of a simulation.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Engine {
    /// Virtual nodes.
    #[default]
    Umbel,
    /// Flower's own engine.
    Ray,
}

/// The GPUs of each of a simulation's workers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", expecting = "expected a number of GPUs, or \"auto\"")]
pub enum GpuShare {
    /// Each GPU gets as many workers as fit it and make rounds faster.
    Auto,
    #[serde(untagged)]
    Fixed(f32),
}

impl GpuShare {
    /// `auto` begins with a GPU for each worker.
    pub fn number(self) -> f32 {
        match self {
            Self::Auto => 1.0,
            Self::Fixed(share) => share,
        }
    }
}

/// All but the first four have the names that Flower gives them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Simulation {
    pub engine: Option<Engine>,
    /// Whether a worker lasts for the run, as it does unless this says otherwise.
    pub warm: Option<bool>,
    /// Turns on simulated time.
    pub devices: Option<Devices>,
    /// The server sets this from the app. A script says itself how many nodes it wants.
    pub script: Option<bool>,
    pub num_supernodes: Option<NonZeroU32>,
    pub client_resources_num_cpus: Option<u32>,
    pub client_resources_num_gpus: Option<GpuShare>,
    pub backend: Option<String>,
    pub verbose: Option<bool>,
    pub init_args_num_cpus: Option<u32>,
    pub init_args_num_gpus: Option<u32>,
    pub init_args_logging_level: Option<String>,
    pub init_args_log_to_driver: Option<bool>,
}

impl Simulation {
    const FOR_SCRIPT: &str = "a script says itself how many clients it has, and what each gets; pass it a key or an argument for that";

    pub fn is_script(&self) -> bool {
        self.script == Some(true)
    }

    /// Refuses settings that a script would overrule.
    pub fn check_for_script(&self) -> Result<(), &'static str> {
        let has_share = matches!(self.client_resources_num_gpus, Some(GpuShare::Fixed(_)));
        let has_size = self.num_supernodes.is_some() || self.client_resources_num_cpus.is_some();
        if has_share || has_size { Err(Self::FOR_SCRIPT) } else { self.check() }
    }

    /// Those of a stock server.
    pub fn usual() -> Self {
        Self {
            num_supernodes: NonZeroU32::new(2),
            client_resources_num_cpus: Some(2),
            client_resources_num_gpus: Some(GpuShare::Fixed(0.0)),
            backend: Some("ray".to_owned()),
            verbose: Some(false),
            init_args_logging_level: Some("WARNING".to_owned()),
            init_args_log_to_driver: Some(true),
            ..Self::default()
        }
    }

    /// Of one that a server has accepted. Only those stored in format 4 name none.
    pub fn engine(&self) -> Engine {
        self.engine.unwrap_or(Engine::Ray)
    }

    /// Takes from `base` each setting that it lacks.
    pub fn over(self, base: Self) -> Self {
        Self {
            engine: self.engine.or(base.engine),
            warm: self.warm.or(base.warm),
            devices: self.devices.or(base.devices),
            script: self.script.or(base.script),
            num_supernodes: self.num_supernodes.or(base.num_supernodes),
            client_resources_num_cpus: self
                .client_resources_num_cpus
                .or(base.client_resources_num_cpus),
            client_resources_num_gpus: self
                .client_resources_num_gpus
                .or(base.client_resources_num_gpus),
            backend: self.backend.or(base.backend),
            verbose: self.verbose.or(base.verbose),
            init_args_num_cpus: self.init_args_num_cpus.or(base.init_args_num_cpus),
            init_args_num_gpus: self.init_args_num_gpus.or(base.init_args_num_gpus),
            init_args_logging_level: self.init_args_logging_level.or(base.init_args_logging_level),
            init_args_log_to_driver: self.init_args_log_to_driver.or(base.init_args_log_to_driver),
        }
    }

    pub fn check(&self) -> Result<(), &'static str> {
        match self.client_resources_num_gpus {
            Some(GpuShare::Auto) if self.engine == Some(Engine::Ray) => {
                Err("Flower's Ray engine needs a number of GPUs, and cannot take `auto`")
            }
            Some(GpuShare::Fixed(share)) if !(share.is_finite() && share >= 0.0) => {
                Err("`client-resources-num-gpus` must be a number from 0")
            }
            _ if self.num_supernodes.is_some_and(|count| count.get() > 1_000_000) => {
                Err("a simulation has at most 1,000,000 nodes")
            }
            _ if self.devices.is_some() && self.engine == Some(Engine::Ray) => {
                Err("Flower's Ray engine has no simulated time, and so no `devices`")
            }
            _ if self.is_script() && self.engine == Some(Engine::Ray) => {
                Err("to run a script on Ray, start it with `python`")
            }
            _ if self.warm == Some(false) && self.engine == Some(Engine::Ray) => {
                Err("Flower's Ray engine has only warm workers")
            }
            _ => Ok(()),
        }
    }
}

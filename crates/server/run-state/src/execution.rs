//! How a run's ServerApp is started: in which environment, and whether it simulates its nodes.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use crate::{RunId, State, Time};

/// This is also its form in TOML.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Execution {
    /// The name of one of the server's environments.
    pub app_env: Option<String>,
    pub simulation: Option<Simulation>,
}

/// The settings of Flower's simulation engine, under its own names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Simulation {
    pub num_supernodes: Option<NonZeroU32>,
    pub client_resources_num_cpus: Option<u32>,
    pub client_resources_num_gpus: Option<f32>,
    pub backend: Option<String>,
    pub verbose: Option<bool>,
    pub init_args_num_cpus: Option<u32>,
    pub init_args_num_gpus: Option<u32>,
    pub init_args_logging_level: Option<String>,
    pub init_args_log_to_driver: Option<bool>,
}

/// Where the server started a ServerApp.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Environment {
    pub name: String,
    /// Of the flwr in it.
    pub release: Option<String>,
}

impl Simulation {
    /// Those of a stock server.
    pub fn usual() -> Self {
        Self {
            num_supernodes: NonZeroU32::new(2),
            client_resources_num_cpus: Some(2),
            client_resources_num_gpus: Some(0.0),
            backend: Some("ray".to_owned()),
            verbose: Some(false),
            init_args_logging_level: Some("WARNING".to_owned()),
            init_args_log_to_driver: Some(true),
            ..Self::default()
        }
    }

    /// Takes from `base` each setting that it lacks.
    pub fn over(self, base: Self) -> Self {
        Self {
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
            Some(share) if !(share.is_finite() && share >= 0.0) => {
                Err("`client-resources-num-gpus` must be a number from 0")
            }
            _ => Ok(()),
        }
    }
}

impl State {
    /// What is asked for, with the rest of a simulation's settings from its federation.
    pub(crate) fn complete(&self, asked: Execution, federation: Option<&str>) -> Execution {
        let simulation = match (asked.simulation, self.simulation_in(federation)) {
            (Some(own), base) => Some(own.over(base.unwrap_or_else(Simulation::usual))),
            (None, base) => base,
        };
        Execution { simulation, ..asked }
    }

    /// `reason` says why that one, where there was a choice.
    pub fn note_environment(
        &mut self,
        run: RunId,
        environment: Environment,
        reason: Option<&str>,
        now: Time,
    ) {
        if self.require_unfinished(run).is_err() {
            return;
        }
        if let Some(reason) = reason {
            let Environment { name, release } = &environment;
            let release = release.as_deref().unwrap_or("of unknown release");
            self.tell(run, &format!("using environment {name} with flwr {release}: {reason}"), now);
        }
        self.runs.edit(run).record.environment = Some(environment);
    }
}

//! The state's types as the messages of `umbel.v1`, and back.

use std::{num::NonZeroU32, path::PathBuf};

use umbel_run_state::{
    AccountRole, Actor, Blame, CampaignStatus, ChangedApp, ConfigValue, Devices, Engine, EventKind,
    Execution, GpuShare, Halving, Incident, NodeState, Placement, PointStatus, Policy, RunConfig,
    RunStatus, Search, Simulation, Subject, Timeout,
};
use umbel_wire::{
    Fault,
    umbel::{self as proto, config_value::Kind},
};

pub trait ToProto {
    type Proto;

    fn to_proto(&self) -> Self::Proto;
}

pub trait FromProto<Proto>: Sized {
    fn from_proto(proto: Proto) -> Result<Self, Fault>;
}

/// For enums whose variants have the same names on both sides. One that is missing does not compile.
macro_rules! enums {
    ($($name:ident as $proto:ident { $($variant:ident),+ })+) => {$(
        impl ToProto for $name {
            type Proto = i32;

            fn to_proto(&self) -> i32 {
                match self { $(Self::$variant => proto::$proto::$variant.into()),+ }
            }
        }

        impl FromProto<proto::$proto> for $name {
            fn from_proto(value: proto::$proto) -> Result<Self, Fault> {
                match value {
                    $(proto::$proto::$variant => Ok(Self::$variant),)+
                    other => Err(Fault::malformed(format!("`{other}` is no {}", stringify!($name)))),
                }
            }
        }
    )+};
}

enums! {
    AccountRole as Role { Viewer, Submitter, Admin }
    Actor as Actor { Node, Supervisor, App, Executor, Operator, Server }
    Blame as Blame { App, Infrastructure, Interruption, Placement }
    CampaignStatus as CampaignStatus { Running, Paused, Suspended, Cancelled, Completed, Failed }
    ChangedApp as ChangedApp { Refuse, Keep, Mix, Redo }
    Engine as Engine { Umbel, Ray }
    Incident as Incident {
        Short, Restarted, ClockSkew, DuplicateKey, Enrolled, Labelled, Started, Stopping, Swept,
        Backup, Pruned, LoginApproved, TokenCreated, TokenRevoked, FederationCreated,
        FederationJoined, FederationLeft, FederationArchived, SimulationConfigured,
        CampaignForgotten, Undecided, Accepted, Refused, PauseChanged, OutOfTouch
    }
    NodeState as NodeState {
        Registered, Ready, Busy, Lingering, Stalled, Offline, Drained, Paused, Unregistered
    }
    PointStatus as PointStatus { Queued, Running, Completed, Failed, Stopped, Paused, Pruned }
    RunStatus as RunStatus { Pending, Starting, Running, Completed, Failed, Stopped }
    Subject as Subject { Run, Node, Server }
}

impl ToProto for EventKind {
    type Proto = proto::event::Kind;

    fn to_proto(&self) -> Self::Proto {
        match self {
            Self::Node(state) => Self::Proto::NodeState(state.to_proto()),
            Self::Run(status) => Self::Proto::RunStatus(status.to_proto()),
            Self::Campaign(status) => Self::Proto::CampaignStatus(status.to_proto()),
            Self::Incident(incident) => Self::Proto::Incident(incident.to_proto()),
        }
    }
}

fn positive(key: &str, number: u32) -> Result<NonZeroU32, Fault> {
    NonZeroU32::new(number).ok_or_else(|| Fault::malformed(format!("`{key}` must be 1 or more")))
}

fn timeout(key: &str, text: Option<String>) -> Result<Option<Timeout>, Fault> {
    let parsed = text.map(|text| text.parse()).transpose();
    parsed.map_err(|error| Fault::malformed(format!("`{key}`: {error}")))
}

impl ToProto for RunConfig {
    type Proto = proto::RunConfig;

    fn to_proto(&self) -> Self::Proto {
        let values = self.iter().map(|(key, value)| {
            let kind = match value {
                ConfigValue::Bool(flag) => Kind::Boolean(*flag),
                ConfigValue::Integer(number) => Kind::Integer(*number),
                ConfigValue::Float(number) => Kind::Float(*number),
                ConfigValue::Text(text) => Kind::Text(text.clone()),
            };
            (key.clone(), proto::ConfigValue { kind: Some(kind) })
        });
        proto::RunConfig { values: values.collect() }
    }
}

impl FromProto<proto::RunConfig> for RunConfig {
    fn from_proto(config: proto::RunConfig) -> Result<Self, Fault> {
        let entries = config.values.into_iter().map(|(key, value)| match value.kind {
            Some(Kind::Boolean(flag)) => Ok((key, ConfigValue::Bool(flag))),
            Some(Kind::Integer(number)) => Ok((key, ConfigValue::Integer(number))),
            Some(Kind::Float(number)) => Ok((key, ConfigValue::Float(number))),
            Some(Kind::Text(text)) => Ok((key, ConfigValue::Text(text))),
            None => Err(Fault::malformed(format!("run config key `{key}` has no value"))),
        });
        entries.collect()
    }
}

impl ToProto for Placement {
    type Proto = proto::Placement;

    fn to_proto(&self) -> Self::Proto {
        let Self { min_nodes, nodes, federation, wait, labels } = self.clone();
        proto::Placement {
            min_nodes: min_nodes.map(NonZeroU32::get),
            nodes: nodes.into_iter().flatten().collect(),
            federation,
            wait: wait.map(|wait| wait.to_string()),
            labels,
        }
    }
}

impl FromProto<proto::Placement> for Placement {
    fn from_proto(placement: proto::Placement) -> Result<Self, Fault> {
        let proto::Placement { min_nodes, nodes, federation, wait, labels } = placement;
        Ok(Self {
            min_nodes: min_nodes.map(|count| positive("min-nodes", count)).transpose()?,
            nodes: (!nodes.is_empty()).then(|| nodes.into_iter().collect()),
            federation,
            wait: timeout("wait", wait)?,
            labels,
        })
    }
}

impl ToProto for Execution {
    type Proto = proto::Execution;

    fn to_proto(&self) -> Self::Proto {
        let Self { app_env, simulation, seed, has_seeds, debug, pause_after: _ } = self;
        proto::Execution {
            app_env: app_env.clone(),
            simulation: simulation.as_ref().map(ToProto::to_proto),
            seed: *seed,
            has_seeds: *has_seeds,
            debug: debug.clone().map(|python| proto::Debugging { python }),
        }
    }
}

impl FromProto<proto::Execution> for Execution {
    fn from_proto(
        proto::Execution { app_env, simulation, seed, has_seeds, debug }: proto::Execution,
    ) -> Result<Self, Fault> {
        let (simulation, debug) =
            (simulation.map(Simulation::from_proto).transpose()?, debug.map(|it| it.python));
        Ok(Self { app_env, simulation, seed, has_seeds, debug, pause_after: None })
    }
}

impl ToProto for Simulation {
    type Proto = proto::Simulation;

    fn to_proto(&self) -> Self::Proto {
        proto::Simulation {
            engine: self.engine.as_ref().map(ToProto::to_proto),
            warm: self.warm,
            devices: self.devices.as_ref().map(|devices| devices.0.to_proto()),
            script: self.script,
            num_supernodes: self.num_supernodes.map(NonZeroU32::get),
            backend: self.backend.clone(),
            init_args_logging_level: self.init_args_logging_level.clone(),
            client_resources_num_cpus: self.client_resources_num_cpus,
            client_resources_num_gpus: self.client_resources_num_gpus.map(GpuShare::number),
            fills_gpus: (self.client_resources_num_gpus == Some(GpuShare::Auto)).then_some(true),
            verbose: self.verbose,
            init_args_num_cpus: self.init_args_num_cpus,
            init_args_num_gpus: self.init_args_num_gpus,
            init_args_log_to_driver: self.init_args_log_to_driver,
        }
    }
}

impl FromProto<proto::Simulation> for Simulation {
    fn from_proto(settings: proto::Simulation) -> Result<Self, Fault> {
        let nodes = settings.num_supernodes.map(|count| positive("num-supernodes", count));
        Ok(Self {
            engine: settings.engine.map(|_| Engine::from_proto(settings.engine())).transpose()?,
            warm: settings.warm,
            devices: settings.devices.map(RunConfig::from_proto).transpose()?.map(Devices),
            script: settings.script,
            num_supernodes: nodes.transpose()?,
            backend: settings.backend,
            init_args_logging_level: settings.init_args_logging_level,
            client_resources_num_cpus: settings.client_resources_num_cpus,
            client_resources_num_gpus: match settings.fills_gpus {
                Some(true) => Some(GpuShare::Auto),
                _ => settings.client_resources_num_gpus.map(GpuShare::Fixed),
            },
            verbose: settings.verbose,
            init_args_num_cpus: settings.init_args_num_cpus,
            init_args_num_gpus: settings.init_args_num_gpus,
            init_args_log_to_driver: settings.init_args_log_to_driver,
        })
    }
}

impl ToProto for Policy {
    type Proto = proto::Policy;

    fn to_proto(&self) -> Self::Proto {
        let Self {
            retries,
            concurrency,
            run_timeout,
            max_failures,
            require_all_nodes,
            resume,
            chdir,
            shared,
        } = self.clone();
        proto::Policy {
            retries: retries.into(),
            concurrency: concurrency.get(),
            run_timeout: run_timeout.map(|limit| limit.to_string()),
            max_failures: max_failures.map(NonZeroU32::get),
            require_all_nodes,
            no_resume: !resume,
            chdir,
            shared: shared.iter().map(|path| path.0.display().to_string()).collect(),
        }
    }
}

impl FromProto<proto::Policy> for Policy {
    fn from_proto(policy: proto::Policy) -> Result<Self, Fault> {
        let shared = policy.shared.into_iter().map(|path| PathBuf::from(path).try_into());
        Ok(Self {
            retries: policy
                .retries
                .try_into()
                .map_err(|_| Fault::malformed("`retries` is at most 255"))?,
            concurrency: positive("concurrency", policy.concurrency)?,
            run_timeout: timeout("run-timeout", policy.run_timeout)?,
            max_failures: policy
                .max_failures
                .map(|count| positive("max-failures", count))
                .transpose()?,
            require_all_nodes: policy.require_all_nodes,
            resume: !policy.no_resume,
            chdir: policy.chdir,
            shared: shared.collect::<Result<_, _>>().map_err(Fault::malformed)?,
        })
    }
}

impl ToProto for Search {
    type Proto = proto::Search;

    fn to_proto(&self) -> Self::Proto {
        proto::Search {
            objective: self.objective.to_string(),
            keys: self.keys.clone(),
            halving: self.halving.map(|Halving { first, factor }| proto::Halving { first, factor }),
        }
    }
}

impl FromProto<proto::Search> for Search {
    fn from_proto(
        proto::Search { objective, keys, halving }: proto::Search,
    ) -> Result<Self, Fault> {
        let halving = halving.map(|it| Halving { first: it.first, factor: it.factor }.check());
        Ok(Self {
            objective: objective.parse().map_err(Fault::malformed)?,
            keys,
            halving: halving.transpose().map_err(Fault::malformed)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;

    use super::*;

    /// The JSON of a run has its options in the words of a campaign file.
    fn assert_survives<T>(text: &str, is_in_json: bool)
    where
        T: ToProto<Proto: serde::Serialize>
            + FromProto<T::Proto>
            + DeserializeOwned
            + serde::Serialize
            + PartialEq
            + std::fmt::Debug,
    {
        let value: T = toml::from_str(text).unwrap();
        if is_in_json {
            assert_eq!(toml::to_string(&value.to_proto()), toml::to_string(&value));
        }
        assert_eq!(T::from_proto(value.to_proto()), Ok(value));
    }

    #[test]
    fn options_arrive_as_they_were_written() {
        assert_survives::<RunConfig>("a = true\nb = -3\n'c.d' = 1.0\ne = '1'\nf = inf", true);
        assert_survives::<Placement>("", true);
        assert_survives::<Placement>(
            "min-nodes = 1\nnodes = ['a']\nfederation = 'f'\nwait = 0.25\nlabels.site = 'x'",
            true,
        );
        assert_survives::<Simulation>(
            "num-supernodes = 3\nclient-resources-num-gpus = 0.1\nverbose = false",
            true,
        );
        assert_survives::<Simulation>("client-resources-num-gpus = 'auto'", false);
        let auto: Simulation = toml::from_str("client-resources-num-gpus = 'auto'").unwrap();
        let shown = toml::to_string(&auto.to_proto()).unwrap();
        assert_eq!(shown, "client-resources-num-gpus = 1.0\nfills-gpus = true\n");
        assert_survives::<Execution>("app-env = 'old'\n[simulation]", false);
        assert_survives::<Policy>(
            "retries = 0\nrun-timeout = 'off'\nresume = false\nchdir = false\nshared = []",
            false,
        );
    }
}

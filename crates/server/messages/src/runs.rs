//! Runs and their configs, as Flower describes them.

use std::collections::BTreeMap;

use umbel_coordinator::Coordinator;
use umbel_run_state::{ConfigValue, FabHash, RunConfig, RunRecord, Time};
use umbel_wire::{
    Fault, FaultKind,
    flower::{self, scalar::Value},
};

/// Flower's clients know the one account of a stock server by these names.
pub const ACCOUNT_ID: &str = "<id:none>";
pub const ACCOUNT_NAME: &str = "none";

pub fn run(record: &RunRecord, details: String) -> flower::Run {
    let (status, sub_status) = match record.outcome() {
        Some(outcome) => ("finished".to_owned(), outcome.to_string()),
        None => (record.status().to_string(), String::new()),
    };
    let time = |time: Option<Time>| time.map(Time::iso).unwrap_or_default();
    flower::Run {
        run_id: record.id.0,
        fab_id: record.app.name.clone(),
        fab_version: record.app.version.clone(),
        override_config: record
            .config
            .iter()
            .map(|(key, value)| (key.clone(), scalar(value)))
            .collect(),
        fab_hash: record.app.fab.to_string(),
        pending_at: record.submitted_at.iso(),
        starting_at: time(record.claim.as_ref().map(|claim| claim.at)),
        running_at: time(record.started_at),
        finished_at: time(record.finished_at()),
        status: Some(flower::RunStatus { status, sub_status, details }),
        flwr_aid: record.owner.as_deref().unwrap_or(ACCOUNT_ID).into(),
        account_name: record.owner.as_deref().unwrap_or(ACCOUNT_NAME).into(),
        federation: crate::federation_id(record.options.placement.federation.as_deref()),
        primary_task_type: if record.is_simulation() {
            "flwr-simulation"
        } else {
            "flwr-serverapp"
        }
        .into(),
        // A run is one task in a series of its own, so one id serves for all three.
        primary_task_id: Some(record.id.0),
        series_id: record.id.0,
    }
}

pub async fn fab(coordinator: &Coordinator, hash: FabHash) -> Result<flower::Fab, Fault> {
    Ok(flower::Fab { hash_str: hash.to_string(), content: coordinator.fab(hash).await? })
}

fn scalar(value: &ConfigValue) -> flower::Scalar {
    let value = match value {
        ConfigValue::Bool(flag) => Value::Bool(*flag),
        ConfigValue::Integer(number) => Value::Sint64(*number),
        ConfigValue::Float(number) => Value::Double(*number),
        ConfigValue::Text(text) => Value::String(text.clone()),
    };
    flower::Scalar { value: Some(value) }
}

pub fn config(overrides: BTreeMap<String, flower::Scalar>) -> Result<RunConfig, Fault> {
    let entries = overrides.into_iter().map(|(key, scalar)| {
        let value = match scalar.value {
            Some(Value::Bool(flag)) => Some(ConfigValue::Bool(flag)),
            Some(Value::Sint64(number)) => Some(ConfigValue::Integer(number)),
            Some(Value::Uint64(number)) => number.try_into().ok().map(ConfigValue::Integer),
            Some(Value::Double(number)) => Some(ConfigValue::Float(number)),
            Some(Value::String(text)) => Some(ConfigValue::Text(text)),
            None => None,
        };
        match value {
            Some(value) => Ok((key, value)),
            None => {
                let text = format!(
                    "run config key `{key}` must be a bool, a 64-bit integer, a float or a string"
                );
                Err(Fault::new(FaultKind::BadApp, text))
            }
        }
    });
    entries.collect()
}

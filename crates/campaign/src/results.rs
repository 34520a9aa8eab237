//! A row for each run of a campaign.

use std::{collections::BTreeSet, time::Duration};

use umbel_messages::FromProto;
use umbel_run_state::{ConfigValue, HumanDuration, RunConfig};
use umbel_wire::umbel::{Campaign, CampaignRun, PointStatus};

use crate::{Cell, Sheet};

/// The columns that are not the app's.
const OWN: [&str; 8] =
    ["number", "status", "attempts", "seconds", "nodes", "run", "fab_hash", "details"];

pub fn config(run: &CampaignRun) -> RunConfig {
    run.config.clone().and_then(|config| RunConfig::from_proto(config).ok()).unwrap_or_default()
}

/// The keys whose value is not the same in all.
pub fn varying(configs: &[RunConfig]) -> BTreeSet<String> {
    let varies =
        |key: &&String| configs.iter().any(|config| config.get(*key) != configs[0].get(*key));
    keys(configs).iter().filter(varies).cloned().collect()
}

fn keys(configs: &[RunConfig]) -> BTreeSet<String> {
    configs.iter().flat_map(RunConfig::keys).cloned().collect()
}

pub fn label(config: &RunConfig, keys: &BTreeSet<String>) -> String {
    let pairs = config.iter().filter(|(key, _)| keys.contains(*key));
    pairs.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

fn cells<'a>(config: &'a RunConfig, keys: &'a BTreeSet<String>) -> impl Iterator<Item = Cell> {
    keys.iter().map(|key| match config.get(key) {
        Some(ConfigValue::Text(text)) => Cell::Text(text.clone()),
        Some(other) => Cell::exact(other),
        None => Cell::Empty,
    })
}

pub fn is_mixed(campaign: &Campaign) -> bool {
    let done = campaign.runs.iter().filter(|run| run.status() != PointStatus::Queued);
    done.filter_map(|run| run.fab_hash.as_ref()).collect::<BTreeSet<_>>().len() > 1
}

/// For people, it leaves out what is the same in every row.
pub fn sheet(campaign: &Campaign, is_for_people: bool) -> Sheet {
    let configs: Vec<_> = campaign.runs.iter().map(config).collect();
    let keys = if is_for_people { varying(&configs) } else { keys(&configs) };
    let metrics: BTreeSet<_> = campaign.runs.iter().flat_map(|run| run.metrics.keys()).collect();
    let has_hash = !is_for_people || is_mixed(campaign);

    let rows = campaign.runs.iter().zip(&configs).map(|(run, config)| {
        let maybe = |text: Option<String>| text.map_or(Cell::Empty, Cell::Exact);
        let time = run.seconds.map(|seconds| match is_for_people {
            true => HumanDuration(Duration::from_secs(seconds as u64)).to_string(),
            false => seconds.to_string(),
        });
        let mut row = vec![Cell::exact(run.number)];
        row.extend(cells(config, &keys));
        row.extend([Cell::exact(run.status()), Cell::exact(run.attempts.len()), maybe(time)]);
        row.push(maybe(run.attempts.last().map(|_| run.nodes.to_string())));
        let figure = |key: &&String| run.metrics.get(*key).copied();
        row.extend(metrics.iter().map(|key| figure(key).map_or(Cell::Empty, Cell::Measured)));
        row.push(maybe(run.attempts.last().cloned()));
        let shown = |hash: &String| hash.chars().take(if is_for_people { 8 } else { 64 }).collect();
        row.extend(has_hash.then(|| maybe(run.fab_hash.as_ref().map(shown))));
        row.push(Cell::Text(run.details.clone()));
        row
    });

    let [number, status, attempts, seconds, nodes, run, hash, details] = OWN.map(String::from);
    let column = |key: &String| match OWN.contains(&key.as_str()) || metrics.contains(key) {
        true => format!("config.{key}"),
        false => key.clone(),
    };
    let mut header = vec![number];
    header.extend(keys.iter().map(column));
    header.extend([status, attempts, if is_for_people { "time".into() } else { seconds }, nodes]);
    header.extend(metrics.iter().map(|&key| key.clone()));
    header.extend([Some(run), has_hash.then_some(hash), Some(details)].into_iter().flatten());
    Sheet { header, rows: rows.collect() }
}

/// What a dry run shows.
pub fn plan(configs: &[RunConfig]) -> Sheet {
    let keys = keys(configs);
    Sheet {
        header: keys.iter().cloned().collect(),
        rows: configs.iter().map(|config| cells(config, &keys).collect()).collect(),
    }
}

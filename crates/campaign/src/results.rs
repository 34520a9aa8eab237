//! A row for each run of a campaign.

use std::{collections::BTreeSet, time::Duration};

use umbel_messages::FromProto;
use umbel_run_state::{ConfigValue, HumanDuration, RunConfig};
use umbel_wire::umbel::{Campaign, CampaignRun};

use crate::{Cell, Sheet};

/// The columns that are not the app's.
const OWN: [&str; 12] = [
    "number",
    "status",
    "attempts",
    "seconds",
    "nodes",
    "round",
    "run",
    "fab_hash",
    "fingerprint",
    "listed",
    "umbel_means",
    "details",
];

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

/// The last round that any of the run's figures is from.
pub fn round(run: &CampaignRun) -> Option<u32> {
    run.rounds.values().copied().max()
}

type CellOf<'a> = Box<dyn Fn(&CampaignRun) -> Cell + 'a>;

fn maybe(value: Option<impl ToString>) -> Cell {
    value.map_or(Cell::Empty, Cell::exact)
}

/// For people, it leaves out what is the same in every row, and puts marks in the place of columns.
pub fn sheet(campaign: &Campaign, is_for_people: bool) -> Sheet {
    let runs = &campaign.runs;
    let configs: Vec<_> = runs.iter().map(config).collect();
    let keys = if is_for_people { varying(&configs) } else { keys(&configs) };
    let metrics: BTreeSet<_> = runs.iter().flat_map(|run| run.metrics.keys()).collect();

    let mut columns: Vec<(String, CellOf)> = Vec::new();
    let mut add = |name: &str, cell| columns.push((name.to_owned(), cell));
    add(
        "status",
        Box::new(|run| match is_for_people && !run.listed {
            true => Cell::Exact(format!("{} (unlisted)", run.status())),
            false => Cell::exact(run.status()),
        }),
    );
    add("attempts", Box::new(|run| Cell::exact(run.attempts.len())));
    match is_for_people {
        true => add(
            "time",
            Box::new(|run| {
                maybe(run.seconds.map(|all| HumanDuration(Duration::from_secs(all as u64))))
            }),
        ),
        false => add("seconds", Box::new(|run| maybe(run.seconds))),
    }
    add("nodes", Box::new(|run| maybe(run.attempts.last().map(|_| run.nodes))));
    if !is_for_people || !metrics.is_empty() {
        add("round", Box::new(|run| maybe(round(run))));
    }
    for &name in &metrics {
        add(name, Box::new(move |run| figure(run, name, is_for_people)));
    }
    let is_from_earlier =
        |run: &CampaignRun, name| run.rounds.get(name).is_some_and(|&own| Some(own) != round(run));
    for &name in metrics
        .iter()
        .filter(|&&name| !is_for_people && runs.iter().any(|run| is_from_earlier(run, name)))
    {
        add(&format!("round.{name}"), Box::new(move |run| maybe(run.rounds.get(name))));
    }
    add("run", Box::new(|run| maybe(run.attempts.last())));
    if !is_for_people {
        add("fab_hash", Box::new(|run| maybe(run.fab_hash.as_ref())));
        add("fingerprint", Box::new(|run| maybe(run.fingerprint.as_ref())));
        add("listed", Box::new(|run| Cell::exact(run.listed)));
        add("umbel_means", Box::new(|run| Cell::Text(run.umbel_means.join(" "))));
    } else if !campaign.mixed.is_empty() {
        add(
            "fingerprint",
            Box::new(|run| maybe(run.fingerprint.as_ref().map(|id| format!("{id:.8}")))),
        );
    }
    add("details", Box::new(|run| Cell::Text(run.details.clone())));

    let is_taken =
        |key: &String| OWN.contains(&key.as_str()) || columns.iter().any(|(name, _)| name == key);
    let of_config =
        keys.iter().map(|key| if is_taken(key) { format!("config.{key}") } else { key.clone() });
    let header = ["number".to_owned()]
        .into_iter()
        .chain(of_config)
        .chain(columns.iter().map(|(name, _)| name.clone()));
    let rows = runs.iter().zip(&configs).map(|(run, config)| {
        let own = columns.iter().map(|(_, cell)| cell(run));
        [Cell::exact(run.number)].into_iter().chain(cells(config, &keys)).chain(own).collect()
    });
    Sheet { header: header.collect(), rows: rows.collect() }
}

fn figure(run: &CampaignRun, name: &String, is_for_people: bool) -> Cell {
    let Some(&value) = run.metrics.get(name) else { return Cell::Empty };
    if !is_for_people {
        return Cell::Measured(value);
    }
    let mark = if run.umbel_means.contains(name) { "*" } else { "" };
    let earlier = run.rounds.get(name).filter(|&&own| Some(own) != round(run));
    let earlier = earlier.map(|own| format!(" (round {own})")).unwrap_or_default();
    Cell::Exact(format!("{}{mark}{earlier}", Cell::Measured(value).for_people()))
}

/// What a dry run shows.
pub fn plan(configs: &[RunConfig]) -> Sheet {
    let keys = keys(configs);
    Sheet {
        header: keys.iter().cloned().collect(),
        rows: configs.iter().map(|config| cells(config, &keys).collect()).collect(),
    }
}

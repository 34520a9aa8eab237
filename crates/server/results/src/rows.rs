//! A row for each run of a campaign.

use std::{collections::BTreeSet, time::Duration};

use umbel_messages::{FromProto, ToProto};
use umbel_run_state::{ConfigValue, HumanDuration, RunConfig};
use umbel_wire::umbel::{Campaign, CampaignRun};

use crate::{
    Cell, Readers, Sheet,
    means::{Computed, is_count},
};

/// The columns that are not the app's.
const OWN: [&str; 14] = [
    "number",
    "status",
    "attempts",
    "resumed_after",
    "seconds",
    "nodes",
    "round",
    "run",
    "fab_hash",
    "fingerprint",
    "listed",
    "umbel_means",
    "umbel_sums",
    "details",
];

pub fn config(run: &CampaignRun) -> RunConfig {
    run.config.clone().and_then(|config| RunConfig::from_proto(config).ok()).unwrap_or_default()
}

/// Several campaigns as one, in which each run has its campaign's name under the key `campaign`.
pub fn joined(mut all: Vec<Campaign>) -> Result<Campaign, String> {
    const KEY: &str = "campaign";
    if all.len() == 1 {
        return Ok(all.remove(0));
    }
    let (mut whole, mut names) = (Campaign::default(), BTreeSet::new());
    for own in all {
        if !names.insert(own.name.clone()) {
            return Err(format!("campaign {} is given twice", own.name));
        }
        for mut run in own.runs {
            let mut named = config(&run);
            if named.insert(KEY.to_owned(), ConfigValue::Text(own.name.clone())).is_some() {
                return Err(format!("campaign {} has a config key `{KEY}` of its own", own.name));
            }
            run.config = Some(named.to_proto());
            whole.runs.push(run);
        }
        whole.mixed.extend(own.mixed);
        whole.mixed_packages.extend(own.mixed_packages);
        whole.carried_files =
            Some(own.carried_files).filter(|it| !it.is_empty()).unwrap_or(whole.carried_files);
        whole.has_seeds |= own.has_seeds;
        whole.has_simulated_time |= own.has_simulated_time;
        if let Some(search) = own.search {
            let keys = &mut whole.search.get_or_insert_default().keys;
            *keys = Vec::from_iter(BTreeSet::from_iter(keys.drain(..).chain(search.keys)));
        }
    }
    Ok(whole)
}

/// The keys whose value is not the same in all.
pub fn varying(configs: &[RunConfig]) -> BTreeSet<String> {
    let varies =
        |key: &&String| configs.iter().any(|config| config.get(*key) != configs[0].get(*key));
    keys(configs).iter().filter(varies).cloned().collect()
}

pub(crate) fn keys(configs: &[RunConfig]) -> BTreeSet<String> {
    configs.iter().flat_map(RunConfig::keys).cloned().collect()
}

pub fn label(config: &RunConfig, keys: &BTreeSet<String>) -> String {
    let pairs = config.iter().filter(|(key, _)| keys.contains(*key));
    pairs.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

pub(crate) fn cells<'a>(
    config: &'a RunConfig,
    keys: &'a BTreeSet<String>,
) -> impl Iterator<Item = Cell> {
    keys.iter().map(|key| config.get(key).map_or(Cell::Empty, Cell::from))
}

/// A key that is also the name of another column gets a prefix.
pub(crate) fn config_header(keys: &BTreeSet<String>, taken: &[String]) -> Vec<String> {
    let name = |key: &String| {
        let mut name = key.clone();
        while taken.contains(&name) || (name != *key && keys.contains(&name)) {
            name.insert_str(0, "config.");
        }
        name
    };
    keys.iter().map(name).collect()
}

/// The chosen figures in their order, or else all that the runs have.
pub fn figure_names<'a>(
    runs: impl Iterator<Item = &'a CampaignRun>,
    chosen: &[String],
) -> Vec<String> {
    match chosen {
        [] => Vec::from_iter(
            runs.flat_map(|run| run.metrics.keys().cloned()).collect::<BTreeSet<_>>(),
        ),
        chosen => chosen.to_vec(),
    }
}

/// The last round that any of the run's figures is from.
pub fn round(run: &CampaignRun) -> Option<u32> {
    run.rounds.values().copied().max()
}

/// Follows a figure that Umbel has computed from the replies.
pub(crate) fn umbel_mark(figure: &str) -> &'static str {
    if is_count(figure) { " (sum)" } else { "*" }
}

type CellOf<'a> = Box<dyn Fn(&CampaignRun) -> Cell + 'a>;

fn maybe(value: Option<impl ToString>) -> Cell {
    value.map_or(Cell::Empty, Cell::word)
}

fn maybe_count(count: Option<u32>) -> Cell {
    count.map_or(Cell::Empty, Cell::count)
}

/// For people, it leaves out what is the same in every row, and puts marks in the place of columns.
/// It has only the chosen figures, if there are any.
pub fn sheet(campaign: &Campaign, readers: Readers, chosen: &[String]) -> Sheet {
    let (runs, is_for_people) = (&campaign.runs, readers == Readers::People);
    let configs: Vec<_> = runs.iter().map(config).collect();
    let keys = if is_for_people { varying(&configs) } else { keys(&configs) };
    let metrics = figure_names(runs.iter(), chosen);

    let mut columns: Vec<(String, CellOf)> = Vec::new();
    let mut add = |name: &str, cell| columns.push((name.to_owned(), cell));
    add(
        "status",
        Box::new(|run| match is_for_people && !run.listed {
            true => Cell::Word(format!("{} (unlisted)", run.status())),
            false => Cell::word(run.status()),
        }),
    );
    add("attempts", Box::new(|run| Cell::count(run.attempts.len())));
    if runs.iter().any(|run| run.resumed_after.is_some()) {
        add("resumed_after", Box::new(|run| maybe_count(run.resumed_after)));
    }
    match is_for_people {
        true => add(
            "time",
            Box::new(|run| {
                maybe(run.seconds.map(|all| HumanDuration(Duration::from_secs(all as u64))))
            }),
        ),
        false => add("seconds", Box::new(|run| run.seconds.map_or(Cell::Empty, Cell::Float))),
    }
    add("nodes", Box::new(|run| maybe_count(run.attempts.last().map(|_| run.nodes))));
    if !is_for_people || !metrics.is_empty() {
        add("round", Box::new(|run| maybe_count(round(run))));
    }
    for name in &metrics {
        add(name, Box::new(move |run| figure(run, name, readers)));
    }
    let is_from_earlier =
        |run: &CampaignRun, name| run.rounds.get(name).is_some_and(|&own| Some(own) != round(run));
    for name in metrics
        .iter()
        .filter(|&name| !is_for_people && runs.iter().any(|run| is_from_earlier(run, name)))
    {
        add(
            &format!("round.{name}"),
            Box::new(move |run| maybe_count(run.rounds.get(name).copied())),
        );
    }
    add("run", Box::new(|run| maybe(run.attempts.last())));
    if !is_for_people {
        add("fab_hash", Box::new(|run| maybe(run.fab_hash.as_ref())));
        add("fingerprint", Box::new(|run| maybe(run.fingerprint.as_ref())));
        add("listed", Box::new(|run| Cell::Flag(run.listed)));
        for kind in Computed::ALL {
            add(
                kind.column(),
                Box::new(move |run| Cell::Text(kind.among(&run.umbel_means).join(" "))),
            );
        }
    } else if !campaign.mixed.is_empty() {
        add(
            "fingerprint",
            Box::new(|run| maybe(run.fingerprint.as_ref().map(|id| format!("{id:.8}")))),
        );
    }
    add("details", Box::new(|run| Cell::Text(run.details.clone())));

    let taken = columns.iter().map(|(name, _)| name.clone()).chain(OWN.map(String::from));
    let of_config = config_header(&keys, &taken.collect::<Vec<_>>());
    let header = ["number".to_owned()]
        .into_iter()
        .chain(of_config)
        .chain(columns.iter().map(|(name, _)| name.clone()));
    let rows = runs.iter().zip(&configs).map(|(run, config)| {
        let own = columns.iter().map(|(_, cell)| cell(run));
        [Cell::count(run.number)].into_iter().chain(cells(config, &keys)).chain(own).collect()
    });
    Sheet { header: header.collect(), rows: rows.collect() }
}

fn figure(run: &CampaignRun, name: &String, readers: Readers) -> Cell {
    let Some(&value) = run.metrics.get(name) else { return Cell::Empty };
    if readers == Readers::Programs {
        return Cell::Measured(value);
    }
    let mark = if run.umbel_means.contains(name) { umbel_mark(name) } else { "" };
    let earlier = run.rounds.get(name).filter(|&&own| Some(own) != round(run));
    let earlier = earlier.map(|own| format!(" (round {own})")).unwrap_or_default();
    Cell::Word(format!("{}{mark}{earlier}", Cell::Measured(value).for_people()))
}

/// What a dry run shows.
pub fn plan(configs: &[RunConfig]) -> Sheet {
    let keys = keys(configs);
    Sheet {
        header: keys.iter().cloned().collect(),
        rows: configs.iter().map(|config| cells(config, &keys).collect()).collect(),
    }
}

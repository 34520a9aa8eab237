//! Means over groups of a campaign's runs. A group is known by its runs' numbers, such as `1,2,3`.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use umbel_coordinator::Coordinator;
use umbel_results::{
    rows::{config, figure_names, varying},
    summary::{Group, Statistics, Summary, mean_curve},
};
use umbel_wire::{
    Fault,
    umbel::{Campaign, CampaignRun, PointStatus},
};

use super::curves::{Totals, named, thinned};
use crate::{
    figures::{self, Extent},
    runs::run_id,
};

const MOST_GROUPS: usize = 1000;

async fn mean(coordinator: &Coordinator, mut runs: Vec<CampaignRun>) -> Result<Value, Fault> {
    let mut all = Vec::new();
    for run in &mut runs {
        let id = run_id(run.attempts.last().map_or("", String::as_str))?;
        let figures = figures::read(coordinator, id, Extent::Bounded).await?;
        figures.fill(run);
        all.push(figures);
    }
    let totals = Totals::of(&Vec::from_iter(&all));
    let all_curves = Vec::from_iter(all.into_iter().map(named));
    let group = Group::of(runs.iter().collect());
    let metrics = figure_names(runs.iter(), &[]).into_iter().filter_map(|name| {
        let (Statistics { mean, std, .. }, remark) =
            (group.statistics(&name)?, group.remark(&name));
        Some((name, json!([mean, std, remark])))
    });
    let curves = all_curves.iter().take(1).flat_map(|first| first.keys()).filter_map(|name| {
        let own: Vec<_> =
            all_curves.iter().map(|curves| curves.get(name)).collect::<Option<_>>()?;
        let is_computed = own.iter().any(|series| series.is_umbel_mean);
        let points = thinned(mean_curve(&own).into_iter());
        let points = points.map(|(round, it)| json!([round, it.mean, is_computed, it.std]));
        Some((name.clone(), Value::from_iter(points)))
    });
    Ok(json!({ "metrics": Value::from_iter(metrics), "curves": totals.add_to(curves.collect()) }))
}

/// It leaves out a group that has a run which is not completed, as after a retry.
pub async fn view(
    coordinator: &Coordinator,
    campaign: &Campaign,
    groups: Vec<String>,
) -> Result<Value, Fault> {
    let completed = campaign.runs.iter().filter(|run| run.status() == PointStatus::Completed);
    let by_number: HashMap<_, _> = completed.map(|run| (run.number.to_string(), run)).collect();
    let mut all = Map::new();
    for group in groups {
        if all.len() < MOST_GROUPS
            && !all.contains_key(&group)
            && let Some(runs) =
                group.split(',').map(|it| by_number.get(it).copied().cloned()).collect()
        {
            all.insert(group, mean(coordinator, runs).await?);
        }
    }
    Ok(all.into())
}

/// The groups that a report carries: over the seeds and over each swept key, with the unlisted
/// runs and without them.
pub fn of_report(campaign: &Campaign) -> Vec<String> {
    let swept = varying(&campaign.runs.iter().map(config).collect::<Vec<_>>());
    let seeds = swept.iter().filter(|key| key.to_lowercase().contains("seed")).cloned().collect();
    let choices = [seeds].into_iter().chain(swept.iter().map(|key| vec![key.clone()]));
    let summaries = (choices.filter(|over: &Vec<_>| !over.is_empty()))
        .flat_map(|over| Summary::new(campaign, &over, &[]));
    let numbers = |group: &Group, with_unlisted: bool| {
        let runs = group.runs.iter().filter(|run| run.listed || with_unlisted);
        runs.map(|run| run.number.to_string()).collect::<Vec<_>>().join(",")
    };
    let groups = summaries.flat_map(|summary| summary.groups);
    groups.flat_map(|group| [numbers(&group, true), numbers(&group, false)]).collect()
}

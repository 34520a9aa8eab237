//! Prints a campaign's results.

use std::collections::BTreeMap;

use serde::Serialize;
use umbel_results::{
    Readers,
    costs::SECONDS,
    means::{Computed, is_count},
    reach,
    rows::{config, figure_names, round, sheet},
    summary::Summary,
};
use umbel_run_state::{RunConfig, SEED_KEY};
use umbel_wire::umbel::{Campaign, CampaignRun, PointStatus, RunRequest};

use crate::{output::inert, sheet::SheetOutput};

const UMBEL_MEANS: &str = "* is not the app's own figure, but Umbel's mean over the replies that the app collected, weighted by num-examples where all sent that";

#[derive(Serialize)]
struct ResultRow<'a> {
    number: u32,
    config: RunConfig,
    status: String,
    details: &'a str,
    listed: bool,
    /// The latest attempt.
    run: Option<&'a String>,
    attempts: &'a [String],
    resumed_after: Option<u32>,
    seconds: Option<f64>,
    nodes: u32,
    fab_hash: Option<&'a String>,
    fingerprint: Option<&'a String>,
    round: Option<u32>,
    metrics: &'a BTreeMap<String, f64>,
    rounds: &'a BTreeMap<String, u32>,
    umbel_means: Vec<&'a str>,
    umbel_sums: Vec<&'a str>,
}

pub fn verdict(campaign: &Campaign) -> String {
    let (Campaign { name, reason, total, completed, .. }, status) = (campaign, campaign.status());
    let others = [
        (campaign.failed, "failed"),
        (campaign.stopped, "stopped"),
        (campaign.pruned, "pruned"),
        (campaign.paused, "paused"),
        (campaign.running, "running"),
        (campaign.queued, "queued"),
    ];
    let others: String = (others.iter().filter(|(count, _)| *count > 0))
        .map(|(count, status)| format!(", {count} {status}"))
        .collect();
    let colon = if reason.is_empty() { "" } else { ": " };
    inert(&format!(
        "campaign {name} {status} ({completed} of {total} runs completed{others}){colon}{reason}"
    ))
}

/// `chosen` puts the figures in an order.
pub fn print(campaign: &Campaign, chosen: &[String], output: SheetOutput) -> anyhow::Result<()> {
    let rows: Vec<_> = (campaign.runs.iter())
        .map(|run| ResultRow {
            number: run.number,
            config: config(run),
            status: run.status().to_string(),
            details: &run.details,
            listed: run.listed,
            run: run.attempts.last(),
            attempts: &run.attempts,
            resumed_after: run.resumed_after,
            seconds: run.seconds,
            nodes: run.nodes,
            fab_hash: run.fab_hash.as_ref(),
            fingerprint: run.fingerprint.as_ref(),
            round: round(run),
            metrics: &run.metrics,
            rounds: &run.rounds,
            umbel_means: Computed::Mean.among(&run.umbel_means),
            umbel_sums: Computed::Sum.among(&run.umbel_means),
        })
        .collect();
    output.print(&rows, || sheet(campaign, output.readers(), chosen))?;
    print_footnotes(campaign, &figure_names(campaign.runs.iter(), chosen), output);
    Ok(())
}

/// For a table that has these figures.
pub fn print_footnotes(campaign: &Campaign, figures: &[String], output: SheetOutput) {
    let mut computed = campaign.runs.iter().flat_map(|run| &run.umbel_means);
    if output.readers() == Readers::People
        && computed.any(|name| !is_count(name) && figures.contains(name))
    {
        eprintln!("{UMBEL_MEANS}");
    }
    warn_if_mixed(campaign);
    let by_seed = Summary::new(campaign, &[SEED_KEY.to_owned()], &[]);
    if campaign.has_seeds
        && let Ok(count @ 1..) = by_seed.map(|summary| summary.count_of_repeats())
    {
        umbel_client::warning!(
            "for {count} of the configs, all seeds gave the same figures, so the app overrides them with seeds of its own, or draws nothing"
        );
    }
    say_if_simulated(
        campaign,
        figures.iter().any(|name| [SECONDS, reach::FIGURES[1]].contains(&&**name)),
    );
}

pub fn say_if_simulated(campaign: &Campaign, has_seconds: bool) {
    if campaign.has_simulated_time && has_seconds {
        eprintln!("the seconds of runs with devices are those of the simulated clock");
    }
}

pub fn warn_if_mixed(campaign: &Campaign) {
    if !campaign.mixed.is_empty() {
        let differences = inert(&campaign.mixed.join(", "));
        umbel_client::warning!(
            "not all runs used the same app and setup. They differ in {differences}; `fingerprint` tells them apart"
        );
    }
    if !campaign.carried_files.is_empty() {
        let files = inert(&campaign.carried_files);
        umbel_client::warning!(
            "the runs may not be independent: some read {files} as another run left it, and changed it"
        );
    }
    if !campaign.mixed_packages.is_empty() {
        let packages = inert(&campaign.mixed_packages.join(", "));
        umbel_client::warning!(
            "runs of one fingerprint imported different versions of {packages}; `umbel show RUN` lists a run's packages"
        );
    }
}

/// The runs that have completed. It says how many others there are.
pub fn completed(campaign: &Campaign) -> Vec<&CampaignRun> {
    let (completed, others): (Vec<_>, Vec<_>) =
        campaign.runs.iter().partition(|run| run.status() == PointStatus::Completed);
    let mut counts = BTreeMap::new();
    // A search is meant to leave those out.
    let others = others.iter().filter(|run| run.status() != PointStatus::Pruned);
    others.for_each(|run| *counts.entry(run.status()).or_insert(0) += 1);
    let counts: Vec<_> = counts.iter().map(|(status, count)| format!("{count} {status}")).collect();
    if !counts.is_empty() {
        umbel_client::warning!("runs that have not completed are left out: {}", counts.join(", "));
    }
    completed
}

/// The id of the run's latest attempt.
pub fn attempt_of(run: &CampaignRun) -> RunRequest {
    RunRequest { run: run.attempts.last().cloned().unwrap_or_default() }
}

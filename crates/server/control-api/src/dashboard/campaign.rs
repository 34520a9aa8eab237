//! A campaign's page, live or as a report.

use serde_json::{Value, json};
use umbel_results::{Readers, rows};
use umbel_wire::{
    Fault,
    umbel::{Campaign, CampaignReport, CampaignRequest, CampaignRun, PointStatus},
};

use super::{
    curves, means,
    query::{ViewQuery, millis},
};
use crate::{access::Caller, campaigns};

async fn fetch(caller: Caller, name: String, after: i64) -> Result<Campaign, Fault> {
    campaigns::get(caller, CampaignRequest { name, after, metrics: true }).await
}

fn row(run: CampaignRun) -> Value {
    // The values are text, since a browser would round a large integer.
    let config = rows::config(&run).into_iter().map(|(key, value)| (key, value.to_string()));
    json!({
        "number": run.number,
        "status": run.status().to_string(),
        "details": run.details,
        "config": Value::from_iter(config),
        "attempts": run.attempts,
        "resumed_after": run.resumed_after,
        "seconds": run.seconds,
        "nodes": run.nodes,
        "metrics": run.metrics,
        "rounds": run.rounds,
        "umbel_means": run.umbel_means,
        "listed": run.listed,
        "fingerprint": run.fingerprint,
    })
}

fn page(mut campaign: Campaign) -> Value {
    let rows: Vec<_> = std::mem::take(&mut campaign.runs).into_iter().map(row).collect();
    json!({ "rows": rows, "campaign": campaign })
}

/// With the runs that changed after a cursor.
pub async fn view(caller: Caller, query: ViewQuery) -> Result<Value, Fault> {
    fetch(caller, query.id, query.after).await.map(page)
}

pub async fn means(caller: Caller, query: ViewQuery) -> Result<Value, Fault> {
    let request = CampaignRequest { name: query.id, ..CampaignRequest::default() };
    let campaign = campaigns::get(caller.clone(), request).await?;
    let groups = query.groups.split_whitespace().map(String::from).collect();
    means::view(&caller.coordinator, &campaign, groups).await
}

fn csv_of(campaign: &Campaign) -> Value {
    let bytes = rows::sheet(campaign, Readers::Programs, &[]).csv();
    String::from_utf8_lossy(&bytes).into()
}

pub async fn csv(caller: Caller, name: String) -> Result<Value, Fault> {
    Ok(csv_of(&fetch(caller, name, 0).await?))
}

pub async fn report(caller: Caller, request: CampaignRequest) -> Result<CampaignReport, Fault> {
    let campaign = fetch(caller.clone(), request.name, 0).await?;
    let mut begun: Vec<_> =
        campaign.runs.iter().filter(|run| run.status() != PointStatus::Queued).collect();
    // There may not be room for all.
    begun.sort_by_key(|run| run.status() != PointStatus::Completed);
    let runs = begun.into_iter().filter_map(|run| Some(run.attempts.last()?.as_str())).collect();
    let curves = curves::view(&caller.coordinator, runs).await?;
    let means = means::view(&caller.coordinator, &campaign, means::of_report(&campaign)).await?;
    let views = json!({
        "now": millis(caller.coordinator.now()),
        "csv": csv_of(&campaign),
        "curves": curves,
        "means": means,
        "campaign": page(campaign),
    });
    Ok(CampaignReport { html: crate::dashboard::page::report(&views) })
}

//! A campaign's page, live or as a report.

use serde_json::{Value, json};
use umbel_campaign::results;
use umbel_run_state::{ConfigValue, PointStatus};
use umbel_wire::{
    Fault,
    umbel::{Campaign, CampaignReport, CampaignRequest},
};

use super::{Query, curves, millis};
use crate::{
    access::{Caller, This},
    campaigns,
};

async fn fetch(control: This, caller: Caller, name: String, after: i64) -> Result<Campaign, Fault> {
    campaigns::get(control, caller, CampaignRequest { name, after, metrics: true }).await
}

fn page(mut campaign: Campaign) -> Value {
    let rows = std::mem::take(&mut campaign.runs).into_iter().map(|run| {
// As text, since a browser would round a large integer.
let text = |(key, value)| (key, match value { ConfigValue::Text(text) => text, other => other.to_string() }.into());
let config: serde_json::Map<_, _> = results::config(&run).into_iter().map(text).collect();
json!({
"number": run.number, "status": run.status, "details": run.details, "config": config,
"attempts": run.attempts, "seconds": run.seconds, "nodes": run.nodes, "metrics": run.metrics,
})
});
    json!({ "rows": rows.collect::<Vec<_>>(), "campaign": campaign })
}

/// With the runs that changed after a cursor.
pub async fn view(control: This, caller: Caller, query: Query) -> Result<Value, Fault> {
    fetch(control, caller, query.id, query.after).await.map(page)
}

fn csv_of(campaign: &Campaign) -> Value {
    let bytes = results::sheet(campaign, false).csv().expect("the rows are of one length");
    String::from_utf8_lossy(&bytes).into()
}

pub async fn csv(control: This, caller: Caller, name: String) -> Result<Value, Fault> {
    Ok(csv_of(&fetch(control, caller, name, 0).await?))
}

pub async fn report(
    control: This,
    caller: Caller,
    request: CampaignRequest,
) -> Result<CampaignReport, Fault> {
    let campaign = fetch(control.clone(), caller, request.name, 0).await?;
    let begun = campaign.runs.iter().filter(|run| run.status != PointStatus::Queued.word());
    let runs = begun.filter_map(|run| Some(run.attempts.last()?.as_str())).collect();
    let curves = curves::view(&control.coordinator, runs).await?;
    let views = json!({ "now": millis(control.coordinator.now()), "csv": csv_of(&campaign), "curves": curves, "campaign": page(campaign) });
    Ok(CampaignReport { html: crate::dashboard::page::report(&views) })
}

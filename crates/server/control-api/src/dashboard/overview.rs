//! What needs attention, and how much there is of everything.

use std::{cmp::Reverse, time::Duration};

use serde_json::{Value, json};
use umbel_coordinator::Coordinator;
use umbel_run_state::{CampaignStatus, NodeState, Outcome, RunStatus, State, Time};
use umbel_wire::Fault;

use super::nodes::count_by_state;
use crate::{campaigns, views};

/// Of each kind of thing. The lists have the rest.
const MOST_SHOWN: usize = 8;
/// For how long something that has ended badly is news.
const NEWS: Duration = Duration::from_hours(24);

fn item(
    page: &str,
    id: impl ToString,
    state: impl ToString,
    summary: &str,
    advice: &[String],
) -> Value {
    let (id, state) = (id.to_string(), state.to_string());
    json!({ "page": page, "id": id, "state": state, "summary": summary, "advice": advice })
}

/// The first few, and how many are left out.
fn troubles(state: &State, now: Time) -> (Vec<Value>, usize) {
    let is_troubled = |state| matches!(state, NodeState::Stalled | NodeState::Offline);
    let mut nodes: Vec<_> =
        state.nodes().in_groups(state.nodes().iter().filter(|node| is_troubled(node.record.state)));
    nodes.sort_by_key(|node| (node.record.state, Reverse(node.record.since)));
    let mut waits: Vec<_> = state
        .runs()
        .iter()
        .filter_map(|run| Some((run, state.explain().wait(run.id, now)?)))
        .filter(|(_, wait)| now.since(wait.since) >= state.settings().report_after)
        .collect();
    waits.sort_by_key(|(_, wait)| wait.since);

    let of_nodes = nodes.iter().take(MOST_SHOWN).map(|node| {
        let report = state.explain().node(node, now);
        item("nodes", node.record.id, node.record.state, &report.summary, &report.advice)
    });
    let of_runs = waits.iter().take(MOST_SHOWN).map(|(run, wait)| {
        item(
            "runs",
            run.id,
            "waiting",
            &format!("run {} is {}: {}", run.id, run.status(), wait.text),
            &wait.advice,
        )
    });
    let is_halted = |status| matches!(status, CampaignStatus::Failed | CampaignStatus::Suspended);
    let is_news = |id| state.campaigns().points(id).any(|point| now.since(point.changed_at) < NEWS);
    let halted = state
        .campaigns()
        .iter()
        .filter(|campaign| is_halted(campaign.status) && is_news(campaign.id));
    let of_campaigns = halted.take(MOST_SHOWN).map(|campaign| {
        let (name, status) = (&campaign.name, campaign.status);
        let colon = if campaign.reason.is_empty() { "" } else { ": " };
        item(
            "campaigns",
            name,
            status,
            &format!("campaign {name} {status}{colon}{}", campaign.reason),
            &[],
        )
    });
    let left_out = nodes.len().saturating_sub(MOST_SHOWN) + waits.len().saturating_sub(MOST_SHOWN);
    (of_nodes.chain(of_runs).chain(of_campaigns).collect(), left_out)
}

pub async fn view(coordinator: &Coordinator) -> Result<Value, Fault> {
    let live = coordinator.read(|state, now| {
        let mut campaigns: Vec<_> = state.campaigns().iter().collect();
        campaigns.sort_by_key(|campaign| {
            (campaign.status != CampaignStatus::Running, Reverse(campaign.created_at))
        });
        let shown = campaigns
            .into_iter()
            .take(MOST_SHOWN)
            .map(|record| campaigns::summary(coordinator, state, record, now));
        let count = |status| state.runs().iter().filter(|run| run.status() == status).count();
        let running = count(RunStatus::Starting) + count(RunStatus::Running);
        let active = json!({ "pending": count(RunStatus::Pending), "running": running });
        (troubles(state, now), count_by_state(state), active, shown.collect::<Vec<_>>())
    });
    let ((mut attention, left_out), nodes, active, campaigns) = live.await?;

    let (latest, now) = (coordinator.runs(Some(MOST_SHOWN as u64), 0).await?, coordinator.now());
    let is_news = |at| now.since(at) < NEWS;
    // A campaign answers for its own runs, which it may have tried again.
    let ended = latest.iter().filter(|view| {
        view.record.finished_at().is_some_and(is_news) && view.record.options.campaign.is_none()
    });
    for view in ended {
        let (run, id) = (&view.record, view.record.id);
        let advice: Vec<_> =
            run.outcome().and_then(Outcome::advice).into_iter().map(Into::into).collect();
        match (run.status(), &run.short) {
            (RunStatus::Failed, _) => attention.push(item(
                "runs",
                id,
                "failed",
                &format!("run {id} failed: {}", view.details),
                &advice,
            )),
            (RunStatus::Completed, Some(loss)) => attention.push(item(
                "runs",
                id,
                "short",
                &format!("run {id} completed, but is short: {loss}"),
                &[],
            )),
            _ => {}
        }
    }
    let runs: Vec<_> = latest.into_iter().map(views::run).collect();
    Ok(json!({
        "attention": attention,
        "left_out": left_out,
        "nodes": nodes,
        "active": active,
        "campaigns": campaigns,
        "runs": runs,
    }))
}

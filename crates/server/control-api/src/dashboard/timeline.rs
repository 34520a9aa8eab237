//! Where the time of a run's latest rounds went, node by node.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use serde_json::{Value, json};
use umbel_coordinator::{Coordinator, store_fault};
use umbel_results::rounds::{Position, Rounds};
use umbel_run_state::{ErrorCode, MessageRecord, NodeId, RunRecord, Stage, Time};
use umbel_wire::Fault;

use super::query::{ViewQuery, millis};
use crate::{figures, runs::run_id, why};

/// A window has so many messages, and then the rest of those that were sent with its first.
const MESSAGES: u64 = 600;
const MOST_MESSAGES: u64 = 20_000;
const ROUNDS: usize = 8;
const NODES: usize = 40;

async fn window(
    coordinator: &Coordinator,
    run: &RunRecord,
    query: &ViewQuery,
) -> Result<(Vec<MessageRecord>, Rounds), Fault> {
    let read =
        async |seqs| coordinator.history().messages_in(run.id, seqs).await.map_err(store_fault);
    let end = query.before.map_or(run.messages, |before| run.messages.min(before.max(0) as u64));
    let mut messages = read(end.saturating_sub(MESSAGES)..end).await?;
    let rounds = figures::rounds(coordinator, run).await?;
    let mut latest = HashSet::new();
    let too_early = messages.iter().rposition(|message| {
        latest.insert(rounds.of(message.seq));
        latest.len() > ROUNDS
    });
    messages.drain(..too_early.map_or(0, |last| last + 1));
    if let Some(first) = messages.first().filter(|first| first.batch < first.seq) {
        let rest = read(first.batch.max(end.saturating_sub(MOST_MESSAGES))..first.seq).await?;
        messages.splice(..0, rest);
    }
    Ok((messages, rounds))
}

fn bar(message: &MessageRecord, Position { training, round }: Position, end: Time) -> Value {
    let (outcome, cause) = why::outcome(message.stage.clone());
    // A dropout is part of the experiment, and the page must not draw it as an error.
    let outcome = match message.stage {
        Stage::Failed { code: ErrorCode::DroppedOut, .. } => ErrorCode::DroppedOut.to_string(),
        _ => outcome.to_string(),
    };
    // The starts of waiting, download, compute and upload, as far as it got.
    let starts =
        [Some(message.sent_at), message.offered_at, message.confirmed_at, message.replied_at];
    json!({
        "training": training,
        "round": round,
        "type": message.kind,
        "outcome": outcome,
        "cause": cause,
        "starts": starts.map(|start| start.map(millis)),
        "end": millis(message.settled_at.unwrap_or(end)),
    })
}

/// Of many nodes, it shows those that took longest.
pub async fn view(coordinator: &Coordinator, query: ViewQuery) -> Result<Value, Fault> {
    let run = coordinator.run(run_id(&query.id)?).await?.record;
    let (mut messages, rounds) = window(coordinator, &run, &query).await?;
    let mut earlier = messages.first().map(|first| first.seq).filter(|&seq| seq > 0);
    let has_devices =
        run.options.execution.simulation.as_ref().is_some_and(|it| it.devices.is_some());
    if has_devices {
        // A resumed attempt first asks the nodes for their state, and does so by the real clock.
        messages.retain(|message| message.kind != "resume");
        let resumed = run.recovery.resumed.map(Position::from);
        earlier = earlier.filter(|seq| Some(rounds.of(seq - 1)) != resumed);
    }
    let end = run.finished_at().unwrap_or(coordinator.now());
    let mut by_node = BTreeMap::<NodeId, (Duration, Vec<_>)>::new();
    for message in &messages {
        let (took, own) = by_node.entry(message.node).or_default();
        *took += message.settled_at.unwrap_or(end).since(message.sent_at);
        own.push(message);
    }
    let mut nodes: Vec<_> = by_node.into_iter().collect();
    nodes.sort_by_key(|(_, (took, _))| Reverse(*took));
    let median = nodes.get(nodes.len() / 2).map(|(_, (took, _))| took.as_millis() as u64);

    let name_of = why::node_names(coordinator, &run).await?;
    let rows = nodes.iter().take(NODES).map(|(id, (took, own))| {
        let bars: Vec<_> =
            own.iter().map(|message| bar(message, rounds.of(message.seq), end)).collect();
        let took = took.as_millis() as u64;
        json!({ "id": id.to_string(), "name": name_of(*id), "took": took, "bars": bars })
    });
    let rows: Vec<_> = rows.collect();
    Ok(
        json!({ "rows": rows, "nodes": nodes.len(), "median": median, "earlier": earlier, "simulated": run.is_simulation(), "has_devices": has_devices }),
    )
}

//! Nodes, with what they have been through.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use umbel_coordinator::{Coordinator, store_fault};
use umbel_run_state::{Event, EventKind, Node, NodeId, NodeState, State};
use umbel_wire::Fault;

use super::query::{ViewQuery, millis};
use crate::{views, why};

const PAGE: usize = 50;
const CHANGES_SHOWN: u64 = 100;

pub fn count_by_state(state: &State) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    state
        .nodes()
        .listed()
        .for_each(|node| *counts.entry(node.record.state.to_string()).or_default() += 1);
    counts
}

/// The states that it entered, oldest first.
async fn history(coordinator: &Coordinator, id: NodeId) -> Result<Value, Fault> {
    let events =
        coordinator.history().events_of_note(id, CHANGES_SHOWN).await.map_err(store_fault)?;
    let changes = events.into_iter().rev().filter(|event| matches!(event.kind, EventKind::Node(_)));
    Ok(changes
        .map(|Event { at, kind, cause, .. }| json!({ "at": millis(at), "state": kind.to_string(), "cause": cause }))
        .collect())
}

fn is_found(Node { record, .. }: &Node, words: &str) -> bool {
    let has = |text: &str| text.to_lowercase().contains(words);
    words.is_empty()
        || record.name.iter().chain(&record.release).chain([&record.address]).any(|text| has(text))
        || record.labels.iter().any(|(key, value)| has(&format!("{key}={value}")))
        || record.id.to_string().starts_with(words)
}

/// Those in trouble come first.
pub async fn list(coordinator: &Coordinator, query: ViewQuery) -> Result<Value, Fault> {
    let words = query.search.trim().to_lowercase();
    let found = coordinator.read(|state, _| {
        let is_in_state = |node: &&Node| {
            query.state.as_ref().is_none_or(|word| word.parse() == Ok(node.record.state))
        };
        let mut nodes: Vec<_> = state
            .nodes()
            .listed()
            .filter(is_in_state)
            .filter(|node| is_found(node, &words))
            .collect();
        nodes.sort_unstable_by_key(|Node { record, .. }| {
            let rank = match record.state {
                NodeState::Stalled => 0,
                NodeState::Offline => 1,
                _ => 2,
            };
            (rank, record.name.is_none(), &record.name, record.id)
        });
        let page = nodes
            .iter()
            .skip(query.skip)
            .take(PAGE)
            .map(|node| (node.record.id, views::node(state, node)));
        (page.collect::<Vec<_>>(), nodes.len(), count_by_state(state))
    });
    let (page, total, states) = found.await?;
    let mut nodes = Vec::new();
    for (id, node) in page {
        nodes.push(json!({ "node": node, "history": history(coordinator, id).await? }));
    }
    Ok(json!({ "nodes": nodes, "total": total, "page": PAGE, "states": states }))
}

pub async fn one(coordinator: &Coordinator, id: &str) -> Result<Value, Fault> {
    let node = why::find_node(coordinator, id).await?;
    let history = history(coordinator, node.record.id).await?;
    Ok(json!({ "why": why::explain_node(coordinator, node).await?, "history": history }))
}

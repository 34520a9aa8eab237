//! What ClientApps have printed, on the nodes that share it.

use std::time::Duration;

use futures_util::{Stream, stream};
use umbel_coordinator::{Coordinator, LogExtent, store_fault};
use umbel_run_state::{NodeId, NodeRecord, RunId, RunRecord};
use umbel_wire::{
    Fault, FaultKind,
    umbel::{LogChunk, Traceback},
};

use crate::access::Caller;

const PIECES_AT_ONCE: u64 = 64;
/// Nodes send no more often than this while a ClientApp works.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const MOST_NAMED: usize = 10;
const MOST_TRACEBACKS: u64 = 3;

/// A virtual node is named `GROUP:PARTITION`, with a further part in some simulations of format 5.
fn is_called(name: &str, asked: &str) -> bool {
    let parts: Vec<_> = name.split(':').collect();
    name == asked || (parts.len() > 1 && (parts[1] == asked || parts[..2].join(":") == asked))
}

fn unknown(text: String) -> Fault {
    Fault::new(FaultKind::UnknownNode, text)
}

fn abridged(mut names: Vec<String>) -> String {
    names.sort_by_key(|name| (name.len(), name.clone()));
    let more = if names.len() > MOST_NAMED { " and more" } else { "" };
    format!("{}{more}", names[..names.len().min(MOST_NAMED)].join(", "))
}

/// The name under which the node's output is stored.
async fn find(coordinator: &Coordinator, run: RunId, asked: &str) -> Result<String, Fault> {
    let sharers = coordinator.history().sharers(run).await.map_err(store_fault)?;
    let found: Vec<_> = sharers.iter().filter(|name| is_called(name, asked)).cloned().collect();
    match &found[..] {
        [] => {}
        [name] => return Ok(name.clone()),
        _ => return Err(unknown(format!("`{asked}` could be {}", abridged(found)))),
    }
    if let Some(settings) = coordinator.run(run).await?.record.options.execution.simulation {
        let count = settings.num_supernodes.map_or(0, |count| count.get());
        let mut names = (0..count).map(NodeId::simulated).map(NodeId::simulated_name);
        let found = names.find(|name| is_called(name, asked));
        let unknown = || {
            unknown(format!("run {run} has no node `{asked}`; it has {count} partitions, from 0"))
        };
        return found.ok_or_else(unknown);
    }
    let nodes = coordinator.history().recipients(run).await.map_err(store_fault)?;
    let name = |node: &NodeRecord| node.name.clone().unwrap_or(node.id.to_string());
    match nodes.iter().find(|node| node.id.to_string() == asked || is_called(&name(node), asked)) {
        // A virtual node that has printed nothing is known only by its group.
        Some(node)
            if sharers.contains(&name(node)) || (node.group().is_some() && !sharers.is_empty()) =>
        {
            Ok(name(node))
        }
        Some(node) => Err(unknown(format!(
            "{node} has shared no output of run {run}. Its owner turns that on with `umbel node --share-output`; with Flower's own SuperNode, the output is only in the node's log"
        ))),
        None if nodes.is_empty() => Err(unknown(format!("run {run} has sent no node a message"))),
        None => {
            // The nodes of a later job have the same ids, and may have other names.
            let is_simulation = nodes.iter().any(|node| node.group().is_some());
            let names = match sharers.is_empty() || is_simulation {
                true => nodes.iter().map(name).collect(),
                false => sharers,
            };
            Err(unknown(format!("run {run} has no node `{asked}`; it has {}", abridged(names))))
        }
    }
}

/// The output after a cursor, in chunks.
pub async fn read(
    coordinator: Coordinator,
    run: RunId,
    node: &str,
    after: i64,
    extent: LogExtent,
) -> Result<impl Stream<Item = Result<LogChunk, Fault>> + use<>, Fault> {
    let follow = extent == LogExtent::UntilEnd && coordinator.is_serving();
    let name = loop {
        let is_last = !follow || coordinator.has_ended(run, Duration::ZERO).await?;
        match find(&coordinator, run, node).await {
            Err(fault) if fault.kind == FaultKind::UnknownNode && !is_last => {
                coordinator.has_ended(run, LOOK_EVERY).await?;
            }
            found => break found?,
        }
    };
    Ok(stream::try_unfold(
        (coordinator, name, after),
        move |(coordinator, name, after)| async move {
            loop {
                let is_last = !follow || coordinator.has_ended(run, Duration::ZERO).await?;
                let pieces =
                    coordinator.history().node_log(run, &name, after, PIECES_AT_ONCE).await;
                let pieces = pieces.map_err(store_fault)?;
                if let Some(cursor) = pieces.last().map(|piece| piece.position) {
                    let text = pieces.into_iter().map(|piece| piece.text).collect();
                    return Ok(Some((LogChunk { text, cursor }, (coordinator, name, cursor))));
                }
                if is_last {
                    return Ok(None);
                }
                coordinator.has_ended(run, LOOK_EVERY).await?;
            }
        },
    ))
}

/// A traceback can quote private data, so it is for those who may pull the run.
pub async fn tracebacks(
    coordinator: &Coordinator,
    caller: &Caller,
    run: &RunRecord,
) -> Result<Vec<Traceback>, Fault> {
    if !caller.may_pull(run.owner.as_deref()) {
        return Ok(Vec::new());
    }
    let stored = coordinator.history().tracebacks(run.id, MOST_TRACEBACKS).await;
    let stored = stored.map_err(store_fault)?.into_iter();
    Ok(stored.map(|record| Traceback { node: record.node, text: record.text }).collect())
}

//! What Umbel's own node calls, in the place of Flower's calls for messages.

use std::{sync::Arc, time::Duration};

use umbel_coordinator::ObjectCaller;
use umbel_messages::{announce_with_objects, outgoing_with_objects};
use umbel_run_state::{NodeId, RunId};
use umbel_wire::{Fault, flower::Empty, umbel::runner::*};

use crate::{
    Fleet,
    admission::SignedCaller,
    supervision::{WATCH_HOLD, clipped},
};

/// Common proxies wait 60 s.
const TAKE_HOLD: Duration = Duration::from_secs(50);
const MOST_REMARKS: usize = 4;

/// A line break would let a node write a line that does not bear its name.
pub(crate) fn remarks(sent: &[String]) -> Vec<String> {
    let kept = sent.iter().take(MOST_REMARKS);
    kept.map(|text| clipped(text).replace(char::is_control, " ")).collect()
}

pub async fn take(
    fleet: Arc<Fleet>,
    caller: SignedCaller,
    request: TakeRequest,
) -> Result<TakeResponse, Fault> {
    let (coordinator, node) = (&fleet.coordinator, caller.naming(request.node));
    let Some(envelope) = coordinator.pull(node, TAKE_HOLD).await? else {
        return Ok(TakeResponse::default());
    };
    let run = coordinator.peek(|state, _| {
        let hold = state.nodes().get(node.id(state).ok()?)?.record.holding.as_ref()?;
        let run = state.runs().get(hold.run).filter(|_| hold.message == envelope.tree.root())?;
        Some(umbel_messages::run(run, String::new()))
    })?;
    // The message was taken from the node while its offer was being committed.
    let Some(run) = run else { return Ok(TakeResponse::default()) };
    let downloader = ObjectCaller::Node(node, RunId(run.run_id));
    Ok(TakeResponse {
        messages: Some(outgoing_with_objects(coordinator, downloader, vec![envelope]).await),
        runs: Vec::from_iter((!request.known_runs.contains(&run.run_id)).then_some(run)),
    })
}

pub async fn confirm(
    fleet: Arc<Fleet>,
    caller: SignedCaller,
    request: ConfirmRequest,
) -> Result<Empty, Fault> {
    let (run, message) = (RunId(request.run_id), umbel_messages::object_id(&request.message_id)?);
    let remarks = remarks(&request.remarks);
    fleet.coordinator.confirm_delivery(caller.naming(request.node), run, message, &remarks).await?;
    Ok(Empty {})
}

pub async fn reply(
    fleet: Arc<Fleet>,
    caller: SignedCaller,
    request: ReplyRequest,
) -> Result<MissingObjects, Fault> {
    let Messages { envelopes, trees, objects } = request.messages.unwrap_or_default();
    let (coordinator, node) = (&fleet.coordinator, caller.naming(request.node));
    let named = NodeId(request.node.unwrap_or_default().node_id);
    let reply = umbel_messages::reply(named, &envelopes, &trees)?;
    let uploader = ObjectCaller::Node(node, reply.run);
    announce_with_objects(coordinator, uploader, objects, coordinator.reply(node, reply)).await
}

pub async fn watch(
    fleet: Arc<Fleet>,
    caller: SignedCaller,
    request: WatchRequest,
) -> Result<WatchResponse, Fault> {
    let node = caller.naming(request.node);
    fleet.coordinator.heartbeat(node).await?;
    let runs: Vec<_> = request.runs.into_iter().map(RunId).collect();
    let (ended, overdue) = fleet.coordinator.orders(node, &runs, WATCH_HOLD).await?;
    Ok(WatchResponse {
        ended_runs: ended.iter().map(|run| run.0).collect(),
        overdue_message_id: overdue.map(|id| id.to_string()),
    })
}

pub async fn list_spent(
    fleet: Arc<Fleet>,
    caller: SignedCaller,
    request: Lineages,
) -> Result<Lineages, Fault> {
    fleet.coordinator.heartbeat(caller.by_key()).await?;
    let mut ids = Vec::new();
    for id in request.ids.into_iter().take(MOST_LINEAGES) {
        ids.extend(fleet.coordinator.is_spent(RunId(id)).await?.then_some(id));
    }
    Ok(Lineages { ids })
}

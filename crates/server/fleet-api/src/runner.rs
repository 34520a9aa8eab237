//! What Umbel's own node or group calls, in the place of Flower's calls for messages.

use std::time::Duration;

use umbel_coordinator::{NodeCaller, ObjectCaller, Puller};
use umbel_messages::{announce_with_objects, outgoing_with_objects};
use umbel_run_state::{NodeId, RunId};
use umbel_wire::{Fault, flower::Empty, umbel::runner::*};

use crate::{
    admission::SignedCaller,
    supervision::{WATCH_HOLD, one_line},
};

/// Common proxies wait 60 s.
const TAKE_HOLD: Duration = Duration::from_secs(50);
/// The server keeps a little for each lane.
const MOST_LANES: u32 = 4096;
const MOST_REMARKS: usize = 4;

fn remarks(sent: &[String]) -> Vec<String> {
    sent.iter().take(MOST_REMARKS).map(|text| one_line(text)).collect()
}

pub async fn take(caller: SignedCaller, request: TakeRequest) -> Result<TakeResponse, Fault> {
    let (coordinator, node) = (&caller.coordinator, caller.naming(request.node));
    let puller =
        Puller { lane: request.lane, lanes: request.lanes.max(1), process: request.process };
    if puller.lane >= puller.lanes || puller.lanes > MOST_LANES {
        return Err(Fault::malformed(format!("a lane must be one of at most {MOST_LANES}")));
    }
    let Some(envelope) = coordinator.pull(node, puller, TAKE_HOLD).await? else {
        return Ok(TakeResponse::default());
    };
    let held = coordinator.peek(|state, _| {
        let holder = state.nodes().holders_in(puller.lane_of(node.id(state).ok()?)).next()?;
        let hold = holder.holding.as_ref().filter(|hold| hold.message == envelope.tree.root())?;
        let run = umbel_messages::run(state.runs().get(hold.run)?, String::new());
        Some((holder.id, holder.partition(), run))
    })?;
    // The message was taken from the node while its offer was being committed.
    let Some((holder, partition, run)) = held else { return Ok(TakeResponse::default()) };
    let downloader =
        ObjectCaller::Node(NodeCaller { named: Some(holder), ..node }, RunId(run.run_id));
    Ok(TakeResponse {
        messages: Some(outgoing_with_objects(coordinator, downloader, vec![envelope]).await),
        runs: Vec::from_iter((!request.known_runs.contains(&run.run_id)).then_some(run)),
        partition,
    })
}

pub async fn confirm(caller: SignedCaller, request: ConfirmRequest) -> Result<Empty, Fault> {
    let (run, message) = (RunId(request.run_id), umbel_messages::object_id(&request.message_id)?);
    let remarks = remarks(&request.remarks);
    caller
        .coordinator
        .confirm_delivery(caller.naming(request.node), run, message, &remarks)
        .await?;
    Ok(Empty {})
}

pub async fn reply(caller: SignedCaller, request: ReplyRequest) -> Result<MissingObjects, Fault> {
    let Messages { envelopes, trees, objects } = request.messages.unwrap_or_default();
    let (coordinator, node) = (&caller.coordinator, caller.naming(request.node));
    let named = NodeId(request.node.unwrap_or_default().node_id);
    let reply = umbel_messages::reply(named, &envelopes, &trees)?;
    let uploader = ObjectCaller::Node(node, reply.run);
    announce_with_objects(coordinator, uploader, objects, coordinator.reply(node, reply)).await
}

pub async fn watch(caller: SignedCaller, request: WatchRequest) -> Result<WatchResponse, Fault> {
    let node = caller.naming(request.node);
    caller.coordinator.heartbeat(node).await?;
    let runs: Vec<_> = request.runs.into_iter().map(RunId).collect();
    let orders = caller.coordinator.orders(node, &runs, WATCH_HOLD).await?;
    Ok(WatchResponse {
        ended_runs: orders.ended_runs.iter().map(|run| run.0).collect(),
        overdue_message_ids: orders.overdue.iter().map(ToString::to_string).collect(),
    })
}

pub async fn list_spent(caller: SignedCaller, request: Lineages) -> Result<Lineages, Fault> {
    caller.coordinator.heartbeat(caller.by_key()).await?;
    let mut ids = Vec::new();
    for id in request.ids.into_iter().take(MOST_LINEAGES) {
        ids.extend(caller.coordinator.is_spent(RunId(id)).await?.then_some(id));
    }
    Ok(Lineages { ids })
}

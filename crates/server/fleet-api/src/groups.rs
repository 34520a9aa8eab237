//! What a group calls for its virtual nodes.

use std::sync::Arc;

use umbel_coordinator::{NodeCaller, ObjectCaller};
use umbel_messages::{ObjectPush, announce_with_objects, object_id, outgoing_with_objects};
use umbel_net::{Incoming, Reply, Routes, Rpc};
use umbel_run_state::{Lane, RunId, Time};
use umbel_wire::{
    Fault,
    flower::{GetFabRequest, GetFabResponse, PullObjectRequest},
    umbel::runner::*,
};

use crate::{
    Fleet, REPLY_BYTES, admission::SignedCaller, runner::remarks, supervision::WATCH_HOLD,
};

/// Room for the ids of a lane's messages, and for its remarks.
const LANE_BYTES: usize = 256 << 10;

pub fn routes(service: Routes<Fleet>) -> Routes<Fleet> {
    service
        .unary("Watch", watch)
        .unary(Rpc::limited("Take", LANE_BYTES), take)
        .unary(Rpc::limited("Reply", REPLY_BYTES), reply)
        .unary("GetFab", get_fab)
        .raw("PushObject", push_object)
        .replying("PullObject", pull_object)
}

async fn watch(
    api: Arc<Fleet>,
    caller: SignedCaller,
    request: GroupWatchRequest,
) -> Result<GroupWatchResponse, Fault> {
    let (coordinator, group) = (&api.coordinator, caller.by_key());
    coordinator.heartbeat(group).await?;
    let known: Vec<_> = request.known_runs.into_iter().map(RunId).collect();
    let orders = coordinator.group_orders((group, request.process), &known, WATCH_HOLD).await?;
    Ok(GroupWatchResponse {
        new_runs: orders
            .new_runs
            .iter()
            .map(|run| umbel_messages::run(run, String::new()))
            .collect(),
        ended_runs: orders.ended_runs.iter().map(|run| run.0).collect(),
        overdue_message_ids: orders.overdue.iter().map(ToString::to_string).collect(),
    })
}

async fn take(
    api: Arc<Fleet>,
    caller: SignedCaller,
    request: LaneRequest,
) -> Result<LaneResponse, Fault> {
    let (coordinator, group) = (&api.coordinator, caller.by_key());
    let group = NodeCaller { signed_at: Time(request.sent_micros), ..group };
    let lane = Lane { run: RunId(request.run_id), number: request.lane, of: request.lanes };
    let begun = request.begun_message_ids.iter().map(|id| object_id(id));
    let begun = begun.collect::<Result<_, _>>()?;
    let (remarks, most) = (remarks(&request.remarks), request.most_messages.min(MOST_AT_ONCE));
    let wish = (most as usize, WATCH_HOLD);
    let offered =
        coordinator.take_for_lane((group, request.process), (lane, &begun), &remarks, wish).await?;
    let (partitions, envelopes) = offered.into_iter().unzip();
    let downloader = ObjectCaller::Node(group, lane.run);
    let messages = Some(outgoing_with_objects(coordinator, downloader, envelopes).await);
    Ok(LaneResponse { messages, partitions })
}

async fn reply(
    api: Arc<Fleet>,
    caller: SignedCaller,
    Messages { envelopes, trees, objects }: Messages,
) -> Result<MissingObjects, Fault> {
    let (coordinator, group) = (&api.coordinator, caller.by_key());
    let replies = umbel_messages::replies(&envelopes, &trees)?;
    let run = replies.first().map(|(_, first)| first.run);
    let run = run.filter(|&run| replies.iter().all(|(_, reply)| reply.run == run));
    let run = run.ok_or_else(|| Fault::malformed("a call must have the replies of one run"))?;
    let announce = coordinator.reply_for_group(group, replies);
    announce_with_objects(coordinator, ObjectCaller::Node(group, run), objects, announce).await
}

async fn get_fab(
    api: Arc<Fleet>,
    caller: SignedCaller,
    request: GetFabRequest,
) -> Result<GetFabResponse, Fault> {
    let (coordinator, group, run) = (&api.coordinator, caller.by_key(), RunId(request.run_id));
    let hash = coordinator.find(|state, _| Ok(state.run_for_group(group.id(state)?, run)?.app.fab));
    Ok(GetFabResponse { fab: Some(umbel_messages::fab(coordinator, hash.await?).await?) })
}

async fn push_object(
    api: Arc<Fleet>,
    caller: SignedCaller,
    incoming: Incoming,
) -> Result<Reply, Fault> {
    let (coordinator, group) = (&api.coordinator, caller.by_key());
    let push = ObjectPush::begin(incoming).await?;
    let uploader = ObjectCaller::Node(group, RunId(push.request.run_id));
    // On a slow link, heartbeats queue behind the upload.
    push.finish(coordinator, uploader, || coordinator.touch(group.key)).await
}

async fn pull_object(
    api: Arc<Fleet>,
    caller: SignedCaller,
    request: PullObjectRequest,
) -> Result<Reply, Fault> {
    let downloader = ObjectCaller::Node(caller.by_key(), RunId(request.run_id));
    umbel_messages::pull_object(&api.coordinator, downloader, &request.object_id).await
}

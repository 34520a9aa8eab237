//! Nodes fetch messages and deliver replies.

use std::time::Duration;

use umbel_coordinator::{ObjectCaller, Puller};
use umbel_messages::ObjectPush;
use umbel_net::{Incoming, Protocol, Reply};
use umbel_run_state::{NodeId, RunId};
use umbel_wire::{Fault, FaultKind, flower::*};

use crate::admission::SignedCaller;

/// A node sleeps 3 s after an empty answer, so its pull is held for as long as is safe.
fn hold(protocol: Protocol) -> Duration {
    match protocol {
        // The client gives up after 30 s.
        Protocol::Http => Duration::from_secs(25),
        // The client waits for good; common proxies wait 60 s.
        Protocol::Grpc => Duration::from_secs(50),
    }
}

pub async fn pull(
    caller: SignedCaller,
    request: PullMessagesRequest,
) -> Result<PullMessagesResponse, Fault> {
    let (node, hold) = (caller.naming(request.node), hold(caller.protocol));
    let envelope = caller.coordinator.pull(node, Puller::SUPERNODE, hold).await?;
    let (messages_list, message_object_trees) = umbel_messages::outgoing(envelope);
    Ok(PullMessagesResponse { messages_list, message_object_trees })
}

pub async fn push(
    caller: SignedCaller,
    request: PushMessagesRequest,
) -> Result<PushMessagesResponse, Fault> {
    let named = NodeId(request.node.unwrap_or_default().node_id);
    let reply =
        umbel_messages::reply(named, &request.messages_list, &request.message_object_trees)?;
    let missing = caller.coordinator.reply(caller.naming(request.node), reply);
    Ok(PushMessagesResponse {
        objects_to_push: missing.await?.iter().map(ToString::to_string).collect(),
    })
}

pub async fn get_run(
    caller: SignedCaller,
    request: GetRunRequest,
) -> Result<GetRunResponse, Fault> {
    let (node, run) = (caller.naming(request.node), RunId(request.run_id));
    let run = caller.coordinator.find(|state, _| {
        Ok(umbel_messages::run(state.run_for_node(node.id(state)?, run)?, String::new()))
    });
    Ok(GetRunResponse { run: Some(run.await?) })
}

pub async fn get_fab(
    caller: SignedCaller,
    request: GetFabRequest,
) -> Result<GetFabResponse, Fault> {
    let (node, run) = (caller.naming(request.node), RunId(request.run_id));
    let hash = caller
        .coordinator
        .find(|state, _| Ok(state.run_for_node(node.answerer(state)?, run)?.app.fab));
    let hash = hash.await?;
    if request.hash_str.parse() != Ok(hash) {
        return Err(Fault::new(FaultKind::Forbidden, format!("that is not the FAB of run {run}")));
    }
    Ok(GetFabResponse { fab: Some(umbel_messages::fab(&caller.coordinator, hash).await?) })
}

pub async fn push_object(caller: SignedCaller, incoming: Incoming) -> Result<Reply, Fault> {
    let push = ObjectPush::begin(incoming).await?;
    let node = caller.naming(push.request.node);
    let uploader = ObjectCaller::Node(node, RunId(push.request.run_id));
    // On a slow link, heartbeats queue behind the upload.
    push.finish(&caller.coordinator, uploader, || caller.coordinator.touch(node.key)).await
}

pub async fn pull_object(caller: SignedCaller, request: PullObjectRequest) -> Result<Reply, Fault> {
    let downloader = ObjectCaller::Node(caller.naming(request.node), RunId(request.run_id));
    umbel_messages::pull_object(&caller.coordinator, downloader, &request.object_id).await
}

pub async fn confirm(
    caller: SignedCaller,
    request: ConfirmMessageReceivedRequest,
) -> Result<Empty, Fault> {
    let (run, message) =
        (RunId(request.run_id), umbel_messages::object_id(&request.message_object_id)?);
    caller.coordinator.confirm_delivery(caller.naming(request.node), run, message, &[]).await?;
    Ok(Empty {})
}

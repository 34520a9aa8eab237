//! Where the messages of a run on real nodes go: through the server.

use super::Answer;
use crate::{frames::Batch, payload::Payload};
use std::{
    os::fd::AsFd,
    sync::LazyLock,
    time::{Duration, Instant},
};
use umbel_host::{breakpoints, channel::Channel};

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use indexmap::IndexSet;
use parking_lot::Mutex;
use umbel_wire::{
    flower::{self, Empty, GetNodesResponse},
    umbel::runner::{AwaitRequest, CollectRequest, Messages, MissingObjects},
};

use crate::{
    link::{Link, Rpc, is_refusal},
    transfer::{self, Announced, Transfer, TransferError},
};

const NODES: Rpc<Empty, GetNodesResponse> = Rpc::new("/flwr.proto.Runtime/GetNodes");
const SEND: Rpc<Messages, MissingObjects> = Rpc::large("/umbel.v1.runner.AppRunner/Send");
const AWAIT: Rpc<AwaitRequest, Messages> = Rpc::new("/umbel.v1.runner.AppRunner/Await");
const COLLECT: Rpc<CollectRequest, Empty> = Rpc::new("/umbel.v1.runner.AppRunner/Collect");

const RETRY_PAUSE: Duration = Duration::from_millis(250);
const BREAKPOINT_LOOK: Duration = Duration::from_millis(100);
/// Each reply takes its size in memory until the app has read it.
const REPLIES_AT_ONCE: usize = 4;
const MOST_SPARE_BYTES: u64 = 128 << 20;

/// The payloads of earlier replies, for later ones to take once the app has let go of them. A shim
/// serves one run.
static SPARE: Mutex<Vec<Payload>> = Mutex::new(Vec::new());

/// When the shim started, moved on by the time that its run has stood at breakpoints.
static ORIGIN: LazyLock<Mutex<Instant>> = LazyLock::new(|| Instant::now().into());

fn running_time() -> Duration {
    ORIGIN.lock().elapsed()
}

/// Keeps the ServerApp's timeouts from running while a ClientApp stands at a breakpoint.
pub(super) async fn watch_breakpoints(run: u64) {
    LazyLock::force(&ORIGIN);
    loop {
        let before = Instant::now();
        tokio::time::sleep(BREAKPOINT_LOOK).await;
        if breakpoints::is_at_prompt(run) {
            *ORIGIN.lock() += before.elapsed();
        }
    }
}

pub(super) async fn node_facts(link: &Link) -> Result<Answer, TransferError> {
    let nodes = link.call(&NODES, Empty {}).await?.nodes.into_iter();
    Ok(Answer::NodeFacts(nodes.map(Into::into).collect()))
}

pub(super) async fn nodes(link: &Link) -> Result<Answer, TransferError> {
    let nodes = link.call(&NODES, Empty {}).await?.nodes.into_iter();
    Ok(Answer::Nodes(nodes.map(|node| (node.node_id, node.name)).collect()))
}

pub(super) async fn send(
    transfer: Transfer<'_>,
    batch: Batch,
    payload: Payload,
) -> Result<Answer, TransferError> {
    let bytes = batch.bytes();
    let (messages, packed) = transfer::pack(batch, payload).await?;
    let missing = transfer.link.call(&SEND, messages).await?;
    transfer.upload(&packed, missing.ids).await?;
    Ok(Answer::Sent(packed.message_ids(), packed.arrays_ids(), bytes))
}

/// Hands over each reply that reaches the server within `limit`, even if its download ends later.
pub(super) async fn collect(
    transfer: Transfer<'_>,
    ids: Vec<String>,
    limit: Option<Duration>,
    app: &Channel,
) -> Result<(), TransferError> {
    let deadline = limit.and_then(|limit| running_time().checked_add(limit));
    let waiting: IndexSet<_> = ids.into_iter().collect();
    let groups = stream::try_unfold(waiting, |mut waiting| async move {
        if waiting.is_empty() {
            return Ok::<_, TransferError>(None);
        }
        let (replies, is_last) = next_replies(transfer.link, &waiting, deadline).await?;
        replies
            .iter()
            .for_each(|reply| _ = waiting.swap_remove(&reply.metadata.reply_to_message_id));
        Ok(Some((replies, if is_last { IndexSet::new() } else { waiting })))
    });
    // The waiting goes on beside the downloads, or a large reply would hide one that came in time.
    groups.try_for_each_concurrent(None, |replies| deliver(transfer, replies, app)).await
}

/// Also tells whether the deadline has passed. A server that is away at the deadline is asked once
/// it is back, because it may have replies that came in time.
async fn next_replies(
    link: &Link,
    waiting: &IndexSet<String>,
    deadline: Option<Duration>,
) -> Result<(Vec<Announced>, bool), TransferError> {
    loop {
        let left = deadline.map(|deadline| deadline.saturating_sub(running_time()));
        let hold_micros =
            left.and_then(|left| left.as_micros().try_into().ok()).unwrap_or(u64::MAX);
        let request = AwaitRequest { message_ids: waiting.iter().cloned().collect(), hold_micros };
        match link.call_once(&AWAIT, request).await {
            Ok(messages) => {
                // The server answers at the first reply, and another may have come in time since.
                let is_last = left.is_some_and(|left| left.is_zero());
                return Ok((Announced::all(messages)?, is_last));
            }
            Err(status) if is_refusal(&status) => return Err(status.into()),
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

/// A reply counts as collected only once the app has it.
async fn deliver(
    transfer: Transfer<'_>,
    replies: Vec<Announced>,
    app: &Channel,
) -> Result<(), TransferError> {
    let deliver = |reply| async move {
        let (id, batch, payload) = download(transfer, reply).await?;
        let handed = app.send(&Answer::Replies(vec![batch.with_bytes()]), &[payload.as_fd()]).await;
        Ok::<_, TransferError>(handed.context("the app stopped waiting").map(|()| id)?)
    };
    let delivered = stream::iter(replies).map(deliver).buffer_unordered(REPLIES_AT_ONCE);
    let reply_ids: Vec<_> = delivered.try_collect().await?;
    if !reply_ids.is_empty() {
        transfer.link.call(&COLLECT, CollectRequest { reply_ids }).await?;
    }
    Ok(())
}

/// Also returns the id of what was downloaded. A server that finds its copy of a reply damaged puts
/// an error reply in its place.
async fn download(
    transfer: Transfer<'_>,
    reply: Announced,
) -> Result<(String, Batch, Payload), TransferError> {
    let flower::Metadata { message_id, reply_to_message_id, src_node_id, .. } = &reply.metadata;
    let error = match download_into_spare(transfer, &reply).await {
        Ok((batch, payload)) => return Ok((message_id.clone(), reply.annotate(batch), payload)),
        Err(TransferError::Unusable(error)) => error,
        Err(refused) => return Err(refused),
    };
    let asked = IndexSet::from([reply_to_message_id.clone()]);
    let (again, _) = next_replies(transfer.link, &asked, Some(running_time())).await?;
    let Some(other) = again.iter().find(|other| other.metadata.message_id != *message_id) else {
        return Err(error.context(format!("the reply of node {src_node_id} is unusable")).into());
    };
    let (batch, payload) = download_into_spare(transfer, other).await?;
    Ok((other.metadata.message_id.clone(), batch, payload))
}

async fn download_into_spare(
    transfer: Transfer<'_>,
    reply: &Announced,
) -> Result<(Batch, Payload), TransferError> {
    if !reply.is_large() {
        return transfer.download(reply, None).await;
    }
    let spare = SPARE.lock().extract_if(.., |spare| !spare.is_lent()).next();
    let (batch, payload) = transfer.download(reply, spare).await?;
    let (lent, mut spare) = (payload.lend().map_err(anyhow::Error::from)?, SPARE.lock());
    let bytes: u64 = spare.iter().chain([&payload]).map(Payload::len).sum();
    if spare.len() < REPLIES_AT_ONCE && bytes <= MOST_SPARE_BYTES {
        spare.push(payload);
    }
    Ok((batch, lent))
}

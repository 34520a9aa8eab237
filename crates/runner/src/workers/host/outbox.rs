//! Sends a host's events to the pool.
//!
//! While workers have more to do, short replies go out several at a time. Waking the pool and the
//! ServerApp for each would take the cores and their caches from the workers.

use std::{
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use tokio::{sync::mpsc, task::yield_now, time::timeout_at};
use umbel_host::channel::Channel;

use super::{Event, Reply};
use crate::{checksums, frames::MOST_REPLIES, payload::Payload, transfer};

const MOST_DELAY: Duration = Duration::from_millis(20);
/// A worker fills a file again only once the ServerApp has read it.
const MOST_KEPT_BYTES: u64 = 8 << 20;

pub(super) enum Outgoing {
    Event(Event),
    Reply(Reply, Payload, Instant),
    /// No message waits for a worker, so the ServerApp may be waiting for what has been kept back.
    Flush,
}

/// Returns once the sender has gone, and all is sent.
pub(super) async fn send_all(pool: &Channel, mut outgoing: mpsc::UnboundedReceiver<Outgoing>) {
    let mut kept: Vec<(Reply, Payload, Instant)> = Vec::new();
    loop {
        let next = match kept.first() {
            Some((.., since)) => timeout_at((*since + MOST_DELAY).into(), outgoing.recv()).await,
            None => Ok(outgoing.recv().await),
        };
        match next.unwrap_or(Some(Outgoing::Flush)) {
            Some(Outgoing::Event(event)) => _ = pool.send(&event, &[]).await,
            Some(Outgoing::Reply(reply, payload, since)) => {
                // The worker that has just replied gets its next message first.
                yield_now().await;
                match with_ids(reply, payload).await {
                    Ok((reply, payload)) => kept.push((reply, payload, since)),
                    Err(error) => {
                        let failure = Event::Failed(format!("a reply cannot be read: {error:#}"));
                        let _ = pool.send(&failure, &[]).await;
                    }
                }
                let bytes: u64 = kept.iter().map(|(_, payload, _)| payload.len()).sum();
                if kept.len() == MOST_REPLIES || bytes > MOST_KEPT_BYTES {
                    flush(pool, &mut kept).await;
                }
            }
            Some(Outgoing::Flush) => flush(pool, &mut kept).await,
            None => return flush(pool, &mut kept).await,
        }
    }
}

async fn flush(pool: &Channel, kept: &mut Vec<(Reply, Payload, Instant)>) {
    let delayed = |(reply, payload, since): (_, _, Instant)| {
        (Reply { delay: since.elapsed(), ..reply }, payload)
    };
    let (replies, payloads): (Vec<_>, Vec<Payload>) = kept.drain(..).map(delayed).unzip();
    if !replies.is_empty() {
        let files = Vec::from_iter(payloads.iter().map(AsFd::as_fd));
        let _ = pool.send(&Event::Replies(replies), &files).await;
    }
}

/// Gives a reply the ids by which checkpoints compare it.
async fn with_ids(reply: Reply, payload: Payload) -> anyhow::Result<(Reply, Payload)> {
    let (mut batch, mut payload) = checksums::identify(reply.batch, payload).await?;
    if batch.messages.iter().flat_map(|it| &it.note).any(|note| note.wants_object_ids) {
        let (_, packed) = transfer::pack(batch.clone(), payload).await?;
        batch.messages[0].arrays_id = packed.arrays_ids().concat();
        payload = Arc::into_inner(packed).context("its payload is in use")?.payload;
    }
    Ok((Reply { batch, ..reply }, payload))
}

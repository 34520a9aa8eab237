//! Passes on an upload, over a line that may be much slower than the SuperNode's way to the relay.
//!
//! A SuperNode that speaks HTTP gives up 30 s after it has written its request. The buffers of
//! loopback take megabytes at once, so that time would run while the bytes have yet to travel.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Request, Version, header::CONTENT_LENGTH};
use tokio::time::{Instant, sleep};
use umbel_net::{Connection, Protocol};

use super::{
    activity::FleetCall,
    body::SharedBody,
    forward::{CallOutcome, ServerAnswer, forward},
};
use crate::upstream::Upstream;

/// Several times Flower's chunk of an array. A SuperNode also gives up on a write that takes 30 s,
/// and no interim answer helps with that.
const READ_AHEAD_BYTES: usize = 32 << 20;
const INTERIM_GAP: Duration = Duration::from_secs(10);
/// Even a small upload may queue behind a large one.
const LEAST_PATIENCE: Duration = Duration::from_mins(3);
const SLOWEST_BYTES_PER_SECOND: u64 = 4000;

pub(crate) async fn forward_upload(
    upstream: &Upstream,
    connection: Arc<Connection>,
    request: Request<SharedBody>,
) -> anyhow::Result<ServerAnswer> {
    let (body, protocol) = (request.body().clone(), Protocol::of(request.headers()));
    let has_timeout = request.version() == Version::HTTP_11;
    if has_timeout {
        body.read_ahead(READ_AHEAD_BYTES).await.map_err(anyhow::Error::from_boxed)?;
    }
    let size = request.headers().get(CONTENT_LENGTH).and_then(|n| n.to_str().ok()?.parse().ok());
    let start = upstream.link.call_start();
    let answer = tokio::select! {
        answer = forward(upstream, request, FleetCall::Upload) => answer,
        never = keep_waiting(&connection, size.unwrap_or(0)), if has_timeout => match never {},
    };
    if !answer.as_ref().is_ok_and(|answer| answer.outcome(protocol) != CallOutcome::Broken) {
        upstream.link.note_break(start, body.sent_bytes());
    }
    answer
}

/// In the end the SuperNode is left to time out and try again, since a proxy may have lost the call.
async fn keep_waiting(connection: &Connection, size: u64) -> Infallible {
    let patience = LEAST_PATIENCE + Duration::from_secs(size / SLOWEST_BYTES_PER_SECOND);
    let began = Instant::now();
    while began.elapsed() < patience {
        sleep(INTERIM_GAP).await;
        connection.ask_for_patience();
    }
    std::future::pending().await
}

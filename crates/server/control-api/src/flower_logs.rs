//! A run's log for `flwr log`.
//!
//! `flwr log --show` prints only the first message of the stream, so that message holds the whole
//! backlog. It is encoded as it is sent, and is never in memory at once.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint},
};
use umbel_coordinator::{Backlog, LogExtent};
use umbel_net::Reply;
use umbel_run_state::{RunId, Time};
use umbel_wire::{
    Fault,
    flower::{StreamLogsRequest, StreamLogsResponse},
};

use crate::{access::Caller, flower_views::reword};

/// The number of the field `log_output`.
const LOG_OUTPUT: u32 = 1;

fn response(log_output: String, at: Time) -> StreamLogsResponse {
    StreamLogsResponse { log_output, latest_timestamp: at.seconds() }
}

pub async fn stream(caller: Caller, request: StreamLogsRequest) -> Result<Reply, Fault> {
    let (run, after) = (RunId(request.run_id), Time::from_seconds(request.after_timestamp));
    let Backlog { bytes, until, text } =
        caller.coordinator.log_backlog(run, after).await.map_err(reword(caller.protocol))?;
    let later = caller
        .coordinator
        .log(run, until, LogExtent::UntilEnd)
        .await
        .map_err(reword(caller.protocol))?;
    let later = later.map_ok(|chunk| response(chunk.text, chunk.at));
    if bytes == 0 {
        return Ok(Reply::stream(later));
    }

    // Protobuf allows fields in any order, so the text comes last.
    let mut head = response(String::new(), until).encode_to_vec();
    encode_key(LOG_OUTPUT, WireType::LengthDelimited, &mut head);
    encode_varint(bytes as u64, &mut head);
    let len = (head.len() + bytes) as u32;
    let pieces = stream::iter([Ok(Bytes::from(head))]).chain(text.map_ok(Bytes::from));
    Ok(Reply::pieces_then_stream(len, pieces, later))
}

//! The two calls that proxies cut short: one that is held, and one that is large.

use std::time::{Duration, Instant};

use http::HeaderMap;
use prost::Message;
use umbel_server::probe::MAX_DISCARD_BYTES;
use umbel_wire::umbel::{DiscardRequest, DiscardResponse, HoldRequest, HoldResponse};

use crate::doctor::{
    Finding, Step, Verdict,
    exchange::{CallPaths, Transport},
};

const HOLD: CallPaths = CallPaths { grpc: "/umbel.v1.Probe/Hold", http: "/v1/probe/hold" };
const DISCARD: CallPaths = CallPaths { grpc: "/umbel.v1.Probe/Discard", http: "/v1/probe/discard" };
/// The largest FAB, and its run config.
const UPLOAD_BYTES: usize = (10 << 20) + (64 << 10);
const _: () = assert!(UPLOAD_BYTES < MAX_DISCARD_BYTES);

pub(crate) async fn check_hold(line: Transport<'_>, time: Duration) -> Finding {
    let request = HoldRequest { milliseconds: time.as_millis().try_into().unwrap_or(u32::MAX) };
    let (began, name) = (Instant::now(), line.name());
    match line.call(HOLD, HeaderMap::new(), &request, time + line.target.timeouts.answer).await {
        Ok(HoldResponse {}) => Step::Hold.ok(format!("a call is held for {time:?} over {name}")),
        Err(miss) => Step::Hold.problem(
            Verdict::HeldCallCut,
            format!(
                "a call to be held for {time:?} over {name} was cut: after {:.1?} it {miss}",
                began.elapsed()
            ),
            "Raise the proxy's read and idle timeouts to a minute or more (nginx: \
             proxy_read_timeout and grpc_read_timeout; Envoy: the route's timeout).",
        ),
    }
}

pub(crate) async fn check_upload(line: Transport<'_>) -> Finding {
    let request = DiscardRequest { filler: vec![0; UPLOAD_BYTES].into() };
    let call = format!("a call of {} MiB over {}", UPLOAD_BYTES >> 20, line.name());
    let limit = line.target.timeouts.upload;
    let outcome = match line.call(DISCARD, HeaderMap::new(), &request, limit).await {
        Ok(DiscardResponse { received_bytes })
            if received_bytes == request.encoded_len() as u64 =>
        {
            return Step::Upload.ok(format!("{call} arrives"));
        }
        Ok(DiscardResponse { received_bytes }) => format!("arrived as {received_bytes} bytes"),
        Err(miss) => miss.to_string(),
    };
    Step::Upload.problem(
        Verdict::BodyLimited,
        format!("small calls pass, but {call} {outcome}"),
        "Apps and models need large bodies. Lift the proxy's limit (nginx: client_max_body_size \
         0). If the call only stalled, check the link's speed and MTU.",
    )
}

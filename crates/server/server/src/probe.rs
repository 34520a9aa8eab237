//! The service that `umbel doctor` calls. Anyone may call it, so every call is bounded and none keeps anything.

use std::{sync::Arc, time::Duration};

use chrono::Utc;
use tokio::{sync::Semaphore, time::timeout};
use umbel_net::{Api, Call, Incoming, Public, Reply, Router, Routes};
use umbel_wire::{
    Audience, Fault, FaultKind,
    flower::{
        object::Digest,
        signature::{SignatureError, Signed},
        time::iso,
    },
    umbel::*,
};

pub const MAX_HOLD: Duration = Duration::from_secs(60);
const MAX_HELD_CALLS: usize = 256;
/// Room for the largest FAB.
pub const MAX_DISCARD_BYTES: usize = 11 << 20;
const MAX_DISCARD_TIME: Duration = Duration::from_secs(300);
const SERVICE: &str = "umbel.v1.Probe";
const HTTP_PREFIX: &str = "/v1/probe";

/// What the service asks the rest of the server.
pub trait Probed: Send + Sync + 'static {
    /// The service fills in the time.
    fn describe(&self) -> Description;
    fn admits(&self, key: Digest) -> Result<bool, Fault>;
}

struct Open {
    server: Arc<dyn Probed>,
    holds: Semaphore,
}

struct KeyHolders(Arc<dyn Probed>);

struct KeyHolder {
    server: Arc<dyn Probed>,
    key: Digest,
}

impl Api for KeyHolders {
    type Caller = KeyHolder;
    const AUDIENCE: Audience = Audience::Node;

    fn admit(self: &Arc<Self>, call: &Call) -> Result<KeyHolder, Fault> {
        let refuse = |error: SignatureError| Fault::new(FaultKind::Unauthenticated, error);
        let signed = Signed::from_headers(&call.headers).map_err(refuse)?;
        let skew = (signed.time().map_err(refuse)? - Utc::now()).num_seconds();
        if skew.unsigned_abs() > self.0.describe().max_clock_skew_seconds {
            let text = format!("the signed timestamp is {skew:+} s from the server's clock");
            return Err(Fault::new(FaultKind::Unauthenticated, text));
        }
        let key = signed.proven_key().map_err(refuse)?;
        Ok(KeyHolder { server: self.0.clone(), key: key.fingerprint() })
    }
}

pub fn router(server: impl Probed) -> Router {
    let server: Arc<dyn Probed> = Arc::new(server);
    let open = Open { server: server.clone(), holds: Semaphore::new(MAX_HELD_CALLS) };
    let open = Routes::new(Arc::new(Public(Arc::new(open))), SERVICE)
        .over_http(HTTP_PREFIX)
        .unary("Describe", describe)
        .unary("Hold", hold)
        .raw("Discard", discard);
    let signed = Routes::new(Arc::new(KeyHolders(server)), SERVICE)
        .over_http(HTTP_PREFIX)
        .unary("CheckKey", check_key);
    Router::default().with(open).with(signed)
}

async fn describe(open: Arc<Open>, _: DescribeRequest) -> Result<Description, Fault> {
    Ok(Description { time: iso(Utc::now()), ..open.server.describe() })
}

async fn hold(open: Arc<Open>, request: HoldRequest) -> Result<HoldResponse, Fault> {
    let time = Duration::from_millis(request.milliseconds.into());
    if time > MAX_HOLD {
        return Err(Fault::malformed(format!("a call is held for at most {MAX_HOLD:?}")));
    }
    let _place = (open.holds.try_acquire())
        .map_err(|_| Fault::unavailable("too many probes are being held"))?;
    tokio::time::sleep(time).await;
    Ok(HoldResponse {})
}

async fn discard(_: Arc<Open>, mut incoming: Incoming) -> Result<Reply, Fault> {
    let count = async {
        let mut received = 0;
        while let Some(piece) = incoming.piece(usize::MAX).await? {
            received += piece.len();
            if received > MAX_DISCARD_BYTES {
                let text = format!("a probe is at most {MAX_DISCARD_BYTES} bytes");
                return Err(Fault::new(FaultKind::TooLarge, text));
            }
        }
        incoming.rest(0).await?;
        Ok(Reply::message(&DiscardResponse { received_bytes: received as u64 }))
    };
    let counted = timeout(MAX_DISCARD_TIME, count).await;
    counted.map_err(|_| Fault::unavailable("the probe took too long to arrive"))?
}

async fn check_key(holder: KeyHolder, _: CheckKeyRequest) -> Result<CheckKeyResponse, Fault> {
    Ok(CheckKeyResponse { admitted: holder.server.admits(holder.key)? })
}

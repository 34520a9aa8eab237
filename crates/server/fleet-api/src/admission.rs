//! Checks a call's signature, and follows each node's connections.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use umbel_coordinator::{Clock, Coordinator, NodeCaller, fault};
use umbel_net::{Api, Call, Protocol, delay};
use umbel_run_state::{KeyId, NodeId, Refusal, Span, State, Time};
use umbel_wire::{
    Audience, Fault, FaultKind, flower,
    flower::signature::{PublicKey, SignatureError, Signed},
};

use crate::Fleet;

/// A connection that closes sooner than this after a call was closed because the call was over.
const LINGER: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignatureChecks {
    /// Enough where anyone who reaches the server may run code on it anyway.
    PerConnection,
    /// Needed where a proxy may carry several callers on one connection.
    EveryCall,
}

/// A connection on which a key has been proved. Dropped when that closes.
struct Line {
    coordinator: Coordinator,
    key_header: HeaderValue,
    key: PublicKey,
    /// It carries several nodes, so its closing says nothing about any of them.
    is_shared: AtomicBool,
    last_used: Mutex<Instant>,
}

impl Line {
    fn key_id(&self) -> KeyId {
        KeyId(self.key.fingerprint())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let telling = !*self.is_shared.get_mut() && self.last_used.get_mut().elapsed() > LINGER;
        self.coordinator.connection_closed(self.key_id(), telling);
    }
}

pub struct Caller {
    line: Arc<Line>,
    skew: f64,
    signed_at: Time,
    pub host: IpAddr,
    pub protocol: Protocol,
}

impl Drop for Caller {
    fn drop(&mut self) {
        *self.line.last_used.lock() = Instant::now();
    }
}

impl Caller {
    /// Whichever node the key belongs to.
    pub fn by_key(&self) -> NodeCaller {
        NodeCaller {
            key: self.line.key_id(),
            named: None,
            skew: self.skew,
            signed_at: self.signed_at,
        }
    }

    /// The node that the request names, if the key is its own.
    pub fn naming(&self, node: Option<flower::Node>) -> NodeCaller {
        NodeCaller { named: Some(NodeId(node.unwrap_or_default().node_id)), ..self.by_key() }
    }
}

fn refuse(error: SignatureError) -> Fault {
    Fault::new(FaultKind::Unauthenticated, error)
}

impl Fleet {
    pub fn admits(&self, state: &State, key: KeyId) -> bool {
        self.listed_keys
            .as_ref()
            .is_none_or(|listed| listed.contains(&key) || state.is_enrolled(key))
    }
}

/// The calls of a node that may be new: any key that signs will do, and the handler decides.
pub struct Newcomers(pub Fleet);

impl Api for Newcomers {
    type Caller = Caller;
    const AUDIENCE: Audience = Audience::Node;

    fn admit(&self, call: &Call) -> Result<Caller, Fault> {
        self.0.identify(call)
    }
}

impl Api for Fleet {
    type Caller = Caller;
    const AUDIENCE: Audience = Audience::Node;

    fn admit(&self, call: &Call) -> Result<Caller, Fault> {
        let caller = self.identify(call)?;
        let key = caller.line.key_id();
        if self.listed_keys.is_some() {
            let admitted =
                self.coordinator.peek(|state, _| self.admits(state, key).then_some(()))?;
            admitted.ok_or_else(|| fault(Refusal::NotAdmitted))?;
        }
        self.coordinator.touch(key);
        Ok(caller)
    }
}

/// The calls with which an admitted node joins. Their headers may name its release.
pub struct Joining(pub Fleet);

impl Api for Joining {
    type Caller = (Caller, HeaderMap);
    const AUDIENCE: Audience = Audience::Node;

    fn admit(&self, call: &Call) -> Result<Self::Caller, Fault> {
        Ok((self.0.admit(call)?, call.headers.clone()))
    }
}

impl Fleet {
    fn identify(&self, call: &Call) -> Result<Caller, Fault> {
        let signed = Signed::from_headers(&call.headers).map_err(refuse)?;
        let signed_at = Time(signed.time().map_err(refuse)?.timestamp_micros());
        let skew = signed_at.seconds() - Clock::wall().seconds();
        if skew.abs() > self.max_clock_skew.as_secs_f64() {
            let limit = Span(self.max_clock_skew);
            let text = format!(
                "the signed timestamp is {skew:+.0} s from the server's clock, and --max-clock-skew is {limit}"
            );
            return Err(Fault::new(FaultKind::Unauthenticated, text));
        }

        let known = call.connection.memo.lock().get::<Arc<Line>>().cloned();
        let line = match known {
            Some(line) if line.key_header == signed.key => {
                if self.signature_checks == SignatureChecks::EveryCall
                    || line.is_shared.load(Ordering::Relaxed)
                {
                    signed.verify(&line.key).map_err(refuse)?;
                }
                line
            }
            other => {
                let key = signed.public_key().map_err(refuse)?;
                signed.verify(&key).map_err(refuse)?;
                other.iter().for_each(|line| line.is_shared.store(true, Ordering::Relaxed));
                let line = Arc::new(Line {
                    coordinator: self.coordinator.clone(),
                    // A copy, since the header is a slice of the connection's whole read buffer.
                    key_header: HeaderValue::from_bytes(signed.key.as_bytes())
                        .map_err(Fault::malformed)?,
                    key,
                    is_shared: other.is_some().into(),
                    last_used: Mutex::new(Instant::now()),
                });
                self.coordinator.connection_opened(line.key_id());
                call.connection.memo.lock().insert(line.clone());
                line
            }
        };

        Ok(Caller {
            line,
            // The time that the call waited for a takeover is no fault of the node's clock.
            skew: skew + delay(&call.headers).as_secs_f64(),
            signed_at,
            host: call.connection.peer.ip(),
            protocol: call.protocol,
        })
    }
}

//! Checks a call's signature, and follows each node's connections.

use std::{
    collections::HashSet,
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
use umbel_run_state::{HumanDuration, KeyId, NodeId, Parting, Refusal, State, Time};
use umbel_wire::{
    Audience, Fault, FaultKind, flower,
    flower::signature::{PublicKey, SignatureError, Signed},
};

/// A connection that closes sooner than this after a call was closed because the call was over.
const LINGER: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignatureChecks {
    /// Enough where anyone who reaches the server may run code on it anyway.
    PerConnection,
    /// Needed where a proxy may carry several callers on one connection.
    EveryCall,
}

pub struct Fleet {
    pub coordinator: Coordinator,
    pub signature_checks: SignatureChecks,
    /// Beyond this, a signed timestamp is refused.
    pub max_clock_skew: Duration,
    /// With node authentication: the keys that get in besides those enrolled.
    pub listed_keys: Option<Arc<HashSet<KeyId>>>,
    /// For a server that admits only the nodes that it starts. An app that seeds or sorts by node id
    /// then computes the same in every job. Elsewhere, a newcomer would inherit a removed node's id.
    pub ids_follow_names: bool,
}

/// A connection on which a key has been proved. Dropped when that closes.
struct KeyedConnection {
    coordinator: Coordinator,
    key_header: HeaderValue,
    key: PublicKey,
    /// It carries several nodes, so its closing says nothing about any of them.
    is_shared: AtomicBool,
    last_used: Mutex<Instant>,
}

impl KeyedConnection {
    fn key_id(&self) -> KeyId {
        KeyId(self.key.fingerprint())
    }
}

impl Drop for KeyedConnection {
    fn drop(&mut self) {
        let is_sign_of_loss =
            !*self.is_shared.get_mut() && self.last_used.get_mut().elapsed() > LINGER;
        let how = if is_sign_of_loss { Parting::HungUp } else { Parting::Routine };
        self.coordinator.connection_closed(self.key_id(), how);
    }
}

/// A node whose signature has been checked, and the API that it calls.
#[derive(derive_more::Deref)]
pub struct SignedCaller {
    #[deref]
    fleet: Arc<Fleet>,
    keyed: Arc<KeyedConnection>,
    skew: f64,
    signed_at: Time,
    pub host: IpAddr,
    pub protocol: Protocol,
}

impl Drop for SignedCaller {
    fn drop(&mut self) {
        *self.keyed.last_used.lock() = Instant::now();
    }
}

impl SignedCaller {
    /// Whichever node the key belongs to.
    pub fn by_key(&self) -> NodeCaller {
        NodeCaller {
            key: self.keyed.key_id(),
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
        self.lists(key) || state.nodes().is_enrolled(key)
    }

    /// Whether the key gets in without being enrolled.
    pub(crate) fn lists(&self, key: KeyId) -> bool {
        self.listed_keys.as_ref().is_none_or(|listed| listed.contains(&key))
    }
}

/// The calls of a node that may be new: any key that signs will do, and the handler decides.
pub struct Newcomers(pub Arc<Fleet>);

impl Api for Newcomers {
    type Caller = SignedCaller;
    const AUDIENCE: Audience = Audience::Node;

    fn admit(self: &Arc<Self>, call: &Call) -> Result<SignedCaller, Fault> {
        self.0.identify(call)
    }
}

impl Api for Fleet {
    type Caller = SignedCaller;
    const AUDIENCE: Audience = Audience::Node;

    fn admit(self: &Arc<Self>, call: &Call) -> Result<SignedCaller, Fault> {
        let caller = self.identify(call)?;
        let key = caller.keyed.key_id();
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
pub struct Joining(pub Arc<Fleet>);

pub struct Joiner {
    pub caller: SignedCaller,
    pub headers: HeaderMap,
}

impl Api for Joining {
    type Caller = Joiner;
    const AUDIENCE: Audience = Audience::Node;

    fn admit(self: &Arc<Self>, call: &Call) -> Result<Joiner, Fault> {
        Ok(Joiner { caller: self.0.admit(call)?, headers: call.headers.clone() })
    }
}

impl Fleet {
    fn identify(self: &Arc<Self>, call: &Call) -> Result<SignedCaller, Fault> {
        let signed = Signed::from_headers(&call.headers).map_err(refuse)?;
        let signed_at = Time(signed.time().map_err(refuse)?.timestamp_micros());
        let skew = signed_at.seconds() - Clock::wall().seconds();
        if skew.abs() > self.max_clock_skew.as_secs_f64() {
            let limit = HumanDuration(self.max_clock_skew);
            let text = format!(
                "the signed timestamp is {skew:+.0} s from the server's clock, and --max-clock-skew is {limit}"
            );
            return Err(Fault::new(FaultKind::Unauthenticated, text));
        }

        let known = call.connection.memo.lock().get::<Arc<KeyedConnection>>().cloned();
        let keyed = match known {
            Some(keyed) if keyed.key_header == signed.key => {
                if self.signature_checks == SignatureChecks::EveryCall
                    || keyed.is_shared.load(Ordering::Relaxed)
                {
                    signed.verify(&keyed.key).map_err(refuse)?;
                }
                keyed
            }
            other => {
                let key = signed.proven_key().map_err(refuse)?;
                other.iter().for_each(|keyed| keyed.is_shared.store(true, Ordering::Relaxed));
                let keyed = Arc::new(KeyedConnection {
                    coordinator: self.coordinator.clone(),
                    // A copy, since the header is a slice of the connection's whole read buffer.
                    key_header: HeaderValue::from_bytes(signed.key.as_bytes())
                        .map_err(Fault::malformed)?,
                    key,
                    is_shared: other.is_some().into(),
                    last_used: Mutex::new(Instant::now()),
                });
                self.coordinator.connection_opened(keyed.key_id());
                call.connection.memo.lock().insert(keyed.clone());
                keyed
            }
        };

        Ok(SignedCaller {
            fleet: self.clone(),
            keyed,
            // The time that the call waited for a takeover is no fault of the node's clock.
            skew: skew + delay(&call.headers).as_secs_f64(),
            signed_at,
            host: call.connection.peer.ip(),
            protocol: call.protocol,
        })
    }
}

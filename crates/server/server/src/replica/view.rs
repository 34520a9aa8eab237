//! What this replica knows: who the owner is, and whether calls should be sent here.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use umbel_net::{Router, ServerTls};
use umbel_store::Lease;
use umbel_wire::Fault;

use crate::replica::{contact::Contact, uplink::Remote};

/// What the owner serves, by the name of the listener that took a call.
pub type Routers = HashMap<String, Router>;

pub struct ReplicaOptions {
    /// For people, and unique among the replicas that run.
    pub name: String,
    /// Where the others reach this one's replica port.
    pub address: String,
    /// The others take over once the owner has not renewed for this long.
    pub lease: Duration,
    /// Stands for the settings that all replicas must share.
    pub fingerprint: String,
}

#[derive(Clone)]
pub(super) enum KnownOwner {
    /// With the reason.
    Nobody(String),
    Here(Arc<Local>),
    There(Arc<Remote>),
}

pub(super) struct Local {
    pub lease: Lease,
    pub routers: Routers,
}

#[derive(Clone, Copy)]
pub(super) enum Readiness {
    /// It has not yet seen an owner serve.
    Joining,
    /// Unless it reaches the database again by then.
    Until(Instant),
    Leaving,
}

/// A cheap handle.
#[derive(Clone)]
pub struct Replica(pub(super) Arc<ReplicaState>);

pub(super) struct ReplicaState {
    pub options: ReplicaOptions,
    pub url: String,
    pub contact: Contact,
    pub tls: ServerTls,
    pub owner: watch::Sender<KnownOwner>,
    pub readiness: Mutex<Readiness>,
}

impl Replica {
    /// Waits until another replica serves as the owner.
    pub async fn following(&self) {
        let _ =
            self.0.owner.subscribe().wait_for(|owner| matches!(owner, KnownOwner::There(_))).await;
    }

    /// Asks load balancers and clients to go elsewhere. Calls are served as before.
    pub fn leave(&self) {
        *self.0.readiness.lock() = Readiness::Leaving;
    }

    /// Whether calls should be sent here. That holds through a takeover, since they then wait.
    pub fn health(&self) -> Result<(), Fault> {
        let readiness = *self.0.readiness.lock();
        let trouble = match (readiness, &*self.0.owner.borrow()) {
            (Readiness::Until(end), _) if Instant::now() < end => return Ok(()),
            (Readiness::Until(_), _) => "this replica cannot reach the database".to_owned(),
            (Readiness::Leaving, _) => "this replica is shutting down".to_owned(),
            (Readiness::Joining, KnownOwner::Nobody(reason)) => reason.clone(),
            (Readiness::Joining, _) => "this replica is starting".to_owned(),
        };
        Err(Fault::unavailable(trouble))
    }

    /// The TLS of the replica port, which only other replicas trust.
    pub fn tls(&self) -> ServerTls {
        self.0.tls.clone()
    }

    pub(super) fn is_cut_off(&self) -> bool {
        matches!(*self.0.readiness.lock(), Readiness::Until(end) if end <= Instant::now())
    }

    pub(super) fn is_leaving(&self) -> bool {
        matches!(*self.0.readiness.lock(), Readiness::Leaving)
    }
}

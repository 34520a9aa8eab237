//! Several servers on one Postgres. One owns the state, and the others pass their calls on to it.
//!
//! The `election` keeps this replica's view of who the owner is, and wins it a [`Mandate`] when the
//! lease is free. The `gateway` in front of each listener takes a call to that owner: to the local
//! routers, or through an `uplink` to the owner's replica port, where its `contact` lets it in.

mod contact;
mod election;
mod gateway;
mod mandate;
mod uplink;

use std::{collections::HashMap, sync::Arc, time::Duration};

pub use mandate::Mandate;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::Instant,
};
use umbel_net::{Router, ServerTls};
use umbel_store::{Error, Lease, Register};
use umbel_wire::Fault;

use crate::replica::{contact::Contact, election::Election, uplink::Remote};

/// What the owner serves, by the name of the listener that took a call.
pub type Routers = HashMap<String, Router>;

pub struct Options {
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
enum Owner {
    /// With the reason.
    Nobody(String),
    Here(Arc<Local>),
    There(Arc<Remote>),
}

struct Local {
    lease: Lease,
    routers: Routers,
}

#[derive(Clone, Copy)]
enum Readiness {
    /// It has not yet seen an owner serve.
    Joining,
    /// Unless it reaches the database again by then.
    Until(Instant),
    Leaving,
}

/// A cheap handle.
#[derive(Clone)]
pub struct Replica(Arc<Shared>);

struct Shared {
    options: Options,
    url: String,
    contact: Contact,
    tls: ServerTls,
    owner: watch::Sender<Owner>,
    readiness: Mutex<Readiness>,
    /// The election claims the lease only for a server that is waiting for it.
    candidacies: mpsc::UnboundedSender<oneshot::Sender<Mandate>>,
}

impl Replica {
    /// Follows the owner from now on, for as long as the process lives.
    pub async fn join(url: &str, options: Options) -> Result<Self, Error> {
        let register = Register::open(url, options.name.clone(), options.lease).await?;
        let (contact, tls) = Contact::generate(&options);
        let (candidacies, waiting) = mpsc::unbounded_channel();
        let replica = Self(Arc::new(Shared {
            options,
            url: url.to_owned(),
            contact,
            tls,
            owner: watch::Sender::new(Owner::Nobody("this replica is starting".to_owned())),
            readiness: Mutex::new(Readiness::Joining),
            candidacies,
        }));
        tokio::spawn(Election::new(replica.clone(), register, waiting).run());
        Ok(replica)
    }

    /// Waits until this replica has the lease.
    pub async fn win(&self) -> Mandate {
        let (candidacy, won) = oneshot::channel();
        let _ = self.0.candidacies.send(candidacy);
        won.await.expect("the election runs for good")
    }

    /// Waits until another replica serves as the owner.
    pub async fn following(&self) {
        let _ = self.0.owner.subscribe().wait_for(|owner| matches!(owner, Owner::There(_))).await;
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
            (Readiness::Joining, Owner::Nobody(reason)) => reason.clone(),
            (Readiness::Joining, _) => "this replica is starting".to_owned(),
        };
        Err(Fault::unavailable(trouble))
    }

    /// The TLS of the replica port, which only other replicas trust.
    pub fn tls(&self) -> ServerTls {
        self.0.tls.clone()
    }

    fn is_cut_off(&self) -> bool {
        matches!(*self.0.readiness.lock(), Readiness::Until(end) if end <= Instant::now())
    }

    fn is_leaving(&self) -> bool {
        matches!(*self.0.readiness.lock(), Readiness::Leaving)
    }
}

//! Several servers on one Postgres. One owns the state, and the others pass their calls on to it.
//!
//! The `election` keeps this replica's view of who the owner is, and wins it a [`Term`] when the
//! lease is free. The `gateway` in front of each listener takes a call to that owner: to the local
//! routers, or through an `uplink` to the owner's replica port, where its `contact` lets it in.

mod contact;
mod election;
mod gateway;
mod term;
mod uplink;
mod view;

pub use election::{Candidacy, join};
pub use term::Term;
pub use view::{Replica, ReplicaOptions};

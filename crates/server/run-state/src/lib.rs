//! The rules for runs, nodes, messages and campaigns. There is no I/O, clock or randomness here, so
//! any history can be replayed.
//!
//! [`State`] is made of parts, each in its own folder and with private fields. A part changes only
//! itself, and reads only the parts before it in this order: `access`, `run`, `node`, `message`,
//! `campaign`. The operations in `state` are the only code that changes more than one.
//!
//! An operation takes a command and the time, and returns an answer. It leaves the changed rows in
//! [`State::take_changes`], and the held calls to wake in [`State::take_wakes`].
//!
//! A type whose name ends in `Record` is stored. Signs of life, such as the time of a node's last
//! call, are not: after a restart every lease begins afresh.

mod access;
mod campaign;
mod changes;
mod context;
mod distribution;
mod event;
mod explain;
mod ids;
mod message;
mod node;
mod outage;
mod refusal;
mod run;
mod settings;
mod state;
mod table;
mod time;

pub use access::{AccountRole, CredentialRecord, Credentials, Grant, Labels, claims::UsedClaim};
pub use campaign::{
    Campaigns, Hosting,
    fingerprint::*,
    plan::{ChangedApp, Forecast, Plan},
    record::*,
    search::{Direction, Halving, Objective, Search, Standing},
    sightings::{Sighting, Sightings},
    usage::{Usage, Use, Witness},
};
pub use changes::{Changes, Snapshot};
pub use context::Topic;
pub use distribution::{Distribution, call_of};
pub use event::{Actor, Event, EventKind, Incident, Subject};
pub use explain::{Explainer, NodeReport, Wait, abridge, abridge_to};
pub use ids::*;
pub use message::{Messages, collecting::*, metrics::*, objects::*, record::*};
pub use node::{Nodes, federation::*, groups::*, membership::*, record::*, sites::*};
pub use refusal::Refusal;
pub use run::{NewRun, Runs, claims::AppProof, evidence::*, options::*, record::*, recovery::*};
pub use settings::{Limits, Settings};
pub use state::{
    State,
    campaigns::CampaignCommand,
    ledger::{PoolReport, PoolWaits, Work},
    messages::Pulled,
    nodes::Orders,
    recovery::Gathering,
    reports::AppReport,
    sharing::{Printed, Share},
    sites::Proposals,
};
pub use time::{ClockStep, HumanDuration, Time, Timeout};

//! The rules for nodes, runs and messages.
//!
//! A transition is a method of [`State`] that takes a command and the time. It returns an answer,
//! and leaves changed rows in [`State::take_changes`] and wake-ups in [`State::take_wakes`]. There
//! is no I/O, clock or randomness here, so any history can be replayed.
//!
//! Whatever is called a record is durable. Pulses (when someone last called) are not: after a
//! restart every lease begins afresh.

mod access;
mod campaign;
mod changes;
mod collecting;
mod deadlines;
mod delivery;
mod execution;
mod explain;
mod federation;
mod ids;
mod indexes;
mod jobs;
mod lifecycle;
mod liveness;
mod logs;
mod membership;
mod message;
mod metrics;
mod node;
mod objects;
mod parcel;
mod placement;
mod queue;
mod refusal;
mod restore;
mod roster;
mod run;
mod sending;
mod settings;
mod settling;
mod state;
mod steering;
mod table;
mod time;
mod uploads;

pub use access::{AccountRole, CredentialRecord, Grant, Labels};
pub use campaign::{
    CampaignRecord, CampaignStatus, MIRRORED_PARENTS, MOST_POINTS, PointRecord, PointStatus,
    Policy, SharedPath,
};
pub use changes::{Actor, Changes, Event, LogEntry, Snapshot, Subject, Topic};
pub use collecting::{Answer, ErrorReply, Replies};
pub use delivery::{Pulled, Reply};
pub use execution::{Environment, Execution, Simulation};
pub use explain::{Account, Wait};
pub use federation::FederationRecord;
pub use ids::{
    BlobName, CampaignId, FabHash, FederationId, KeyId, MessageId, NodeId, ObjectId, PullId, RunId,
    TokenHash,
};
pub use indexes::Indexes;
pub use jobs::Hosting;
pub use lifecycle::{AppProof, NewRun};
pub use membership::{Attachment, NewNode};
pub use message::{ErrorCode, MessageRecord, NoticeRecord, Stage};
pub use metrics::{Gist, Metric, Metrics, MetricsRecord, limited};
pub use node::{Hold, HoldPhase, Node, NodeRecord, NodeState, Presence, Pulse, Supervision};
pub use objects::{ObjectRecord, Place};
pub use parcel::{Parcel, ParcelRecord, Role, Tree};
pub use placement::{FEDERATION_PREFIX, Placement};
pub use refusal::Refusal;
pub use roster::{Seat, SeatRecord};
pub use run::{
    App, Blame, Claim, Claimant, Config, ConfigValue, Outcome, Phase, RunRecord, Terms,
    WorkingFolder,
};
pub use sending::Instruction;
pub use settings::{Limits, Settings};
pub use state::State;
pub use steering::{ChangedApp, Plan};
pub use time::{Limit, Span, Time};
pub use uploads::{Addressing, Need, Party, Source, Upload};

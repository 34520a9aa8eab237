//! What goes to the store, and what comes back from it.

use std::sync::Arc;

use crate::{
    BlobName, CampaignId, CampaignRecord, CredentialRecord, FederationRecord, MessageRecord,
    MetricsRecord, NodeId, NodeRecord, NodeState, NoticeRecord, ObjectId, ObjectRecord, Parcel,
    ParcelRecord, PointRecord, Role, RunId, RunRecord, SeatRecord, Time, TokenHash,
    delivery::DELIVERED, ids::worded,
};

/// The rows that transitions have changed, to be written in one transaction.
///
/// No key appears twice, nor among both the written and the removed rows.
#[derive(Debug, Default)]
pub struct Changes {
    pub nodes: Vec<NodeRecord>,
    pub runs: Vec<RunRecord>,
    pub messages: Vec<MessageRecord>,
    pub seats: Vec<SeatRecord>,
    pub removed_seats: Vec<(RunId, NodeId)>,
    pub parcels: Vec<ParcelRecord>,
    pub removed_parcels: Vec<(RunId, u64, Role)>,
    pub objects: Vec<ObjectRecord>,
    pub removed_objects: Vec<(RunId, ObjectId)>,
    pub notices: Vec<NoticeRecord>,
    pub removed_notices: Vec<(RunId, ObjectId)>,
    pub credentials: Vec<CredentialRecord>,
    pub removed_credentials: Vec<TokenHash>,
    pub federations: Vec<FederationRecord>,
    pub campaigns: Vec<CampaignRecord>,
    pub removed_campaigns: Vec<CampaignId>,
    pub points: Vec<PointRecord>,
    pub removed_points: Vec<(CampaignId, u32)>,
    pub metrics: Vec<MetricsRecord>,
    pub events: Vec<Event>,
    pub logs: Vec<LogEntry>,
    /// To be deleted after the commit, never before.
    pub freed_blobs: Vec<BlobName>,
}

/// All live records. History is left in the store.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// Those not unregistered.
    pub nodes: Vec<NodeRecord>,
    /// Those not retired.
    pub runs: Vec<RunRecord>,
    /// Those not closed.
    pub messages: Vec<MessageRecord>,
    pub seats: Vec<SeatRecord>,
    pub parcels: Vec<ParcelRecord>,
    pub objects: Vec<ObjectRecord>,
    pub notices: Vec<NoticeRecord>,
    pub credentials: Vec<CredentialRecord>,
    pub federations: Vec<FederationRecord>,
    pub campaigns: Vec<CampaignRecord>,
    pub points: Vec<PointRecord>,
}

pub(crate) type ParcelKey = (RunId, u64, Role);

pub(crate) fn parcel_record((run, seq, role): ParcelKey, parcel: &Arc<Parcel>) -> ParcelRecord {
    ParcelRecord { run, seq, role, parcel: parcel.clone() }
}

worded! {
    /// Who brought a transition about.
    Actor {
        Node = "node",
        Supervisor = "supervisor",
        App = "app",
        Executor = "executor",
        Operator = "operator",
        Server = "server",
    }
}

worded! {
    Subject {
        Run = "run",
        Node = "node",
        Server = "server",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub at: Time,
    pub subject: Subject,
    pub run: Option<RunId>,
    pub node: Option<NodeId>,
    /// The state entered, or a word for what else happened.
    pub kind: String,
    pub cause: String,
    pub actor: Actor,
    /// Which operator, where the server has accounts.
    pub account: Option<String>,
}

impl Event {
    /// One of the two that every message brings about.
    pub fn is_routine(&self) -> bool {
        self.subject == Subject::Node
            && (self.kind == NodeState::Busy.word() || self.cause == DELIVERED)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogEntry {
    pub run: RunId,
    /// Strictly rising within a run, so that it serves as a cursor.
    pub at: Time,
    pub text: String,
}

/// What a held call waits for. A wake-up says only "look again".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    /// A run may be ready to claim.
    Queue,
    /// The node's pull may have an answer.
    Inbox(NodeId),
    /// The node may be due for a restart.
    Orders(NodeId),
    /// The run's phase has changed.
    Run(RunId),
    /// The run's log has grown, or the run has ended.
    Log(RunId),
    /// The token was revoked.
    Credential(TokenHash),
    /// A message of this batch was answered, or the run has ended.
    Batch(RunId, u64),
}

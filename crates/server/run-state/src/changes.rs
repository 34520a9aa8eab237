//! What goes to the store, and what comes back from it.

use crate::{
    BlobName, CampaignId, CampaignRecord, CredentialRecord, EnvelopeRecord, ErrorReplyRecord,
    Event, FederationRecord, FiguresRecord, LogEntry, MessageRecord, MetricsRecord, NodeId,
    NodeLogRecord, NodeRecord, ObjectId, ObjectRecord, ParticipantRecord, PlatformRecord,
    PointRecord, Role, RunId, RunRecord, TokenHash, TrainingRecord, UsedClaim,
};

/// The rows that transitions have changed, to be written in one transaction.
///
/// No key appears twice, nor among both the written and the removed rows.
#[derive(Debug, Default)]
pub struct Changes {
    pub nodes: Vec<NodeRecord>,
    pub runs: Vec<RunRecord>,
    pub messages: Vec<MessageRecord>,
    pub participants: Vec<ParticipantRecord>,
    pub removed_participants: Vec<(RunId, NodeId)>,
    pub envelopes: Vec<EnvelopeRecord>,
    pub removed_envelopes: Vec<(RunId, u64, Role)>,
    pub objects: Vec<ObjectRecord>,
    pub removed_objects: Vec<(RunId, ObjectId)>,
    pub error_replies: Vec<ErrorReplyRecord>,
    pub removed_error_replies: Vec<(RunId, ObjectId)>,
    pub credentials: Vec<CredentialRecord>,
    pub removed_credentials: Vec<TokenHash>,
    pub used_claims: Vec<UsedClaim>,
    pub expired_claims: Vec<UsedClaim>,
    pub federations: Vec<FederationRecord>,
    pub campaigns: Vec<CampaignRecord>,
    pub removed_campaigns: Vec<CampaignId>,
    pub points: Vec<PointRecord>,
    pub removed_points: Vec<(CampaignId, u32)>,
    pub metrics: Vec<MetricsRecord>,
    pub figures: Vec<FiguresRecord>,
    pub trainings: Vec<TrainingRecord>,
    pub events: Vec<Event>,
    pub logs: Vec<LogEntry>,
    pub node_logs: Vec<NodeLogRecord>,
    pub platforms: Vec<PlatformRecord>,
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
    pub participants: Vec<ParticipantRecord>,
    pub envelopes: Vec<EnvelopeRecord>,
    pub objects: Vec<ObjectRecord>,
    pub error_replies: Vec<ErrorReplyRecord>,
    pub credentials: Vec<CredentialRecord>,
    pub used_claims: Vec<UsedClaim>,
    pub federations: Vec<FederationRecord>,
    pub campaigns: Vec<CampaignRecord>,
    pub points: Vec<PointRecord>,
}

impl Snapshot {
    /// Puts each list in the order of its key, so that snapshots can be compared.
    pub fn sort(&mut self) {
        self.nodes.sort_by_key(|row| row.id);
        self.runs.sort_by_key(|row| row.id);
        self.messages.sort_by_key(|row| (row.run, row.seq));
        self.participants.sort_by_key(|row| (row.run, row.node));
        self.envelopes.sort_by_key(|row| (row.run, row.seq, row.role));
        self.objects.sort_by_key(|row| (row.run, row.id));
        self.error_replies.sort_by_key(|row| (row.run, row.id));
        self.credentials.sort_by_key(|row| row.hash);
        self.used_claims.sort();
        self.federations.sort_by_key(|row| row.id);
        self.campaigns.sort_by_key(|row| row.id);
        self.points.sort_by_key(|row| (row.campaign, row.number));
    }
}

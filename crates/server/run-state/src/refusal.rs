//! Why a command was not carried out.

use crate::{NodeId, ObjectId, Outcome, RunId};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("run {0} cannot be resumed: {1}")]
    NotResumable(RunId, String),
    #[error(
        "run {0} belongs to campaign {1}, which resumes its own runs. To go on, repeat its `umbel campaign run` command. If this run is listed as failed or stopped there, `umbel campaign retry {1}` queues it again"
    )]
    ResumedByCampaign(RunId, String),
    #[error("run {0} takes no checkpoints, or keeps them in another way")]
    NoCheckpoints(RunId),
    #[error("no node is registered with this key; restart the SuperNode so that it registers")]
    UnknownKey,
    #[error("node {0} is unknown, or does not belong to the key that signed the call")]
    WrongNode(NodeId),
    #[error("no node has the id or name `{0}`")]
    UnknownNode(String),
    #[error(
        "the name `{name}` is in use by a node with another key, last seen at {address}; if that is gone for good, run `umbel nodes remove {name}`"
    )]
    NameInUse { name: String, address: String },
    #[error(
        "this server admits only registered keys, and this one is not; use `flwr supernode register`, `umbel nodes add` or a join token"
    )]
    NotAdmitted,
    #[error("this key is already registered, as node {0}")]
    KeyInUse(NodeId),
    #[error("the join token is unknown, expired, revoked or used up")]
    BadJoinToken,
    #[error("the token that approved this login has expired or was revoked")]
    ApprovalRevoked,
    #[error("this claim is a replay")]
    ReplayedClaim,
    #[error("the server has its limit of {0} nodes (--max-nodes); `umbel nodes remove` makes room")]
    TooManyNodes(usize),
    #[error(
        "this key may not be {count} virtual nodes; an operator allows that with `umbel nodes label {name} virtual-nodes={count}`, or with that label on a join token"
    )]
    NoAllowance { name: String, count: usize },
    #[error("a group cannot have the name `{0}`, which is for the nodes of simulations")]
    ReservedName(&'static str),
    #[error("{0} is virtual, and has its labels and its place from its group")]
    PartOfGroup(String),
    #[error("another live process has this key; stop one, or give it a key of its own")]
    SharedKey,
    #[error("the server's limit of {0} bytes for objects (--max-object-bytes) is reached")]
    StorageFull(u64),
    #[error("the server's disk is nearly full, and what is left is kept for its database")]
    DiskFull,
    #[error("there is no token with the id `{0}`")]
    UnknownCredential(String),
    #[error("the token belongs to no run that is in progress")]
    UnknownToken,
    #[error("run {0} is not running: it has ended, or never existed")]
    NotRunning(RunId),
    #[error("run {0} is not open to this caller")]
    NotYourRun(RunId),
    #[error("run {0} has already finished: {1}")]
    AlreadyFinished(RunId, Outcome),
    #[error("the server has its limit of {0} {1}")]
    TooMany(usize, &'static str),
    #[error("there is no federation `{0}`; `flwr federation list` shows those that there are")]
    UnknownFederation(String),
    #[error("there is a federation `{0}` already")]
    FederationExists(String),
    #[error("federation `{0}` is archived")]
    Archived(String),
    #[error(
        "federation `{0}` does not simulate; start the server with --simulation, or use `flwr federation create --simulation`"
    )]
    NoSimulation(String),
    #[error("node {0} is not in federation `{1}`")]
    NotAMember(NodeId, String),
    #[error("there is no campaign `{0}` on this server")]
    UnknownCampaign(String),
    #[error("the campaign lists no run {0}")]
    UnknownPoint(u32),
    #[error("campaign `{0}` has not ended; cancel it first")]
    CampaignUnfinished(String),
    #[error(
        "the app has changed since campaign `{campaign}` began, in {what}. Give the campaign a new name, or choose with --changed-app: `keep` goes on with the old app, `mix` uses the new one for the runs that are left, `redo` does every run again"
    )]
    AppChanged { campaign: String, what: String },
    #[error(
        "campaign `{campaign}` can go on with its stored app, but there is also a change in {what}. Undo that, give the campaign a new name, or choose `mix` or `redo` with --changed-app"
    )]
    CannotKeep { campaign: String, what: String },
    #[error(
        "run {0} is listed again, and its result is from an earlier version of the app. Choose with --changed-app: `mix` keeps that result, `redo` does the run again"
    )]
    EarlierResult(u32),
    #[error("the message was withdrawn, so its download cannot go on")]
    Withdrawn,
    #[error("the reply answers a message that this node was not given")]
    NotYourMessage,
    #[error("message {0} has the id of another object of this run")]
    IdInUse(ObjectId),
    #[error("object {object} is not what was announced: {cause}")]
    Mismatch { object: ObjectId, cause: &'static str },
}

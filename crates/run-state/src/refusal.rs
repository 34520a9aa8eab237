//! Why a command was not carried out.

use crate::{NodeId, ObjectId, Outcome, RunId};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("no node is registered with this key; restart the SuperNode so that it registers")]
    UnknownKey,
    #[error("node {0} is unknown, or does not belong to the key that signed the call")]
    WrongNode(NodeId),
    #[error("no node has the id or name `{0}`")]
    UnknownNode(String),
    #[error("the name `{name}` is in use by a connected node at {address}")]
    NameInUse { name: String, address: String },
    #[error("the token belongs to no run that is in progress")]
    UnknownToken,
    #[error("run {0} is not running: it has ended, or never existed")]
    NotRunning(RunId),
    #[error("run {0} is not open to this caller")]
    NotYourRun(RunId),
    #[error("run {0} has already finished: {1}")]
    AlreadyFinished(RunId, Outcome),
    #[error("the message was withdrawn, so its download cannot go on")]
    Withdrawn,
    #[error("the reply answers a message that this node was not given")]
    NotYourMessage,
    #[error("message {0} has the id of another object of this run")]
    IdInUse(ObjectId),
    #[error("object {object} is not what was announced: {cause}")]
    Mismatch { object: ObjectId, cause: &'static str },
}

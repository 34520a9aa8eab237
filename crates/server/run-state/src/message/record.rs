//! What is known about a message from a ServerApp to a node, and about its reply.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use strum::{Display, EnumString};

use crate::{BlobName, MessageId, NodeId, ObjectId, ObjectSummary, RunId, Time};

/// The kinds of error reply that Flower's ServerApps know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum ErrorCode {
    MessageUnavailable,
    ReplyUnavailable,
    NodeUnavailable,
    /// A simulated device has dropped out or gone offline.
    DroppedOut,
}

impl ErrorCode {
    /// The reason that a ServerApp is given when it asks about a message that does not exist.
    pub const UNKNOWN: &str =
        "this run has no such message: it was never sent, or its reply was already pulled";

    /// As Flower numbers it.
    pub fn number(self) -> i64 {
        match self {
            Self::MessageUnavailable | Self::DroppedOut => 3,
            Self::ReplyUnavailable => 4,
            Self::NodeUnavailable => 5,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Some of its objects are not stored yet.
    Uploading,
    Queued,
    Offered,
    Confirmed,
    /// The reply is announced, and some of its objects are not stored yet.
    Replying {
        app_error: Option<String>,
    },
    /// `app_error` is set when the reply is the ClientApp's own error.
    Answered {
        app_error: Option<String>,
    },
    /// Umbel answers in the node's place.
    Failed {
        code: ErrorCode,
        reason: String,
    },
    /// Its run ended first.
    Abandoned,
}

impl Stage {
    /// Still waiting for an answer.
    pub fn is_open(&self) -> bool {
        match self {
            Self::Uploading | Self::Queued | Self::Offered => true,
            Self::Confirmed | Self::Replying { .. } => true,
            Self::Answered { .. } | Self::Failed { .. } | Self::Abandoned => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MessageRecord {
    pub run: RunId,
    /// Its place among the run's messages. An app may send one id again after it is collected.
    pub seq: u64,
    pub id: MessageId,
    pub node: NodeId,
    pub kind: String,
    pub group: String,
    pub round: u32,
    /// If the message names no round, `round` is the ordinal of its batch.
    pub names_round: bool,
    /// The `seq` of the first message sent in the same call.
    pub batch: u64,
    pub stage: Stage,
    pub offers: u32,
    pub sent_at: Time,
    /// By our clock, from when it arrived: the sender's may be off.
    pub expires_at: Time,
    pub offered_at: Option<Time>,
    pub confirmed_at: Option<Time>,
    /// When its node announced the reply.
    pub replied_at: Option<Time>,
    pub settled_at: Option<Time>,
    /// When the ServerApp stopped waiting for the reply.
    pub given_up_at: Option<Time>,
    /// The sizes of the message and of its reply. Formats 4 and 5 have neither.
    pub sent_bytes: Option<u64>,
    pub reply_bytes: Option<u64>,
    /// The ServerApp has confirmed the answer.
    pub collected: bool,
    /// The ServerApp last asked for its reply in vain, and in the manner of `send_and_receive`.
    pub awaited: bool,
    /// Nothing needs it any more, and it is dropped from memory.
    pub closed: bool,
}

/// An error reply that Umbel made up, kept until the ServerApp has fetched and confirmed it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ErrorReplyRecord {
    pub run: RunId,
    pub id: ObjectId,
    /// `None` if the ServerApp asked about a message that does not exist.
    pub answers: Option<MessageId>,
    pub object: Bytes,
}

/// An object tree in preorder: each id with its number of children.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    preorder: Vec<(ObjectId, u32)>,
    /// Sorted. A tree repeats a subtree where a model repeats an array.
    distinct: Vec<ObjectId>,
}

impl Tree {
    /// `None` unless the child counts describe exactly one tree.
    pub fn new(preorder: Vec<(ObjectId, u32)>) -> Option<Self> {
        let open = preorder.iter().try_fold(1u64, |open, &(_, children)| {
            Some(open.checked_sub(1)? + u64::from(children))
        });
        let mut distinct: Vec<_> = preorder.iter().map(|&(id, _)| id).collect();
        distinct.sort_unstable();
        distinct.dedup();
        (open == Some(0)).then_some(Self { preorder, distinct })
    }

    pub fn root(&self) -> ObjectId {
        self.preorder[0].0
    }

    pub fn preorder(&self) -> &[(ObjectId, u32)] {
        &self.preorder
    }

    pub fn objects(&self) -> &[ObjectId] {
        &self.distinct
    }

    pub fn contains(&self, id: &ObjectId) -> bool {
        self.distinct.binary_search(id).is_ok()
    }
}

/// What is handed on first of a message: its metadata, and the ids of the objects that follow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Flower's `Message` without its content, as the sender encoded it.
    pub encoded: Bytes,
    pub tree: Tree,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    Instruction,
    Reply,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EnvelopeRecord {
    pub run: RunId,
    /// The `seq` of its message.
    pub seq: u64,
    pub role: Role,
    pub envelope: Arc<Envelope>,
}

/// A message that a ServerApp sends.
#[derive(Clone, Debug)]
pub struct Instruction {
    pub node: NodeId,
    pub kind: String,
    pub group: String,
    pub ttl: Duration,
    pub envelope: Envelope,
}

/// The reply that a node sends.
#[derive(Clone, Debug)]
pub struct Reply {
    pub run: RunId,
    pub answers: MessageId,
    /// Umbel's own node ends it with a traceback.
    pub app_error: Option<String>,
    /// The error is the node's word that its ClientApp's process died.
    pub crashed: bool,
    pub envelope: Envelope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectLocation {
    /// In the object's own row.
    Row,
    Blob(BlobName),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ObjectRecord {
    pub run: RunId,
    pub id: ObjectId,
    pub size: u64,
    pub place: ObjectLocation,
    /// The round that a config record names.
    pub round: Option<u32>,
    pub summary: Option<Arc<ObjectSummary>>,
}

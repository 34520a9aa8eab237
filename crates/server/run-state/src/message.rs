//! What is known about a message from a ServerApp to a node, and its reply.

use bytes::Bytes;

use crate::{MessageId, NodeId, ObjectId, RunId, Time, ids::worded};

worded! {
    /// The kinds of error reply that Flower's ServerApps know.
    ErrorCode {
        MessageUnavailable = "message-unavailable",
        ReplyUnavailable = "reply-unavailable",
        NodeUnavailable = "node-unavailable",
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
    /// The ServerApp has confirmed the answer.
    pub collected: bool,
    /// Nothing needs it any more, and it is dropped from memory.
    pub closed: bool,
}

pub(crate) type MessageKey = (RunId, MessageId);

pub(crate) struct Message {
    pub record: MessageRecord,
    /// Whether it holds references to the objects of its instruction.
    pub pinned: bool,
    /// How many objects its upload in progress lacks.
    pub missing: usize,
    pub queued_at: Time,
    /// When the ServerApp was last told that it has no answer yet.
    pub last_unanswered: Option<Time>,
    /// When the ServerApp was last given its answer, which it may still be downloading.
    pub last_answered: Option<Time>,
}

impl Message {
    pub fn new(record: MessageRecord) -> Self {
        Self {
            record,
            pinned: false,
            missing: 0,
            queued_at: Time::default(),
            last_unanswered: None,
            last_answered: None,
        }
    }
}

/// An error reply that Umbel made up, kept until the ServerApp has fetched and confirmed it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NoticeRecord {
    pub run: RunId,
    pub id: ObjectId,
    /// `None` if the ServerApp asked about a message that does not exist.
    pub answers: Option<MessageId>,
    pub object: Bytes,
}

impl MessageRecord {
    pub(crate) fn inbox_key(&self) -> (NodeId, Time, RunId, u64) {
        (self.node, self.sent_at, self.run, self.seq)
    }
}

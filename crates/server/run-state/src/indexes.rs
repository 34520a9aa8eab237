//! What is derived from the records, so that a test can compare a live state with a restored one.

use std::collections::BTreeMap;

use crate::{
    KeyId, MessageId, NodeId, ObjectId, RunId, State, Time, TokenHash, message::MessageKey,
    objects::Demand,
};

#[derive(Debug, PartialEq, Eq)]
pub struct Indexes<'a> {
    keys: &'a BTreeMap<KeyId, NodeId>,
    names: &'a BTreeMap<String, NodeId>,
    tokens: &'a BTreeMap<TokenHash, RunId>,
    inboxes: &'a BTreeMap<(NodeId, Time, RunId, u64), MessageId>,
    replies: &'a BTreeMap<(RunId, ObjectId), MessageId>,
    demand: &'a BTreeMap<(RunId, ObjectId), Demand>,
    /// Whether each message is pinned, and how many objects it lacks while it is open.
    messages: Vec<(MessageKey, bool, Option<usize>)>,
}

impl State {
    pub fn indexes(&self) -> Indexes<'_> {
        let messages = self.messages.iter().map(|(&key, message)| {
            (key, message.pinned, message.record.stage.is_open().then_some(message.missing))
        });
        Indexes {
            keys: &self.keys,
            names: &self.names,
            tokens: &self.tokens,
            inboxes: &self.inboxes,
            replies: &self.replies,
            demand: &self.objects.demand,
            messages: messages.collect(),
        }
    }
}

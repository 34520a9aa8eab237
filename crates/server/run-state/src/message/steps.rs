//! The legal moves of a message.

use std::mem;

use super::{LiveMessage, MessageKey, Messages, inbox_key};
use crate::{ErrorCode, Role, Stage, Time, Topic, context::Context};

/// What can happen to a message.
pub(crate) enum MessageStep {
    /// All its objects are stored, so its node may have it.
    Enqueue,
    Offer,
    /// Its node has pulled again without confirming it.
    Requeue,
    /// Its node has restarted, and can answer it from the same state.
    Redeliver,
    /// Its node has downloaded it.
    Confirm,
    /// Its node has announced a reply, which may be the ClientApp's own error.
    BeginReply {
        app_error: Option<String>,
    },
    /// All objects of the reply are stored.
    CompleteReply,
    /// Umbel answers with an error in the node's place.
    Fail(ErrorCode, String),
    /// Its run has ended.
    Abandon,
}

impl Stage {
    /// The legal moves of a message. Returns `None` if the step does not apply at this stage.
    fn after(&self, step: MessageStep) -> Option<Self> {
        use MessageStep::*;
        use Stage::*;
        Some(match (self, step) {
            (Uploading, Enqueue) => Queued,
            (Uploading, Offer | Requeue | Confirm | BeginReply { .. } | CompleteReply) => {
                return None;
            }

            (Queued, Offer) => Offered,
            (Queued, Enqueue | Requeue | Confirm | BeginReply { .. } | CompleteReply) => {
                return None;
            }

            (Offered | Confirmed | Replying { .. }, Redeliver) => Queued,
            (Uploading | Queued | Answered { .. } | Failed { .. } | Abandoned, Redeliver) => {
                return None;
            }

            (Offered, Requeue) => Queued,
            (Offered, Confirm) => Confirmed,
            // A reply shows that the node has the message, even if its confirmation was lost.
            (Offered | Confirmed, BeginReply { app_error }) => Replying { app_error },
            (Offered, Enqueue | Offer | CompleteReply) => return None,
            (Confirmed, Enqueue | Offer | Requeue | Confirm | CompleteReply) => return None,

            (Replying { app_error }, CompleteReply) => Answered { app_error: app_error.clone() },
            (Replying { .. }, Enqueue | Offer | Requeue | Confirm | BeginReply { .. }) => {
                return None;
            }

            // An accepted reply can still be lost, if it is damaged or expires uncollected.
            (
                Uploading | Queued | Offered | Confirmed | Replying { .. } | Answered { .. },
                Fail(code, reason),
            ) => Failed { code, reason },
            (Uploading | Queued | Offered | Confirmed | Replying { .. }, Abandon) => Abandoned,

            (
                Answered { .. } | Failed { .. } | Abandoned,
                Enqueue | Offer | Requeue | Confirm | BeginReply { .. } | CompleteReply | Abandon,
            )
            | (Failed { .. } | Abandoned, Fail(..)) => return None,
        })
    }
}

impl Messages {
    /// For an envelope whose objects are all there. One that it has twice counts twice.
    fn bytes_of(&self, key: MessageKey, role: Role) -> Option<u64> {
        let objects = self.envelope(key, role)?.tree.preorder().iter();
        Some(objects.filter_map(|&(id, _)| self.object(key.0, id)).map(|object| object.size).sum())
    }

    pub(crate) fn note_given_up(&mut self, key: MessageKey, now: Time) {
        if self.get(key).is_some() {
            self.messages.edit(key).record.given_up_at.get_or_insert(now);
        }
    }

    /// Makes the move if it is legal, and returns whether it was. [`Self::tidy`] must follow a move
    /// after which the message needs fewer objects.
    pub(crate) fn advance(
        &mut self,
        key: MessageKey,
        step: MessageStep,
        cx: &mut Context,
        now: Time,
    ) -> bool {
        let Some(stage) = self.get(key).and_then(|record| record.stage.after(step)) else {
            return false;
        };
        let (sent_bytes, reply_bytes) = match stage {
            Stage::Queued => (self.bytes_of(key, Role::Instruction), None),
            Stage::Answered { .. } => (None, self.bytes_of(key, Role::Reply)),
            _ => (None, None),
        };
        let LiveMessage { record, queued_at, missing, broken_uploads, .. } =
            self.messages.edit(key);
        broken_uploads.clear();
        record.sent_bytes = record.sent_bytes.or(sent_bytes);
        record.reply_bytes = record.reply_bytes.or(reply_bytes);
        match mem::replace(&mut record.stage, stage) {
            Stage::Uploading => *queued_at = now,
            Stage::Queued => {
                self.inboxes.remove(&inbox_key(record));
                self.queues.remove(&(record.run, record.seq));
            }
            _ => {}
        }
        match record.stage {
            Stage::Uploading => {}
            Stage::Queued => {
                // A reply that was on its way is given up.
                *missing = 0;
                self.inboxes.insert(inbox_key(record), record.id);
                self.queues.insert((record.run, record.seq), (record.node, record.id));
                cx.wake(Topic::Inbox(record.node));
            }
            Stage::Offered => (record.offers, record.offered_at) = (record.offers + 1, Some(now)),
            Stage::Confirmed => record.confirmed_at = Some(now),
            Stage::Replying { .. } => {
                record.confirmed_at.get_or_insert(now);
                record.replied_at = Some(now);
            }
            Stage::Answered { .. } | Stage::Failed { .. } | Stage::Abandoned => {
                record.settled_at = Some(now);
                cx.wake(Topic::Batch(record.run, record.batch));
            }
        }
        true
    }
}

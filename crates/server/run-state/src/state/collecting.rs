//! The ServerApp collects its replies.

use super::State;
use crate::{
    ErrorCode, ErrorReplyRecord, HumanDuration, MessageId, ObjectId, Patience, Refusal, Replies,
    RunId, Time,
    message::{
        MessageKey,
        collecting::{Manner, POLLING_MEMORY},
    },
};

impl State {
    /// `asked_at` is when the call arrived. A held call asks again with the same value. An id is
    /// `None` where the ServerApp sent something that cannot be one.
    pub fn replies(
        &mut self,
        run: RunId,
        ids: &[Option<MessageId>],
        patience: Patience,
        asked_at: Time,
        now: Time,
    ) -> Result<Replies, Refusal> {
        self.runs.running(run)?;
        ids.iter().flatten().for_each(|&id| self.fail_if_reply_expired((run, id), now));
        // Given the replies, the app would train on without a node and save a model of that.
        if let Some((blame, details)) = self.runs.running(run)?.disqualification() {
            self.blame(run, blame, details, now);
            return Err(Refusal::NotRunning(run));
        }
        if let Patience::UpTo(limit) = patience {
            let held = self.messages.hold_for_any(run, ids, asked_at + limit, now);
            return Ok(
                held.unwrap_or_else(|| self.messages.collect(run, ids, Manner::Polling, now))
            );
        }
        let activity = self.runs.activity_mut(run);
        if self.messages.is_asked_again(run, ids, asked_at) || self.messages.spans_batches(run, ids)
        {
            activity.last_poll = Some(now);
        }
        let polls = activity.last_poll.is_some_and(|at| now.since(at) < POLLING_MEMORY);
        let manner = if polls { Manner::Polling } else { Manner::Waiting };
        let held =
            (!polls).then(|| self.messages.hold(run, ids, asked_at, &self.cx, now)).flatten();
        Ok(held.unwrap_or_else(|| self.messages.collect(run, ids, manner, now)))
    }

    /// A reply that was freed at its TTL is a loss only if the ServerApp asks for it after all.
    fn fail_if_reply_expired(&mut self, key: MessageKey, now: Time) {
        if self.messages.has_expired_reply(key) {
            let record = self.messages.record(key);
            let (node, ttl) =
                (self.nodes.name(record.node), record.expires_at.since(record.sent_at));
            let cause = format!(
                "the reply of {node} was not collected within the TTL of {}",
                HumanDuration(ttl)
            );
            self.fail_message(key, ErrorCode::ReplyUnavailable, &cause, now);
        }
    }

    /// Makes an encoded error reply available for download, like any other reply.
    pub fn keep_error_reply(&mut self, record: ErrorReplyRecord) {
        if self.runs.is_running(record.run) {
            self.messages.keep_error_reply(record);
        }
    }

    /// The ServerApp has all objects of a reply. Only now is the reply let go.
    pub fn confirm_reply(&mut self, run: RunId, reply: ObjectId, now: Time) -> Result<(), Refusal> {
        self.runs.running(run)?;
        self.runs.note_progress(run, &self.cx, now);
        self.messages.mark_collected(run, reply).into_iter().for_each(|key| self.tidy(key));
        Ok(())
    }
}

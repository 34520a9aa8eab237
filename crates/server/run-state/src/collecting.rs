//! A ServerApp collects its replies.
//!
//! `send_and_receive` sleeps 3 s after any incomplete answer, so its pull is worth holding until all
//! replies are in. An asynchronous app sends the very same request and wants an answer now. It
//! gives itself away by asking again sooner than that sleep allows, or about several batches.

use std::{sync::Arc, time::Duration};

use crate::{
    ErrorCode, MessageId, MessageRecord, NoticeRecord, ObjectId, Parcel, Refusal, Role, RunId,
    Span, Stage, State, Time, Topic, message::MessageKey, state::of_run,
};

/// A little under the client's own sleep.
const CLIENT_SLEEP: Duration = Duration::from_millis(2900);
/// How long a run counts as polling after it last showed it.
const POLLING_MEMORY: Duration = Duration::from_secs(60);
/// How long the first reply waits for the others. An incomplete answer costs about as much.
const AFTER_FIRST_REPLY: Duration = Duration::from_secs(3);

/// What an error reply says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ErrorReply {
    pub code: ErrorCode,
    pub reason: String,
    pub kind: String,
    pub group: String,
    pub at: Time,
    pub ttl: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Reply(Arc<Parcel>),
    /// To be encoded, and then kept with [`State::keep_notice`].
    Error(ErrorReply),
    /// No such message: it was never sent, or its answer was collected.
    Unknown,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Replies {
    /// Each answer with the position of the id that it belongs to.
    Ready(Vec<(usize, Answer)>),
    Hold {
        topic: Topic,
        until: Time,
    },
}

impl State {
    /// `asked_at` is when the call arrived; it is asked again with the same value while it is held.
    /// An id is `None` where the ServerApp sent something that cannot be one.
    pub fn replies(
        &mut self,
        run: RunId,
        ids: &[Option<MessageId>],
        asked_at: Time,
        now: Time,
    ) -> Result<Replies, Refusal> {
        self.require_running(run)?;
        ids.iter().flatten().for_each(|&id| self.fail_if_reply_expired((run, id), now));
        let messages: Vec<_> = (ids.iter())
            .map(|id| self.messages.get(&(run, (*id)?)).filter(|message| !message.record.collected))
            .collect();
        let open = || messages.iter().flatten().filter(|message| message.record.stage.is_open());

        let asks_again =
            open().any(|m| m.last_unanswered.is_some_and(|at| asked_at.since(at) < CLIENT_SLEEP));
        let pulse = &mut self.runs.volatile(run).pulse;
        if asks_again {
            pulse.last_poll = Some(now);
        }
        let polls = pulse.last_poll.is_some_and(|at| now.since(at) < POLLING_MEMORY);
        if let Some(batch) = open().next().map(|message| message.record.batch)
            && !polls
            && messages.iter().all(|m| m.is_some_and(|m| m.record.batch == batch))
        {
            let first_reply = messages.iter().flatten().filter_map(|m| m.record.settled_at).min();
            let cap = asked_at + self.settings.reply_hold;
            let until = first_reply.map_or(cap, |at| cap.min(at.max(asked_at) + AFTER_FIRST_REPLY));
            if now < until {
                return Ok(Replies::Hold { topic: Topic::Batch(run, batch), until });
            }
        }

        let answers = (messages.iter().enumerate())
            .filter_map(|(position, message)| match message {
                Some(message) => Some((position, self.answer(&message.record)?)),
                None => Some((position, Answer::Unknown)),
            })
            .collect();
        for id in messages.iter().flatten().map(|message| message.record.id).collect::<Vec<_>>() {
            let message = self.messages.volatile((run, id));
            match message.record.stage.is_open() {
                true => message.last_unanswered = Some(now),
                false => message.last_answered = Some(now),
            }
        }
        Ok(Replies::Ready(answers))
    }

    /// A reply that was freed at its TTL is a loss only if the ServerApp asks for it after all.
    fn fail_if_reply_expired(&mut self, key: MessageKey, now: Time) {
        let Some(record) = self.messages.get(&key).map(|message| &message.record) else { return };
        if matches!(record.stage, Stage::Answered { .. })
            && !record.collected
            && self.parcel(key, Role::Reply).is_none()
        {
            let (node, ttl) =
                (self.name_node(record.node), record.expires_at.since(record.sent_at));
            let cause =
                format!("the reply of {node} was not collected within the TTL of {}", Span(ttl));
            self.fail(key, ErrorCode::ReplyUnavailable, &cause, now);
        }
    }

    /// The messages whose answer has not been collected.
    pub fn answered(&self, run: RunId) -> Vec<MessageId> {
        let records = self.messages.range(of_run(run)).map(|(_, message)| &message.record);
        records.filter(|m| !m.stage.is_open() && !m.collected).map(|m| m.id).collect()
    }

    /// Every message with a lower `seq` has its answer. `None` once the run has ended.
    pub fn first_unanswered(&self, run: RunId) -> Option<u64> {
        let sent = self.require_unfinished(run).ok()?.messages;
        let records = self.messages.range(of_run(run)).map(|(_, message)| &message.record);
        Some(records.filter(|m| m.stage.is_open()).map(|m| m.seq).min().unwrap_or(sent))
    }

    fn answer(&self, record: &MessageRecord) -> Option<Answer> {
        let at = record.settled_at?;
        Some(match &record.stage {
            Stage::Failed { code, reason } => Answer::Error(ErrorReply {
                code: *code,
                reason: reason.clone(),
                kind: record.kind.clone(),
                group: record.group.clone(),
                at,
                ttl: record.expires_at.since(at),
            }),
            _ => Answer::Reply(self.parcels.get(&(record.run, record.seq, Role::Reply))?.clone()),
        })
    }

    /// Makes an encoded error reply available for download, like any other reply.
    pub fn keep_notice(&mut self, notice: NoticeRecord) {
        let key = (notice.run, notice.id);
        if self.is_running(notice.run) && !self.notices.contains_key(&key) {
            self.notices.insert(key, notice);
        }
    }

    /// The ServerApp has all objects of a reply. Only now is the reply let go.
    pub fn confirm_reply(&mut self, run: RunId, reply: ObjectId, now: Time) -> Result<(), Refusal> {
        self.require_running(run)?;
        self.note_progress(run, now);
        let answered = match self.notices.remove((run, reply)) {
            Some(notice) => notice.answers,
            None => self.replies.get(&(run, reply)).copied(),
        };
        if let Some(key) = answered.map(|id| (run, id))
            && self.messages.get(&key).is_some_and(|message| !message.record.stage.is_open())
        {
            self.messages.edit(key).record.collected = true;
            self.tidy(key);
        }
        Ok(())
    }
}

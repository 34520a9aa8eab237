//! A message's deadlines, and how long its reply is kept.

use std::time::Duration;

use super::{LiveMessage, MessageKey, Messages, inbox_key};
use crate::{
    ClockStep, ErrorCode, HumanDuration, NodeState, Nodes, Role, RunId, Runs, Stage, Time,
    context::Context,
};

/// A reply that came in time is kept at least this long. A ServerApp asks every 3 s.
const COLLECT_WAIT: Duration = Duration::from_secs(10);
/// How long a reply is kept past its TTL for a ServerApp that may be downloading it.
const DOWNLOAD_WAIT: Duration = Duration::from_mins(30);

impl Messages {
    /// The messages that have missed a deadline, each with the error to answer it with.
    pub(crate) fn overdue(
        &self,
        nodes: &Nodes,
        runs: &Runs,
        cx: &Context,
        now: Time,
    ) -> Vec<(MessageKey, (ErrorCode, String))> {
        let overdue =
            |(&key, message)| Some((key, Self::missed_deadline(message, nodes, runs, cx, now)?));
        self.messages.iter().filter_map(overdue).collect()
    }

    fn missed_deadline(
        live: &LiveMessage,
        nodes: &Nodes,
        runs: &Runs,
        cx: &Context,
        now: Time,
    ) -> Option<(ErrorCode, String)> {
        let message = &live.record;
        let node = || nodes.name(message.node);
        if message.stage.is_open() && now > message.expires_at {
            let ttl = HumanDuration(message.expires_at.since(message.sent_at));
            let cause = format!("{} did not answer within the message's TTL of {ttl}", node());
            return Some((ErrorCode::MessageUnavailable, cause));
        }
        match message.stage {
            Stage::Uploading => {
                let since = runs.activity(message.run).last_progress;
                let limit = cx.exceeded(since, cx.settings.take_timeout, now)?;
                let cause =
                    format!("the ServerApp's upload for {} stood still for {limit}", node());
                Some((ErrorCode::MessageUnavailable, cause))
            }
            // The clock stands while the node holds another message, or its site keeps it from this one.
            Stage::Queued => {
                let free =
                    nodes.get(message.node).filter(|n| n.record.state == NodeState::Ready)?;
                free.liveness.last_call?;
                if !nodes.has_accepted(free, message.run) || free.liveness.outage.is_some() {
                    return None;
                }
                let since = free.liveness.free_since.max(live.queued_at);
                let limit = cx.exceeded(since, cx.settings.take_timeout, now)?;
                Some((
                    ErrorCode::NodeUnavailable,
                    format!("{} did not take it within {limit}", node()),
                ))
            }
            _ => None,
        }
    }

    pub(crate) fn extend_ttls(&mut self, run: RunId, extra: Duration) {
        let open = self.of_run(run).filter(|record| record.stage.is_open());
        for id in open.map(|record| record.id).collect::<Vec<_>>() {
            let record = &mut self.messages.edit((run, id)).record;
            record.expires_at = record.expires_at + extra;
        }
    }

    pub(crate) fn follow_clock(&mut self, step: ClockStep) {
        self.inboxes.clear();
        for key in self.messages.keys().copied().collect::<Vec<_>>() {
            let live = self.messages.edit(key);
            let record = &mut live.record;
            step.apply([&mut record.sent_at, &mut record.expires_at, &mut live.queued_at]);
            let reached = [
                &mut record.offered_at,
                &mut record.confirmed_at,
                &mut record.replied_at,
                &mut record.settled_at,
                &mut record.given_up_at,
                &mut live.last_unanswered,
                &mut live.last_answered,
            ];
            step.apply(reached.into_iter().flatten());
            step.apply(live.broken_uploads.values_mut().map(|broken| &mut broken.first_at));
            if record.stage == Stage::Queued {
                self.inboxes.insert(inbox_key(record), record.id);
            }
        }
    }

    pub(crate) fn free_expired_replies(&mut self, cx: &Context, now: Time) {
        let stale =
            self.messages.iter().filter(|&(&key, message)| self.is_stale(key, message, cx, now));
        for key in stale.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.release_reply(key);
        }
    }

    /// Whether the message has a reply that is past its TTL, and that nobody is about to collect.
    fn is_stale(&self, key: MessageKey, live: &LiveMessage, cx: &Context, now: Time) -> bool {
        let Some(settled_at) = live.record.settled_at.filter(|_| now > live.record.expires_at)
        else {
            return false;
        };
        // A restart forgets who is downloading, and the ServerApp may take a while to be back.
        let (since, patience) = match live.last_answered {
            Some(at) => (at, DOWNLOAD_WAIT),
            None if settled_at < cx.resumed_at => (settled_at, DOWNLOAD_WAIT),
            None => (settled_at, COLLECT_WAIT),
        };
        cx.uptime_since(since, now) > patience && self.envelope(key, Role::Reply).is_some()
    }
}

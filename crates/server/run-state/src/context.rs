//! What every part of the state needs: the settings, the server's uptime, and a place to leave
//! events and wake-ups.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    Actor, Event, EventKind, HumanDuration, Incident, NodeId, RunId, Settings, Subject, Time,
    TokenHash, event::Cause, outage::Outage,
};

/// What a held call waits for. A wake-up says only "look again".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    /// A run may be ready to claim.
    Queue,
    /// A site may have a run to decide on, or one to forget.
    Proposals,
    /// The node's pull may have an answer.
    Inbox(NodeId),
    /// The node may be due for a restart.
    Orders(NodeId),
    /// The run's phase has changed.
    Run(RunId),
    /// The run's log has grown, or the run has ended.
    Log(RunId),
    /// The token was revoked.
    Credential(TokenHash),
    /// A message of this batch was answered, or the run has ended.
    Batch(RunId, u64),
}

/// Whose history an event is in.
pub(crate) struct About {
    pub subject: Subject,
    pub run: Option<RunId>,
    pub node: Option<NodeId>,
}

#[derive(Default)]
pub(crate) struct Context {
    pub settings: Settings,
    pub started_at: Time,
    /// When the server last became able to serve. No deadline counts the time before.
    pub resumed_at: Time,
    pub outage: Outage,
    /// The account whose command is being carried out.
    pub acting: Option<String>,
    pub events: Vec<Event>,
    pub wakes: BTreeSet<Topic>,
}

impl Context {
    /// The time that counts against a deadline. The server's own downtime is left out.
    pub fn uptime_since(&self, since: Time, now: Time) -> Duration {
        now.since(since.max(self.resumed_at))
    }

    /// Returns the limit if more uptime than that has passed.
    pub fn exceeded(
        &self,
        since: Time,
        limit: Option<Duration>,
        now: Time,
    ) -> Option<HumanDuration> {
        limit.filter(|&limit| self.uptime_since(since, now) > limit).map(HumanDuration)
    }

    pub fn wake(&mut self, topic: Topic) {
        self.wakes.insert(topic);
    }

    pub fn event(
        &mut self,
        About { subject, run, node }: About,
        kind: EventKind,
        cause: Cause,
        at: Time,
    ) {
        let Cause { actor, text, is_routine } = cause;
        let account = self.acting.clone().filter(|_| actor == Actor::Operator);
        let cause = text.to_owned();
        self.events.push(Event { at, subject, run, node, kind, cause, actor, account, is_routine });
    }

    /// Records something that happened to neither a run nor a node.
    pub fn server_event(&mut self, kind: EventKind, cause: Cause, now: Time) {
        self.event(About { subject: Subject::Server, run: None, node: None }, kind, cause, now);
    }

    /// Records what an operator did.
    pub fn audit(&mut self, incident: Incident, what: &str, now: Time) {
        self.server_event(EventKind::Incident(incident), Actor::Operator.because(what), now);
    }
}

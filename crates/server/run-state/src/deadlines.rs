//! What the passing of time does to runs and messages.

use std::time::Duration;

use crate::{
    Actor, Blame, Claimant, ErrorCode, NodeState, Outcome, Phase, Role, RunId, Span, Stage, State,
    Time, Topic,
    message::{Message, MessageKey},
    run::Run,
};

/// A longer gap between ticks means that the server itself was frozen.
const FROZEN: Duration = Duration::from_secs(10);
/// How long a launched ServerApp gets to exit after it has reported a failure.
const EXIT_WAIT: Duration = Duration::from_secs(10);
/// How long a finished run still takes its ServerApp's last log lines.
const RETIRE_AFTER: Duration = Duration::from_secs(30);
/// A reply that came in time is kept at least this long. A ServerApp asks every 3 s.
const COLLECT_WAIT: Duration = Duration::from_secs(10);
/// How long a reply is kept past its TTL for a ServerApp that may be downloading it.
const DOWNLOAD_WAIT: Duration = Duration::from_mins(30);
/// A pending run says this soon what it waits for.
const FIRST_REPORT: Duration = Duration::from_secs(2);
const RAREST_REPORT: Duration = Duration::from_mins(30);

impl State {
    /// Applies every deadline. To be called several times a second.
    pub fn tick(&mut self, now: Time) {
        if now.since(self.last_tick) > FROZEN {
            self.resumed_at = now;
        }
        self.last_tick = now;

        self.check_nodes(now);
        let overdue: Vec<_> = (self.messages.iter())
            .filter_map(|(&key, message)| Some((key, self.message_overdue(message, now)?)))
            .collect();
        for (key, (code, cause)) in overdue {
            self.fail(key, code, &cause, now);
        }
        let stale =
            self.messages.iter().filter(|&(&key, message)| self.is_stale(key, message, now));
        for key in stale.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.release_reply(key);
        }
        // Before finished runs retire, since a campaign has to see how each ended.
        self.advance_campaigns(now);
        let mut awaits_nodes = None;
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            if self.is_held_back(&self.runs[&id].record, &mut awaits_nodes, now) {
                self.runs.volatile(id).pulse.last_held_back = now;
            }
            self.check_run(id, now);
        }
    }

    pub(crate) fn past(&self, since: Time, limit: Option<Duration>, now: Time) -> Option<Span> {
        limit.filter(|&limit| self.charged(since, now) > limit).map(Span)
    }

    fn message_overdue(&self, live: &Message, now: Time) -> Option<(ErrorCode, String)> {
        let message = &live.record;
        let node = || self.name_node(message.node);
        if message.stage.is_open() && now > message.expires_at {
            let ttl = Span(message.expires_at.since(message.sent_at));
            let cause = format!("{} did not answer within the message's TTL of {ttl}", node());
            return Some((ErrorCode::MessageUnavailable, cause));
        }
        match message.stage {
            Stage::Uploading => {
                let since = self.runs[&message.run].pulse.last_progress;
                let limit = self.past(since, self.settings.take_timeout, now)?;
                let cause =
                    format!("the ServerApp's upload for {} stood still for {limit}", node());
                Some((ErrorCode::MessageUnavailable, cause))
            }
            // The clock stands while the node holds another message.
            Stage::Queued => {
                let free =
                    self.nodes.get(&message.node).filter(|n| n.record.state == NodeState::Ready)?;
                free.pulse.last_call?;
                let since = free.pulse.free_since.max(live.queued_at);
                let limit = self.past(since, self.settings.take_timeout, now)?;
                Some((
                    ErrorCode::NodeUnavailable,
                    format!("{} did not take it within {limit}", node()),
                ))
            }
            _ => None,
        }
    }

    /// Whether the message has a reply that is past its TTL, and that nobody is about to collect.
    fn is_stale(&self, key: MessageKey, live: &Message, now: Time) -> bool {
        let Some(settled_at) = live.record.settled_at.filter(|_| now > live.record.expires_at)
        else {
            return false;
        };
        // A restart forgets who is downloading, and the ServerApp may take a while to be back.
        let (since, patience) = match live.last_answered {
            Some(at) => (at, DOWNLOAD_WAIT),
            None if settled_at < self.resumed_at => (settled_at, DOWNLOAD_WAIT),
            None => (settled_at, COLLECT_WAIT),
        };
        self.charged(since, now) > patience && self.parcel(key, Role::Reply).is_some()
    }

    fn check_run(&mut self, id: RunId, now: Time) {
        let run = &self.runs[&id];
        if let Some(at) = run.record.finished_at() {
            if now.since(at) > RETIRE_AFTER {
                self.retire(id);
            }
        } else if let Some((blame, details)) = run.record.spoiled() {
            self.blame(id, blame, details, now);
        } else if run.record.phase == Phase::Pending
            && let Some(details) = self.placement_overdue(&run.record, now)
        {
            self.blame(id, Blame::Placement, details, now);
        } else if let Some(details) = self.run_overdue(run, now) {
            self.finish(id, Outcome::Failed, details, Actor::Server, now);
        } else {
            if !run.record.is_running() {
                self.wake(Topic::Queue);
            }
            self.report_wait(id, now);
        }
    }

    fn run_overdue(&self, Run { record, pulse }: &Run, now: Time) -> Option<String> {
        match &record.phase {
            Phase::Pending => {
                let limit = self.past(record.submitted_at, self.settings.claim_timeout, now)?;
                // Time spent waiting for nodes is not the SuperExec's fault.
                self.past(pulse.last_held_back, self.settings.claim_timeout, now)?;
                Some(format!("no SuperExec claimed it within {limit}"))
            }
            Phase::Starting => {
                let limit =
                    self.past(record.claim.as_ref()?.at, self.settings.start_timeout, now)?;
                Some(format!("its ServerApp did not call in within {limit} of being started"))
            }
            Phase::Running => match pulse.last_call {
                Some(last_call) => {
                    let limit = self.past(last_call, self.settings.app_timeout, now)?;
                    Some(format!(
                        "its ServerApp has not called for {limit}: it died, froze or was cut off"
                    ))
                }
                None => {
                    let limit =
                        self.settings.app_timeout.map(|t| t.max(self.settings.restart_grace));
                    let limit = self.past(self.started_at, limit, now)?;
                    let silence = format!(
                        "its ServerApp has not called in the {limit} since the server restarted"
                    );
                    Some(match record.claimed_by(Claimant::Executor) {
                        true => format!("result lost: {silence}; it may have ended meanwhile"),
                        false => silence,
                    })
                }
            },
            Phase::Failing { details, at } => {
                self.past(*at, Some(EXIT_WAIT), now).map(|_| details.clone())
            }
            Phase::Completing { .. } | Phase::Finished { .. } => None,
        }
    }

    /// Writes what the run waits for into its log, each time that the wait has doubled.
    fn report_wait(&mut self, id: RunId, now: Time) {
        let Run { record, pulse } = &self.runs[&id];
        if now < pulse.report_at {
            return;
        }
        let usual = self.settings.report_after;
        let threshold =
            if record.phase == Phase::Pending { usual.min(FIRST_REPORT) } else { usual };
        let Some(wait) = self.wait(id, now) else { return };
        let age = now.since(wait.since);
        self.runs.volatile(id).pulse.report_at = if age < threshold {
            wait.since + threshold
        } else {
            self.tell(id, &wait.text, now);
            now + age.min(RAREST_REPORT).max(usual).max(FIRST_REPORT)
        };
    }

    fn retire(&mut self, id: RunId) {
        self.revoke_tokens(id);
        if let Some(Run { mut record, .. }) = self.runs.remove(id) {
            record.retired = true;
            self.journal.runs.push(record);
        }
    }
}

//! What lets a later attempt go on where a run was interrupted.
//!
//! The attempts that continue one another are a *lineage*, known by the id of the first. The runner
//! writes and reads its checkpoints. The state has only what the runner has said of them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Runs;
use crate::{Outcome, RunId, RunRecord, Time, context::Context};

/// A run's place in its lineage.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub lineage: RunId,
    /// From 1.
    pub number: u32,
    pub previous: Option<RunId>,
    /// How long all earlier attempts worked.
    pub earlier_time: Duration,
    /// Why the previous attempt took no checkpoint, if it said.
    pub earlier_obstacle: Option<String>,
    /// The most nodes that an earlier attempt had.
    pub earlier_nodes: u32,
}

impl Attempt {
    pub fn first(run: RunId) -> Self {
        Self {
            lineage: run,
            number: 1,
            previous: None,
            earlier_time: Duration::ZERO,
            earlier_obstacle: None,
            earlier_nodes: 0,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Recovery {
    /// Each of its messages names the `context.state` to start from, so Umbel's own nodes can restart.
    pub names_states: bool,
    /// Its ServerApp has entered a loop in which the runner takes checkpoints.
    pub is_in_loop: bool,
    /// Why it takes no more checkpoints.
    pub obstacle: Option<String>,
    /// The round of its latest checkpoint.
    pub checkpoint: Option<u32>,
    /// How many rounds that checkpoint covers, over all trainings and attempts.
    pub progress: u32,
    /// How long it had worked by then. Once it has ended, how long it worked in all.
    pub worked: Duration,
    pub resumed: Option<Resumed>,
    /// Why it began again from round 1.
    pub started_over: Option<String>,
}

/// The checkpoint that a run went on from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resumed {
    /// The attempt that took it.
    pub run: RunId,
    pub training: u32,
    pub round: u32,
    /// Whether the next round's messages, and the arrays in their replies, equal those of the
    /// interrupted attempt. `None` while there is nothing to compare.
    pub messages_matched: Option<bool>,
    pub replies_matched: Option<bool>,
}

/// What is to be said of the rounds so far. A checkpoint keeps it, so that resuming hides nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Losses {
    short: Option<String>,
    client_error: Option<String>,
    error_replies: u64,
    has_usable_reply: bool,
    warning: Option<String>,
}

/// What the runner says about a run's checkpoints.
#[derive(Clone, Debug)]
pub enum RecoveryNews {
    EnteredLoop,
    Obstacle(String),
    Checkpoint { round: u32, progress: u32 },
    StartedOver(String),
    Resumed(Resumed, Losses),
    Compared { messages: Option<bool>, replies: Option<bool> },
}

impl RunRecord {
    /// How long it and its earlier attempts worked, once it has ended.
    pub fn time_worked(&self) -> Duration {
        let earlier = self.options.attempt.as_ref().map(|attempt| attempt.earlier_time);
        earlier.unwrap_or_default() + self.recovery.worked
    }

    /// `None` unless it has ended without completing, and may be resumed.
    pub fn next_attempt(&self) -> Option<Attempt> {
        self.outcome().filter(|&outcome| outcome != Outcome::Completed)?;
        let own = self.options.attempt.as_ref()?;
        Some(Attempt {
            lineage: own.lineage,
            number: own.number.saturating_add(1),
            previous: Some(self.id),
            earlier_time: self.time_worked(),
            earlier_obstacle: self.recovery.obstacle.clone(),
            earlier_nodes: own.earlier_nodes.max(self.nodes),
        })
    }

    /// Whether it would take a checkpoint at the end of its round, if it were asked to.
    pub fn takes_checkpoints(&self) -> bool {
        self.is_running() && self.recovery.is_in_loop && self.recovery.obstacle.is_none()
    }

    pub fn losses(&self) -> Losses {
        Losses {
            short: self.short.clone(),
            client_error: self.client_error.clone(),
            error_replies: self.error_replies,
            has_usable_reply: self.has_usable_reply,
            warning: self.warning.clone(),
        }
    }
}

impl Runs {
    /// Whether a node of Umbel's own loses nothing of this run by a restart.
    pub(crate) fn names_states(&self, id: RunId) -> bool {
        self.running(id).is_ok_and(|run| run.recovery.names_states)
    }

    pub(crate) fn expect_named_states(&mut self, id: RunId) {
        self.edit(id).recovery.names_states = true;
    }

    /// A ServerApp that this server process has never heard from may have died long before it.
    pub(super) fn note_end_of_work(
        &mut self,
        id: RunId,
        outcome: Outcome,
        cx: &Context,
        now: Time,
    ) {
        let was_seen = self.activity(id).last_call.is_some() || outcome == Outcome::Completed;
        let record = self.edit(id);
        let Some(began) = record.claim.as_ref().map(|claim| claim.at) else { return };
        let end = match was_seen || began >= cx.started_at {
            true => Some(now),
            false => Some(record.logged_at).filter(|&at| at < cx.started_at),
        };
        record.recovery.worked = record.recovery.worked.max(end.unwrap_or(began).since(began));
    }

    /// A repeat changes nothing.
    pub(crate) fn take_news(&mut self, id: RunId, news: RecoveryNews, cx: &mut Context, now: Time) {
        let record = self.edit(id);
        let (before, recovery) = (record.recovery.clone(), &mut record.recovery);
        let line = match news {
            RecoveryNews::EnteredLoop => return recovery.is_in_loop = true,
            RecoveryNews::Checkpoint { round, progress } => {
                (recovery.checkpoint, recovery.progress) = (Some(round), progress);
                recovery.worked = now.since(record.claim.as_ref().map_or(now, |claim| claim.at));
                return;
            }
            RecoveryNews::Obstacle(cause) => {
                let further = if recovery.checkpoint.is_some() { " further" } else { "" };
                let cause = recovery.obstacle.get_or_insert(cause);
                format!("no{further} checkpoint is taken of this run, because {cause}")
            }
            RecoveryNews::StartedOver(cause) => {
                let cause = recovery.started_over.insert(cause);
                format!("starting over from round 1, because {cause}")
            }
            RecoveryNews::Resumed(resumed @ Resumed { run, round, .. }, losses) => {
                (recovery.resumed, recovery.checkpoint) = (Some(resumed), Some(round));
                record.short = losses.short.or(record.short.take());
                record.client_error = losses.client_error.or(record.client_error.take());
                record.error_replies = record.error_replies.max(losses.error_replies);
                record.has_usable_reply |= losses.has_usable_reply;
                for warning in losses.warning.iter().flat_map(|all| all.split("; ")) {
                    self.warn(id, warning, cx, now);
                }
                format!(
                    "resuming after round {round} of run {run}. Later rounds are sent again, which a privacy accountant does not count"
                )
            }
            RecoveryNews::Compared { messages, replies } => {
                let Some(resumed) = &mut recovery.resumed else { return };
                (resumed.messages_matched, resumed.replies_matched) = (messages, replies);
                let round = resumed.round.saturating_add(1);
                let difference = match (messages, replies) {
                    (Some(false), _) => "the messages",
                    (_, Some(false)) => "the arrays in the replies",
                    (Some(true), _) => "",
                    (None, _) => {
                        let line = format!(
                            "the interrupted attempt left no messages of round {round} to compare with"
                        );
                        return self.tell(id, &line, cx, now);
                    }
                };
                if !difference.is_empty() {
                    let warning = format!(
                        "it was resumed, and {difference} of round {round} differed from the interrupted attempt's: the app is not seeded, or has state that no checkpoint holds"
                    );
                    self.warn(id, &warning, cx, now);
                    return;
                }
                format!("the messages of round {round} matched the interrupted attempt's")
            }
        };
        if self.runs[&id].record.recovery != before {
            self.tell(id, &line, cx, now);
        }
    }
}

//! What lets a later attempt go on where a run was interrupted.
//!
//! The attempts that continue one another are a *lineage*, known by the id of the first. The runner
//! writes and reads its checkpoints. The state has only what the runner has said of them.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::Runs;
use crate::{NodeId, Outcome, RunId, RunRecord, Time, context::Context};

const AFTER_ALL: &str = "checkpoints are taken of this run after all";

/// A run's place in its lineage.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub lineage: RunId,
    /// From 1.
    pub number: u32,
    pub previous: Option<RunId>,
    /// How long all earlier attempts worked.
    pub earlier_time: Duration,
    /// Why the previous attempt took no checkpoint, if it said.
    pub earlier_obstacle: Option<String>,
    /// The latest checkpoint that an earlier attempt has reported.
    #[serde(default)]
    pub earlier_checkpoint: Option<CheckpointName>,
    #[serde(default)]
    pub course: Course,
    /// The nodes of the checkpoint that were away. A campaign's attempt waits for them.
    #[serde(default)]
    pub awaited: BTreeSet<NodeId>,
    /// An earlier attempt could not go on from its checkpoint, and waiting would not have helped.
    #[serde(default)]
    pub follows_a_refusal: bool,
}

/// What an attempt is to do with its lineage's checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Course {
    /// Go on from the latest usable checkpoint, with the nodes that it has.
    #[default]
    GoOn,
    /// The same, with the nodes that are there now.
    GoOnWithOtherNodes,
    /// Delete the checkpoints and begin with round 1. The text says why.
    StartOver(String),
}

/// Is displayed as the stem of the checkpoint's files, which `checkpoints.py` writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("{training:03}-{round:09}-{run}")]
pub struct CheckpointName {
    /// The attempt that took it.
    pub run: RunId,
    /// 0 if the app has saved its own state.
    pub training: u32,
    pub round: u32,
}

impl Attempt {
    pub fn first(run: RunId) -> Self {
        Self { lineage: run, number: 1, ..Self::default() }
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
    /// That checkpoint's training, if this attempt has taken it.
    pub training: Option<u32>,
    /// How many rounds that checkpoint covers, over all trainings and attempts.
    pub progress: u32,
    /// How long it had worked by then. Once it has ended, how long it worked in all.
    pub worked: Duration,
    pub resumed: Option<Resumed>,
    /// Why it began again from round 1.
    pub started_over: Option<String>,
    /// Its app goes on by its own code, from what it has saved in `UMBEL_CHECKPOINT_DIR`.
    pub resumes_by_itself: bool,
    /// Why it could not go on from its checkpoint, and has failed.
    pub refusal: Option<String>,
    /// The nodes that were away then, if the next attempt is to wait for them.
    pub awaited: BTreeSet<NodeId>,
    /// The nodes that its checkpoint does not have, and that its ServerApp is not shown.
    pub left_out: BTreeSet<NodeId>,
    /// How its nodes differ from its checkpoint's, if it went on in spite of that.
    pub other_nodes: Option<String>,
    /// It has stopped after this round, as its search had asked.
    pub paused_after: Option<u32>,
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
    Checkpoint { training: u32, round: u32, progress: u32 },
    ResumesByItself,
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
        let Recovery { refusal, awaited, started_over, .. } = &self.recovery;
        let lasting_refusal = refusal.as_ref().filter(|_| awaited.is_empty());
        let course = match (lasting_refusal, &own.course) {
            (Some(cause), _) => {
                Course::StartOver(format!("run {} could not be resumed: {cause}", self.id))
            }
            (None, Course::StartOver(_)) if started_over.is_none() => own.course.clone(),
            (None, _) => Course::GoOn,
        };
        Some(Attempt {
            lineage: own.lineage,
            number: own.number.saturating_add(1),
            previous: Some(self.id),
            earlier_time: self.time_worked(),
            earlier_obstacle: self.recovery.obstacle.clone(),
            earlier_checkpoint: self.last_checkpoint(),
            course,
            awaited: if self.started_at.is_some() { awaited } else { &own.awaited }.clone(),
            follows_a_refusal: own.follows_a_refusal || lasting_refusal.is_some(),
        })
    }

    /// The checkpoint that it has taken last, or else the one that it went on from or was to.
    pub fn last_checkpoint(&self) -> Option<CheckpointName> {
        let Recovery { checkpoint, training, resumed, started_over, .. } = &self.recovery;
        match (*checkpoint, *training, *resumed) {
            (Some(_), None, Some(Resumed { run, training, round, .. })) => {
                Some(CheckpointName { run, training, round })
            }
            (Some(round), training, _) => {
                Some(CheckpointName { run: self.id, training: training.unwrap_or(1), round })
            }
            (None, ..) if started_over.is_some() => None,
            (None, ..) => self.options.attempt.as_ref()?.earlier_checkpoint,
        }
    }

    /// `None` unless an earlier attempt has left a checkpoint.
    pub(crate) fn course(&self) -> Option<&Course> {
        let attempt = self.options.attempt.as_ref()?;
        attempt.earlier_checkpoint.map(|_| &attempt.course)
    }

    /// Whether it is to go on from a checkpoint, and it is not known yet whether it can.
    pub fn is_resuming(&self) -> bool {
        let Recovery { resumed, started_over, resumes_by_itself, .. } = &self.recovery;
        matches!(self.course(), Some(Course::GoOn | Course::GoOnWithOtherNodes))
            && self.outcome().is_none()
            && !(resumed.is_some() || started_over.is_some() || *resumes_by_itself)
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

    pub(crate) fn recovery_mut(&mut self, id: RunId) -> &mut Recovery {
        &mut self.edit(id).recovery
    }

    /// The nodes that it was given before these were left out do not count as its own.
    pub(crate) fn leave_out(&mut self, id: RunId, left_out: BTreeSet<NodeId>, remaining: usize) {
        let record = self.edit(id);
        (record.recovery.left_out, record.nodes) = (left_out, remaining as u32);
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
            RecoveryNews::EnteredLoop => {
                recovery.is_in_loop = true;
                let Some(_) = recovery.obstacle.take() else { return };
                AFTER_ALL.to_owned()
            }
            RecoveryNews::Checkpoint { training, round, progress } => {
                (recovery.checkpoint, recovery.progress) = (Some(round), progress);
                recovery.training = Some(training);
                recovery.worked = now.since(record.claim.as_ref().map_or(now, |claim| claim.at));
                let Some(_) = recovery.obstacle.take() else { return };
                AFTER_ALL.to_owned()
            }
            RecoveryNews::ResumesByItself => {
                recovery.resumes_by_itself = true;
                "UMBEL_CHECKPOINT_DIR has what the last attempt saved there".to_owned()
            }
            RecoveryNews::Obstacle(cause) => {
                let further = if recovery.checkpoint.is_some() { " further" } else { "" };
                let cause = recovery.obstacle.insert(cause);
                format!("no{further} checkpoint is taken of this run, because {cause}")
            }
            RecoveryNews::StartedOver(cause) => {
                let cause = recovery.started_over.insert(cause);
                format!("starting over from round 1, because {cause}")
            }
            RecoveryNews::Resumed(resumed @ Resumed { run, round, .. }, losses) => {
                (recovery.resumed, recovery.checkpoint) = (Some(resumed), Some(round));
                recovery.training = None;
                record.short = losses.short.or(record.short.take());
                record.client_error = losses.client_error.or(record.client_error.take());
                record.error_replies = record.error_replies.max(losses.error_replies);
                record.has_usable_reply |= losses.has_usable_reply;
                for warning in losses.warning.iter().flat_map(|all| all.split("; ")) {
                    self.warn(id, warning, cx, now);
                }
                format!("resuming after round {round} of run {run}")
            }
            RecoveryNews::Compared { messages, replies } => {
                let Some(resumed) = &mut recovery.resumed else { return };
                (resumed.messages_matched, resumed.replies_matched) = (messages, replies);
                let round = resumed.round.saturating_add(1);
                let (what, verb) = match (messages, replies) {
                    (Some(false), _) => ("the messages", "differed from"),
                    (_, Some(false)) => ("the arrays in the replies", "differed from"),
                    (Some(true), _) => ("the messages", "matched"),
                    (None, _) => {
                        let line = format!(
                            "the interrupted attempt left no messages of round {round} to compare with"
                        );
                        return self.tell(id, &line, cx, now);
                    }
                };
                format!("{what} of round {round} {verb} the interrupted attempt's")
            }
        };
        if self.runs[&id].record.recovery != before {
            self.tell(id, &line, cx, now);
        }
    }
}

//! The legal moves of a run, and how it ends.

use super::Runs;
use crate::{
    Actor, Blame, Claimant, EventKind, Outcome, Phase, RunId, RunRecord, Subject, Time, Topic,
    context::{About, Context},
};

/// What can happen to a run.
pub(crate) enum RunStep {
    Claim(Claimant),
    /// The launcher claimed the run and never started its ServerApp.
    Unclaim,
    /// The ServerApp fetches its input.
    Start,
    /// The ServerApp reports how it ended.
    Report(Outcome, String),
    /// The server has seen the run end. What the ServerApp has reported stands.
    Conclude(Outcome, String),
    /// A deadline has passed.
    TimeOut(String),
    Stop(String),
}

impl RunRecord {
    /// The legal moves of a run. Returns its next phase and who brings that about, or `None` if the
    /// step does not apply in the present phase.
    fn after(&self, step: RunStep, at: Time) -> Option<(Phase, Actor)> {
        use Outcome::*;
        use Phase::*;
        use RunStep::*;
        let end = |outcome, details| Finished { outcome, details, at };
        // The launcher or `umbel executor` still has to see the process exit and to store its results.
        let is_launched = self.claimed_by(Claimant::Launcher) || self.output_offset.is_some();
        Some(match (&self.phase, step) {
            (Pending, Claim(Claimant::Launcher)) => (Starting, Actor::Server),
            (Pending, Claim(Claimant::Executor)) => (Starting, Actor::Executor),
            (Pending, Unclaim | Start | Report(..)) => return None,

            (Starting, Start) => (Running, Actor::App),
            (Starting, Unclaim) => (Pending, Actor::Server),
            (Starting, Report(_, details)) => {
                let details =
                    format!("the ServerApp ended before it had fetched its input. {details}");
                (end(Failed, details), Actor::App)
            }
            (Starting, Claim(_)) => return None,

            (Running, Report(Failed, details)) if is_launched => {
                (Failing { details, at }, Actor::App)
            }
            (Running, Report(Completed, details)) if is_launched => {
                (Completing { details }, Actor::App)
            }
            (Running, Report(outcome, details)) => (end(outcome, details), Actor::App),
            (Running, Claim(_) | Unclaim | Start) => return None,

            (Pending | Starting | Running, Conclude(outcome, details)) => {
                (end(outcome, details), Actor::Server)
            }
            (Pending | Starting | Running | Failing { .. }, TimeOut(details)) => {
                (end(Failed, details), Actor::Server)
            }
            (Pending | Starting | Running | Failing { .. } | Completing { .. }, Stop(details)) => {
                (end(Stopped, details), Actor::Operator)
            }

            (Failing { details: reported, .. }, Conclude(_, details)) => {
                let details = format!("{}; {details}", reported.trim_end_matches(['.', '\n']));
                (end(Failed, details), Actor::Server)
            }
            (Failing { .. }, Claim(_) | Unclaim | Start | Report(..)) => return None,

            (Completing { details }, Conclude(..)) => (end(Completed, details.clone()), Actor::App),
            (Completing { .. }, Claim(_) | Unclaim | Start | Report(..) | TimeOut(_)) => {
                return None;
            }

            (
                Finished { .. },
                Claim(_) | Unclaim | Start | Report(..) | Conclude(..) | TimeOut(_) | Stop(_),
            ) => return None,
        })
    }
}

impl Runs {
    /// Makes the move if it is legal, and returns whether it was.
    pub(crate) fn advance(
        &mut self,
        id: RunId,
        step: RunStep,
        cx: &mut Context,
        now: Time,
    ) -> bool {
        let Some((phase, actor)) = self.get(id).and_then(|run| run.after(step, now)) else {
            return false;
        };
        let cause = match phase {
            Phase::Finished { outcome, details, .. } => {
                self.finish(id, outcome, details, actor, cx, now);
                return true;
            }
            // Users see these two as running, so there is no event.
            Phase::Failing { .. } | Phase::Completing { .. } => None,
            Phase::Pending => {
                Some("the server was interrupted before it had started the ServerApp")
            }
            Phase::Starting if actor == Actor::Executor => Some("a SuperExec claimed it"),
            Phase::Starting => Some("Umbel is starting its ServerApp"),
            Phase::Running => Some("its ServerApp called in"),
        };
        self.enter(id, phase, cx, now);
        cause.inspect(|cause| self.record_status(id, actor, cause, cx, now));
        true
    }

    fn finish(
        &mut self,
        id: RunId,
        outcome: Outcome,
        details: String,
        actor: Actor,
        cx: &mut Context,
        now: Time,
    ) {
        self.note_end_of_work(id, outcome, cx, now);
        let record = self.edit(id);
        let (outcome, details) =
            match record.hidden_failure().filter(|_| outcome == Outcome::Completed) {
                Some(details) => (Outcome::Failed, details),
                None => (outcome, details),
            };
        let is_own = actor == Actor::App || matches!(record.phase, Phase::Failing { .. });
        let blame = record.blame.unwrap_or(if is_own { Blame::App } else { Blame::Infrastructure });
        record.blame = (outcome == Outcome::Failed).then_some(match blame {
            // Apps raise when replies are missing.
            Blame::App if record.short.is_some() => Blame::Infrastructure,
            other => other,
        });
        let cause = if details.is_empty() { "its ServerApp ended" } else { &details }.to_owned();
        match (outcome, &self.runs[&id].record.short) {
            (Outcome::Completed, None) if details.is_empty() => {}
            (Outcome::Completed, Some(loss)) => {
                self.tell(id, &format!("run completed, but short: {loss}"), cx, now);
            }
            _ => self.tell(id, &format!("run {outcome}: {cause}"), cx, now),
        }
        self.enter(id, Phase::Finished { outcome, details, at: now }, cx, now);
        self.record_status(id, actor, &cause, cx, now);
        cx.wake(Topic::Log(id));
    }

    fn enter(&mut self, id: RunId, phase: Phase, cx: &mut Context, now: Time) {
        self.edit(id).phase = phase;
        self.note_progress(id, cx, now);
        cx.wake(Topic::Run(id));
    }

    pub(super) fn record_status(
        &self,
        id: RunId,
        actor: Actor,
        cause: &str,
        cx: &mut Context,
        now: Time,
    ) {
        let kind = EventKind::Run(self.runs[&id].record.status());
        let about = About { subject: Subject::Run, run: Some(id), node: None };
        cx.event(about, kind, actor.because(cause), now);
    }
}

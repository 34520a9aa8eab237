//! Runs take checkpoints, and later attempts go on from them.

use std::num::NonZeroU32;

use super::State;
use crate::{Losses, NewRun, Outcome, RecoveryNews, Refusal, RunId, RunOptions, RunRecord, Time};

impl State {
    /// Umbel's runner is about to call the run's ServerApp.
    pub fn expect_checkpoints(&mut self, run: RunId) -> Result<(), Refusal> {
        self.runs.unfinished(run)?;
        self.runs.expect_named_states(run);
        Ok(())
    }

    pub fn take_news(&mut self, run: RunId, news: RecoveryNews, now: Time) -> Result<(), Refusal> {
        self.runs.running(run)?;
        self.runs.take_news(run, news, &mut self.cx, now);
        Ok(())
    }

    /// Makes the run short for a loss that only its runner sees, unless it is short already.
    pub fn take_loss(&mut self, run: RunId, loss: &str, now: Time) -> Result<(), Refusal> {
        if self.runs.running(run)?.short.is_none() {
            self.runs.mark_short(run, None, loss, &mut self.cx, now);
        }
        Ok(())
    }

    /// What a checkpoint must keep of the run. `None` for a run that is about to fail for a loss:
    /// its next attempt must not build on the round that had the loss.
    pub fn losses_to_keep(&self, run: RunId) -> Result<Option<Losses>, Refusal> {
        let record = self.runs.running(run)?;
        Ok(record.disqualification().is_none().then(|| record.losses()))
    }

    /// Submits the attempt after `last`, which is the latest of a plain run's lineage.
    pub fn resume_run(&mut self, id: RunId, last: &RunRecord, now: Time) -> Result<(), Refusal> {
        let refuse = |reason: &str| Refusal::NotResumable(last.id, reason.to_owned());
        if let Some(campaign) = &last.options.campaign {
            return Err(refuse(&format!(
                "it is an attempt in campaign {campaign}, which resumes its own runs; see `umbel campaign retry`"
            )));
        }
        let attempt = last.next_attempt().ok_or_else(|| match last.outcome() {
            None => refuse("it has not ended"),
            Some(Outcome::Completed) => refuse("it has completed"),
            Some(_) => refuse("it was submitted by `flwr run`, or with --no-resume"),
        })?;
        let is_successor = |run: &&RunRecord| {
            run.options.attempt.as_ref().is_some_and(|other| other.previous == Some(last.id))
        };
        if let Some(other) = self.runs.iter().find(is_successor) {
            return Err(refuse(&format!("run {} has taken it up", other.id)));
        }
        let mut placement = last.options.placement.clone();
        // With fewer nodes than its checkpoint has, it would start over.
        if self.nodes.minimum(&placement).is_none() && !last.is_simulation() {
            placement.min_nodes = NonZeroU32::new(attempt.earlier_nodes);
        }
        let line = format!("attempt {}, after run {}", attempt.number, last.id);
        let options = RunOptions { placement, attempt: Some(attempt), ..last.options.clone() };
        let new = NewRun { id, app: last.app.clone(), config: last.config.clone(), options };
        self.nodes.federations().admit(
            &new.options.placement,
            new.options.execution.clone(),
            &self.cx,
        )?;
        self.runs.add(new, last.owner.clone(), &mut self.cx, now);
        self.remark(id, &line, now);
        Ok(())
    }

    /// Whether a later attempt may yet need the checkpoints of a lineage, whose latest run is `last`.
    pub fn needs_checkpoints(&self, last: &RunRecord) -> bool {
        let Some(name) = &last.options.campaign else {
            return last.outcome() != Some(Outcome::Completed);
        };
        let lineage = last.options.attempt.as_ref().map(|attempt| attempt.lineage);
        let points = self.campaigns.named(name).map(|campaign| self.campaigns.points(campaign.id));
        last.outcome() != Some(Outcome::Completed)
            && points
                .into_iter()
                .flatten()
                .any(|point| point.next_attempt.as_ref().map(|attempt| attempt.lineage) == lineage)
    }
}

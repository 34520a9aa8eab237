//! Runs take checkpoints, and later attempts go on from them.

use std::collections::BTreeSet;

use super::State;
use crate::{
    Attempt, Blame, Course, Losses, NewRun, NodeId, Outcome, PointStatus, RecoveryNews, Refusal,
    RunId, RunOptions, RunRecord, Time, Topic,
};

/// Which nodes an attempt has, beside those of its checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gathering {
    Same,
    /// It goes on with other nodes, and its result says so.
    Other,
    /// It must not go on. The text names the nodes that are away.
    Lacking(String),
}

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

    /// Says how an attempt begins, where that is known without its runner. It may end the run.
    pub(super) fn begin_attempt(&mut self, id: RunId, now: Time) -> Result<(), Refusal> {
        let run = self.runs.running(id)?;
        let Some(attempt) = run.options.attempt.clone() else { return Ok(()) };
        let is_plain = run.options.campaign.is_none();
        let stock = (!run.recovery.names_states)
            .then(|| "Flower's own program calls its ServerApp".to_owned());
        match (attempt.course, &stock) {
            (Course::StartOver(cause), _) => {
                self.take_news(id, RecoveryNews::StartedOver(cause.clone()), now)?;
                if attempt.earlier_checkpoint.is_some() {
                    self.warn(id, &format!("it started over, because {cause}"), now);
                }
            }
            (_, Some(cause)) if attempt.earlier_checkpoint.is_some() => {
                return self.refuse_to_go_on(id, cause, now);
            }
            (_, Some(cause)) if attempt.previous.is_some() => {
                self.take_news(id, RecoveryNews::StartedOver(cause.clone()), now)?;
            }
            (Course::GoOn | Course::GoOnWithOtherNodes, _) => {}
        }
        match stock {
            // The log of a run on Flower's own programs stays as it is on Flower's server.
            Some(cause) if is_plain => self.runs.recovery_mut(id).obstacle = Some(cause),
            Some(cause) => self.take_news(id, RecoveryNews::Obstacle(cause), now)?,
            None => {}
        }
        Ok(())
    }

    /// Fails an attempt that cannot go on from its checkpoint, and keeps the checkpoints.
    pub fn refuse_to_go_on(&mut self, id: RunId, cause: &str, now: Time) -> Result<(), Refusal> {
        let run = self.runs.unfinished(id)?;
        // A campaign starts over after this. From the second time on that costs one of its retries,
        // or a run that is longer than a job and can never be resumed would be tried for ever.
        let is_repeated = run.options.attempt.as_ref().is_some_and(|own| own.follows_a_refusal)
            && run.recovery.awaited.is_empty();
        let blame = if is_repeated { Blame::Infrastructure } else { Blame::Interruption };
        self.runs.recovery_mut(id).refusal = Some(cause.to_owned());
        self.blame(id, blame, format!("cannot go on from its checkpoint: {cause}"), now);
        Ok(())
    }

    /// What `umbel resume` does not wait for: the nodes that a pending attempt's placement lacks,
    /// once none is about to be free.
    pub(super) fn lack_to_refuse(&self, run: &RunRecord, now: Time) -> Option<String> {
        let is_refusable = run.options.campaign.is_none()
            && run.course() == Some(&Course::GoOn)
            && !run.is_simulation()
            && self.nodes.sites_awaited(run, &self.cx, now).is_empty()
            && self.nodes.awaited(&run.options.placement, &self.cx, now).next().is_none();
        let lack = is_refusable.then(|| self.explain().describe_lack(run, now))??;
        Some(format!("not all of its nodes are there: {lack}"))
    }

    /// Gives a running attempt the nodes that its checkpoint has, and no others, if all are there.
    pub fn gather_nodes(
        &mut self,
        id: RunId,
        wanted: &BTreeSet<NodeId>,
        now: Time,
    ) -> Result<Gathering, Refusal> {
        let options = &self.runs.running(id)?.options;
        let needs_all_nodes = options.needs_all_nodes;
        let may_drop_nodes = options.campaign.is_some() && !needs_all_nodes;
        let is_asked_for = (options.attempt.as_ref())
            .is_some_and(|attempt| attempt.course == Course::GoOnWithOtherNodes);
        // The runner asks again if it has to go back to an earlier checkpoint.
        let recovery = self.runs.recovery_mut(id);
        (recovery.left_out, recovery.other_nodes) = (BTreeSet::new(), None);
        self.cx.wake(Topic::Proposals);
        let present = BTreeSet::from_iter(self.add_participants(id, now));
        let (away, joined) = (wanted - &present, &present - wanted);
        let (without, with) = (self.explain().name_ids(&away), self.explain().name_ids(&joined));

        if away.is_empty() && (joined.is_empty() || !is_asked_for) {
            let suitable = self.nodes.suitable_for(self.runs.running(id)?);
            let left_out = suitable.filter(|node| !wanted.contains(node)).collect();
            self.runs.leave_out(id, left_out, wanted.len());
            if !joined.is_empty() {
                self.nodes.remove_participants(id, &joined);
                self.remark(id, &format!("leaving out {with}, which its checkpoint lacks"), now);
            }
            return Ok(Gathering::Same);
        }
        if is_asked_for || may_drop_nodes {
            let difference = match (away.is_empty(), joined.is_empty()) {
                (false, false) => format!("without {without}, and with {with}"),
                (false, true) => format!("without {without}"),
                (true, _) => format!("with {with}"),
            };
            self.warn(id, &format!("it was resumed with other nodes: {difference}"), now);
            self.runs.recovery_mut(id).other_nodes = Some(difference);
            return Ok(Gathering::Other);
        }
        let suitable = BTreeSet::from_iter(self.nodes.suitable_for(self.runs.running(id)?));
        if needs_all_nodes && away.is_subset(&suitable) {
            self.runs.recovery_mut(id).awaited = away;
        }
        Ok(Gathering::Lacking(format!("not all of its nodes are there: it lacks {without}")))
    }

    /// Submits the attempt after `last`, which is the latest of a plain run's lineage.
    pub fn resume_run(
        &mut self,
        id: RunId,
        last: &RunRecord,
        course: Course,
        now: Time,
    ) -> Result<(), Refusal> {
        let refuse = |reason: &str| Refusal::NotResumable(last.id, reason.to_owned());
        if let Some(campaign) = &last.options.campaign {
            return Err(Refusal::ResumedByCampaign(last.id, campaign.clone()));
        }
        let attempt = last.next_attempt().ok_or_else(|| match last.outcome() {
            None => refuse("it has not ended"),
            Some(Outcome::Completed) => refuse("it has completed"),
            Some(_) => refuse("it was submitted without checkpoints, as with --no-resume"),
        })?;
        let is_successor = |run: &&RunRecord| {
            run.options.attempt.as_ref().is_some_and(|other| other.previous == Some(last.id))
        };
        if let Some(other) = self.runs.iter().find(is_successor) {
            return Err(refuse(&format!("run {} has taken it up", other.id)));
        }
        let line = format!("attempt {}, after run {}", attempt.number, last.id);
        let options =
            RunOptions { attempt: Some(Attempt { course, ..attempt }), ..last.options.clone() };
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

    /// Whether the checkpoints of a lineage, whose latest run is `last`, are to be kept. Those of a
    /// campaign's run that failed by the app's fault have its model, and stay until it is retried.
    pub fn needs_checkpoints(&self, last: &RunRecord) -> bool {
        let Some(name) = &last.options.campaign else {
            return last.outcome() != Some(Outcome::Completed);
        };
        let lineage = last.options.attempt.as_ref().map(|attempt| attempt.lineage);
        let points = self.campaigns.named(name).map(|campaign| self.campaigns.points(campaign.id));
        last.outcome() != Some(Outcome::Completed)
            && points.into_iter().flatten().filter(|it| it.status != PointStatus::Pruned).any(
                |point| {
                    point.attempts.last() == Some(&last.id)
                        || point.next_attempt.as_ref().map(|attempt| attempt.lineage) == lineage
                },
            )
    }
}

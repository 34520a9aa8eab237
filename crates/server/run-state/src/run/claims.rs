//! A run is claimed, and its ServerApp shows which run it belongs to.

use std::time::Duration;

use super::{RunStep, Runs};
use crate::{
    Actor, Claim, Claimant, Phase, Refusal, RunId, RunRecord, Showing, Time, TokenHash, Topic,
    context::Context,
};

/// A SuperExec's claim is offered again after this long without a call from its ServerApp.
const CLAIM_AGAIN: Duration = Duration::from_secs(30);
const MOST_CLAIMS: usize = 3;

/// How a ServerApp's call shows which run it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppProof {
    Token(TokenHash),
    /// It only names the run, on a shared listener.
    Named(RunId),
    /// It names the run on the private listener of that run.
    Private(RunId),
}

impl Runs {
    /// Whether a SuperExec claimed the run so long ago, with no call since, that the answer to its
    /// claim has probably been lost.
    pub(crate) fn is_offered_again(run: &RunRecord, cx: &Context, now: Time) -> bool {
        run.phase == Phase::Starting
            && run.claim.as_ref().is_some_and(|claim| {
                claim.by == Claimant::Executor
                    && !claim.called_in
                    && claim.tokens.len() < MOST_CLAIMS
                    && cx.uptime_since(claim.at, now) > CLAIM_AGAIN * claim.tokens.len() as u32
            })
    }

    /// Returns whether this is the run's first claim.
    pub(crate) fn claim(
        &mut self,
        id: RunId,
        by: Claimant,
        token: TokenHash,
        cx: &mut Context,
        now: Time,
    ) -> bool {
        self.tokens.insert(token, id);
        let record = self.edit(id);
        if let Some(claim) = &mut record.claim {
            claim.tokens.push(token);
            let cause = "a SuperExec claimed it again, since no ServerApp had called in";
            self.record_status(id, Actor::Executor, cause, cx, now);
            return false;
        }
        record.claim =
            Some(Claim { by, at: now, tokens: vec![token], called_in: false, tokenless: false });
        if by == Claimant::Launcher {
            record.output_offset.get_or_insert(0);
        }
        self.advance(id, RunStep::Claim(by), cx, now)
    }

    /// Puts a starting run back in the queue, and returns whether it did.
    pub(crate) fn unclaim(&mut self, id: RunId, cx: &mut Context, now: Time) -> bool {
        let is_pending = self.advance(id, RunStep::Unclaim, cx, now);
        if is_pending {
            self.revoke_tokens(id);
            self.edit(id).claim = None;
            cx.wake(Topic::Queue);
        }
        is_pending
    }

    pub(super) fn revoke_tokens(&mut self, id: RunId) {
        for token in self.runs[&id].record.claim.iter().flat_map(|claim| &claim.tokens) {
            self.tokens.remove(token);
        }
    }

    /// The run of a calling ServerApp, which may have ended a moment ago. Renews its lease.
    pub(crate) fn admit_app(&mut self, proof: AppProof, now: Time) -> Result<RunId, Refusal> {
        let id = match proof {
            AppProof::Token(token) => {
                let id = *self.tokens.get(&token).ok_or(Refusal::UnknownToken)?;
                if self.runs[&id].record.claim.as_ref().is_some_and(|claim| !claim.called_in) {
                    self.revoke_tokens(id);
                    self.tokens.insert(token, id);
                    if let Some(claim) = &mut self.runs.edit(id).record.claim {
                        (claim.tokens, claim.called_in) = (vec![token], true);
                    }
                }
                id
            }
            AppProof::Named(id) | AppProof::Private(id) => {
                let claim = self.get(id).ok_or(Refusal::NotRunning(id))?.claim.as_ref();
                let is_private = matches!(proof, AppProof::Private(_));
                if !claim.is_some_and(|c| c.tokenless && (is_private || c.by == Claimant::Executor))
                {
                    return Err(Refusal::NotYourRun(id));
                }
                id
            }
        };
        self.activity_mut(id).last_call = Some(now);
        Ok(id)
    }

    pub(crate) fn start(&mut self, id: RunId, showing: Showing, cx: &mut Context, now: Time) {
        if self.advance(id, RunStep::Start, cx, now) {
            let record = self.edit(id);
            record.started_at = Some(now);
            record.claim.iter_mut().for_each(|claim| claim.tokenless = showing == Showing::RunOnly);
        }
    }
}

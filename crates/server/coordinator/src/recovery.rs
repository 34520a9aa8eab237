//! Runs take checkpoints and are resumed, and checkpoints that nothing needs are freed.

use std::collections::BTreeSet;

use umbel_run_state::{
    AppProof, Claimant, Course, Gathering, Losses, NodeId, RecoveryNews, Refusal, RunId,
};
use umbel_wire::Fault;

use crate::{Coordinator, files_fault, store_fault, transaction::random_id};

/// What a run's runner says.
impl Coordinator {
    pub async fn expect_checkpoints(&self, proof: AppProof) -> Result<(), Fault> {
        self.as_app(proof, |state, run, _| state.expect_checkpoints(run)).await
    }

    pub async fn take_news(&self, proof: AppProof, news: RecoveryNews) -> Result<(), Fault> {
        self.as_app(proof, |state, run, now| state.take_news(run, news, now)).await
    }

    pub async fn take_loss(&self, proof: AppProof, loss: &str) -> Result<(), Fault> {
        self.as_app(proof, |state, run, now| state.take_loss(run, loss, now)).await
    }

    /// The runner ends the run, so that another attempt takes it up.
    pub async fn halt(&self, proof: AppProof, cause: &str) -> Result<(), Fault> {
        self.as_app(proof, |state, run, now| {
            state.interrupt(run, cause, now);
            Ok(())
        })
        .await
    }

    pub async fn refuse_to_go_on(&self, proof: AppProof, cause: &str) -> Result<(), Fault> {
        self.as_app(proof, |state, run, now| state.refuse_to_go_on(run, cause, now)).await
    }

    pub async fn gather_nodes(
        &self,
        proof: AppProof,
        wanted: &BTreeSet<NodeId>,
    ) -> Result<Gathering, Fault> {
        self.as_app(proof, |state, run, now| state.gather_nodes(run, wanted, now)).await
    }

    /// `None` if no checkpoint may be taken.
    pub async fn losses_to_keep(&self, proof: AppProof) -> Result<Option<Losses>, Fault> {
        self.as_app(proof, |state, run, _| state.losses_to_keep(run)).await
    }

    /// Refuses a run that has ended, since its checkpoints may be the next attempt's by now. Only
    /// an executor has a copy of them. A launched app has the folder itself, and could lead the
    /// server's writes elsewhere with a link.
    pub async fn lineage_of_app(
        &self,
        proof: AppProof,
        expected: Claimant,
    ) -> Result<RunId, Fault> {
        self.as_app(proof, |state, run, _| {
            let record = state.runs().unfinished(run)?;
            let is_right = record.claimed_by(expected);
            let attempt = record.options.attempt.as_ref().filter(|_| is_right);
            attempt.map(|attempt| attempt.lineage).ok_or(Refusal::NoCheckpoints(run))
        })
        .await
    }
}

impl Coordinator {
    /// Submits the next attempt in the lineage of a run that is in no campaign.
    pub async fn resume_run(
        &self,
        run: RunId,
        course: Course,
        account: Option<&str>,
    ) -> Result<RunId, Fault> {
        let named = self.run(run).await?.record;
        let last = match &named.options.attempt {
            Some(attempt) => self.history.last_of(attempt.lineage).await.map_err(store_fault)?,
            None => None,
        };
        let (id, last) = (RunId(random_id()), last.unwrap_or(named));
        self.as_operator(account, |state, now| {
            state.resume_run(id, &last, course, now).map(|()| id)
        })
        .await
    }

    /// Ends every run that an earlier server has left unfinished.
    pub async fn interrupt_all(&self, cause: &str) -> Result<(), Fault> {
        self.change(|state, now| {
            for run in state.runs().iter().map(|run| run.id).collect::<Vec<_>>() {
                state.interrupt(run, cause, now);
            }
        })
        .await
    }

    /// Whether no attempt will ever go on with the lineage.
    pub async fn is_spent(&self, lineage: RunId) -> Result<bool, Fault> {
        // Whoever knows of a lineage has seen its first run committed.
        match self.history.last_of(lineage).await.map_err(store_fault)? {
            Some(last) if last.outcome().is_none() => Ok(false),
            Some(last) => self.read(|state, _| !state.needs_checkpoints(&last)).await,
            None => Ok(true),
        }
    }

    pub async fn free_if_spent(&self, lineage: RunId) -> Result<(), Fault> {
        if self.is_spent(lineage).await? {
            self.checkpoints()?.remove(lineage).await.map_err(files_fault)?;
        }
        Ok(())
    }

    pub async fn free_spent_checkpoints(&self) -> Result<(), Fault> {
        for lineage in self.checkpoints()?.lineages().await.map_err(files_fault)? {
            self.free_if_spent(lineage).await?;
        }
        Ok(())
    }
}

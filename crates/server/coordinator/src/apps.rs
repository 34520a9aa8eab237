//! What ServerApps, and those who start them, ask for.

use std::time::Duration;

use umbel_run_state::{
    AppProof, Claimant, NodeRecord, Outcome, Refusal, RunId, RunRecord, Showing, State, Time, Topic,
};
use umbel_wire::Fault;

use crate::{Coordinator, Token};

pub struct Claimed {
    pub run: RunRecord,
    pub token: Token,
}

impl Coordinator {
    /// The runs that can be claimed, oldest first, waited for up to `hold`.
    pub async fn claimable(&self, hold: Duration) -> Result<Vec<RunRecord>, Fault> {
        let runs = self.hold(Topic::Queue, self.now() + hold, |state, now| {
            state.note_executor(now);
            let runs: Vec<_> = state.claimable(now).into_iter().cloned().collect();
            Ok((!runs.is_empty()).then_some(runs))
        });
        Ok(runs.await?.unwrap_or_default())
    }

    /// Claims the wanted run, or else the oldest, waiting up to `hold` for one.
    pub async fn claim(
        &self,
        wanted: Option<RunId>,
        by: Claimant,
        hold: Duration,
    ) -> Result<Option<Claimed>, Fault> {
        let token = Token::generate();
        let hash = Token::hash_for(by, token.0.as_bytes());
        let run = self.hold(Topic::Queue, self.now() + hold, |state, now| {
            if by == Claimant::Executor {
                state.note_executor(now);
            }
            Ok(state.claim(wanted, by, hash, now).and_then(|id| state.runs().get(id).cloned()))
        });
        Ok(run.await?.map(|run| Claimed { run, token }))
    }

    pub(crate) async fn as_app<T>(
        &self,
        proof: AppProof,
        transition: impl FnOnce(&mut State, RunId, Time) -> Result<T, Refusal>,
    ) -> Result<T, Fault> {
        self.transact(|state, now| {
            let run = state.admit_app(proof, now)?;
            transition(state, run, now)
        })
        .await
    }

    /// The ServerApp fetches its input.
    pub async fn start_run(&self, proof: AppProof, showing: Showing) -> Result<RunRecord, Fault> {
        self.as_app(proof, |state, run, now| state.start(run, showing, now).cloned()).await
    }

    /// The ServerApp's run, unless that has ended. Like any call, this renews its lease.
    pub async fn run_of_app(&self, proof: AppProof) -> Result<RunRecord, Fault> {
        self.as_app(proof, |state, run, _| state.runs().unfinished(run).cloned()).await
    }

    /// The nodes that the ServerApp is shown, each as `describe` gives it.
    pub async fn list_nodes<T>(
        &self,
        proof: AppProof,
        describe: impl Fn(&NodeRecord) -> T,
    ) -> Result<Vec<T>, Fault> {
        self.as_app(proof, |state, run, now| {
            let shown = state.list_nodes(run, now)?.into_iter();
            Ok(shown
                .filter_map(|id| state.nodes().get(id))
                .map(|node| describe(&node.record))
                .collect())
        })
        .await
    }

    pub async fn append_log(&self, proof: AppProof, text: String) -> Result<(), Fault> {
        self.as_app(proof, |state, run, now| {
            state.append_log(run, text, now);
            Ok(())
        })
        .await
    }

    /// The ServerApp says how it ended.
    pub async fn report(
        &self,
        proof: AppProof,
        outcome: Outcome,
        details: String,
    ) -> Result<(), Fault> {
        self.as_app(proof, |state, run, now| {
            state.report(run, outcome, details, now);
            Ok(())
        })
        .await
    }
}

//! Steering a campaign, and hosting one in a server that lasts as long as a batch job.

use std::{collections::BTreeMap, time::Duration};

use umbel_run_state::{
    Actor, AppProof, CampaignCommand, CredentialRecord, Grant, Hosting, RunId, TokenHash,
};
use umbel_wire::Fault;

use crate::Coordinator;

const JOIN_TOKEN_NAME: &str = "the nodes of a job";

impl Coordinator {
    pub async fn score(
        &self,
        run: RunId,
        figure: &str,
        curve: &BTreeMap<u32, f64>,
    ) -> Result<(), Fault> {
        self.change(|state, now| state.score(run, figure, curve, now)).await
    }

    pub async fn pause(&self, proof: AppProof, round: u32) -> Result<(), Fault> {
        self.as_app(proof, |state, run, now| {
            state.pause(run, round, now);
            Ok(())
        })
        .await
    }

    pub async fn hold_deadlines(&self, run: RunId, elapsed: Duration) -> Result<(), Fault> {
        self.change(|state, now| state.hold_deadlines(run, elapsed, now)).await
    }

    pub async fn steer_campaign(
        &self,
        name: &str,
        command: CampaignCommand,
        account: Option<&str>,
    ) -> Result<(), Fault> {
        self.as_operator(account, |state, now| {
            state.steer_campaign(state.campaigns().named(name)?.id, command, now)
        })
        .await
    }

    /// Ends what an earlier job left unfinished.
    pub async fn begin_serving(&self) -> Result<(), Fault> {
        self.change(|state, now| state.begin_serving(now)).await
    }

    /// Forgets the nodes and the join token of an earlier job, and admits nodes with this token.
    pub async fn admit_job_nodes(&self, token: TokenHash) -> Result<(), Fault> {
        self.transact(|state, now| {
            for id in state.nodes().listed().map(|node| node.record.id).collect::<Vec<_>>() {
                state.unregister(id, "its job has ended", Actor::Server, now);
            }
            let old = state.credentials().valid(now).filter(|token| token.name == JOIN_TOKEN_NAME);
            for id in old.map(CredentialRecord::id).collect::<Vec<_>>() {
                state.revoke_credential(&id, now)?;
            }
            let record = CredentialRecord {
                hash: token,
                name: JOIN_TOKEN_NAME.to_owned(),
                grant: Grant::Join { labels: Default::default(), uses_left: None },
                created_at: now,
                expires_at: None,
                parent: None,
            };
            state.add_credential(record, now)
        })
        .await
    }

    /// Unregisters those of these nodes that have joined.
    pub async fn remove_job_nodes(&self, names: &[&str], cause: &str) -> Result<(), Fault> {
        self.change(|state, now| {
            for name in names {
                if let Ok(id) = state.nodes().find(name) {
                    state.unregister(id, cause, Actor::Operator, now);
                }
            }
        })
        .await
    }

    pub async fn host(&self, hosting: Hosting) -> Result<(), Fault> {
        self.change(|state, _| state.host(hosting)).await
    }

    /// Suspends the hosted campaign. Its runs in progress are done again in the next job.
    pub async fn stop_hosting(&self, cause: &str) -> Result<(), Fault> {
        self.change(|state, now| state.stop_hosting(cause, now)).await
    }
}

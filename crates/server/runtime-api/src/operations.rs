//! What ServerApps and SuperExecs do, whatever their release.

use std::time::Duration;

use bytes::Bytes;
use prost::Message as _;
use umbel_coordinator::{Claimed, fault};
use umbel_net::{Call, Incoming, Reply};
use umbel_run_state::{AppProof, Claimant, Outcome, Refusal, RunId, RunRecord};
use umbel_wire::{
    Fault,
    flower::{SERVER_NODE_ID, *},
};

use crate::{Runtime, TEXT_BYTES};

/// Short, because a SuperExec does its other work between these calls.
const CLAIM_HOLD: Duration = Duration::from_secs(10);
const MAX_DETAILS_BYTES: usize = 4000;

impl Runtime {
    /// Admits a ServerApp that sends its token in this header.
    pub(crate) fn admit_token(&self, call: &Call, header: &str) -> Result<AppProof, Fault> {
        self.scope.check_user(call)?;
        let token = call.headers.get(header).map(|value| value.as_bytes());
        let hash = self.scope.hash(token.unwrap_or_default());
        let run = self.coordinator.peek(|state, _| state.run_of_token(hash))?;
        run.map(|_| AppProof::Token(hash)).ok_or_else(|| fault(Refusal::UnknownToken))
    }

    /// Oldest first.
    pub(crate) async fn claimable(&self) -> Result<Vec<RunRecord>, Fault> {
        self.scope.require_claims()?;
        let ids = self.coordinator.claimable(CLAIM_HOLD).await?;
        self.coordinator
            .read(|state, _| ids.into_iter().filter_map(|id| state.run(id).cloned()).collect())
            .await
    }

    pub(crate) async fn claim(&self, wanted: RunId) -> Result<Option<Claimed>, Fault> {
        self.scope.require_claims()?;
        self.coordinator.claim(Some(wanted), Claimant::Executor, Duration::ZERO).await
    }

    /// A run that a SuperExec has claimed.
    pub(crate) async fn claimed_run(&self, id: RunId) -> Result<Run, Fault> {
        let run = self.coordinator.transact(|state, _| match state.require_unfinished(id)? {
            run if run.claimed_by(Claimant::Executor) => {
                Ok(umbel_messages::run(run, String::new()))
            }
            _ => Err(Refusal::NotYourRun(id)),
        });
        run.await
    }

    pub(crate) async fn input(
        &self,
        proof: AppProof,
        tokenless: bool,
    ) -> Result<PullTaskInputResponse, Fault> {
        let run = self
            .coordinator
            .as_app(proof, |state, run, now| state.start(run, tokenless, now).cloned());
        let run = run.await?;
        let id = run.id.0;
        Ok(PullTaskInputResponse {
            context: Some(Context { run_id: id, node_id: SERVER_NODE_ID, series_id: id }),
            fab: Some(umbel_messages::fab(&self.coordinator, run.app.fab).await?),
            run: Some(umbel_messages::run(&run, String::new())),
            federation_config: run
                .terms
                .execution
                .simulation
                .map(umbel_messages::simulation_config),
            task_id: id,
        })
    }

    /// The run, unless it has ended. Any call renews the ServerApp's lease.
    pub(crate) async fn run(&self, proof: AppProof) -> Result<Run, Fault> {
        let run = self.coordinator.as_app(proof, |state, run, _| {
            state.require_unfinished(run).map(|run| umbel_messages::run(run, String::new()))
        });
        run.await
    }

    pub(crate) async fn report(
        &self,
        proof: AppProof,
        outcome: &str,
        mut details: String,
    ) -> Result<Empty, Fault> {
        let outcome: Outcome = outcome.parse().map_err(Fault::malformed)?;
        details.truncate(details.floor_char_boundary(MAX_DETAILS_BYTES));
        let done = self.coordinator.as_app(proof, |state, run, now| {
            state.report(run, outcome, details, now);
            Ok(Empty {})
        });
        done.await
    }

    /// A refusal would end the ServerApp's log for good, so a push that is too large is cut short.
    /// `prove` is given the run that the request names.
    pub(crate) async fn log(
        &self,
        mut incoming: Incoming,
        prove: impl FnOnce(u64) -> AppProof,
    ) -> Result<Reply, Fault> {
        let start = incoming.up_to(TEXT_BYTES).await?;
        let mut is_whole = true;
        while incoming.piece(TEXT_BYTES).await?.is_some() {
            is_whole = false;
        }
        incoming.rest(0).await?;
        let mut request = PushLogsRequest::default();
        // Decoding keeps the lines that come before the cut.
        if let Err(error) = request.merge(start)
            && is_whole
        {
            return Err(Fault::malformed(format!(
                "the request is truncated or not the expected protobuf: {error}"
            )));
        }
        let text = request.logs.concat();
        let done = self.coordinator.as_app(prove(request.run_id), |state, run, now| {
            state.append_log(run, text, now);
            if !is_whole {
                state.note_dropped_log(run, TEXT_BYTES, now);
            }
            Ok(Reply::message(&Empty {}))
        });
        done.await
    }

    pub(crate) async fn nodes(&self, proof: AppProof) -> Result<GetNodesResponse, Fault> {
        let nodes = self.coordinator.as_app(proof, |state, run, now| {
            let shown = state.list_nodes(run, now)?;
            let infos = shown.into_iter().filter_map(|id| state.node(id)).map(|node| NodeInfo {
                node_id: node.record.id.0,
                status: "online".to_owned(),
                name: node.record.name.clone(),
                ..NodeInfo::default()
            });
            Ok(infos.collect())
        });
        Ok(GetNodesResponse { nodes: nodes.await? })
    }

    pub(crate) async fn send(
        &self,
        proof: AppProof,
        envelopes: &[Bytes],
        trees: Vec<ObjectTree>,
    ) -> Result<PushAppMessagesResponse, Fault> {
        let (named, batch) = umbel_messages::instructions(envelopes, &trees)?;
        let message_ids = trees.into_iter().map(|tree| tree.object_id).collect();
        let missing = self.coordinator.as_app(proof, |state, run, now| match named {
            Some(named) if named != run => Err(Refusal::NotYourRun(named)),
            _ => state.send(run, batch, now),
        });
        let objects_to_push = missing.await?.iter().map(ToString::to_string).collect();
        Ok(PushAppMessagesResponse { message_ids, objects_to_push })
    }

    pub(crate) async fn replies(
        &self,
        proof: AppProof,
        ids: &[String],
    ) -> Result<PullAppMessagesResponse, Fault> {
        let (messages_list, message_object_trees) =
            umbel_messages::outgoing(self.coordinator.replies(proof, ids).await?);
        Ok(PullAppMessagesResponse { messages_list, message_object_trees })
    }

    /// The ids of the messages whose answer has not been collected.
    pub(crate) async fn answered(&self, proof: AppProof) -> Result<Vec<String>, Fault> {
        let ids = self.coordinator.as_app(proof, |state, run, _| Ok(state.answered(run))).await?;
        Ok(ids.iter().map(ToString::to_string).collect())
    }

    pub(crate) async fn confirm(&self, proof: AppProof, reply: &str) -> Result<Empty, Fault> {
        let reply = umbel_messages::object_id(reply)?;
        self.coordinator
            .as_app(proof, |state, run, now| state.confirm_reply(run, reply, now))
            .await?;
        Ok(Empty {})
    }
}

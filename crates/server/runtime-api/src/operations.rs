//! What ServerApps and SuperExecs do, whatever their release.

use std::time::Duration;

use bytes::Bytes;
use prost::Message as _;
use umbel_coordinator::{Claimed, Coordinator, ObjectCaller, fault};
use umbel_messages::ObjectPush;
use umbel_net::{Call, Incoming, Reply};
use umbel_run_state::{AppProof, Claimant, Outcome, Patience, Refusal, RunId, RunRecord, Showing};
use umbel_wire::{
    Fault,
    flower::{SERVER_NODE_ID, *},
};

use crate::Scope;

/// Short, because a SuperExec does its other work between these calls.
const CLAIM_HOLD: Duration = Duration::from_secs(10);
pub(crate) const MAX_DETAILS_BYTES: usize = 4000;

/// A batch's envelopes and trees, or the ids of its replies.
pub(crate) const BATCH_BYTES: usize = 256 << 20;
/// One push of log lines, or a result with its context.
pub(crate) const TEXT_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub struct Runtime {
    pub coordinator: Coordinator,
    pub scope: Scope,
}

/// A ServerApp that calls.
pub struct App {
    pub coordinator: Coordinator,
    pub proof: AppProof,
}

impl Runtime {
    pub(crate) fn app(&self, proof: AppProof) -> App {
        App { coordinator: self.coordinator.clone(), proof }
    }

    /// Admits a ServerApp that sends its token in this header.
    pub(crate) fn admit_token(&self, call: &Call, header: &str) -> Result<AppProof, Fault> {
        self.scope.check_user(call)?;
        let token = call.headers.get(header).map(|value| value.as_bytes());
        let hash = self.scope.hash(token.unwrap_or_default());
        let run = self.coordinator.peek(|state, _| state.runs().of_token(hash))?;
        run.map(|_| AppProof::Token(hash)).ok_or_else(|| fault(Refusal::UnknownToken))
    }

    /// Oldest first.
    pub(crate) async fn claimable(&self) -> Result<Vec<RunRecord>, Fault> {
        self.scope.require_claims()?;
        self.coordinator.claimable(CLAIM_HOLD).await
    }

    pub(crate) async fn claim(&self, wanted: RunId) -> Result<Option<Claimed>, Fault> {
        self.scope.require_claims()?;
        self.coordinator.claim(Some(wanted), Claimant::Executor, Duration::ZERO).await
    }

    /// A run that a SuperExec has claimed.
    pub(crate) async fn claimed_run(&self, id: RunId) -> Result<Run, Fault> {
        let run = self.coordinator.find(|state, _| match state.runs().unfinished(id)? {
            run if run.claimed_by(Claimant::Executor) => {
                Ok(umbel_messages::run(run, String::new()))
            }
            _ => Err(Refusal::NotYourRun(id)),
        });
        run.await
    }
}

impl App {
    pub async fn input(self, showing: Showing) -> Result<PullTaskInputResponse, Fault> {
        let run = self.coordinator.start_run(self.proof, showing).await?;
        let id = run.id.0;
        Ok(PullTaskInputResponse {
            context: Some(Context { run_id: id, node_id: SERVER_NODE_ID, series_id: id }),
            fab: Some(umbel_messages::fab(&self.coordinator, run.app.fab).await?),
            run: Some(umbel_messages::run(&run, String::new())),
            federation_config: run
                .options
                .execution
                .simulation
                .map(umbel_messages::simulation_config),
            task_id: id,
        })
    }

    /// The run, unless it has ended. Any call renews the ServerApp's lease.
    pub async fn run(self) -> Result<Run, Fault> {
        Ok(umbel_messages::run(&self.coordinator.run_of_app(self.proof).await?, String::new()))
    }

    pub async fn report(self, outcome: String, mut details: String) -> Result<Empty, Fault> {
        let outcome: Outcome = outcome
            .parse()
            .map_err(|_| Fault::malformed(format!("`{outcome:.80}` is not how a run can end")))?;
        details.truncate(details.floor_char_boundary(MAX_DETAILS_BYTES));
        self.coordinator.report(self.proof, outcome, details).await.map(|()| Empty {})
    }

    /// A refusal would end the ServerApp's log for good, so a push that is too large is cut short.
    /// `app_of` is given the run that the request names.
    pub async fn log(
        mut incoming: Incoming,
        app_of: impl FnOnce(u64) -> Self,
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
        let Self { coordinator, proof } = app_of(request.run_id);
        coordinator.append_log(proof, request.logs.concat()).await?;
        if !is_whole {
            let line = format!(
                "umbel: the app sent over {TEXT_BYTES} bytes of output at once, which were dropped\n"
            );
            coordinator.append_log(proof, line).await?;
        }
        Ok(Reply::message(&Empty {}))
    }

    pub async fn nodes(self) -> Result<GetNodesResponse, Fault> {
        let nodes = self.coordinator.list_nodes(self.proof, |node| NodeInfo {
            node_id: node.id.0,
            status: "online".to_owned(),
            name: node.name.clone(),
            ..NodeInfo::default()
        });
        Ok(GetNodesResponse { nodes: nodes.await? })
    }

    pub async fn send(
        self,
        envelopes: Vec<Bytes>,
        trees: Vec<ObjectTree>,
    ) -> Result<PushAppMessagesResponse, Fault> {
        let (named, batch) = umbel_messages::instructions(&envelopes, &trees)?;
        let message_ids = trees.into_iter().map(|tree| tree.object_id).collect();
        let missing = self.coordinator.send(self.proof, named, batch);
        let objects_to_push = missing.await?.iter().map(ToString::to_string).collect();
        Ok(PushAppMessagesResponse { message_ids, objects_to_push })
    }

    pub async fn replies(self, ids: Vec<String>) -> Result<PullAppMessagesResponse, Fault> {
        let (messages_list, message_object_trees) = umbel_messages::outgoing(
            self.coordinator.replies(self.proof, &ids, Patience::Unknown).await?,
        );
        Ok(PullAppMessagesResponse { messages_list, message_object_trees })
    }

    /// The ids of the messages whose answer has not been collected.
    pub async fn answered(&self) -> Result<Vec<String>, Fault> {
        let ids = self.coordinator.answered(self.proof).await?;
        Ok(ids.iter().map(ToString::to_string).collect())
    }

    pub async fn pull_object(self, request: PullObjectRequest) -> Result<Reply, Fault> {
        let caller = ObjectCaller::App(self.proof);
        umbel_messages::pull_object(&self.coordinator, caller, &request.object_id).await
    }

    pub async fn push_object(self, push: ObjectPush) -> Result<Reply, Fault> {
        push.finish(&self.coordinator, ObjectCaller::App(self.proof), || ()).await
    }

    pub async fn confirm(self, request: ConfirmMessageReceivedRequest) -> Result<Empty, Fault> {
        let reply = umbel_messages::object_id(&request.message_object_id)?;
        self.coordinator.confirm_replies(self.proof, &[reply]).await?;
        Ok(Empty {})
    }
}

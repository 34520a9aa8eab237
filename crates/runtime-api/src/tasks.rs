//! The current dialect: a run is a task, and every call of its ServerApp carries the task's token.

use std::sync::Arc;

use http::HeaderMap;
use prost::Message as _;
use umbel_coordinator::{Claimed, Clock, ObjectCaller, fault};
use umbel_edge::{self as edge, ObjectPush, TASK_TYPE};
use umbel_run_state::{AppProof, Refusal};
use umbel_transport::{Api, Call, Incoming, Reply, Routes, Rpc};
use umbel_wire::{Audience, Fault, flower::*};

use crate::{BATCH_BYTES, Runtime, Scope, TEXT_BYTES, operations::CLAIM_HOLD};

const CLAIM_BYTES: usize = 64 << 10;
const TOKEN_HEADER: &str = "flwr-task-token";

pub struct Tasks(Runtime);

impl Api for Tasks {
    type Caller = AppProof;
    const AUDIENCE: Audience = Audience::AppWithToken;

    fn admit(&self, call: &Call) -> Result<AppProof, Fault> {
        self.0.scope.check_user(call)?;
        let token = call.headers.get(TOKEN_HEADER).map(|value| value.as_bytes());
        let hash = self.0.scope.hash(token.unwrap_or_default());
        let run = self.0.coordinator.peek(|state, _| state.run_of_token(hash))?;
        run.map(|_| AppProof::Token(hash)).ok_or_else(|| fault(Refusal::UnknownToken))
    }
}

pub struct Claims(Runtime);

impl Api for Claims {
    /// A claim's signature covers its body, so the handler checks it.
    type Caller = HeaderMap;
    const AUDIENCE: Audience = Audience::AppWithToken;

    fn admit(&self, call: &Call) -> Result<HeaderMap, Fault> {
        Ok(call.headers.clone())
    }
}

pub fn claim_routes(runtime: Runtime) -> Routes<Claims> {
    Routes::new(Arc::new(Claims(runtime)), "flwr.proto.Runtime").over_http("/v1/runtime").raw(
        "AcquireTask",
        |api: Arc<Claims>, headers, incoming: Incoming| async move {
            let body = incoming.rest(CLAIM_BYTES).await?;
            match &api.0.scope {
                Scope::Shared { is_trusted: false, secret: Some(secret), .. } => {
                    secret.verify(
                        "/flwr.proto.Runtime/AcquireTask",
                        &headers,
                        &body,
                        Clock::wall(),
                    )?;
                }
                scope => scope.require_trust()?,
            }
            let request = AcquireTaskRequest::decode(body).map_err(Fault::malformed)?;
            Ok(Reply::message(&acquire(&api.0, request).await?))
        },
    )
}

type This = Arc<Tasks>;

pub fn routes(runtime: Runtime) -> Routes<Tasks> {
    Routes::new(Arc::new(Tasks(runtime)), "flwr.proto.Runtime")
        .over_http("/v1/runtime")
        .unary(
            "PullTaskInput",
            |api: This, app, _: Empty| async move { api.0.input(app, false).await },
        )
        .unary(
            Rpc::limited("PushTaskOutput", TEXT_BYTES),
            |api: This, app, r: PushTaskOutputRequest| async move {
                api.0.report(app, &r.sub_status, r.details).await
            },
        )
        .unary("SendTaskHeartbeat", |api: This, app, _: Empty| async move {
            api.0.run(app).await.map(|_| SuccessResponse { success: true })
        })
        .unary(
            Rpc::limited("PushLogs", TEXT_BYTES),
            |api: This, app, r: PushLogsRequest| async move { api.0.log(app, &r.logs).await },
        )
        .unary("GetNodes", |api: This, app, _: Empty| async move { api.0.nodes(app).await })
        .unary(
            Rpc::limited("PushMessages", BATCH_BYTES),
            |api: This, app, r: PushAppMessagesRequest| async move {
                api.0.send(app, &r.messages_list, r.message_object_trees).await
            },
        )
        .unary(
            Rpc::limited("PullMessages", BATCH_BYTES),
            |api: This, app, r: PullAppMessagesRequest| async move {
                api.0.replies(app, &r.message_ids).await
            },
        )
        .raw("PushObject", |api: This, app, incoming| async move {
            let push = ObjectPush::begin(incoming).await?;
            push.finish(&api.0.coordinator, ObjectCaller::App(app), || ()).await
        })
        .replying("PullObject", |api: This, app, r: PullObjectRequest| async move {
            edge::pull_object(&api.0.coordinator, ObjectCaller::App(app), &r.object_id).await
        })
        .unary(
            "ConfirmMessageReceived",
            |api: This, app, r: ConfirmMessageReceivedRequest| async move {
                api.0.confirm(app, &r.message_object_id).await
            },
        )
}

async fn acquire(
    runtime: &Runtime,
    request: AcquireTaskRequest,
) -> Result<AcquireTaskResponse, Fault> {
    // A SuperExec that is full offers no types.
    if !request.supported_task_types.iter().any(|kind| kind == TASK_TYPE) {
        return Ok(AcquireTaskResponse::default());
    }
    let Some(Claimed { run, token }) = runtime.claim(None, CLAIM_HOLD).await? else {
        return Ok(AcquireTaskResponse::default());
    };
    let run = edge::run(&run, String::new());
    let task = Task {
        task_id: run.run_id,
        r#type: TASK_TYPE.to_owned(),
        run_id: run.run_id,
        status: run.status,
        pending_at: run.pending_at,
        starting_at: run.starting_at,
        fab_hash: Some(run.fab_hash),
    };
    Ok(AcquireTaskResponse { task: Some(task), token: token.0 })
}

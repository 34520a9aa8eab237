//! The current dialect: a run is a task, and every call of its ServerApp carries the task's token.

use std::sync::Arc;

use umbel_coordinator::{Claimed, ObjectCaller, Token};
use umbel_edge::{self as edge, ObjectPush, TASK_TYPE};
use umbel_run_state::AppProof;
use umbel_transport::{Api, Call, Routes, Rpc};
use umbel_wire::{Audience, Fault, flower::*};

use crate::{BATCH_BYTES, Runtime, TEXT_BYTES, operations::CLAIM_HOLD};

const TOKEN_HEADER: &str = "flwr-task-token";

pub struct Tasks(Runtime);

impl Api for Tasks {
    type Caller = AppProof;
    const AUDIENCE: Audience = Audience::AppWithToken;

    /// A missing token is one that belongs to no run, which only a claim can do without.
    fn admit(&self, call: &Call) -> Result<AppProof, Fault> {
        let token = call.headers.get(TOKEN_HEADER).map(|value| value.as_bytes());
        Ok(AppProof::Token(Token::hash(token.unwrap_or_default())))
    }
}

type This = Arc<Tasks>;

pub fn routes(runtime: Runtime) -> Routes<Tasks> {
    Routes::new(Arc::new(Tasks(runtime)), "flwr.proto.Runtime")
        .over_http("/v1/runtime")
        .unary("AcquireTask", acquire)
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
    api: This,
    _: AppProof,
    request: AcquireTaskRequest,
) -> Result<AcquireTaskResponse, Fault> {
    // A SuperExec that is full offers no types.
    if !request.supported_task_types.iter().any(|kind| kind == TASK_TYPE) {
        return Ok(AcquireTaskResponse::default());
    }
    let Some(Claimed { run, token }) = api.0.claim(None, CLAIM_HOLD).await? else {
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

//! The dialect from 1.30 on: a run is a task, and every call of its ServerApp carries the task's
//! token.

use std::sync::Arc;
use umbel_wire::flower::TASK_TOKEN_HEADER;

use http::HeaderMap;
use umbel_coordinator::ObjectCaller;
use umbel_messages::ObjectPush;
use umbel_net::{Api, Call, Routes, Rpc};
use umbel_run_state::AppProof;
use umbel_wire::{Audience, Fault, flower::*};

use crate::{
    Runtime,
    dialects::server_app_io,
    operations::{BATCH_BYTES, TEXT_BYTES},
};

pub struct Tasks(pub Runtime);

impl Api for Tasks {
    type Caller = AppProof;
    const AUDIENCE: Audience = Audience::AppWithToken;

    fn admit(&self, call: &Call) -> Result<AppProof, Fault> {
        self.0.admit_token(call, TASK_TOKEN_HEADER)
    }
}

pub fn has_token(headers: &HeaderMap) -> bool {
    headers.contains_key(TASK_TOKEN_HEADER)
}

/// Up to 1.33.
pub fn under_old_name(runtime: Runtime) -> Routes<Tasks> {
    Routes::new(Arc::new(Tasks(runtime)), server_app_io::SERVICE)
}

pub fn under_own_name(runtime: Runtime) -> Routes<Tasks> {
    Routes::new(Arc::new(Tasks(runtime)), "flwr.proto.Runtime").over_http("/v1/runtime")
}

type This = Arc<Tasks>;

pub fn routes(service: Routes<Tasks>) -> Routes<Tasks> {
    service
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
        .raw(
            "PushLogs",
            |api: This, app, incoming| async move { api.0.log(incoming, |_| app).await },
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
            umbel_messages::pull_object(&api.0.coordinator, ObjectCaller::App(app), &r.object_id)
                .await
        })
        .unary(
            "ConfirmMessageReceived",
            |api: This, app, r: ConfirmMessageReceivedRequest| async move {
                api.0.confirm(app, &r.message_object_id).await
            },
        )
}

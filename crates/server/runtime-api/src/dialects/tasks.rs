//! The dialect from 1.30 on: a run is a task, and every call of its ServerApp carries the task's
//! token.

use std::sync::Arc;

use http::HeaderMap;
use umbel_messages::ObjectPush;
use umbel_net::{Api, Call, Routes, Rpc};
use umbel_run_state::Showing;
use umbel_wire::{Audience, Fault, flower::*};

use crate::{
    Runtime,
    dialects::server_app_io,
    operations::{App, BATCH_BYTES, TEXT_BYTES},
};

pub struct Tasks(pub Runtime);

impl Api for Tasks {
    type Caller = App;
    const AUDIENCE: Audience = Audience::AppWithToken;

    fn admit(self: &Arc<Self>, call: &Call) -> Result<App, Fault> {
        Ok(self.0.app(self.0.admit_token(call, TASK_TOKEN_HEADER)?))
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

pub fn routes(service: Routes<Tasks>) -> Routes<Tasks> {
    service
        .unary("PullTaskInput", |app: App, _: Empty| app.input(Showing::Token))
        .unary(Rpc::limited("PushTaskOutput", TEXT_BYTES), |app: App, r: PushTaskOutputRequest| {
            app.report(r.sub_status, r.details)
        })
        .unary("SendTaskHeartbeat", async |app: App, _: Empty| {
            app.run().await.map(|_| SuccessResponse { success: true })
        })
        .raw("PushLogs", |app, incoming| App::log(incoming, |_| app))
        .unary("GetNodes", |app: App, _: Empty| app.nodes())
        .unary(Rpc::limited("PushMessages", BATCH_BYTES), |app: App, r: PushAppMessagesRequest| {
            app.send(r.messages_list, r.message_object_trees)
        })
        .unary(Rpc::limited("PullMessages", BATCH_BYTES), |app: App, r: PullAppMessagesRequest| {
            app.replies(r.message_ids)
        })
        .raw("PushObject", async |app: App, incoming| {
            app.push_object(ObjectPush::begin(incoming).await?).await
        })
        .replying("PullObject", App::pull_object)
        .unary("ConfirmMessageReceived", App::confirm)
}

//! The dialect of 1.21 to 1.23: gRPC only. A ServerApp shows its token once, to fetch its input,
//! and from then on only names its run.

use std::{sync::Arc, time::Duration};

use umbel_coordinator::ObjectCaller;
use umbel_edge::{self as edge, ObjectPush};
use umbel_run_state::{AppProof, RunId};
use umbel_transport::{Api, Call, Routes, Rpc};
use umbel_wire::{Audience, Fault, FaultKind, flower::*};

use crate::{BATCH_BYTES, Runtime, Scope, TEXT_BYTES};

pub struct ServerAppIo(Runtime);

impl Api for ServerAppIo {
    type Caller = ();
    const AUDIENCE: Audience = Audience::AppWithoutToken;

    fn admit(&self, call: &Call) -> Result<(), Fault> {
        self.0.scope.require_trust()?;
        self.0.scope.check_user(call)
    }
}

impl ServerAppIo {
    fn named(&self, run: u64) -> AppProof {
        match self.0.scope {
            Scope::Private { run: own, .. } if own.0 == run => AppProof::Private(own),
            _ => AppProof::Named(RunId(run)),
        }
    }

    fn by_token(&self, request: &AppToken) -> AppProof {
        AppProof::Token(self.0.scope.hash(request.token.as_bytes()))
    }
}

type This = Arc<ServerAppIo>;

pub fn routes(runtime: Runtime) -> Routes<ServerAppIo> {
    Routes::new(Arc::new(ServerAppIo(runtime)), "flwr.proto.ServerAppIo")
        .unary("ListAppsToLaunch", |api: This, (), _: Empty| async move {
            let run_ids = api.0.claimable().await?.into_iter().map(|run| run.0).collect();
            Ok(ListAppsToLaunchResponse { run_ids })
        })
        .unary("RequestToken", |api: This, (), r: RunRef| async move {
            let claimed = api.0.claim(Some(RunId(r.run_id)), Duration::ZERO).await?;
            Ok(AppToken { token: claimed.map(|claimed| claimed.token.0).unwrap_or_default() })
        })
        .unary("PullAppInputs", input)
        .unary(
            Rpc::limited("PushAppOutputs", TEXT_BYTES),
            |api: This, (), r: AppToken| async move {
                api.0.run(api.by_token(&r)).await.map(|_| Empty {})
            },
        )
        .unary(Rpc::limited("UpdateRunStatus", TEXT_BYTES), update_status)
        .unary("SendAppHeartbeat", |api: This, (), r: RunRef| async move {
            // Any other answer kills the heartbeat thread, and the app then hangs on its way out.
            unless_over(api.0.run(api.named(r.run_id)).await)
                .map(|_| SuccessResponse { success: true })
        })
        .unary("GetRun", |api: This, (), r: GetRunRequest| async move {
            Ok(GetRunResponse { run: Some(api.0.run(api.named(r.run_id)).await?) })
        })
        .unary(
            Rpc::limited("PushLogs", TEXT_BYTES),
            |api: This, (), r: PushLogsRequest| async move {
                api.0.log(api.named(r.run_id), &r.logs).await
            },
        )
        .unary("GetNodes", |api: This, (), r: RunRef| async move {
            api.0.nodes(api.named(r.run_id)).await
        })
        .unary(
            Rpc::limited("PushMessages", BATCH_BYTES),
            |api: This, (), r: PushRunMessagesRequest| async move {
                api.0.send(api.named(r.run_id), &r.messages_list, r.message_object_trees).await
            },
        )
        .unary(
            Rpc::limited("PullMessages", BATCH_BYTES),
            |api: This, (), r: PullRunMessagesRequest| async move {
                api.0.replies(api.named(r.run_id), &r.message_ids).await
            },
        )
        .raw("PushObject", |api: This, (), incoming| async move {
            let push = ObjectPush::begin(incoming).await?;
            let app = ObjectCaller::App(api.named(push.request.run_id));
            push.finish(&api.0.coordinator, app, || ()).await
        })
        .replying("PullObject", |api: This, (), r: PullObjectRequest| async move {
            let app = ObjectCaller::App(api.named(r.run_id));
            edge::pull_object(&api.0.coordinator, app, &r.object_id).await
        })
        .unary(
            "ConfirmMessageReceived",
            |api: This, (), r: ConfirmMessageReceivedRequest| async move {
                api.0.confirm(api.named(r.run_id), &r.message_object_id).await
            },
        )
}

async fn input(api: This, (): (), request: AppToken) -> Result<PullTaskInputResponse, Fault> {
    let mut input = api.0.input(api.by_token(&request), true).await?;
    // These releases give a ServerApp's context the node id 0.
    input.context.iter_mut().for_each(|context| context.node_id = 0);
    Ok(input)
}

async fn update_status(api: This, (): (), request: UpdateRunStatusRequest) -> Result<Empty, Fault> {
    let app = api.named(request.run_id);
    let RunStatus { status, sub_status, details } = request.run_status.unwrap_or_default();
    match status.as_str() {
        "finished" => unless_over(api.0.report(app, &sub_status, details).await),
        // Fetching the input made the run running.
        _ => api.0.run(app).await.map(|_| Empty {}),
    }
}

fn unless_over<T>(result: Result<T, Fault>) -> Result<Empty, Fault> {
    match result {
        Err(fault) if fault.kind != FaultKind::RunOver => Err(fault),
        _ => Ok(Empty {}),
    }
}

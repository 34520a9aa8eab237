//! The dialect of 1.21 to 1.29: gRPC only. A ServerApp shows its token to fetch its input, and from
//! then on only names its run. In 1.29 it also sends the token in a header.

use std::sync::Arc;

use http::HeaderMap;
use prost::Message as _;
use umbel_coordinator::ObjectCaller;
use umbel_messages::ObjectPush;
use umbel_net::{Api, Call, Incoming, Reply, Routes, Rpc};
use umbel_run_state::AppProof;
use umbel_wire::{
    Audience, Fault, FaultKind,
    flower::{releases, *},
};

use crate::{
    Runtime,
    operations::{BATCH_BYTES, TEXT_BYTES},
};

pub const SERVICE: &str = "flwr.proto.ServerAppIo";
const TOKEN_HEADER: &str = "flwr-app-token";
const HEARTBEAT_BYTES: usize = 1024;

pub struct ServerAppIo<const HAS_TOKEN: bool>(Runtime);

/// The proof in a call's header, if it has one.
type Shown = Option<AppProof>;

impl<const HAS_TOKEN: bool> Api for ServerAppIo<HAS_TOKEN> {
    type Caller = Shown;
    const AUDIENCE: Audience =
        if HAS_TOKEN { Audience::AppWithToken } else { Audience::AppWithoutToken };

    fn admit(&self, call: &Call) -> Result<Shown, Fault> {
        if HAS_TOKEN {
            return self.0.admit_token(call, TOKEN_HEADER).map(Some);
        }
        self.0.scope.require_trust()?;
        self.0.scope.check_user(call).map(|()| None)
    }
}

pub fn has_token(headers: &HeaderMap) -> bool {
    headers.contains_key(TOKEN_HEADER)
}

impl<const HAS_TOKEN: bool> ServerAppIo<HAS_TOKEN> {
    fn proof(&self, shown: Shown, run: u64) -> AppProof {
        shown.unwrap_or_else(|| self.0.scope.named(run))
    }

    fn by_token(&self, request: &AppToken) -> AppProof {
        AppProof::Token(self.0.scope.hash(request.token.as_bytes()))
    }
}

/// A SuperExec of these releases starts nothing whose type has the later prefix.
pub fn retyped(run: Run) -> Run {
    Run { primary_task_type: run.primary_task_type.replace("flwr-", ""), ..run }
}

type This<const HAS_TOKEN: bool> = Arc<ServerAppIo<HAS_TOKEN>>;

/// Without a token, this call is one of a SuperExec's.
pub fn get_run(runtime: Runtime) -> Routes<ServerAppIo<true>> {
    Routes::new(Arc::new(ServerAppIo(runtime)), SERVICE).unary(
        "GetRun",
        |api: This<true>, shown, r: GetRunRequest| async move {
            Ok(GetRunResponse { run: Some(retyped(api.0.run(api.proof(shown, r.run_id)).await?)) })
        },
    )
}

pub fn routes<const T: bool>(runtime: Runtime) -> Routes<ServerAppIo<T>> {
    Routes::new(Arc::new(ServerAppIo(runtime)), SERVICE)
        .unary("PullAppInputs", input)
        .unary(
            Rpc::limited("PushAppOutputs", TEXT_BYTES),
            |api: This<T>, _, r: AppToken| async move {
                api.0.run(api.by_token(&r)).await.map(|_| Empty {})
            },
        )
        .unary(Rpc::limited("UpdateRunStatus", TEXT_BYTES), update_status)
        .raw("SendAppHeartbeat", heartbeat)
        .raw("PushLogs", |api: This<T>, shown, incoming| async move {
            api.0.log(incoming, |run| api.proof(shown, run)).await
        })
        .unary("GetNodes", |api: This<T>, shown, r: RunRef| async move {
            api.0.nodes(api.proof(shown, r.run_id)).await
        })
        .unary(
            Rpc::limited("PushMessages", BATCH_BYTES),
            |api: This<T>, shown, r: PushRunMessagesRequest| async move {
                api.0
                    .send(api.proof(shown, r.run_id), &r.messages_list, r.message_object_trees)
                    .await
            },
        )
        .unary(
            Rpc::limited("PullMessages", BATCH_BYTES),
            |api: This<T>, shown, r: PullRunMessagesRequest| async move {
                api.0.replies(api.proof(shown, r.run_id), &r.message_ids).await
            },
        )
        .raw("PushObject", |api: This<T>, shown, incoming| async move {
            let push = ObjectPush::begin(incoming).await?;
            let app = ObjectCaller::App(api.proof(shown, push.request.run_id));
            push.finish(&api.0.coordinator, app, || ()).await
        })
        .replying("PullObject", |api: This<T>, shown, r: PullObjectRequest| async move {
            let app = ObjectCaller::App(api.proof(shown, r.run_id));
            umbel_messages::pull_object(&api.0.coordinator, app, &r.object_id).await
        })
        .unary(
            "ConfirmMessageReceived",
            |api: This<T>, shown, r: ConfirmMessageReceivedRequest| async move {
                api.0.confirm(api.proof(shown, r.run_id), &r.message_object_id).await
            },
        )
}

async fn input<const T: bool>(
    api: This<T>,
    shown: Shown,
    request: AppToken,
) -> Result<PullTaskInputResponse, Fault> {
    // Before there were SuperExecs, a ServerApp asked for any run.
    if request.token.is_empty() {
        return Err(Fault::new(FaultKind::Unauthenticated, releases::too_old("ServerApp")));
    }
    let mut input = api.0.input(api.by_token(&request), shown.is_none()).await?;
    // These releases give a ServerApp's context the node id 0.
    input.context.iter_mut().for_each(|context| context.node_id = 0);
    Ok(PullTaskInputResponse { run: input.run.take().map(retyped), ..input })
}

/// Field 1 is the run's id up to 1.23, and the token after that.
async fn heartbeat<const T: bool>(
    api: This<T>,
    shown: Shown,
    incoming: Incoming,
) -> Result<Reply, Fault> {
    let body = incoming.rest(HEARTBEAT_BYTES).await?;
    let success = match RunRef::decode(body.clone()) {
        // Any other answer kills the heartbeat thread, and the app then hangs on its way out.
        Ok(named) => unless_over(api.0.run(api.proof(shown, named.run_id)).await).map(|_| true)?,
        Err(_) => {
            let token = AppToken::decode(body).map_err(Fault::malformed)?;
            match api.0.run(api.by_token(&token)).await {
                Err(fault) if fault.kind == FaultKind::Unavailable => return Err(fault),
                run => run.is_ok(),
            }
        }
    };
    Ok(Reply::message(&SuccessResponse { success }))
}

async fn update_status<const T: bool>(
    api: This<T>,
    shown: Shown,
    request: UpdateRunStatusRequest,
) -> Result<Empty, Fault> {
    let app = api.proof(shown, request.run_id);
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

//! The dialect of 1.21 to 1.29: gRPC only. A ServerApp shows its token to fetch its input, and from
//! then on only names its run. In 1.29 it also sends the token in a header.

use std::sync::Arc;

use http::HeaderMap;
use prost::Message as _;
use umbel_messages::ObjectPush;
use umbel_net::{Api, Call, Incoming, Reply, Routes, Rpc};
use umbel_run_state::{AppProof, Showing};
use umbel_wire::{
    Audience, Fault, FaultKind,
    flower::{releases, *},
};

use crate::{
    Runtime,
    operations::{App, BATCH_BYTES, TEXT_BYTES},
};

pub const SERVICE: &str = "flwr.proto.ServerAppIo";
const TOKEN_HEADER: &str = "flwr-app-token";
const HEARTBEAT_BYTES: usize = 1024;

pub struct ServerAppIo<const HAS_TOKEN: bool>(Runtime);

pub struct Caller {
    runtime: Runtime,
    /// The proof in the call's header, if it has one.
    shown: Option<AppProof>,
}

impl<const HAS_TOKEN: bool> Api for ServerAppIo<HAS_TOKEN> {
    type Caller = Caller;
    const AUDIENCE: Audience =
        if HAS_TOKEN { Audience::AppWithToken } else { Audience::AppWithoutToken };

    fn admit(self: &Arc<Self>, call: &Call) -> Result<Caller, Fault> {
        let shown = HAS_TOKEN.then(|| self.0.admit_token(call, TOKEN_HEADER)).transpose()?;
        if shown.is_none() {
            self.0.scope.require_trust()?;
            self.0.scope.check_user(call)?;
        }
        Ok(Caller { runtime: self.0.clone(), shown })
    }
}

pub fn has_token(headers: &HeaderMap) -> bool {
    headers.contains_key(TOKEN_HEADER)
}

impl Caller {
    fn of_run(&self, run: u64) -> App {
        self.runtime.app(self.shown.unwrap_or_else(|| self.runtime.scope.named(run)))
    }

    fn by_token(&self, request: &AppToken) -> App {
        self.runtime.app(AppProof::Token(self.runtime.scope.hash(request.token.as_bytes())))
    }
}

/// A SuperExec of these releases starts nothing whose type has the later prefix.
pub fn retyped(run: Run) -> Run {
    Run { primary_task_type: run.primary_task_type.replace("flwr-", ""), ..run }
}

/// Without a token, this call is one of a SuperExec's.
pub fn get_run(runtime: Runtime) -> Routes<ServerAppIo<true>> {
    Routes::new(Arc::new(ServerAppIo(runtime)), SERVICE).unary(
        "GetRun",
        async |caller: Caller, r: GetRunRequest| {
            Ok(GetRunResponse { run: Some(retyped(caller.of_run(r.run_id).run().await?)) })
        },
    )
}

pub fn routes<const HAS_TOKEN: bool>(runtime: Runtime) -> Routes<ServerAppIo<HAS_TOKEN>> {
    Routes::new(Arc::new(ServerAppIo(runtime)), SERVICE)
        .unary("PullAppInputs", input)
        .unary(Rpc::limited("PushAppOutputs", TEXT_BYTES), async |caller: Caller, r: AppToken| {
            caller.by_token(&r).run().await.map(|_| Empty {})
        })
        .unary(Rpc::limited("UpdateRunStatus", TEXT_BYTES), update_status)
        .raw("SendAppHeartbeat", heartbeat)
        .raw("PushLogs", |caller: Caller, incoming| {
            App::log(incoming, move |run| caller.of_run(run))
        })
        .unary("GetNodes", |caller: Caller, r: RunRef| caller.of_run(r.run_id).nodes())
        .unary(
            Rpc::limited("PushMessages", BATCH_BYTES),
            |caller: Caller, r: PushRunMessagesRequest| {
                caller.of_run(r.run_id).send(r.messages_list, r.message_object_trees)
            },
        )
        .unary(
            Rpc::limited("PullMessages", BATCH_BYTES),
            |caller: Caller, r: PullRunMessagesRequest| {
                caller.of_run(r.run_id).replies(r.message_ids)
            },
        )
        .raw("PushObject", async |caller: Caller, incoming| {
            let push = ObjectPush::begin(incoming).await?;
            caller.of_run(push.request.run_id).push_object(push).await
        })
        .replying("PullObject", |caller: Caller, r: PullObjectRequest| {
            caller.of_run(r.run_id).pull_object(r)
        })
        .unary("ConfirmMessageReceived", |caller: Caller, r: ConfirmMessageReceivedRequest| {
            caller.of_run(r.run_id).confirm(r)
        })
}

async fn input(caller: Caller, request: AppToken) -> Result<PullTaskInputResponse, Fault> {
    // Before there were SuperExecs, a ServerApp asked for any run.
    if request.token.is_empty() {
        return Err(Fault::new(FaultKind::Unauthenticated, releases::too_old("ServerApp")));
    }
    let showing = caller.shown.map_or(Showing::RunOnly, |_| Showing::Token);
    let mut input = caller.by_token(&request).input(showing).await?;
    // These releases give a ServerApp's context the node id 0.
    input.context.iter_mut().for_each(|context| context.node_id = 0);
    Ok(PullTaskInputResponse { run: input.run.take().map(retyped), ..input })
}

/// Field 1 is the run's id up to 1.23, and the token after that.
async fn heartbeat(caller: Caller, incoming: Incoming) -> Result<Reply, Fault> {
    let body = incoming.rest(HEARTBEAT_BYTES).await?;
    let success = match RunRef::decode(body.clone()) {
        // Any other answer kills the heartbeat thread, and the app then hangs on its way out.
        Ok(named) => unless_over(caller.of_run(named.run_id).run().await).map(|_| true)?,
        Err(_) => {
            let token = AppToken::decode(body).map_err(Fault::malformed)?;
            match caller.by_token(&token).run().await {
                Err(fault) if fault.kind == FaultKind::Unavailable => return Err(fault),
                run => run.is_ok(),
            }
        }
    };
    Ok(Reply::message(&SuccessResponse { success }))
}

async fn update_status(caller: Caller, request: UpdateRunStatusRequest) -> Result<Empty, Fault> {
    let app = caller.of_run(request.run_id);
    let RunStatus { status, sub_status, details } = request.run_status.unwrap_or_default();
    match status.as_str() {
        "finished" => unless_over(app.report(sub_status, details).await),
        // Fetching the input made the run running.
        _ => app.run().await.map(|_| Empty {}),
    }
}

fn unless_over<T>(result: Result<T, Fault>) -> Result<Empty, Fault> {
    match result {
        Err(fault) if fault.kind != FaultKind::RunOver => Err(fault),
        _ => Ok(Empty {}),
    }
}

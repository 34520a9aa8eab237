//! The three ways in which SuperExecs claim runs: by run up to 1.29, by task up to 1.38, and in one
//! call from 1.39.

use std::sync::Arc;

use http::HeaderMap;
use prost::Message;
use umbel_coordinator::{Claimed, Clock};
use umbel_net::{Api, Call, Incoming, Reply, Router, Routes};
use umbel_run_state::{RunId, RunRecord};
use umbel_wire::{Audience, Fault, flower::*};

use crate::{Runtime, Scope, dialects::server_app_io};

const CLAIM_BYTES: usize = 64 << 10;

struct Claims<const BY_TASK: bool> {
    runtime: Runtime,
    service: &'static str,
}

struct Claimer<const BY_TASK: bool> {
    api: Arc<Claims<BY_TASK>>,
    headers: HeaderMap,
}

impl<const BY_TASK: bool> Api for Claims<BY_TASK> {
    /// A claim's signature covers its body, so the handler checks it.
    type Caller = Claimer<BY_TASK>;
    const AUDIENCE: Audience =
        if BY_TASK { Audience::AppWithToken } else { Audience::AppWithoutToken };

    fn admit(self: &Arc<Self>, call: &Call) -> Result<Self::Caller, Fault> {
        self.runtime.scope.check_user(call)?;
        Ok(Claimer { api: self.clone(), headers: call.headers.clone() })
    }
}

fn service<const BY_TASK: bool>(
    runtime: &Runtime,
    service: &'static str,
) -> Routes<Claims<BY_TASK>> {
    Routes::new(Arc::new(Claims { runtime: runtime.clone(), service }), service)
}

/// Adds a call that must be signed, or come to a trusted listener.
fn signed<const BY_TASK: bool, Req, Res, F>(
    routes: Routes<Claims<BY_TASK>>,
    name: &'static str,
    handler: fn(Runtime, Req) -> F,
) -> Routes<Claims<BY_TASK>>
where
    Req: Message + Default + 'static,
    Res: Message + 'static,
    F: Future<Output = Result<Res, Fault>> + Send + 'static,
{
    routes.raw(name, move |Claimer { api, headers }, incoming: Incoming| async move {
        let body = incoming.rest(CLAIM_BYTES).await?;
        match &api.runtime.scope {
            Scope::Shared { is_trusted: false, secret: Some(secret), .. } => {
                let method = format!("/{}/{name}", api.service);
                let claim = secret.verify(&method, &headers, &body, Clock::wall())?;
                api.runtime.coordinator.use_claim(claim).await?;
            }
            scope => scope.require_trust()?,
        }
        let request = Req::decode(body).map_err(Fault::malformed)?;
        Ok(Reply::message(&handler(api.runtime.clone(), request).await?))
    })
}

pub fn router(runtime: &Runtime) -> Router {
    let by_run = service::<false>(runtime, server_app_io::SERVICE);
    let by_run = signed(by_run, "ListAppsToLaunch", list_runs);
    let by_run = signed(by_run, "RequestToken", claim_run);
    let by_run = signed(by_run, "GetRun", get_run);

    let by_task = |routes: Routes<Claims<true>>| {
        signed(signed(routes, "PullPendingTasks", list_tasks), "ClaimTask", claim_task)
    };
    let current = service(runtime, "flwr.proto.Runtime").over_http("/v1/runtime");
    Router::default()
        .with(by_run)
        .with(by_task(service(runtime, server_app_io::SERVICE)))
        .with(signed(by_task(current), "AcquireTask", acquire))
}

/// These SuperExecs would start a simulation as a plain ServerApp.
async fn list_runs(runtime: Runtime, _: Empty) -> Result<ListAppsToLaunchResponse, Fault> {
    let runs = runtime.claimable().await?.into_iter().filter(|run| !run.is_simulation());
    Ok(ListAppsToLaunchResponse { run_ids: runs.map(|run| run.id.0).collect() })
}

async fn claim_run(runtime: Runtime, request: RunRef) -> Result<AppToken, Fault> {
    let claimed = runtime.claim(RunId(request.run_id)).await?;
    Ok(AppToken { token: claimed.map(|claimed| claimed.token.0).unwrap_or_default() })
}

/// Asked by a SuperExec about its claim, and by a ServerApp that sends no token.
async fn get_run(runtime: Runtime, request: GetRunRequest) -> Result<GetRunResponse, Fault> {
    let run = match runtime.scope {
        Scope::Shared { .. } => runtime.claimed_run(RunId(request.run_id)).await?,
        Scope::Private { .. } => runtime.app(runtime.scope.named(request.run_id)).run().await?,
    };
    Ok(GetRunResponse { run: Some(server_app_io::retyped(run)) })
}

fn task(record: &RunRecord) -> Task {
    let run = umbel_messages::run(record, String::new());
    Task {
        task_id: run.run_id,
        r#type: run.primary_task_type,
        run_id: run.run_id,
        status: run.status,
        pending_at: run.pending_at,
        starting_at: run.starting_at,
        fab_hash: Some(run.fab_hash),
    }
}

async fn list_tasks(runtime: Runtime, _: Empty) -> Result<PullPendingTasksResponse, Fault> {
    Ok(PullPendingTasksResponse { tasks: runtime.claimable().await?.iter().map(task).collect() })
}

async fn claim_task(
    runtime: Runtime,
    request: ClaimTaskRequest,
) -> Result<ClaimTaskResponse, Fault> {
    let claimed = runtime.claim(RunId(request.task_id)).await?;
    Ok(ClaimTaskResponse { token: claimed.map(|claimed| claimed.token.0) })
}

async fn acquire(
    runtime: Runtime,
    request: AcquireTaskRequest,
) -> Result<AcquireTaskResponse, Fault> {
    // A SuperExec that is full offers no types.
    let offered = request.supported_task_types;
    let waiting = if offered.is_empty() { Vec::new() } else { runtime.claimable().await? };
    for run in waiting.iter().filter(|run| offered.contains(&task(run).r#type)) {
        if let Some(Claimed { run, token }) = runtime.claim(run.id).await? {
            return Ok(AcquireTaskResponse { task: Some(task(&run)), token: token.0 });
        }
    }
    Ok(AcquireTaskResponse::default())
}

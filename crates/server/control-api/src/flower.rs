//! What the `flwr` command calls.

use std::sync::Arc;

use futures_util::TryStreamExt;
use prost::Message;
use umbel_coordinator::{RunView, unseen_node};
use umbel_messages::{ACCOUNT_ID, ACCOUNT_NAME, federation_id, federation_name, iso};
use umbel_net::{Protocol, Reply, Router, Rpc};
use umbel_run_state::{
    AccountRole, Execution, KeyId, NodeRecord, Placement, Presence, RunId, Terms, Time,
};
use umbel_wire::{
    Fault, FaultKind,
    flower::{signature::PublicKey, *},
};

use crate::{
    Control, SUBMIT_BYTES,
    access::{Caller, This, routes},
    federations, sign_in,
};

/// The releases that call over HTTP expect this many runs unless they ask for more.
const USUAL_LIMIT: u64 = 20;

pub fn router(control: &Arc<Control>) -> Router {
    let needing = |role| routes(control, "flwr.proto.Control", role).over_http("/v1/control");
    let anyone = needing(None)
        .unary("GetLoginDetails", sign_in::begin_login)
        .unary("GetAuthTokens", sign_in::finish_login);
    let viewers = needing(Some(AccountRole::Viewer))
        .unary("ListRuns", list_runs)
        .replying("StreamLogs", stream_logs)
        .unary("ListNodes", list_nodes)
        .unary("ListFederations", federations::list)
        .unary("ShowFederation", federations::show);
    let submitters = needing(Some(AccountRole::Submitter))
        .unary(Rpc::limited("StartRun", SUBMIT_BYTES), start_run)
        .unary("StopRun", stop_run)
        .unary("CreateFederation", federations::create)
        .unary("ArchiveFederation", federations::archive)
        .unary("ConfigureSimulationFederation", federations::configure_simulation)
        .unary("AddNodeToFederation", federations::add_node)
        .unary("RemoveNodeFromFederation", federations::remove_node);
    let admins = needing(Some(AccountRole::Admin))
        .unary("RegisterNode", register_node)
        .unary("UnregisterNode", unregister_node);
    Router::default()
        .with(anyone)
        .with(viewers)
        .with(submitters)
        .with(admins)
        .with_page(sign_in::LOGIN_PATH, sign_in::LOGIN_PAGE)
}

/// Over gRPC, the command recognises a missing run by this exact text.
pub fn reword(protocol: Protocol) -> impl Fn(Fault) -> Fault {
    move |fault| match (fault.kind, protocol) {
        (FaultKind::UnknownRun, Protocol::Grpc) => Fault::new(fault.kind, "Run ID not found"),
        _ => fault,
    }
}

async fn start_run(
    control: This,
    caller: Caller,
    request: StartRunRequest,
) -> Result<StartRunResponse, Fault> {
    let unsupported = |text: &str| Err(Fault::new(FaultKind::Unsupported, text));
    if !request.app_spec.is_empty() {
        return unsupported(
            "apps and agents from Flower Hub are not supported by Umbel; download an app and run its folder",
        );
    }
    if request.series_id.is_some() {
        return unsupported("continuing a run series is not supported");
    }
    let federation = federation_name(&request.federation);
    let placement = Placement { federation: federation.map(Into::into), ..Placement::default() };
    let config = umbel_messages::config(request.override_config)?;
    // Other runs have no use for these bytes, which mean something else to earlier releases.
    let simulates = control.coordinator.read(|state, _| state.simulation_in(federation).is_some());
    let overrides =
        simulates.await?.then(|| simulation_overrides(&request.override_federation_config));
    let execution = Execution { simulation: overrides.transpose()?, app_env: None };
    let terms = Terms { placement, execution, ..Terms::default() };
    let RunId(id) =
        control.submit(&caller, request.fab.unwrap_or_default().content, config, terms).await?;
    Ok(StartRunResponse {
        run_id: Some(id),
        series_id: Some(id),
        federation: federation_id(federation),
    })
}

fn simulation_overrides(bytes: &[u8]) -> Result<umbel_run_state::Simulation, Fault> {
    let text = "this flwr command is too old for simulations, which need 1.28 or newer";
    umbel_messages::simulation(
        SimulationConfig::decode(bytes).map_err(|_| Fault::new(FaultKind::Unsupported, text))?,
    )
}

async fn stop_run(
    control: This,
    caller: Caller,
    request: StopRunRequest,
) -> Result<SuccessResponse, Fault> {
    control.stop(&caller, RunId(request.run_id)).await.map_err(reword(caller.protocol))?;
    Ok(SuccessResponse { success: true })
}

async fn list_runs(
    control: This,
    caller: Caller,
    request: ListRunsRequest,
) -> Result<ListRunsResponse, Fault> {
    let coordinator = &control.coordinator;
    let limit = request.limit.or((caller.protocol == Protocol::Http).then_some(USUAL_LIMIT));
    let runs = match request.run_id {
        Some(id) => vec![coordinator.run(RunId(id)).await.map_err(reword(caller.protocol))?],
        None => coordinator.runs(limit, request.skip.unwrap_or(0)).await?,
    };
    let entries = runs.into_iter().map(|RunView { record, details }| {
        let details = match &record.short {
            Some(loss) if details.is_empty() => format!("short: {loss}"),
            _ => details,
        };
        (record.id.0, umbel_messages::run(&record, details))
    });
    Ok(ListRunsResponse { run_dict: entries.collect(), now: iso(coordinator.now()) })
}

async fn stream_logs(
    control: This,
    caller: Caller,
    request: StreamLogsRequest,
) -> Result<Reply, Fault> {
    let (run, after) = (RunId(request.run_id), Time::from_seconds(request.after_timestamp));
    let log = control.coordinator.log(run, after, true).await.map_err(reword(caller.protocol))?;
    Ok(Reply::stream(log.map_ok(|chunk| StreamLogsResponse {
        log_output: chunk.text,
        latest_timestamp: chunk.at.seconds(),
    })))
}

pub async fn list_nodes(control: This, _: Caller, _: Empty) -> Result<ListNodesResponse, Fault> {
    let response = control.coordinator.read(|state, now| ListNodesResponse {
        nodes_info: state.nodes().map(|node| node_info(&node.record)).collect(),
        now: iso(now),
    });
    response.await
}

async fn register_node(
    control: This,
    caller: Caller,
    request: RegisterNodeRequest,
) -> Result<RegisterNodeResponse, Fault> {
    let key = PublicKey::from_pem(&request.public_key).map_err(Fault::malformed)?;
    request.name.as_deref().map(umbel_messages::check_node_name).transpose()?;
    let labels = request.location.into_iter().map(|place| ("location".to_owned(), place)).collect();
    let new = unseen_node(KeyId(key.fingerprint()));
    let id =
        control.act(&caller, |state, now| state.enrol(&new, request.name, labels, now)).await?;
    Ok(RegisterNodeResponse { node_id: Some(id.0) })
}

async fn unregister_node(control: This, caller: Caller, node: Node) -> Result<Empty, Fault> {
    control.remove_node(&caller, &node.node_id.to_string()).await.map(|_| Empty {})
}

pub(crate) fn node_info(node: &NodeRecord) -> NodeInfo {
    let status = match node.presence {
        Presence::Connected | Presence::Stalled | Presence::Restarting => "online",
        Presence::Registered | Presence::Offline | Presence::Unregistered => node.presence.word(),
    };
    NodeInfo {
        node_id: node.id.0,
        owner_aid: ACCOUNT_ID.to_owned(),
        owner_name: ACCOUNT_NAME.to_owned(),
        status: status.to_owned(),
        registered_at: iso(node.registered_at),
        last_activated_at: (node.presence != Presence::Registered).then(|| iso(node.registered_at)),
        last_deactivated_at: (node.presence == Presence::Offline).then(|| iso(node.since)),
        heartbeat_interval: node.heartbeat_interval.as_secs_f64(),
        name: node.name.clone(),
    }
}

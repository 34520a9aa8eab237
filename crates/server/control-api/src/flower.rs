//! What the `flwr` command calls.

use std::sync::Arc;

use prost::Message;
use umbel_coordinator::{Checkpointing, NodeCommand, RunView};
use umbel_messages::{federation_id, federation_name};
use umbel_net::{Protocol, Router, Rpc};
use umbel_run_state::{AccountRole, Execution, KeyId, Placement, RunId, RunOptions};
use umbel_wire::{
    Fault, FaultKind,
    flower::{signature::PublicKey, *},
};

use crate::{
    Control,
    access::{Caller, routes},
    federations, flower_logs,
    flower_views::{node_info, reword},
    runs::SUBMIT_BYTES,
    sign_in, storage,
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
        .replying("StreamLogs", flower_logs::stream)
        .unary("ListNodes", list_nodes)
        .unary("ListFederations", federations::list)
        .unary("ShowFederation", federations::show);
    let submitters = needing(Some(AccountRole::Submitter))
        .unary(Rpc::limited("StartRun", SUBMIT_BYTES), start_run)
        .unary("StopRun", stop_run)
        .unary("PullArtifacts", storage::link)
        .unary("CreateFederation", federations::create)
        .unary("ArchiveFederation", federations::archive)
        .unary("ConfigureSimulationFederation", federations::configure_simulation)
        .unary("AddNodeToFederation", federations::add_node)
        .unary("RemoveNodeFromFederation", federations::remove_node);
    let admins = needing(Some(AccountRole::Admin))
        .unary("RegisterNode", register_node)
        .unary("UnregisterNode", unregister_node);
    Router::default().with(anyone).with(viewers).with(submitters).with(admins)
}

async fn start_run(caller: Caller, request: StartRunRequest) -> Result<StartRunResponse, Fault> {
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
    let simulates = caller.coordinator.read(|state, _| {
        state.nodes().federations().simulation(federation, state.settings()).is_some()
    });
    let overrides =
        simulates.await?.then(|| simulation_overrides(&request.override_federation_config));
    let execution = Execution { simulation: overrides.transpose()?, ..Execution::default() };
    let options = RunOptions { placement, execution, ..RunOptions::default() };
    let fab = request.fab.unwrap_or_default().content;
    let RunId(id) = caller.submit(fab, None, config, options, Checkpointing::On).await?;
    Ok(StartRunResponse {
        run_id: Some(id),
        series_id: Some(id),
        federation: federation_id(federation),
    })
}

fn simulation_overrides(bytes: &[u8]) -> Result<umbel_run_state::Simulation, Fault> {
    let text = format!("this flwr command is too old: {}", releases::simulations_need());
    umbel_messages::simulation(
        SimulationConfig::decode(bytes).map_err(|_| Fault::new(FaultKind::Unsupported, text))?,
    )
}

async fn stop_run(caller: Caller, request: StopRunRequest) -> Result<SuccessResponse, Fault> {
    caller.stop(RunId(request.run_id)).await.map_err(reword(caller.protocol))?;
    Ok(SuccessResponse { success: true })
}

async fn list_runs(caller: Caller, request: ListRunsRequest) -> Result<ListRunsResponse, Fault> {
    let coordinator = &caller.coordinator;
    let limit = request.limit.or((caller.protocol == Protocol::Http).then_some(USUAL_LIMIT));
    let runs = match request.run_id {
        Some(id) => vec![coordinator.run(RunId(id)).await.map_err(reword(caller.protocol))?],
        None => coordinator.runs(limit, request.skip.unwrap_or(0)).await?,
    };
    let entries = runs.into_iter().map(|RunView { record, details }| {
        let details = match &record.short {
            _ if !details.is_empty() => details,
            Some(loss) => format!("short: {loss}"),
            None => record.caveats(),
        };
        (record.id.0, umbel_messages::run(&record, details))
    });
    Ok(ListRunsResponse { run_dict: entries.collect(), now: coordinator.now().iso() })
}

pub async fn list_nodes(caller: Caller, _: Empty) -> Result<ListNodesResponse, Fault> {
    let response = caller.coordinator.read(|state, now| ListNodesResponse {
        nodes_info: state.nodes().listed().map(|node| node_info(&node.record)).collect(),
        now: now.iso(),
    });
    response.await
}

async fn register_node(
    caller: Caller,
    request: RegisterNodeRequest,
) -> Result<RegisterNodeResponse, Fault> {
    let key = PublicKey::from_pem(&request.public_key).map_err(Fault::malformed)?;
    request.name.as_deref().map(|name| umbel_wire::check_name("node", name)).transpose()?;
    let labels = request.location.into_iter().map(|place| ("location".to_owned(), place)).collect();
    let key = KeyId(key.fingerprint());
    let id = caller.coordinator.enrol_node(key, request.name, labels, caller.name()).await?;
    Ok(RegisterNodeResponse { node_id: Some(id.0) })
}

async fn unregister_node(caller: Caller, node: Node) -> Result<Empty, Fault> {
    let node = node.node_id.to_string();
    caller
        .coordinator
        .command_node(&node, NodeCommand::Remove, caller.name())
        .await
        .map(|_| Empty {})
}

//! What the `flwr` command calls.

use std::sync::Arc;

use futures_util::TryStreamExt;
use umbel_coordinator::RunView;
use umbel_edge::{self as edge, ACCOUNT_ID, ACCOUNT_NAME, FEDERATION, iso};
use umbel_run_state::{NodeRecord, Presence, RunId, Time};
use umbel_transport::{Protocol, Reply, Routes, Rpc};
use umbel_wire::{Fault, FaultKind, flower::*};

use crate::{Control, SUBMIT_BYTES};

/// The releases that call over HTTP expect this many runs unless they ask for more.
const USUAL_LIMIT: u64 = 20;

pub fn routes(control: Arc<Control>) -> Routes<Control> {
    Routes::new(control, "flwr.proto.Control")
        .over_http("/v1/control")
        .unary(Rpc::limited("StartRun", SUBMIT_BYTES), start_run)
        .unary("StopRun", stop_run)
        .unary("ListRuns", list_runs)
        .replying("StreamLogs", stream_logs)
        .unary("ListNodes", list_nodes)
}

/// Over gRPC, the command recognises a missing run by this exact text.
fn reword(protocol: Protocol) -> impl Fn(Fault) -> Fault {
    move |fault| match (fault.kind, protocol) {
        (FaultKind::UnknownRun, Protocol::Grpc) => Fault::new(fault.kind, "Run ID not found"),
        _ => fault,
    }
}

async fn start_run(
    control: Arc<Control>,
    _: Protocol,
    request: StartRunRequest,
) -> Result<StartRunResponse, Fault> {
    let unsupported = |text: &str| Err(Fault::new(FaultKind::Unsupported, text));
    if !request.app_spec.is_empty() {
        return unsupported(
            "apps from Flower Hub are not supported; download the app and run its folder",
        );
    }
    if request.series_id.is_some() {
        return unsupported("continuing a run series is not supported");
    }
    if !["", "default", FEDERATION].contains(&request.federation.as_str()) {
        return unsupported(&format!("federations other than {FEDERATION} are not supported"));
    }
    let config = edge::config(request.override_config)?;
    let RunId(id) = control.submit(request.fab.unwrap_or_default().content, config).await?;
    Ok(StartRunResponse {
        run_id: Some(id),
        series_id: Some(id),
        federation: FEDERATION.to_owned(),
    })
}

async fn stop_run(
    control: Arc<Control>,
    protocol: Protocol,
    request: StopRunRequest,
) -> Result<SuccessResponse, Fault> {
    control.coordinator.stop(RunId(request.run_id)).await.map_err(reword(protocol))?;
    Ok(SuccessResponse { success: true })
}

async fn list_runs(
    control: Arc<Control>,
    protocol: Protocol,
    request: ListRunsRequest,
) -> Result<ListRunsResponse, Fault> {
    let coordinator = &control.coordinator;
    let limit = request.limit.or((protocol == Protocol::Http).then_some(USUAL_LIMIT));
    let runs = match request.run_id {
        Some(id) => vec![coordinator.run(RunId(id)).await.map_err(reword(protocol))?],
        None => coordinator.runs(limit, request.skip.unwrap_or(0)).await?,
    };
    let entries = runs.into_iter().map(|RunView { record, details }| {
        let details = match &record.short {
            Some(loss) if details.is_empty() => format!("short: {loss}"),
            _ => details,
        };
        (record.id.0, edge::run(&record, details))
    });
    Ok(ListRunsResponse { run_dict: entries.collect(), now: iso(coordinator.now()) })
}

async fn stream_logs(
    control: Arc<Control>,
    protocol: Protocol,
    request: StreamLogsRequest,
) -> Result<Reply, Fault> {
    let (run, after) = (RunId(request.run_id), Time::from_seconds(request.after_timestamp));
    let log = control.coordinator.log(run, after, true).await.map_err(reword(protocol))?;
    Ok(Reply::stream(log.map_ok(|chunk| StreamLogsResponse {
        log_output: chunk.text,
        latest_timestamp: chunk.at.seconds(),
    })))
}

async fn list_nodes(
    control: Arc<Control>,
    _: Protocol,
    _: Empty,
) -> Result<ListNodesResponse, Fault> {
    let response = control.coordinator.read(|state, now| ListNodesResponse {
        nodes_info: state.nodes().map(|node| node_info(&node.record)).collect(),
        now: iso(now),
    });
    response.await
}

fn node_info(node: &NodeRecord) -> NodeInfo {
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

//! What `umbel executor` calls, to do from another host what the launcher does for a run.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path, sync::Arc, time::Duration};

use umbel_coordinator::{fault, files_fault};
use umbel_net::{Routes, Rpc};
use umbel_run_state::{AppProof, Blame, Claimant, Environment, Outcome, Phase, Refusal, RunId};
use umbel_wire::umbel::reports::{CHUNK_BYTES, MOST_REPORT_BYTES};
use umbel_wire::{
    Fault,
    flower::{Empty, releases::is_version},
    umbel::runner::{await_end_response::Progress, conclude_request::Verdict, *},
};

use crate::{
    Runtime, app_reports, describe_attempt,
    dialects::tasks::Tasks,
    operations::{MAX_DETAILS_BYTES, TEXT_BYTES},
};

const END_HOLD: Duration = Duration::from_secs(20);
/// The name that a run's record gives to the Python environment of an executor.
const ENVIRONMENT: &str = "executor";

pub fn routes(runtime: Runtime) -> Routes<Tasks> {
    Routes::new(Arc::new(Tasks(runtime)), "umbel.v1.runner.Executor")
        .unary("Adopt", adopt)
        .unary(Rpc::limited("Append", 2 * CHUNK_BYTES), append)
        .unary("AwaitEnd", await_end)
        .unary(Rpc::limited("PutOutput", 8 << 20), put_output)
        .unary(Rpc::limited("Conclude", TEXT_BYTES), conclude)
}

/// The caller's run, which it must have adopted. This does not renew the lease, which is for the
/// ServerApp to do.
fn adopted(api: &Tasks, proof: AppProof) -> Result<RunId, Fault> {
    let run = api.0.coordinator.peek(|state, _| {
        let AppProof::Token(token) = proof else { return None };
        let run = state.runs().get(state.runs().of_token(token)?)?;
        Some((run.id, run.claimed_by(Claimant::Executor) && run.output_offset.is_some()))
    })?;
    match run {
        Some((id, true)) => Ok(id),
        Some((id, false)) => Err(fault(Refusal::NotYourRun(id))),
        None => Err(fault(Refusal::UnknownToken)),
    }
}

fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_DETAILS_BYTES)]
}

fn path(name: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(name))
}

async fn adopt(
    api: Arc<Tasks>,
    app: AppProof,
    request: AdoptRequest,
) -> Result<AdoptResponse, Fault> {
    let AdoptRequest { flwr_release, has_reports, remarks } = request;
    let release = flwr_release.filter(|text| is_version(text));
    let environment = Environment { name: ENVIRONMENT.to_owned(), release };
    let run = api.0.coordinator.adopt(app, environment, has_reports, &remarks).await?;
    let fab = api.0.coordinator.fab(run.app.fab).await?;
    let attempt = describe_attempt(&run);
    Ok(AdoptResponse { run: Some(umbel_messages::run(&run, String::new())), fab, attempt })
}

async fn append(api: Arc<Tasks>, app: AppProof, request: AppendRequest) -> Result<Offsets, Fault> {
    let (coordinator, run) = (&api.0.coordinator, adopted(&api, app)?);
    let AppendRequest { from, output, reports } = request;
    let from = from.unwrap_or_default();
    let range = |start: u64, bytes: &[u8]| start..start.saturating_add(bytes.len() as u64);
    if let Some(start) = from.output.filter(|_| !output.is_empty()) {
        let text = String::from_utf8_lossy(&output).into_owned();
        coordinator.append_output(run, range(start, &output), text).await?;
    }
    if let Some(start) = from.reports.filter(|&at| at < MOST_REPORT_BYTES && !reports.is_empty()) {
        coordinator.take_reports(run, range(start, &reports), app_reports(&reports)).await?;
    }
    let offsets = coordinator.read(|state, _| Offsets {
        output: state.output_wanted_from(run),
        reports: (state.runs().get(run).and_then(|run| run.report_offset))
            .filter(|&at| at < MOST_REPORT_BYTES),
    });
    offsets.await
}

async fn await_end(api: Arc<Tasks>, app: AppProof, _: Empty) -> Result<AwaitEndResponse, Fault> {
    let ended = api.0.coordinator.work_ended(adopted(&api, app)?);
    let progress = match tokio::time::timeout(END_HOLD, ended).await.ok().transpose()? {
        None => Progress::Working,
        Some(Some(Phase::Completing { .. })) => Progress::Completing,
        Some(_) => Progress::Ended,
    };
    Ok(AwaitEndResponse { progress: progress.into() })
}

async fn put_output(
    api: Arc<Tasks>,
    app: AppProof,
    piece: PutOutputRequest,
) -> Result<Empty, Fault> {
    adopted(&api, app)?;
    let name = path(&piece.name).to_owned();
    api.0.coordinator.put_output(app, name, piece.offset, piece.content).await?;
    Ok(Empty {})
}

async fn conclude(
    api: Arc<Tasks>,
    app: AppProof,
    request: ConcludeRequest,
) -> Result<ConcludeResponse, Fault> {
    let (coordinator, run) = (&api.0.coordinator, adopted(&api, app)?);
    let outputs = coordinator.outputs()?;
    let stored = outputs.list(run).await.map_err(files_fault)?.files;
    let missing =
        request.outputs.iter().filter(|file| stored.get(path(&file.name)) != Some(&file.size));
    let missing: Vec<_> = missing.map(|file| file.name.clone()).collect();
    if !missing.is_empty() {
        return Ok(ConcludeResponse { missing });
    }
    outputs.put_away(run).await.map_err(files_fault)?;
    for warning in request.warnings.iter().take(10) {
        coordinator.annotate(run, &[], Some(clipped(warning))).await?;
    }
    let details = &request.details[..request.details.floor_char_boundary(2 * MAX_DETAILS_BYTES)];
    match request.verdict() {
        Verdict::Completed => coordinator.conclude(run, Outcome::Completed, details).await?,
        Verdict::AppFailed => coordinator.fail(run, Blame::App, details).await?,
        Verdict::InfrastructureFailed => {
            coordinator.fail(run, Blame::Infrastructure, details).await?
        }
        Verdict::Interrupted => coordinator.fail(run, Blame::Interruption, details).await?,
    }
    if let Some(attempt) = coordinator.run(run).await?.record.options.attempt {
        // After trouble, the server's own round frees them later.
        let _ = coordinator.free_if_spent(attempt.lineage).await;
    }
    Ok(ConcludeResponse::default())
}

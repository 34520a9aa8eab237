//! What `umbel executor` calls, to do from another host what the launcher does for a run.

use std::{os::unix::ffi::OsStrExt, sync::Arc, time::Duration};

use umbel_coordinator::{Adoption, Coordinator, fault, files_fault};
use umbel_messages::FromProto;
use umbel_net::{Routes, Rpc};
use umbel_run_state::{
    AppProof, Blame, Claimant, Environment, Phase, Refusal, RunId, RunRecord, WorkingFolder,
};
use umbel_wire::umbel::reports::CHUNK_BYTES;
use umbel_wire::{
    Fault,
    flower::{Empty, releases::is_version},
    umbel as proto,
    umbel::runner::{await_end_response::Progress, workplace::Folder, *},
};

use crate::{
    Runtime, describe_attempt,
    dialects::tasks::Tasks,
    operations::{App, MAX_DETAILS_BYTES, TEXT_BYTES},
    reports::app_reports,
};

const END_HOLD: Duration = Duration::from_secs(20);
/// The name that a run's record gives to the Python environment of an executor.
const ENVIRONMENT: &str = "executor";

pub fn routes(runtime: Runtime) -> Routes<Tasks> {
    Routes::new(Arc::new(Tasks(runtime)), "umbel.v1.runner.Executor")
        .unary("Adopt", adopt)
        .unary(Rpc::limited("Append", 2 * CHUNK_BYTES), append_adopted)
        .unary("AwaitEnd", await_end)
        .unary(Rpc::limited("PutOutput", 8 << 20), put_output)
        .unary(Rpc::limited("Conclude", TEXT_BYTES), conclude)
}

/// The caller's run, which it must have adopted. This does not renew the lease, which is for the
/// ServerApp to do.
fn adopted(app: &App) -> Result<RunId, Fault> {
    let run = app.coordinator.peek(|state, _| {
        let AppProof::Token(token) = app.proof else { return None };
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

async fn adopt(app: App, request: AdoptRequest) -> Result<AdoptResponse, Fault> {
    let AdoptRequest { flwr_release, has_reports, remarks } = request;
    let release = flwr_release.filter(|text| is_version(text));
    let environment = Environment { name: ENVIRONMENT.to_owned(), release };
    let run =
        app.coordinator.adopt(app.proof, Adoption { environment, has_reports, remarks }).await?;
    let fab = app.coordinator.fab(run.app.fab).await?;
    let attempt = describe_attempt(&run);
    let workplace = Some(describe_workplace(&app.coordinator, &run).await?);
    Ok(AdoptResponse {
        run: Some(umbel_messages::run(&run, String::new())),
        fab,
        attempt,
        workplace,
    })
}

pub async fn describe_workplace(
    coordinator: &Coordinator,
    run: &RunRecord,
) -> Result<Workplace, Fault> {
    let folder = match run.options.working_folder {
        _ if run.options.confined => Folder::Confined,
        WorkingFolder::Server => Folder::Inherited,
        WorkingFolder::Outputs => Folder::Outputs,
        WorkingFolder::Mirror => Folder::Mirror,
    };
    let campaign = coordinator.read(|state, _| {
        let campaign = state.campaigns().of_run(run)?;
        let shared = campaign.policy.shared.iter();
        Some(workplace::Campaign {
            app_folder: campaign.source.app_folder.clone(),
            shared: shared.map(|path| path.0.as_os_str().as_bytes().to_vec().into()).collect(),
        })
    });
    Ok(Workplace { folder: folder.into(), campaign: campaign.await? })
}

async fn append_adopted(app: App, pieces: AppendRequest) -> Result<Offsets, Fault> {
    append(&app.coordinator, adopted(&app)?, &pieces).await
}

/// Stores pieces of a ServerApp's output and reports, and returns where the next ones start.
pub async fn append(
    coordinator: &Coordinator,
    run: RunId,
    pieces: &AppendRequest,
) -> Result<Offsets, Fault> {
    let AppendRequest { from, output, reports } = pieces.clone();
    let from = from.unwrap_or_default();
    let range = |start: u64, bytes: &[u8]| start..start.saturating_add(bytes.len() as u64);
    if let Some(start) = from.output.filter(|_| !output.is_empty()) {
        let text = String::from_utf8_lossy(&output).into_owned();
        coordinator.append_output(run, range(start, &output), text).await?;
    }
    if let Some(start) = from.reports.filter(|_| !reports.is_empty()) {
        let bytes = range(start, &reports);
        let parsed = tokio::task::spawn_blocking(move || app_reports(run, &reports)).await;
        coordinator.take_reports(run, bytes, parsed.map_err(Fault::unavailable)?).await?;
    }
    let offsets = coordinator.read(|state, _| Offsets {
        output: state.output_wanted_from(run),
        reports: state.runs().get(run).and_then(|run| run.report_offset),
    });
    offsets.await
}

async fn await_end(app: App, _: Empty) -> Result<AwaitEndResponse, Fault> {
    let ended = app.coordinator.work_ended(adopted(&app)?);
    let progress = match tokio::time::timeout(END_HOLD, ended).await.ok().transpose()? {
        None => Progress::Working,
        Some(Some(Phase::Completing { .. })) => Progress::Completing,
        Some(_) => Progress::Ended,
    };
    Ok(AwaitEndResponse { progress: progress.into() })
}

async fn put_output(app: App, piece: PutOutputRequest) -> Result<Empty, Fault> {
    adopted(&app)?;
    let name = path(&piece.name).to_owned();
    app.coordinator.put_output(app.proof, name, piece.offset, piece.content).await?;
    Ok(Empty {})
}

async fn conclude(app: App, request: ConcludeRequest) -> Result<ConcludeResponse, Fault> {
    let (coordinator, run) = (&app.coordinator, adopted(&app)?);
    let blame = proto::Blame::try_from(request.blame).map_err(Fault::malformed)?;
    let blame =
        (blame != proto::Blame::Unspecified).then(|| Blame::from_proto(blame)).transpose()?;
    let outputs = coordinator.outputs()?;
    let stored = outputs.list(run).await.map_err(files_fault)?.files;
    let missing =
        request.outputs.iter().filter(|file| stored.get(path(&file.name)) != Some(&file.size));
    let missing: Vec<_> = missing.map(|file| file.name.clone()).collect();
    if !missing.is_empty() {
        return Ok(ConcludeResponse { missing });
    }
    outputs.put_away(run).await.map_err(files_fault)?;
    let remarks = Vec::from_iter(request.remarks.iter().take(10).map(|text| clipped(text).into()));
    coordinator.annotate(run, &remarks, None).await?;
    for warning in request.warnings.iter().take(10) {
        coordinator.annotate(run, &[], Some(clipped(warning))).await?;
    }
    let details = &request.details[..request.details.floor_char_boundary(2 * MAX_DETAILS_BYTES)];
    coordinator.conclude(run, blame, details).await?;
    if let Some(attempt) = coordinator.run(run).await?.record.options.attempt {
        // After trouble, the server's own round frees them later.
        let _ = coordinator.free_if_spent(attempt.lineage).await;
    }
    Ok(ConcludeResponse::default())
}

//! Outputs, backups and pruning.

use std::{path::PathBuf, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use http::{Response, header};
use umbel_coordinator::{Listing, Pruned, files_fault};
use umbel_messages::iso;
use umbel_net::{Api, Body, Call, Protocol, Reply, Router, Routes, chunks, refusal, until};
use umbel_run_state::{AccountRole, RunId};
use umbel_wire::{
    Audience, Fault, FaultKind,
    flower::{PullArtifactsRequest, PullArtifactsResponse},
    umbel::*,
};

use crate::{
    Control, LinkBase,
    access::{Caller, Guarded, This, routes},
    flower::reword,
    links::{
        Ticket, {self},
    },
    operator::run_id,
};

const OPERATOR: &str = "umbel.v1.Operator";

struct Linker {
    control: Guarded,
    base: LinkBase,
}

impl Api for Linker {
    type Caller = Caller;
    const AUDIENCE: Audience = Guarded::AUDIENCE;

    fn admit(&self, call: &Call) -> Result<Caller, Fault> {
        self.control.admit(call)
    }
}

pub fn router(control: &Arc<Control>, base: LinkBase) -> Router {
    let submitter = Some(AccountRole::Submitter);
    let linker = Arc::new(Linker { control: Guarded::new(control, submitter), base });
    let flower = Routes::new(linker, "flwr.proto.Control").over_http("/v1/control");
    let admins = routes(control, OPERATOR, Some(AccountRole::Admin));
    let downloads = control.clone();
    Router::default()
        .with(flower.unary("PullArtifacts", link))
        .with(routes(control, OPERATOR, submitter).replying("PullOutputs", pull))
        .with(admins.replying("Backup", back_up).unary("Prune", prune))
        .with_get(links::PREFIX, move |_, uri| {
            let refuse = |fault| refusal(&fault, Protocol::Http, Audience::Operator);
            download(downloads.clone(), uri.path().to_owned())
                .map(move |r| r.unwrap_or_else(refuse))
                .boxed()
        })
}

impl Control {
    async fn outputs_for(&self, caller: &Caller, run: RunId) -> Result<Listing, Fault> {
        let record = self.coordinator.run(run).await?.record;
        if !caller.may_pull(record.owner.as_deref()) {
            let text = format!("run {run} is not yours, so only an admin can pull its outputs");
            return Err(Fault::new(FaultKind::Forbidden, text));
        }
        self.coordinator.outputs()?.list(run).await.map_err(files_fault)
    }
}

async fn link(
    api: Arc<Linker>,
    caller: Caller,
    request: PullArtifactsRequest,
) -> Result<PullArtifactsResponse, Fault> {
    let (control, run) = (&api.control, RunId(request.run_id));
    if control.outputs_for(&caller, run).await.map_err(reword(caller.protocol))?.files.is_empty() {
        let text = format!("run {run} has no outputs; a ServerApp writes them to $UMBEL_RUN_DIR");
        return Err(Fault::new(FaultKind::Conflict, text));
    }
    let url = api.base.link(
        caller.authority.as_ref(),
        Ticket { run, token: caller.token() },
        control.coordinator.now(),
    )?;
    Ok(PullArtifactsResponse { url: Some(url) })
}

async fn download(control: Arc<Control>, path: String) -> Result<Response<Body>, Fault> {
    let Ticket { run, token } = links::admit(&path, control.coordinator.now())?;
    let expulsion = match token {
        Some(hash) => {
            let valid =
                control.coordinator.peek(|state, now| state.credential(hash, now).map(drop));
            let text = "the token that this link was made with has expired or was revoked";
            valid?.ok_or_else(|| Fault::new(FaultKind::Forbidden, text))?;
            control.coordinator.clone().credential_ended(hash).boxed()
        }
        None => std::future::pending().boxed(),
    };
    // It may have been pruned since.
    control.coordinator.run(run).await?;
    let outputs = control.coordinator.outputs()?;
    let listing = outputs.list(run).await.map_err(files_fault)?;
    let archive = outputs.archive(run, listing, run.to_string().into());
    let response = Response::builder()
        .header(header::CONTENT_TYPE, "application/x-tar")
        .header(header::CONTENT_DISPOSITION, format!("attachment; filename=\"{run}.tar\""))
        .header(header::CACHE_CONTROL, "no-store");
    Ok(response
        .body(chunks(until(archive.map_err(files_fault), expulsion)))
        .expect("the headers are ASCII"))
}

fn piece(data: Bytes) -> ArchivePiece {
    ArchivePiece { data, left_out: Vec::new() }
}

async fn pull(control: This, caller: Caller, request: RunRequest) -> Result<Reply, Fault> {
    let run = run_id(&request.run)?;
    let listing = control.outputs_for(&caller, run).await?;
    let left_out = listing.left_out.iter().map(|name| name.display().to_string()).collect();
    let archive = control.coordinator.outputs()?.archive(run, listing, PathBuf::new());
    let first = stream::iter([Ok(ArchivePiece { data: Bytes::new(), left_out })]);
    Ok(Reply::stream(first.chain(archive.map_ok(piece).map_err(files_fault))))
}

async fn back_up(control: This, caller: Caller, _: BackupRequest) -> Result<Reply, Fault> {
    Ok(Reply::stream(control.coordinator.back_up(caller.name()).await?.map_ok(piece)))
}

async fn prune(control: This, caller: Caller, request: PruneRequest) -> Result<PruneReport, Fault> {
    let age = request.older_than_millis.map(Duration::from_millis);
    let Pruned { before, expired, output_bytes } = match request.dry_run {
        true => control.coordinator.prunable(age).await?,
        false => control.coordinator.prune(age, caller.name()).await?,
    };
    Ok(PruneReport {
        dry_run: request.dry_run,
        before: iso(before),
        runs: expired.runs.iter().map(|run| run.id.to_string()).collect(),
        log_bytes: expired.runs.iter().map(|run| run.log_bytes).sum(),
        output_bytes,
        fabs: expired.fabs.len() as u64,
        fab_bytes: expired.fabs.iter().map(|(_, size)| size).sum(),
        events: expired.events,
    })
}

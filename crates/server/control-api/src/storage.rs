//! Outputs, backups and pruning.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use axum::extract::State;
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use http::{Response, Uri, header};
use umbel_coordinator::{Listing, Model, Pruned, files_fault};
use umbel_net::{Body, PageError, chunks, until_revoked};
use umbel_run_state::{RunId, RunRecord};
use umbel_wire::{
    Fault, FaultKind,
    flower::{PullArtifactsRequest, PullArtifactsResponse},
    umbel::*,
};

use crate::{
    Control,
    access::Caller,
    flower_views::reword,
    links::{self, LinkClaim},
    runs::run_id,
};

pub fn downloads(control: &Arc<Control>) -> axum::Router {
    let path = format!("{}{{*link}}", links::PREFIX);
    axum::Router::new().route(&path, axum::routing::get(download)).with_state(control.clone())
}

impl Caller {
    async fn pullable(&self, run: RunId) -> Result<RunRecord, Fault> {
        let record = self.coordinator.run(run).await?.record;
        self.require_may_pull(&record, "outputs").map(|()| record)
    }
}

impl Control {
    /// What the run has in that folder of its outputs. Beside the top ones is the model of a run
    /// that was cut short.
    async fn outputs_of(
        &self,
        run: &RunRecord,
        folder: &Path,
    ) -> Result<(Listing, Option<Model>), Fault> {
        let mut listing = self.coordinator.outputs()?.list(run.id).await.map_err(files_fault)?;
        listing.narrow(folder);
        let model = match run.outcome().is_some() && folder.as_os_str().is_empty() {
            true => self.coordinator.checkpoints()?.model_of(run).await.map_err(files_fault)?,
            false => None,
        };
        let model = model.filter(|model| listing.has_room_for(model));
        Ok((listing, model))
    }
}

pub async fn link(
    caller: Caller,
    request: PullArtifactsRequest,
) -> Result<PullArtifactsResponse, Fault> {
    let run = RunId(request.run_id);
    let record = caller.pullable(run).await.map_err(reword(caller.protocol))?;
    let (listing, model) = caller.outputs_of(&record, Path::new("")).await?;
    if listing.files.is_empty() && model.is_none() {
        let text = format!("run {run} has no outputs; a ServerApp writes them to $UMBEL_RUN_DIR");
        return Err(Fault::new(FaultKind::Conflict, text));
    }
    let url = caller.link_base.link(
        caller.authority.as_ref(),
        LinkClaim { run, token: caller.token() },
        caller.coordinator.now(),
    )?;
    Ok(PullArtifactsResponse { url: Some(url) })
}

async fn download(
    State(control): State<Arc<Control>>,
    uri: Uri,
) -> Result<Response<Body>, PageError> {
    let LinkClaim { run, token } = links::admit(uri.path(), control.coordinator.now())?;
    let revocation = match token {
        Some(hash) => {
            let valid =
                control.coordinator.peek(|state, now| state.credentials().get(hash, now).map(drop));
            let text = "the token that this link was made with has expired or was revoked";
            valid?.ok_or_else(|| Fault::new(FaultKind::Forbidden, text))?;
            control.coordinator.clone().credential_ended(hash).boxed()
        }
        None => std::future::pending().boxed(),
    };
    // It may have been pruned since.
    let record = control.coordinator.run(run).await?.record;
    let (listing, model) = control.outputs_of(&record, Path::new("")).await?;
    let archive =
        control.coordinator.outputs()?.archive(run, listing, model, run.to_string().into());
    let response = Response::builder()
        .header(header::CONTENT_TYPE, "application/x-tar")
        .header(header::CONTENT_DISPOSITION, format!("attachment; filename=\"{run}.tar\""))
        .header(header::CACHE_CONTROL, "no-store");
    Ok(response
        .body(until_revoked(chunks(archive.map_err(files_fault)), revocation))
        .expect("the headers are ASCII"))
}

fn piece(data: Bytes) -> ArchivePiece {
    ArchivePiece { data, ..ArchivePiece::default() }
}

pub async fn pull(
    caller: Caller,
    request: PullRequest,
) -> Result<impl Stream<Item = Result<ArchivePiece, Fault>>, Fault> {
    let run = run_id(&request.run)?;
    let record = caller.pullable(run).await?;
    let (listing, model) = caller.outputs_of(&record, request.folder().as_ref()).await?;
    let model_round = model.as_ref().map(|model| model.round);
    let left_out = listing.left_out.iter().map(|name| name.display().to_string()).collect();
    let archive = caller.coordinator.outputs()?.archive(run, listing, model, PathBuf::new());
    let first = stream::iter([Ok(ArchivePiece { data: Bytes::new(), left_out, model_round })]);
    Ok(first.chain(archive.map_ok(piece).map_err(files_fault)))
}

pub async fn back_up(
    caller: Caller,
    _: BackupRequest,
) -> Result<impl Stream<Item = Result<ArchivePiece, Fault>>, Fault> {
    Ok(caller.coordinator.back_up(caller.name()).await?.map_ok(piece))
}

pub async fn prune(caller: Caller, request: PruneRequest) -> Result<PruneReport, Fault> {
    let age = request.older_than_millis.map(Duration::from_millis);
    let Pruned { before, expired, output_bytes } = match request.dry_run {
        true => caller.coordinator.prunable(age).await?,
        false => caller.coordinator.prune(age, caller.name()).await?,
    };
    Ok(PruneReport {
        dry_run: request.dry_run,
        before: before.iso(),
        runs: expired.runs.iter().map(|run| run.id.to_string()).collect(),
        log_bytes: expired.runs.iter().map(|run| run.log_bytes).sum(),
        output_bytes,
        fabs: expired.fabs.len() as u64,
        fab_bytes: expired.fabs.iter().map(|(_, size)| size).sum(),
        events: expired.events,
    })
}

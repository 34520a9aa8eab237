//! What the runner calls for a run that takes checkpoints.

use std::{collections::BTreeMap, os::unix::ffi::OsStrExt, sync::Arc};

use bytes::Bytes;
use umbel_coordinator::files_fault;
use umbel_net::{Routes, Rpc};
use umbel_run_state::{
    Claimant, Course, Gathering, NodeId, RecoveryNews, Resumed, RunId, RunRecord,
};
use umbel_wire::{Fault, FaultKind, flower::Empty, umbel::runner::*};

use crate::{
    Runtime,
    dialects::tasks::Tasks,
    operations::{App, BATCH_BYTES},
    reports::clipped,
};

const NEWS_BYTES: usize = 64 << 10;

pub fn routes(runtime: Runtime) -> Routes<Tasks> {
    Routes::new(Arc::new(Tasks(runtime)), "umbel.v1.runner.Checkpointing")
        .unary("Begin", begin)
        .unary(Rpc::limited("Tell", NEWS_BYTES), tell)
        .unary(Rpc::limited("Gather", BATCH_BYTES), gather)
        .unary("Assess", assess)
        .unary(Rpc::limited("Keep", BATCH_BYTES), keep)
        .unary("ListFiles", list_files)
        .unary("GetPiece", get_piece)
        .unary(Rpc::limited("PutPiece", 2 * PIECE_BYTES as usize), put_piece)
}

pub fn describe_attempt(run: &RunRecord) -> Option<Attempt> {
    run.options.attempt.as_ref().map(|attempt| Attempt {
        lineage: attempt.lineage.0,
        number: attempt.number,
        earlier_obstacle: attempt.earlier_obstacle.clone(),
        starts_over: matches!(attempt.course, Course::StartOver(_)),
    })
}

async fn begin(app: App, _: Empty) -> Result<Empty, Fault> {
    app.coordinator.expect_checkpoints(app.proof).await.map(|()| Empty {})
}

async fn tell(app: App, news: News) -> Result<Empty, Fault> {
    let coordinator = &app.coordinator;
    let resumed = news.resumed.map(|Resumption { run, training, round, losses }| {
        let (run, messages_matched, replies_matched) = (RunId(run), None, None);
        let resumed = Resumed { run, training, round, messages_matched, replies_matched };
        serde_json::from_str(&losses).map(|losses| RecoveryNews::Resumed(resumed, losses))
    });
    let all = [
        news.entered_loop.then_some(RecoveryNews::EnteredLoop),
        news.resumes_by_itself.then_some(RecoveryNews::ResumesByItself),
        news.obstacle.map(clipped).map(RecoveryNews::Obstacle),
        news.started_over.map(clipped).map(RecoveryNews::StartedOver),
        resumed.transpose().map_err(Fault::malformed)?,
        news.compared
            .map(|Comparison { messages, replies }| RecoveryNews::Compared { messages, replies }),
        news.checkpoint.map(|Reached { training, round, progress }| RecoveryNews::Checkpoint {
            training,
            round,
            progress,
        }),
    ];
    for each in all.into_iter().flatten() {
        coordinator.take_news(app.proof, each).await?;
    }
    if let Some(loss) = news.loss {
        coordinator.take_loss(app.proof, &clipped(loss)).await?;
    }
    if let Some(warning) = news.warning {
        let run = coordinator.run_of_app(app.proof).await?.id;
        coordinator.annotate(run, &[], Some(&clipped(warning))).await?;
    }
    if let Some(cause) = news.refusal {
        coordinator.refuse_to_go_on(app.proof, &clipped(cause)).await?;
    }
    if let Some(round) = news.pause {
        coordinator.pause(app.proof, round).await?;
    }
    if let Some(cause) = news.halt {
        coordinator.halt(app.proof, &clipped(cause)).await?;
    }
    Ok(Empty {})
}

async fn gather(app: App, wanted: CheckpointNodes) -> Result<Gathered, Fault> {
    let wanted = wanted.ids.into_iter().map(NodeId).collect();
    Ok(match app.coordinator.gather_nodes(app.proof, &wanted).await? {
        Gathering::Same => Gathered::default(),
        Gathering::Other => Gathered { has_other_nodes: true, lack: None },
        Gathering::Lacking(lack) => Gathered { has_other_nodes: false, lack: Some(lack) },
    })
}

async fn assess(app: App, _: Empty) -> Result<Assessment, Fault> {
    let report_offset =
        app.coordinator.run_of_app(app.proof).await?.report_offset.unwrap_or(u64::MAX);
    let losses = app.coordinator.losses_to_keep(app.proof).await?;
    let losses = losses.map(|losses| serde_json::to_string(&losses)).transpose();
    Ok(Assessment { losses: losses.map_err(Fault::unavailable)?, report_offset })
}

/// Trouble with the disk or the bucket is an answer. As a fault, it would hold up the run.
async fn keep(app: App, request: KeepRequest) -> Result<KeepResponse, Fault> {
    let caller = if request.copy.is_some() { Claimant::Executor } else { Claimant::Launcher };
    let lineage = app.coordinator.lineage_of_app(app.proof, caller).await?;
    let checkpoints = app.coordinator.checkpoints()?;
    let keep = async {
        let Some(FileList { files }) = request.copy else {
            return checkpoints.secure(lineage, None).await.map(|()| Vec::new());
        };
        let stored = checkpoints.list(lineage).await?;
        let missing = files.iter().filter(|file| stored.get(path(&file.name)) != Some(&file.size));
        let missing: Vec<_> = missing.map(|file| file.name.clone()).collect();
        if missing.is_empty() {
            let wanted: BTreeMap<_, _> =
                files.iter().map(|file| (path(&file.name).to_owned(), file.size)).collect();
            checkpoints.secure(lineage, Some(&wanted)).await?;
        }
        Ok(missing)
    };
    Ok(match keep.await {
        Ok(missing) => KeepResponse { missing, trouble: None },
        Err(error) => KeepResponse { missing: Vec::new(), trouble: Some(error.to_string()) },
    })
}

async fn list_files(app: App, _: Empty) -> Result<FileList, Fault> {
    let lineage = app.coordinator.lineage_of_app(app.proof, Claimant::Executor).await?;
    let stored = app.coordinator.checkpoints()?.list_kept(lineage).await.map_err(files_fault)?;
    let files = stored.into_iter().map(|(name, size)| file_list::File {
        name: Bytes::copy_from_slice(name.as_os_str().as_bytes()),
        size,
    });
    Ok(FileList { files: files.collect() })
}

async fn get_piece(app: App, piece: Piece) -> Result<Piece, Fault> {
    let (lineage, name) =
        (app.coordinator.lineage_of_app(app.proof, Claimant::Executor).await?, path(&piece.name));
    let range = piece.offset..piece.size.min(piece.offset.saturating_add(PIECE_BYTES));
    let content = app.coordinator.checkpoints()?.read(lineage, name, range).await;
    Ok(Piece { content: content.map_err(files_fault)?, ..piece })
}

async fn put_piece(app: App, piece: Piece) -> Result<Empty, Fault> {
    let coordinator = &app.coordinator;
    let lineage = coordinator.lineage_of_app(app.proof, Claimant::Executor).await?;
    coordinator.require_room(piece.content.len() as u64)?;
    let written = coordinator.checkpoints()?.write(lineage, piece);
    written.await.map(|()| Empty {}).map_err(|error| Fault::new(FaultKind::Conflict, error))
}

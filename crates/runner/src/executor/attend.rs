//! Follows one claimed run from the start of its ServerApp to the run's end.

use std::{fs, io, path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use umbel_host::{
    python::{flwr, install},
    read_chunk,
};
use umbel_wire::{
    flower::{Empty, Task},
    umbel::runner::{await_end_response::Progress, conclude_request::Verdict, *},
};

use super::{ExecutorOptions, SIMULATION_TASK, outputs};
use crate::frames::Project;
use crate::simulation;
use crate::{
    attend::{
        attempt::AttemptFolders,
        files::{AppFiles, Processes},
        own_copy::{self, APP_FOLDER},
        program::Program,
        reports,
        shim_handle::{Shim, ShimOptions, WIND_DOWN},
        verdict::{Culprit, verdict},
    },
    checkpoints::Keeper,
    link::{Link, Rpc},
    server_app::link_with_token,
    transfer::blocking,
};

const ADOPT: Rpc<AdoptRequest, AdoptResponse> = Rpc::large("/umbel.v1.runner.Executor/Adopt");
const APPEND: Rpc<AppendRequest, Offsets> = Rpc::large("/umbel.v1.runner.Executor/Append");
const AWAIT_END: Rpc<Empty, AwaitEndResponse> = Rpc::new("/umbel.v1.runner.Executor/AwaitEnd");

const POLL: Duration = Duration::from_millis(200);
/// No other executor will come to adopt a ServerApp.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(2);
/// The server's default. A server that takes less says so, and is sent no more.
const LOG_LIMIT: u64 = 256 << 20;
/// How long a stopping executor still tries to tell the server. Containers are often given 10 s.
const PARTING: Duration = Duration::from_secs(8);

pub(super) async fn attend(
    options: Arc<ExecutorOptions>,
    task: Task,
    token: String,
    stop: CancellationToken,
) {
    let id = task.run_id;
    tracing::info!("run {id} claimed");
    let work = async {
        let dir = tempfile::TempDir::with_prefix("umbel-executor-")?;
        let link = link_with_token(options.locate(), &token)?;
        let files = AppFiles::new(dir.path(), id);
        let offsets = Offsets { output: Some(0), reports: None };
        let outputs = dir.path().join("outputs");
        let mut run = Run { link, files, outputs: &outputs, offsets };
        let (verdict, details) = match run.start(&options, &task, &token, dir.path()).await {
            Ok(shim) => run.watch(shim, &stop).await,
            Err(error) => {
                let details = format!("its ServerApp could not be started: {error:#}");
                (Verdict::InfrastructureFailed, details)
            }
        };
        run.conclude(verdict, details).await
    };
    let parting = async {
        stop.cancelled().await;
        sleep(PARTING).await;
    };
    tokio::select! {
        outcome = work => match outcome {
            Ok(()) => tracing::info!("run {id} ended"),
            Err(error) => tracing::warn!("the server did not get all of run {id}: {error:#}"),
        },
        () = parting => tracing::warn!("left run {id} without telling the server"),
    }
}

struct Run<'a> {
    link: Link,
    files: AppFiles,
    outputs: &'a Path,
    /// How far the server has got with the ServerApp's output and reports.
    offsets: Offsets,
}

impl Run<'_> {
    async fn start(
        &mut self,
        options: &ExecutorOptions,
        task: &Task,
        token: &str,
        dir: &Path,
    ) -> anyhow::Result<Shim> {
        let env = options.env.clone();
        let plan = match task.r#type == SIMULATION_TASK {
            true => Some(self.link.call(&simulation::DESCRIBE, Empty {}).await.map_err(refused)?),
            false => None,
        };
        let program = Program::choose(env, options.runner, plan).await;
        let request = AdoptRequest {
            flwr_release: options.env.version(),
            has_reports: program.as_ref().is_ok_and(Program::has_reports),
            remarks: program.iter().map(|program| program.remark.clone()).collect(),
        };
        self.offsets.reports = request.has_reports.then_some(0);
        let AdoptResponse { run, fab, attempt } =
            self.link.call(&ADOPT, request).await.map_err(refused)?;
        let program = program.map_err(anyhow::Error::msg)?;

        let run = run.context("the server sent no run")?;
        let home = flwr::home(options.env.release())?;
        let folder = install::folder(&home, &run)?;
        blocking(move || Ok(install::install(&fab, &folder)?))
            .await
            .context("cannot install the app")?;
        self.files.create()?;
        fs::create_dir(self.outputs)?;
        let lineage = attempt.map(|attempt| (attempt, dir.join("checkpoints")));
        let installed = Project::new(&home, &run, false)?.folder;
        let app = own_copy::make(&installed, &self.files.work.join(APP_FOLDER))?;
        let mirror = Some((self.files.work.clone().into(), Vec::new()));
        let attempt =
            AttemptFolders { is_copy: true, mirror, ..AttemptFolders::new(&self.files, lineage)? };
        if attempt.attempt.as_ref().is_some_and(|attempt| attempt.number > 1) {
            let copy = Keeper::new(attempt.clone());
            copy.fetch(&self.link).await.context("cannot fetch its checkpoints")?;
        }
        self.files.write(&attempt)?;
        let server = (options.contact)()?;
        let variables = program.variables(&server);
        let words = program.prepare(&self.files, server, token, options.installation, &attempt)?;
        let shim = ShimOptions {
            state_dir: dir,
            run: task.run_id,
            orphan_timeout: ORPHAN_TIMEOUT,
            log_limit: LOG_LIMIT,
            env: &options.env,
            outputs: self.outputs,
            attempt: &attempt,
        };
        let mut command = shim.command()?;
        command.args(words).envs(variables).envs(app.variables()).env_remove("UMBEL_TOKEN");
        Ok(Shim::start(command, &self.files)?)
    }

    /// Returns when no process of the run is left.
    async fn watch(&mut self, mut shim: Shim, stop: &CancellationToken) -> (Verdict, String) {
        let (link, files, offsets) = (&self.link, &self.files, &mut self.offsets);
        let follow = async {
            while append(link, files, offsets).await.is_ok() {
                sleep(POLL).await;
            }
            std::future::pending().await
        };
        let end = async {
            let progress = tokio::select! {
                () = shim.gone() => return None,
                progress = await_end(link) => progress,
                () = stop.cancelled() => Progress::Working,
            };
            if progress == Progress::Completing {
                stop.run_until_cancelled(timeout(WIND_DOWN, shim.gone())).await;
            }
            shim.end().await;
            Some(progress)
        };
        let progress = tokio::select! {
            progress = end => progress,
            never = follow => never,
        };
        // A shim that was killed has left its ServerApp behind.
        if let Some(Processes { app, .. }) = files.read() {
            let end = move || umbel_host::process::end(|| app.tree(), Duration::ZERO);
            let _ = tokio::task::spawn_blocking(end).await;
        }
        match (progress, verdict(files)) {
            (Some(Progress::Completing), _) => (Verdict::Completed, String::new()),
            // A run that has ended keeps its outcome.
            (Some(Progress::Working | Progress::Ended), _) => {
                (Verdict::Interrupted, "interrupted: its executor was shut down".to_owned())
            }
            (None, Ok(details)) => (Verdict::Completed, details),
            (None, Err((Culprit::App, details))) => (Verdict::AppFailed, details),
            (None, Err((Culprit::Infrastructure, details))) => {
                (Verdict::InfrastructureFailed, details)
            }
        }
    }

    /// Whoever hears of the run's end finds its log, figures and outputs stored.
    async fn conclude(&mut self, verdict: Verdict, details: String) -> anyhow::Result<()> {
        append(&self.link, &self.files, &mut self.offsets).await.map_err(refused)?;
        let folders = self.files.read::<AttemptFolders>().filter(|own| own.attempt.is_some());
        if let Some(folders) = folders.filter(|_| verdict != Verdict::Completed)
            && let Err(error) = Keeper::new(folders).keep(&self.link).await
        {
            tracing::debug!("the server has only what its last checkpoint held: {error:#}");
        }
        for name in own_copy::written(&self.files.work) {
            let (from, to) = (self.files.work.join(&name), self.outputs.join(&name));
            let moved =
                fs::create_dir_all(to.with_file_name("")).and_then(|()| fs::rename(from, to));
            if let Err(error) = moved {
                tracing::warn!("cannot keep {} among the outputs: {error}", name.display());
            }
        }
        let is_incomplete = |offset| !reports::are_complete(&self.files, offset);
        let lacks_figures =
            verdict == Verdict::Completed && self.offsets.reports.is_some_and(is_incomplete);
        let warnings = Vec::from_iter(lacks_figures.then(|| reports::INCOMPLETE.to_owned()));
        let request =
            ConcludeRequest { verdict: verdict.into(), details, warnings, outputs: Vec::new() };
        outputs::conclude_with(&self.link, self.outputs, request).await.map_err(refused)
    }
}

fn refused(status: Status) -> anyhow::Error {
    anyhow::anyhow!("the server refused: {}", status.message())
}

/// A refusal means that the server has forgotten the run.
async fn await_end(link: &Link) -> Progress {
    loop {
        match link.call(&AWAIT_END, Empty {}).await.map(|answer| answer.progress()) {
            Ok(Progress::Working) => {}
            other => return other.unwrap_or(Progress::Ended),
        }
    }
}

/// Sends what the two files hold now.
async fn append(link: &Link, files: &AppFiles, offsets: &mut Offsets) -> Result<(), Status> {
    let read = |offset: Option<u64>, read: &dyn Fn(u64) -> io::Result<Vec<u8>>| {
        offset.and_then(|offset| read(offset).ok()).unwrap_or_default().into()
    };
    loop {
        let request = AppendRequest {
            from: Some(*offsets),
            output: read(offsets.output, &|offset| read_chunk(&files.output, offset)),
            reports: read(offsets.reports, &|offset| reports::read(files, offset)),
        };
        if request.output.is_empty() && request.reports.is_empty() {
            return Ok(());
        }
        *offsets = link.call(&APPEND, request).await?;
    }
}

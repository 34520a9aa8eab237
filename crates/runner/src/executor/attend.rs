//! Attends to one claimed run, and sends its log, reports, outputs and verdict to the server.

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::Context;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use umbel_run_state::Blame;
use umbel_wire::{
    flower::{Empty, Task},
    umbel::{
        self as proto,
        runner::{await_end_response::Progress, workplace::Folder, *},
    },
};

use super::{ExecutorOptions, folder::LineageFolder, outputs};
use crate::{
    attend::{
        attempt::AttemptFolders,
        files::AppFiles,
        life::{Life, Recipient, Shutdown, WorkEnd},
        program::Program,
        shim_handle::Shim,
        start::Start,
        verdict::Verdict,
    },
    checkpoints::Keeper,
    exchange::link_with_token,
    link::{Link, Rpc, refused},
};

const ADOPT: Rpc<AdoptRequest, AdoptResponse> = Rpc::large("/umbel.v1.runner.Executor/Adopt");
const APPEND: Rpc<AppendRequest, Offsets> = Rpc::large("/umbel.v1.runner.Executor/Append");
const AWAIT_END: Rpc<Empty, AwaitEndResponse> = Rpc::new("/umbel.v1.runner.Executor/AwaitEnd");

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
        let link = link_with_token(options.locate(), &token)?;
        // This stands for a run that ends without a verdict, and so keeps the outcome that it has.
        let blame = proto::Blame::Interruption.into();
        let conclusion = Mutex::new(ConcludeRequest { blame, ..Default::default() });
        let run = Executed { options: &options, token: &token, link, stop: &stop, conclusion };
        run.execute(&task).await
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

struct Executed<'a> {
    options: &'a ExecutorOptions,
    token: &'a str,
    link: Link,
    stop: &'a CancellationToken,
    /// The server takes no outputs after this, so it is held back until the ServerApp has gone.
    conclusion: Mutex<ConcludeRequest>,
}

impl Recipient for Executed<'_> {
    /// A refusal means that the server has forgotten the run, and wants no more.
    async fn append(&self, pieces: AppendRequest) -> Option<Offsets> {
        Some(self.link.call(&APPEND, pieces).await.unwrap_or_default())
    }

    async fn annotate(&self, remarks: &[String], warning: Option<&str>) {
        let mut conclusion = self.conclusion();
        conclusion.remarks.extend_from_slice(remarks);
        conclusion.warnings.extend(warning.map(Into::into));
    }

    async fn work_ended(&self) -> WorkEnd {
        loop {
            match self.link.call(&AWAIT_END, Empty {}).await.map(|answer| answer.progress()) {
                Ok(Progress::Working) => {}
                Ok(Progress::Completing) => return WorkEnd::Completing,
                Ok(Progress::Ended) | Err(_) => return WorkEnd::Ended,
            }
        }
    }

    async fn shutdown(&self) -> Shutdown {
        self.stop.cancelled().await;
        Shutdown::Final("its executor was shut down".to_owned())
    }

    async fn conclude(&self, Verdict { blame, details }: Verdict) {
        let mut conclusion = self.conclusion();
        conclusion.details = details;
        conclusion.set_blame(match blame {
            None => proto::Blame::Unspecified,
            Some(Blame::App) => proto::Blame::App,
            Some(Blame::Infrastructure) => proto::Blame::Infrastructure,
            Some(Blame::Interruption) => proto::Blame::Interruption,
            Some(Blame::Placement) => proto::Blame::Placement,
        });
    }
}

impl Executed<'_> {
    fn conclusion(&self) -> MutexGuard<'_, ConcludeRequest> {
        self.conclusion.lock().expect("nothing panics under the lock")
    }

    async fn execute(&self, task: &Task) -> anyhow::Result<()> {
        let (link, options, id) = (&self.link, self.options, task.run_id);
        let setup = link.call(&crate::exchange::DESCRIBE, Empty {}).await.map_err(refused)?;
        let program = Program::choose(options.env.clone(), options.start.runner, setup.plan).await;
        let program = program.and_then(|program| program.fit_for(setup.seed));
        let request = AdoptRequest {
            flwr_release: options.env.version(),
            has_reports: program.as_ref().is_ok_and(Program::has_reports),
            remarks: program.iter().map(|program| program.remark.clone()).collect(),
        };
        let adopted = link.call(&ADOPT, request).await.map_err(refused)?;

        let lineage = adopted.attempt.as_ref().map_or(id, |attempt| attempt.lineage);
        let mut folder = LineageFolder::of(lineage);
        let (files, outputs) = (AppFiles::new(&folder.path, id), folder.path.join("outputs"));
        let start = async {
            folder.take().await?;
            self.start(&program.map_err(anyhow::Error::msg)?, adopted, &folder.path, &outputs).await
        };
        Life::new(self, files.clone(), outputs.clone()).start(start).await;

        let conclusion = self.conclusion().clone();
        if !folder.is_taken() {
            return outputs::conclude(link, conclusion, None).await.map_err(refused);
        }
        let attempt = files.read::<AttemptFolders>().filter(|own| own.attempt.is_some());
        if let Some(attempt) = attempt.filter(|_| conclusion.blame() != proto::Blame::Unspecified)
            && let Err(error) = Keeper::new(attempt).keep(link).await
        {
            tracing::debug!("the server has only what its last checkpoint held: {error:#}");
        }
        // The shared files that a resumed run has set back would go with the folder.
        let _ = fs::rename(files.output.with_file_name("replaced"), outputs.join("_replaced"));
        outputs::conclude(link, conclusion, Some(&outputs)).await.map_err(refused)
    }

    async fn start(
        &self,
        program: &Program,
        AdoptResponse { run, fab, attempt, workplace }: AdoptResponse,
        state_dir: &Path,
        outputs: &Path,
    ) -> anyhow::Result<Shim> {
        let (run, mut workplace) =
            run.zip(workplace).context("the server is older than this executor")?;
        if workplace.folder() == Folder::Confined && !self.options.confines {
            workplace = Workplace { folder: Folder::Outputs.into(), campaign: None };
        } else if workplace.folder() == Folder::Confined
            && let Some(missing) = self.options.start.boundary.missing_support()
        {
            anyhow::bail!("confining it needs {missing}; see the executor's --no-confinement");
        }
        let files = AppFiles::new(state_dir, run.run_id);
        fs::create_dir(outputs)?;
        let lineage = attempt.map(|attempt| (attempt, state_dir.join("checkpoints")));
        let attempt = AttemptFolders { is_copy: true, ..AttemptFolders::new(&files, lineage)? };
        if attempt.attempt.as_ref().is_some_and(|attempt| attempt.number > 1) {
            let copy = Keeper::new(attempt.clone());
            copy.fetch(&self.link).await.context("cannot fetch its checkpoints")?;
        }
        let start = Start {
            state_dir,
            run,
            fab,
            program,
            server: (self.options.contact)()?,
            token: self.token,
            workplace,
            attempt,
            outputs,
            log_limit: LOG_LIMIT,
            restored: Vec::new(),
        };
        let command = start.prepare(&self.options.start).await?;
        Ok(Shim::start(command, &files, None, async |_| None).await?)
    }
}

//! What `umbel run` and `umbel resume` share: waiting for a run, and a server for one run alone.

use std::{
    env,
    ffi::OsString,
    fs,
    io::{self, Write},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use umbel_campaign::hosts::{Job, NodeSettings, Packing, require_flwr};
use umbel_host::{python::runner::Runner, signals};
use umbel_server::Config;
use umbel_wire::umbel::{Run, RunRequest, RunStatus};

use super::follow::{Follower, WaitLimits, outcome, report};
use crate::{
    client::{Target, answer},
    exit::Status,
    hosted_dirs,
    job_server::JobServer,
    output::{Format, Output, inert},
};

/// In the state directory of a server for one run.
const FILE: &str = "umbel.job";
/// Without --wait, how long `umbel resume` stays to learn whether the run can go on.
const RESUMING_WAIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Waiting {
    /// Print the run's log, and exit with its outcome
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    limits: WaitLimits,
    #[command(flatten)]
    output: Output,
}

impl Waiting {
    /// For a run that has just been submitted to a standing server.
    pub async fn attend(&self, target: &Target, run: Run) -> anyhow::Result<Status> {
        if self.wait {
            return self.conclude(&self.follow(target, &run).await?);
        }
        let was_resuming = run.is_resuming;
        let run = self.await_resumption(target, run).await;
        let has_begun = run.checkpoint.is_some() || run.started_over.is_some();
        if run.cannot_resume.is_some()
            || was_resuming && !has_begun && run.status() == RunStatus::Failed
        {
            return self.conclude(&run);
        }
        if run.is_resuming {
            eprintln!(
                "it is not known yet whether run {0} can go on; `umbel wait {0}` will tell",
                run.id
            );
        }
        self.output.print(&run, |run| run.id.clone()).map(|()| Status::Completed)
    }

    /// Returns the run as last seen. It has been submitted, so losing the server is no failure.
    async fn await_resumption(&self, target: &Target, mut run: Run) -> Run {
        let (began, mut has_said) = (Instant::now(), false);
        let watch = async {
            let mut api = if run.is_resuming { target.connect().await?.api } else { return Ok(()) };
            while run.is_resuming {
                // Every run is pending for a moment.
                if !has_said && !run.details.is_empty() && began.elapsed().as_secs() >= 2 {
                    eprintln!("run {} is {}", run.id, inert(&run.details));
                    has_said = true;
                }
                tokio::time::sleep(POLL).await;
                run = answer(api.get_run(RunRequest { run: run.id.clone() }).await)?;
            }
            anyhow::Ok(())
        };
        let _ = tokio::time::timeout(self.limits.timeout.unwrap_or(RESUMING_WAIT), watch).await;
        run
    }

    async fn follow(&self, target: &Target, run: &Run) -> anyhow::Result<Run> {
        eprintln!("run {} submitted", run.id);
        let log: Box<dyn Write> = match self.output.format {
            Format::Table => Box::new(io::stdout()),
            Format::Json => Box::new(io::stderr()),
        };
        Follower::new(target, &run.id, Some(log)).knowing(run).follow(self.limits).await
    }

    fn conclude(&self, run: &Run) -> anyhow::Result<Status> {
        match self.output.format {
            Format::Table => eprintln!("{}", report(run)),
            Format::Json => self.output.print(run, report)?,
        }
        let is_cut_short = matches!(run.status(), RunStatus::Failed | RunStatus::Stopped);
        if run.cannot_resume.is_some() {
            eprintln!(
                "Its checkpoints are kept, and `umbel resume {}` goes on once the cause is gone. Add --with-other-nodes to do without a node that is away, or --start-over to delete the checkpoints and begin with round 1",
                run.id
            );
        } else if let Some(round) = run.checkpoint.filter(|_| is_cut_short) {
            eprintln!("`umbel resume {}` goes on after round {round}", run.id);
        }
        Ok(outcome(run).unwrap_or(Status::TimedOut))
    }
}

/// How the server and the nodes of one run are started. It is kept, so that they can be again.
#[derive(Serialize, Deserialize)]
pub struct LocalRun {
    /// 0 for a simulation.
    nodes: u16,
    gpus: Option<f32>,
    runner: Runner,
    working_dir: OsString,
}

impl LocalRun {
    pub fn new(nodes: u16, gpus: Option<f32>, runner: Option<Runner>) -> anyhow::Result<Self> {
        let (runner, working_dir) = (runner.unwrap_or_default(), env::current_dir()?.into());
        let local = Self { nodes, gpus, runner, working_dir };
        local.job().map(|_| local)
    }

    /// `None` unless the directory is that of a server for one run.
    pub fn of(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(FILE)).ok()?).ok()
    }

    fn job(&self) -> anyhow::Result<Job> {
        match self.nodes {
            0 => Ok(Job::without_nodes(None)),
            count => Job::local(count, Packing { gpus: self.gpus, nodes_per_host: None }),
        }
    }

    /// Makes the first attempt's working directory this process's.
    pub fn enter(&self) -> anyhow::Result<()> {
        env::set_current_dir(&self.working_dir)
            .with_context(|| format!("cannot work in {}", self.working_dir.display()))
    }

    /// `target` names the server's own directory.
    pub async fn run(
        &self,
        target: &Target,
        submit: impl AsyncFnOnce(&Target) -> anyhow::Result<Run>,
        waiting: &Waiting,
    ) -> anyhow::Result<Status> {
        let (termination, job, dir) = (signals::termination()?, self.job()?, &target.dir);
        require_flwr()?;
        let adjust = |config: &mut Config| {
            config.prefer_plaintext();
            config.settings.job_nodes = Some(job.node_count());
        };
        let mut server = JobServer::start(dir, &[], self.runner, adjust).await?;
        match (job.node_count(), dir.display()) {
            (0, dir) => eprintln!("no server is running, so this run has one of its own, in {dir}"),
            (nodes, dir) => {
                eprintln!("starting {nodes} nodes; their logs and the server's are in {dir}")
            }
        }

        let mut submitted = None;
        let work = async {
            fs::write(dir.join(FILE), serde_json::to_vec(self)?)?;
            server.coordinator().interrupt_all("its command was killed").await?;
            let flags = vec![format!("--runner={}", self.runner).into()];
            server.start_nodes(&job, NodeSettings { flags, ..NodeSettings::default() }).await?;
            let run = submitted.insert(submit(target).await?);
            hosted_dirs::note_run(dir, &run.id)?;
            tokio::select! {
                run = waiting.follow(target, run) => run,
                failure = server.nodes.keep_running(|line| eprintln!("{line}")) => failure,
            }
        };
        let (result, was_signalled) = tokio::select! {
            result = work => (result, false),
            signal = termination => (Err(Status::Stopped.because(format!("stopped by {signal}"))), true),
        };
        // Its server is about to go, so the run must not be left waiting for one.
        let stopped = match submitted {
            Some(Run { id: run, .. }) => {
                let stop = async {
                    answer(target.connect().await?.api.stop_run(RunRequest { run }).await)
                };
                stop.await.ok()
            }
            None => None,
        };
        server.shut_down("`umbel run --local` ended").await;
        waiting.conclude(&stopped.filter(|_| was_signalled).map_or(result, Ok)?)
    }
}

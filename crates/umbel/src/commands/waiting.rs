//! What `umbel run` and `umbel resume` share: submitting a run, and waiting for it.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use umbel_client::{
    Status, Target, answer,
    follow::{Follower, WaitLimits, outcome},
    job::LocalRun,
    notices::Notice,
    run::Submission,
};
use umbel_wire::umbel::{Run, RunRequest, RunStatus};

use super::{run_report::report, serve::flags::Flags};
use crate::output::{Format, Output, inert};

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
    /// Without `local`, the run goes to a standing server.
    pub async fn submit(
        &self,
        target: &Target,
        local: Option<LocalRun>,
        submission: Submission,
    ) -> anyhow::Result<Status> {
        if let Some(local) = local {
            let follow = async |run: &Run| self.follow(target, run).await;
            return self
                .conclude(&local.run(target, Flags::for_job(&[])?, submission, follow).await?);
        }
        let run = submission.send(target).await?;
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
        Notice::Submitted { id: &run.id, dir: &target.dir }.give();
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

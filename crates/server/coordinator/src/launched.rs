//! What the launcher and `umbel executor` find out about the ServerApps that they start. Each of
//! these may be repeated.

use std::{ops::Range, path::PathBuf};

use bytes::Bytes;
use umbel_run_state::{
    AppProof, AppReport, Blame, Environment, Outcome, Phase, Refusal, RunId, RunRecord,
};
use umbel_wire::{Fault, FaultKind};

use crate::{Coordinator, fault};

/// How `umbel executor` is about to start a ServerApp.
pub struct Adoption {
    pub environment: Environment,
    /// It starts behind the runner.
    pub has_reports: bool,
    pub remarks: Vec<String>,
}

impl Coordinator {
    /// `umbel executor` will supply the run's log and outputs, and say when it has ended.
    pub async fn adopt(
        &self,
        proof: AppProof,
        Adoption { environment, has_reports, remarks }: Adoption,
    ) -> Result<RunRecord, Fault> {
        self.as_app(proof, |state, run, now| {
            if state.adopt(run)? {
                state.note_environment(run, environment, None, now);
                remarks.iter().for_each(|text| state.remark(run, text, now));
                has_reports.then(|| state.expect_reports(run));
            }
            state.runs().unfinished(run).cloned()
        })
        .await
    }

    /// Refuses a write that would leave the database no room on the disk.
    pub fn require_room(&self, bytes: u64) -> Result<(), Fault> {
        if bytes > self.blobs()?.room() { Err(fault(Refusal::DiskFull)) } else { Ok(()) }
    }

    /// Stores a piece of an output that `umbel executor` sends. This renews the run's lease.
    pub async fn put_output(
        &self,
        proof: AppProof,
        name: PathBuf,
        offset: u64,
        content: Bytes,
    ) -> Result<(), Fault> {
        let run = self.as_app(proof, |_, run, _| Ok(run)).await?;
        self.require_room(content.len() as u64)?;
        let written = self.outputs()?.write(run, name, offset, content).await;
        written.map(drop).map_err(|error| Fault::new(FaultKind::Conflict, error))
    }

    /// `reason` says why the launcher chose this environment, where it had a choice.
    pub async fn note_environment(
        &self,
        run: RunId,
        environment: &Environment,
        reason: Option<&str>,
    ) -> Result<(), Fault> {
        self.change(|state, now| state.note_environment(run, environment.clone(), reason, now))
            .await
    }

    /// Adds the text at `bytes` of the ServerApp's output file to the log.
    pub async fn append_output(
        &self,
        run: RunId,
        bytes: Range<u64>,
        text: String,
    ) -> Result<(), Fault> {
        self.change(|state, now| state.append_output(run, bytes, text, now)).await
    }

    /// The ServerApp is about to start behind the runner.
    pub async fn expect_reports(&self, run: RunId) -> Result<(), Fault> {
        self.change(|state, _| state.expect_reports(run)).await
    }

    /// Stores the reports at `bytes` of the runner's file.
    pub async fn take_reports(
        &self,
        run: RunId,
        bytes: Range<u64>,
        reports: Vec<AppReport>,
    ) -> Result<(), Fault> {
        self.change(|state, now| state.take_reports(run, bytes, reports, now)).await
    }

    /// Writes lines of Umbel's own into the log. The warning is also shown beside the result.
    pub async fn annotate(
        &self,
        run: RunId,
        remarks: &[String],
        warning: Option<&str>,
    ) -> Result<(), Fault> {
        self.change(|state, now| {
            remarks.iter().for_each(|text| state.remark(run, text, now));
            warning.iter().for_each(|text| state.warn(run, text, now));
        })
        .await
    }

    /// Ends the run, unless it has ended. It completes if nothing is to blame. What its ServerApp has
    /// reported stands.
    pub async fn conclude(
        &self,
        run: RunId,
        blame: Option<Blame>,
        details: &str,
    ) -> Result<(), Fault> {
        self.change(|state, now| match blame {
            Some(blame) => state.blame(run, blame, details.to_owned(), now),
            None => {
                state.conclude(run, Outcome::Completed, details.to_owned(), now);
                // Waiting for the next tick would add a third to a campaign of short runs.
                state.advance_campaigns(now);
            }
        })
        .await
    }

    /// The run was claimed, and there is no trace of its ServerApp. If that never called in, the run
    /// can be claimed again.
    pub async fn note_lost_app(&self, run: RunId, details: &str) -> Result<(), Fault> {
        self.change(|state, now| match state.runs().get(run).map(|run| &run.phase) {
            Some(Phase::Starting) => state.unclaim(run, now),
            Some(Phase::Pending) => {}
            Some(Phase::Completing { .. }) => {
                state.warn(run, &format!("its outputs may be incomplete: {details}"), now);
                state.conclude(run, Outcome::Completed, String::new(), now);
            }
            _ => state.conclude(run, Outcome::Failed, details.to_owned(), now),
        })
        .await
    }
}

//! A job for one run: `umbel run --local`, or a simulation where no server is running.

use std::{env, ffi::OsString, fs, path::Path};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use umbel_host::{python::runner::Runner, signals};
use umbel_wire::umbel::{Run, RunRequest};

use super::{
    hosts::{Job, require_flwr},
    layout::Packing,
    nodes::NodeSettings,
    server::{JobEnd, JobServer, ServerSetup},
};
use crate::{Status, Target, answer, hosted_dirs::note_run, run::Submission};

/// In the state directory of a server for one run. Later releases must be able to read it.
const FILE: &str = "umbel.job";

/// How the server and the nodes of one run are started. It is kept, so that they can be again.
#[derive(Serialize, Deserialize)]
pub struct LocalRun {
    /// 0 for a simulation.
    nodes: u16,
    gpus: Option<f32>,
    runner: Runner,
    working_dir: OsString,
    #[serde(default)]
    is_script: bool,
}

impl LocalRun {
    /// A simulation has no `nodes` of the job's.
    pub fn new(
        nodes: Option<u16>,
        gpus: Option<f32>,
        runner: Option<Runner>,
    ) -> anyhow::Result<Self> {
        let (runner, working_dir) = (runner.unwrap_or_default(), env::current_dir()?.into());
        let local = Self { nodes: nodes.unwrap_or(0), gpus, runner, working_dir, is_script: false };
        local.job().map(|_| local)
    }

    pub fn for_script(self) -> Self {
        Self { is_script: true, ..self }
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

    /// Returns the run as it is when `follow` returns, or after a signal has stopped it. `target`
    /// names the server's own directory.
    pub async fn run(
        &self,
        target: &Target,
        mut setup: ServerSetup,
        submission: Submission,
        follow: impl AsyncFnOnce(&Run) -> anyhow::Result<Run>,
    ) -> anyhow::Result<Run> {
        let (signalled, job, dir) = (signals::termination_or_warning()?, self.job()?, &target.dir);
        if !self.is_script {
            require_flwr()?;
        }
        setup.follow_nodes(self.runner);
        let nodes = NodeSettings { runner: self.runner, ..NodeSettings::default() };

        JobServer::live(&job, target, setup, async |server| {
            if self.nodes == 0 {
                let dir = dir.display();
                match self.is_script {
                    true => eprintln!("the run's record and outputs are kept in {dir}"),
                    false => {
                        eprintln!("no server is running, so this run has one of its own, in {dir}")
                    }
                }
            }
            fs::write(dir.join(FILE), serde_json::to_vec(self)?)?;
            server.coordinator().interrupt_all("its command was killed").await?;
            let mut submitted = None;
            let work = async {
                let run = submitted.insert(submission.send(target).await?);
                note_run(dir, &run.id)?;
                follow(run).await
            };
            let end =
                server.work_with_nodes(nodes, signalled, |line| eprintln!("{line}"), work).await;
            // Its server is about to go, so the run must not be left waiting for one.
            let stopped = match submitted {
                Some(run) => stop(target, run).await.ok(),
                None => None,
            };
            match end? {
                JobEnd::Done(run) => Ok(run),
                JobEnd::Signal(signal) => {
                    stopped.ok_or_else(|| Status::Stopped.because(format!("stopped by {signal}")))
                }
            }
        })
        .await
    }
}

async fn stop(target: &Target, run: Run) -> anyhow::Result<Run> {
    answer(target.connect().await?.api.stop_run(RunRequest { run: run.id }).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_file_of_an_earlier_release() {
        let dir = tempfile::tempdir().unwrap();
        let text = r#"{"nodes":2,"gpus":0.5,"runner":"Warm","working_dir":{"Unix":[47,97]}}"#;
        fs::write(dir.path().join(FILE), text).unwrap();
        let LocalRun { nodes, gpus, runner, working_dir, .. } = LocalRun::of(dir.path()).unwrap();
        assert_eq!((nodes, gpus, runner, working_dir), (2, Some(0.5), Runner::Warm, "/a".into()));
    }
}

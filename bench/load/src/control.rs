//! The calls of the `flwr` command.

use std::io::{Cursor, Write};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::HeaderMap;
use prost::Message;
use umbel_wire::{flower, flower::object};

use crate::{
    channel::Channel,
    rpc::{Api, Rpc},
    target::Target,
};

/// Of an app that nobody executes.
const PYPROJECT: &str = r#"
[project]
name = "load"
version = "1.0.0"

[tool.flwr.app]
publisher = "umbel"

[tool.flwr.app.components]
serverapp = "load:server"
clientapp = "load:client"
"#;

pub struct Control {
    channel: Channel,
    fab: flower::Fab,
}

impl Control {
    pub fn new(target: Target) -> Result<Self> {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        zip.start_file("pyproject.toml", zip::write::SimpleFileOptions::default())?;
        zip.write_all(PYPROJECT.as_bytes())?;
        let content = Bytes::from(zip.finish()?.into_inner());
        let fab = flower::Fab { hash_str: hex::encode(object::digest(&content)), content };
        Ok(Self { channel: Channel::new(target.dialect, target.control), fab })
    }

    pub async fn start_run(&self) -> Result<u64> {
        let request = flower::StartRunRequest { fab: Some(self.fab.clone()), ..Default::default() };
        let answer: flower::StartRunResponse = self.call("StartRun", &request).await?;
        answer.run_id.context("the server started no run")
    }

    pub async fn stop_run(&self, run_id: u64) -> Result<()> {
        let request = flower::StopRunRequest { run_id };
        let answer: flower::SuccessResponse = self.call("StopRun", &request).await?;
        ensure!(answer.success, "the server did not stop run {run_id}");
        Ok(())
    }

    /// `flwr ls`, which must show `run`.
    pub async fn list(&self, run: u64) -> Result<()> {
        let request = flower::ListRunsRequest::default();
        let answer: flower::ListRunsResponse = self.call("ListRuns", &request).await?;
        ensure!(answer.run_dict.contains_key(&run), "run {run} is not listed");
        Ok(())
    }

    pub async fn oldest_pending(&self) -> Result<Option<u64>> {
        let request = flower::ListRunsRequest::default();
        let answer: flower::ListRunsResponse = self.call("ListRuns", &request).await?;
        let is_pending =
            |run: &&flower::Run| run.status.as_ref().is_some_and(|s| s.status == "pending");
        Ok(answer
            .run_dict
            .values()
            .filter(is_pending)
            .min_by_key(|run| &run.pending_at)
            .map(|run| run.run_id))
    }

    pub async fn expect_completed(&self, run: u64) -> Result<()> {
        let request = flower::ListRunsRequest { run_id: Some(run), ..Default::default() };
        let answer: flower::ListRunsResponse = self.call("ListRuns", &request).await?;
        let status = answer.run_dict.get(&run).and_then(|run| run.status.as_ref());
        ensure!(status.is_some_and(|s| s.sub_status == "completed"), "run {run} is {status:?}");
        Ok(())
    }

    async fn call<Res: Message + Default>(
        &self,
        name: &'static str,
        request: &impl Message,
    ) -> Result<Res> {
        self.channel.call(Rpc(Api::Control, name), HeaderMap::new, request).await
    }
}

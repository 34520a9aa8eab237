//! Submitting, following and stopping runs.

use std::time::Duration;

use futures_util::{Stream, StreamExt, TryStreamExt};
use umbel_coordinator::{Checkpointing, LogExtent, store_fault};
use umbel_messages::FromProto;
use umbel_run_state::{Course, Execution, RunConfig, RunId, RunOptions, Time};
use umbel_wire::{
    Fault, FaultKind,
    flower::fab::MAX_FAB_BYTES,
    umbel::{
        FindRunsRequest, ListRunsRequest, LogChunk, ReadLogRequest, ResumeRunRequest, Run, RunIds,
        RunList, RunRequest, SubmitRunRequest,
    },
};

use crate::{access::Caller, node_logs, views};

/// Room for a FAB and its run config.
pub const SUBMIT_BYTES: usize = MAX_FAB_BYTES + (1 << 20);
const MOST_FOUND: usize = 10;
const WAIT_HOLD: Duration = Duration::from_secs(20);

pub(crate) fn run_id(text: &str) -> Result<RunId, Fault> {
    text.parse().map_err(|_| {
        Fault::new(FaultKind::UnknownRun, format!("there is no run `{text}`: a run id is a number"))
    })
}

/// A request asks for all with 0.
pub fn limit(count: u32) -> Option<u64> {
    (count > 0).then_some(count.into())
}

impl Caller {
    pub(crate) async fn submit(
        &self,
        fab: bytes::Bytes,
        signature: Option<String>,
        config: RunConfig,
        options: RunOptions,
        checkpointing: Checkpointing,
    ) -> Result<RunId, Fault> {
        self.check_environment(&options.execution)?;
        let options = RunOptions { confined: self.must_confine()?, ..options };
        self.coordinator
            .submit_run(fab, signature, config, options, checkpointing, self.name())
            .await
    }

    /// Whether the caller's code is to be confined. It is refused if the server cannot do that.
    pub(crate) fn must_confine(&self) -> Result<bool, Fault> {
        match &self.cannot_confine {
            _ if self.is_admin() => Ok(false),
            Some(reason) => Err(Fault::new(FaultKind::Forbidden, reason)),
            None => Ok(true),
        }
    }

    pub(crate) fn check_environment(&self, execution: &Execution) -> Result<(), Fault> {
        let known = self.app_envs.as_ref().map(|known| known.names()).unwrap_or_default();
        // Without a server, the next one's environments are not known.
        let unknown = execution.app_env.as_ref().filter(|name| !known.contains(name));
        let Some(name) = unknown.filter(|_| self.coordinator.is_serving()) else { return Ok(()) };
        let text = match known.join(", ").as_str() {
            "" => format!(
                "the server starts no ServerApps (--isolation process), so it has no environment `{name}`"
            ),
            known => format!("the server has no environment `{name}` (--app-env); it has {known}"),
        };
        Err(Fault::new(FaultKind::BadApp, text))
    }

    pub(crate) async fn stop(&self, run: RunId) -> Result<(), Fault> {
        if !self.is_admin() {
            let owner = self.coordinator.run(run).await?.record.owner;
            self.require_own(owner.as_deref(), format!("run {run}"), "stop")?;
        }
        self.coordinator.stop(run, self.name()).await
    }
}

pub async fn submit(caller: Caller, request: SubmitRunRequest) -> Result<Run, Fault> {
    let config = RunConfig::from_proto(request.config.unwrap_or_default())?;
    let options = RunOptions {
        placement: FromProto::from_proto(request.placement.unwrap_or_default())?,
        execution: FromProto::from_proto(request.execution.unwrap_or_default())?,
        checkout: request.checkout.map(FromProto::from_proto).transpose()?,
        ..RunOptions::default()
    };
    let checkpointing = if request.no_resume { Checkpointing::Off } else { Checkpointing::On };
    let submitted = caller.submit(request.fab, request.signature, config, options, checkpointing);
    describe(&caller, submitted.await?).await
}

pub async fn resume(caller: Caller, request: ResumeRunRequest) -> Result<Run, Fault> {
    let course = match (request.with_other_nodes, request.start_over) {
        (false, false) => Course::GoOn,
        (true, false) => Course::GoOnWithOtherNodes,
        (false, true) => Course::StartOver("--start-over was given".to_owned()),
        (true, true) => return Err(Fault::malformed("a run cannot both go on and start over")),
    };
    let run = caller.coordinator.run(run_id(&request.run)?).await?.record;
    caller.require_own(run.owner.as_deref(), format!("run {}", run.id), "resume")?;
    // The code of an admin who has since become a submitter would run unconfined.
    if caller.must_confine()? && !run.options.confined {
        let text = format!("run {} was an admin's, so only an admin can resume it", run.id);
        return Err(Fault::new(FaultKind::Forbidden, text));
    }
    caller.check_environment(&run.options.execution)?;
    describe(&caller, caller.coordinator.resume_run(run.id, course, caller.name()).await?).await
}

async fn describe(caller: &Caller, run: RunId) -> Result<Run, Fault> {
    caller.coordinator.run(run).await.map(views::run)
}

pub async fn get(caller: Caller, request: RunRequest) -> Result<Run, Fault> {
    describe(&caller, run_id(&request.run)?).await
}

pub async fn list(caller: Caller, request: ListRunsRequest) -> Result<RunList, Fault> {
    let runs = caller.coordinator.runs(limit(request.limit), 0).await?;
    Ok(RunList { runs: runs.into_iter().map(views::run).collect() })
}

pub async fn find(caller: Caller, request: FindRunsRequest) -> Result<RunIds, Fault> {
    let ids = caller.coordinator.history().run_ids(run_id(&request.prefix)?.0, MOST_FOUND).await;
    let ids = ids.map_err(store_fault)?.into_iter().map(|id| id.to_string());
    // A number with a zero in front begins no id.
    Ok(RunIds { ids: ids.filter(|id| id.starts_with(&request.prefix)).collect() })
}

pub async fn stop(caller: Caller, request: RunRequest) -> Result<Run, Fault> {
    let id = run_id(&request.run)?;
    match caller.stop(id).await {
        Err(fault) if fault.kind != FaultKind::AlreadyFinished => Err(fault),
        _ => describe(&caller, id).await,
    }
}

pub async fn wait(caller: Caller, request: RunRequest) -> Result<Run, Fault> {
    let id = run_id(&request.run)?;
    caller.coordinator.has_ended(id, WAIT_HOLD).await?;
    describe(&caller, id).await
}

pub async fn read_log(
    caller: Caller,
    ReadLogRequest { run, after, follow, node }: ReadLogRequest,
) -> Result<impl Stream<Item = Result<LogChunk, Fault>>, Fault> {
    let (coordinator, run) = (&caller.coordinator, run_id(&run)?);
    let extent = if follow { LogExtent::UntilEnd } else { LogExtent::SoFar };
    if let Some(node) = node {
        caller.require_may_pull(&coordinator.run(run).await?.record, "nodes' output")?;
        return Ok(node_logs::read(coordinator.clone(), run, &node, after, extent).await?.boxed());
    }
    let log = coordinator.log(run, Time(after), extent).await?;
    Ok(log.map_ok(|chunk| LogChunk { text: chunk.text, cursor: chunk.at.0 }).boxed())
}

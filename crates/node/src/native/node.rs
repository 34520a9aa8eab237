//! One node's exchange with the server: it takes a message, has it answered, and replies.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};
use umbel_host::python::{flwr, install::install, runner::Runner};
use umbel_runner::{
    frames::{Batch, Project},
    link::Rpc,
    payload::Payload,
    transfer::{self, Announced, Transfer, TransferError, blocking},
};
use umbel_wire::{
    flower::{self, CLIENT_APP_CRASHED, Empty, GetFabRequest, GetFabResponse, object::digest},
    umbel::runner::*,
};

use super::{
    NativeOptions,
    runs::{LiveRun, Runs},
    worker::{Death, Task},
    workers::Failure,
};
use crate::upstream::Upstream;

const TAKE: Rpc<TakeRequest, TakeResponse> = Rpc::new("/umbel.v1.runner.NodeRunner/Take");
const CONFIRM: Rpc<ConfirmRequest, Empty> = Rpc::new("/umbel.v1.runner.NodeRunner/Confirm");
const REPLY: Rpc<ReplyRequest, MissingObjects> = Rpc::large("/umbel.v1.runner.NodeRunner/Reply");
const WATCH: Rpc<WatchRequest, WatchResponse> = Rpc::new("/umbel.v1.runner.NodeRunner/Watch");
const GET_FAB: Rpc<GetFabRequest, GetFabResponse> = Rpc::large("/flwr.proto.Fleet/GetFab");

/// The error code for a failure that is the ClientApp's own.
const CLIENT_APP_RAISED: i64 = 2;
/// After an answer that the same call would get again at once.
const PAUSE: Duration = Duration::from_millis(250);

/// Why a message gets no reply from its ClientApp.
enum Unanswered {
    /// The server wants none.
    Refused(Status),
    /// The node answers with this code and reason.
    Error(i64, String),
}

impl From<Status> for Unanswered {
    fn from(status: Status) -> Self {
        Self::Refused(status)
    }
}

/// Trouble that is not the app's makes the run short, so that a campaign tries it again.
impl From<anyhow::Error> for Unanswered {
    fn from(error: anyhow::Error) -> Self {
        Self::Error(CLIENT_APP_CRASHED, format!("{error:#}"))
    }
}

impl From<TransferError> for Unanswered {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::Refused(status) => status.into(),
            TransferError::Unusable(error) => error.context("the message is unusable").into(),
        }
    }
}

impl From<Failure> for Unanswered {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NotStarted(error) => {
                error.context("the ClientApp could not be started").into()
            }
            Failure::Died(Death { exit: None, .. }) => Self::Error(
                CLIENT_APP_CRASHED,
                "the ClientApp's parent process was killed".to_owned(),
            ),
            Failure::Died(Death { exit: Some(exit), traceback }) => {
                let code =
                    if exit.is_from_outside() { CLIENT_APP_CRASHED } else { CLIENT_APP_RAISED };
                // Python lists the frames of the thread at fault last, and the innermost first.
                let frames = traceback.lines().filter(|line| line.starts_with("  File "));
                let mut frames: Vec<_> =
                    frames.take_while(|line| !line.contains("/worker.py\"")).collect();
                frames.reverse();
                let heading = if frames.is_empty() { "" } else { TRACEBACK };
                Self::Error(code, format!("the ClientApp {exit}{heading}{}", frames.join("\n")))
            }
        }
    }
}

pub(super) struct Node<'a> {
    id: u64,
    upstream: &'a Upstream,
    options: &'a NativeOptions,
    runs: &'a Runs,
    /// The id of the message that is being answered, and a way to give it up.
    held: Mutex<Option<(String, CancellationToken)>>,
}

impl<'a> Node<'a> {
    pub fn new(
        id: u64,
        upstream: &'a Upstream,
        options: &'a NativeOptions,
        runs: &'a Runs,
    ) -> Self {
        Self { id, upstream, options, runs, held: Mutex::default() }
    }

    /// Works until the server refuses the node, and returns that refusal.
    pub async fn serve(&self) -> Status {
        let Err(refusal) = tokio::try_join!(self.take_messages(), self.take_orders());
        refusal
    }

    fn named(&self) -> Option<flower::Node> {
        Some(flower::Node { node_id: self.id })
    }

    async fn take_orders(&self) -> Result<Infallible, Status> {
        loop {
            let request = WatchRequest { node: self.named(), runs: self.runs.ids() };
            let orders = tokio::select! {
                orders = self.upstream.link.call(&WATCH, request) => orders?,
                () = self.runs.has_grown.notified() => continue,
            };
            orders.ended_runs.into_iter().for_each(|run| self.runs.end(run));
            if let Some(overdue) = orders.overdue_message_id {
                let held = self.held.lock().clone().filter(|(id, _)| *id == overdue);
                held.iter().for_each(|(_, given_up)| given_up.cancel());
                sleep(PAUSE).await;
            }
        }
    }

    async fn take_messages(&self) -> Result<Infallible, Status> {
        loop {
            let request = TakeRequest { node: self.named(), known_runs: self.runs.ids() };
            let TakeResponse { messages, runs } = self.upstream.link.call(&TAKE, request).await?;
            let messages = Announced::all(messages.unwrap_or_default()).unwrap_or_else(|error| {
                tracing::warn!("cannot read what the server sent: {error:#}");
                Vec::new()
            });
            // Another process with this node's key ends its calls at once, and the other way round.
            if messages.is_empty() {
                sleep(PAUSE).await;
            }
            for message in messages {
                let run = runs.iter().find(|run| run.run_id == message.metadata.run_id);
                self.answer(&message, run).await;
            }
        }
    }

    /// `new_run` describes the message's run if the node did not know it.
    async fn answer(&self, message: &Announced, new_run: Option<&flower::Run>) {
        let flower::Metadata { run_id, message_type, message_id, .. } = &message.metadata;
        tracing::debug!("run {run_id}: took a {message_type} message");
        let outcome = match (self.runs.get(*run_id), new_run) {
            (Some(live), _) => Ok((live, false)),
            (None, Some(run)) => self.begin(run).await.map(|live| (live, true)),
            // The run has ended since the message was offered.
            (None, None) => return,
        };
        let outcome = match outcome {
            Ok((live, is_first)) => {
                let given_up = live.ended.child_token();
                *self.held.lock() = Some((message_id.clone(), given_up.clone()));
                let outcome =
                    given_up.run_until_cancelled(self.work(&live, message, is_first)).await;
                if outcome.is_none() && !live.ended.is_cancelled() {
                    tracing::warn!(
                        "run {run_id}: ending its ClientApp, which has missed a deadline"
                    );
                }
                tokio::spawn(prepare_next(live));
                outcome.unwrap_or(Ok(()))
            }
            Err(unanswered) => Err(unanswered),
        };
        let (code, reason) = match outcome {
            Ok(()) => return,
            // Like the server's own error replies, these name the node.
            Err(Unanswered::Error(code @ CLIENT_APP_CRASHED, reason)) => {
                (code, format!("on node {}, {reason}", self.upstream.identity.name))
            }
            Err(Unanswered::Error(code, reason)) => (code, reason),
            Err(Unanswered::Refused(status)) if is_final(&status) => {
                return tracing::info!("run {run_id}: dropped a message: {}", status.message());
            }
            Err(Unanswered::Refused(status)) => {
                (CLIENT_APP_RAISED, format!("the server refused the reply: {}", status.message()))
            }
        };
        tracing::warn!("run {run_id}: {reason}");
        let now = chrono::Utc::now().timestamp_micros() as f64 / 1e6;
        let batch = Batch::error_reply(&message.metadata, code, reason, now);
        // If this fails too, the node's next call makes the server answer in its place.
        if let Ok(payload) = Payload::new() {
            let _ = self.reply(*run_id, batch, payload).await;
        }
    }

    async fn begin(&self, run: &flower::Run) -> Result<Arc<LiveRun>, Unanswered> {
        let NativeOptions { env, installs_dependencies, .. } = self.options;
        let project = flwr::home(env.release())
            .and_then(|home| Project::new(&home, run, *installs_dependencies))
            .context("cannot install the app")?;
        if !project.folder.exists() {
            let (hash, folder) = (run.fab_hash.clone(), project.folder.clone());
            let request =
                GetFabRequest { node: self.named(), hash_str: hash.clone(), run_id: run.run_id };
            let fab =
                self.upstream.link.call(&GET_FAB, request).await?.fab.unwrap_or_default().content;
            let install = move || {
                ensure!(hex::encode(digest(&fab)) == hash, "its FAB came with another hash");
                flower::fab::check_size(&fab)?;
                Ok(install(&fab, &folder)?)
            };
            blocking(install).await.context("cannot install the app")?;
        }
        tracing::info!("run {}: working for {} {}", run.run_id, run.fab_id, run.fab_version);
        Ok(self.runs.begin(run.clone().into(), project, &self.upstream.identity.name)?)
    }

    async fn work(
        &self,
        live: &LiveRun,
        message: &Announced,
        is_first: bool,
    ) -> Result<(), Unanswered> {
        let run_id = live.run.run_id;
        let (batch, payload) = self.transfer(run_id).download(message).await?;
        let task = Task {
            run: &live.run,
            node_id: self.id,
            node_config: &self.options.node_config,
            working_dir: live.working_dir.as_deref(),
            run_dir: &live.run_dir,
            batch,
        };
        let context = live.contexts.lock().get(self.id).map_err(anyhow::Error::from)?;
        let confirm = |remarks| {
            let message_id = message.metadata.message_id.clone();
            let request = ConfirmRequest { node: self.named(), run_id, message_id, remarks };
            self.upstream.link.call(&CONFIRM, request)
        };
        let call = async {
            let mut workers = live.workers.lock().await;
            let workers = workers.as_mut().context("its run has ended")?;
            Ok::<_, Unanswered>(workers.call(&task, payload, &context).await?)
        };
        // A refusal leaves the ClientApp to finish, since its context must not be half a step ahead.
        let (_, reply) = tokio::join!(confirm(self.remarks(live, is_first)), call);
        let reply = reply?;
        live.contexts.lock().put(self.id, reply.context);
        self.reply(run_id, reply.batch, reply.payload).await
    }

    /// What the run's log has not been told yet.
    fn remarks(&self, live: &LiveRun, is_first: bool) -> Vec<String> {
        let runner = if self.options.is_warm { Runner::Warm } else { Runner::Fresh };
        let mut workers = live.workers.try_lock();
        let obstacle = workers.as_mut().ok().and_then(|workers| workers.as_mut()?.take_obstacle());
        let slow = obstacle
            .map(|cause| format!("imports libraries anew for each worker, because {cause}"));
        slow.iter().for_each(|text| tracing::info!("run {}: the node {text}", live.run.run_id));
        is_first.then(|| format!("has runner {runner}")).into_iter().chain(slow).collect()
    }

    async fn reply(&self, run_id: u64, batch: Batch, payload: Payload) -> Result<(), Unanswered> {
        let (messages, packed) = (transfer::pack(batch, payload).await).map_err(|error| {
            Unanswered::Error(CLIENT_APP_RAISED, format!("its reply cannot be sent: {error:#}"))
        })?;
        let request = ReplyRequest { node: self.named(), messages: Some(messages) };
        let missing = self.upstream.link.call(&REPLY, request).await?;
        Ok(self.transfer(run_id).upload(&packed, missing.ids).await?)
    }

    fn transfer(&self, run_id: u64) -> Transfer<'_> {
        Transfer { link: &self.upstream.link, calls: &transfer::FLEET, node_id: self.id, run_id }
    }
}

/// Whether the server has settled the message, so that an error reply would be refused too.
fn is_final(status: &Status) -> bool {
    matches!(status.code(), Code::PermissionDenied | Code::Unauthenticated)
}

/// Forks the next worker while the ServerApp aggregates. Trouble is left for the next message to
/// meet again, and to report.
async fn prepare_next(live: Arc<LiveRun>) {
    let prepare = async {
        if let Some(workers) = &mut *live.workers.lock().await {
            let _ = workers.prepare().await;
        }
    };
    // A fork takes milliseconds, and giving up in the middle of one would cost the fork server.
    let patience = async {
        live.ended.cancelled().await;
        sleep(Duration::from_secs(1)).await;
    };
    tokio::select! {
        () = prepare => {}
        () = patience => {}
    }
}

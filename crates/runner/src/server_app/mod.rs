//! Makes a ServerApp's calls to the server. This runs in the app's shim, so it outlasts the server.
//!
//! Each call of the app's grid is a frame that carries a channel of its own for the answers. So any
//! number of the app's threads can wait at once.

mod replies;

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::unix::ffi::OsStringExt,
    process::Stdio,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Context;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tonic::Code;
use umbel_host::{
    channel::Channel,
    python::{flwr, install::install},
};
use umbel_net::ClientTls;
use umbel_wire::{
    flower::{
        Empty, GetNodesResponse, PullTaskInputResponse, PushTaskOutputRequest, SERVER_NODE_ID,
        SuccessResponse, TASK_TOKEN_HEADER,
    },
    umbel::runner::{
        Assessment, Attempt, CheckpointNodes, Gathered, Messages, MissingObjects, News,
    },
};

use crate::{
    attend::attempt::AttemptFolders,
    attend::files::{AppFiles, Contact, Native, Processes, Trust},
    checkpoints::{self, Keeper},
    frames::{Batch, Project, Run},
    link::{Link, Locate, Rpc, ServerLocation},
    payload::Payload,
    simulation::{BRING_NODES, IdMask},
    transfer::{self, Transfer, TransferError},
};

const BEGIN: Rpc<Empty, PullTaskInputResponse> = Rpc::large("/flwr.proto.Runtime/PullTaskInput");
const HEARTBEAT: Rpc<Empty, SuccessResponse> = Rpc::new("/flwr.proto.Runtime/SendTaskHeartbeat");
const NODES: Rpc<Empty, GetNodesResponse> = Rpc::new("/flwr.proto.Runtime/GetNodes");
const SEND: Rpc<Messages, MissingObjects> = Rpc::large("/umbel.v1.runner.AppRunner/Send");
const FINISH: Rpc<PushTaskOutputRequest, Empty> = Rpc::new("/flwr.proto.Runtime/PushTaskOutput");

const HEARTBEAT_EVERY: Duration = Duration::from_secs(5);
/// If the server is away for longer, it learns from the process's exit how the app ended.
const FINISH_LIMIT: Duration = Duration::from_secs(2);

/// `grid.py` is the other side.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Begin {},
    Nodes {},
    /// With a payload.
    Send(Batch),
    /// Waits until all of these messages are answered, or for so many seconds.
    Collect {
        ids: Vec<String>,
        seconds: Option<f64>,
    },
    Finish {
        failure: Option<String>,
    },
    Tell(News),
    /// The ids of a checkpoint's nodes.
    Gather(Vec<u64>),
    Assess {},
    Keep {},
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Begun {
        run: Run,
        project: Project,
        attempt: Option<Box<AttemptFields>>,
    },
    /// Ids and names.
    Nodes(Vec<(u64, Option<String>)>),
    /// The ids of the messages, and those of their arrays.
    Sent(Vec<String>, Vec<String>),
    Gathered(Gathered),
    Assessed(Assessment),
    /// With a payload. Any number of these come before `Done`.
    Reply(Batch),
    Done {},
    /// The run has ended.
    Over(String),
    Failed(String),
}

/// Paths are bytes, since JSON cannot hold one that is not UTF-8.
#[derive(Serialize)]
struct AttemptFields {
    #[serde(flatten)]
    attempt: Attempt,
    checkpoints: Vec<u8>,
    is_copy: bool,
    mirror: Option<Vec<u8>>,
    shared: Vec<Vec<u8>>,
}

impl AttemptFields {
    fn of(
        AttemptFolders { attempt, checkpoints, is_copy, mirror }: AttemptFolders,
    ) -> Option<Self> {
        let (mirror, shared) = mirror.unzip();
        Some(Self {
            attempt: attempt?,
            checkpoints: checkpoints.into_vec(),
            is_copy,
            mirror: mirror.map(OsString::into_vec),
            shared: shared.into_iter().flatten().map(OsString::into_vec).collect(),
        })
    }
}

/// A link whose calls bear a run's token.
pub fn link_with_token(locate: Locate, token: &str) -> io::Result<Link> {
    let token = HeaderValue::from_str(token).map_err(io::Error::other)?;
    let headers = HeaderMap::from_iter([(HeaderName::from_static(TASK_TOKEN_HEADER), token)]);
    Ok(Link::new(locate, move || headers.clone(), watch::Sender::default()))
}

pub fn location(Contact { address, trust }: Contact) -> io::Result<ServerLocation> {
    let tls = match &trust {
        Trust::Plaintext => None,
        Trust::System => Some(ClientTls::trusting(None)),
        Trust::Authority(file) => Some(ClientTls::trusting(Some(file.as_ref()))),
    };
    Ok(ServerLocation { address, tls: tls.transpose().map_err(io::Error::other)? })
}

/// Starts to serve the run's ServerApp if the runner is to call it. Returns the app's standard input.
pub fn serve(files: &AppFiles) -> io::Result<Stdio> {
    let Some(native) = files.read::<Native>() else { return Ok(Stdio::null()) };
    let (server, token) = (native.server.clone(), std::fs::read_to_string(files.token())?);
    let link = link_with_token(Arc::new(move || location(server.clone())), &token)?;
    let (calls, other_end) = Channel::pair()?;
    let app = Arc::new(ServerApp {
        link,
        native,
        keeper: files.read().filter(|own: &AttemptFolders| own.attempt.is_some()).map(Keeper::new),
        files: files.clone(),
        run_id: OnceLock::new(),
        mask: OnceLock::new(),
    });
    tokio::spawn(app.take_calls(calls));
    Ok(other_end.into())
}

struct ServerApp {
    link: Link,
    native: Native,
    /// `None` for a run that takes no checkpoints.
    keeper: Option<Keeper>,
    files: AppFiles,
    run_id: OnceLock<u64>,
    mask: OnceLock<IdMask>,
}

impl ServerApp {
    async fn take_calls(self: Arc<Self>, calls: Channel) {
        // A frame that cannot be read closes the channel, and the app's call fails with that.
        while let Ok((request, files)) = calls.receive().await {
            let mut files = files.into_iter();
            let Some(Ok(answers)) = files.next().map(|file| Channel::new(file.into())) else {
                return;
            };
            let app = self.clone();
            tokio::spawn(async move {
                let last = match app.answer(request, files.next(), &answers).await {
                    Ok(answer) => answer,
                    Err(TransferError::Refused(status))
                        if status.code() == Code::Unauthenticated =>
                    {
                        Answer::Over(status.message().to_owned())
                    }
                    Err(TransferError::Refused(status)) => {
                        Answer::Failed(format!("the server refused: {}", status.message()))
                    }
                    Err(TransferError::Unusable(error)) => Answer::Failed(format!("{error:#}")),
                };
                // The app may have stopped waiting.
                let _ = answers.send(&last, &[]).await;
            });
        }
    }

    async fn answer(
        self: &Arc<Self>,
        request: Request,
        payload: Option<File>,
        answers: &Channel,
    ) -> Result<Answer, TransferError> {
        Ok(match request {
            Request::Begin {} => self.begin().await?,
            Request::Nodes {} => {
                let nodes = self.link.call(&NODES, Empty {}).await?.nodes;
                Answer::Nodes(
                    nodes
                        .into_iter()
                        .map(|node| (self.mask().node(node.node_id), node.name))
                        .collect(),
                )
            }
            Request::Send(batch) => {
                let payload = Payload::of(payload.context("the frame has no payload")?);
                let (messages, packed) =
                    transfer::pack(self.mask().batch(batch), payload.map_err(anyhow::Error::from)?)
                        .await?;
                let missing = self.link.call(&SEND, messages).await?;
                self.transfer().upload(&packed, missing.ids).await?;
                Answer::Sent(packed.message_ids(), packed.arrays_ids())
            }
            Request::Collect { ids, seconds } => {
                let limit =
                    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
                replies::collect(self.transfer(), ids, limit, (answers, self.mask())).await?;
                Answer::Done {}
            }
            Request::Finish { failure } => {
                let sub_status = if failure.is_some() { "failed" } else { "completed" }.to_owned();
                let request =
                    PushTaskOutputRequest { sub_status, details: failure.unwrap_or_default() };
                let _ = timeout(FINISH_LIMIT, self.link.call(&FINISH, request)).await;
                Answer::Done {}
            }
            Request::Tell(news) => {
                self.link.call(&checkpoints::TELL, news).await?;
                Answer::Done {}
            }
            Request::Gather(ids) => {
                let ids = ids.into_iter().map(|id| self.mask().node(id)).collect();
                Answer::Gathered(
                    self.link.call(&checkpoints::GATHER, CheckpointNodes { ids }).await?,
                )
            }
            Request::Assess {} => {
                Answer::Assessed(self.link.call(&checkpoints::ASSESS, Empty {}).await?)
            }
            Request::Keep {} => {
                self.keeper
                    .as_ref()
                    .context("the run takes no checkpoints")?
                    .keep(&self.link)
                    .await?;
                Answer::Done {}
            }
        })
    }

    fn mask(&self) -> IdMask {
        self.mask.get().copied().unwrap_or_default()
    }

    fn transfer(&self) -> Transfer<'_> {
        let run_id = self.run_id.get().copied().unwrap_or_default();
        Transfer { link: &self.link, calls: &transfer::RUNTIME, node_id: SERVER_NODE_ID, run_id }
    }

    async fn begin(self: &Arc<Self>) -> Result<Answer, TransferError> {
        let folders = self.keeper.as_ref().map(|keeper| keeper.folders.clone());
        let attempt = folders.and_then(AttemptFields::of).map(Box::new);
        if attempt.is_some() {
            self.link.call(&checkpoints::BEGIN, Empty {}).await?;
        }
        let input = self.link.call(&BEGIN, Empty {}).await?;
        let (run, fab) = input.run.zip(input.fab).context("the server sent no run")?;
        if self.run_id.set(run.run_id).is_ok() {
            tokio::spawn(self.clone().beat());
        }
        let _ = self.mask.set(self.link.call(&BRING_NODES, Empty {}).await?.into());
        let release = self.native.flwr_release.as_ref().and_then(|version| version.parse().ok());
        let installs = self.native.installs_dependencies;
        let install = move || {
            let project = Project::new(&flwr::home(release)?, &run, installs)?;
            install(&fab.content, &project.folder)?;
            Ok(Answer::Begun { run: run.into(), project, attempt })
        };
        Ok(transfer::blocking(install).await.context("cannot install the app")?)
    }

    /// These do not depend on Python's threads, so an app that computes for hours is no fault.
    async fn beat(self: Arc<Self>) {
        let app = self.files.read::<Processes>().map(|processes| processes.app);
        loop {
            sleep(HEARTBEAT_EVERY).await;
            if !app.is_some_and(|app| app.is_stopped()) {
                let _ = self.link.call_once(&HEARTBEAT, Empty {}).await;
            }
        }
    }
}

//! Answers a ServerApp's calls. This runs in the app's shim, so it outlasts the server.
//!
//! Its messages go through the [`server`], or to the [`pool`] of a simulation.
//!
//! Each call of the app's grid is a frame that carries a channel of its own for the answers. So any
//! number of the app's threads can wait at once.

mod facts;
mod pool;
mod server;

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::{fd::OwnedFd, unix::ffi::OsStringExt},
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Context;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Mutex, watch},
    time::{sleep, timeout},
};
use tonic::Code;
use umbel_host::{channel::Channel, python::flwr, resources};
use umbel_net::ClientTls;
use umbel_run_state::{NodeId, SIMULATED};
use umbel_wire::{
    flower::{
        Empty, PullTaskInputResponse, PushTaskOutputRequest, SERVER_NODE_ID, SuccessResponse,
        TASK_TOKEN_HEADER,
    },
    umbel::runner::{Assessment, Attempt, CheckpointNodes, Gathered, News},
};

pub(crate) use self::pool::DESCRIBE;
pub use self::pool::hosts::JobHosts;
use self::{
    facts::{NodeFacts, RunFacts},
    pool::Pool,
};
use crate::{
    attend::attempt::AttemptFolders,
    attend::files::{AppFiles, Contact, Native, Processes, Trust},
    checkpoints::{self, Keeper},
    frames::{Batch, Project, Run},
    link::{Link, Locate, Rpc, ServerLocation, is_refusal},
    payload::Payload,
    transfer::{self, Transfer, TransferError},
};

const BEGIN: Rpc<Empty, PullTaskInputResponse> = Rpc::large("/flwr.proto.Runtime/PullTaskInput");
const HEARTBEAT: Rpc<Empty, SuccessResponse> = Rpc::new("/flwr.proto.Runtime/SendTaskHeartbeat");
const FINISH: Rpc<PushTaskOutputRequest, Empty> = Rpc::new("/flwr.proto.Runtime/PushTaskOutput");

const HEARTBEAT_EVERY: Duration = Duration::from_secs(5);
/// If the server is away for longer, it learns from the process's exit how the app ended.
const FINISH_LIMIT: Duration = Duration::from_secs(2);
/// For the server to read the reports that bear on a checkpoint.
const CATCH_UP_PAUSE: Duration = Duration::from_millis(10);

/// `calls.py` is the other side.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Begin {},
    /// Of a run on real nodes.
    Nodes {},
    NodeFacts {},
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
        run: Box<Run>,
        facts: Box<RunFacts>,
        project: Project,
        attempt: Option<Box<AttemptFields>>,
        simulation: Option<Simulation>,
    },
    /// Ids and names.
    Nodes(Vec<(u64, Option<String>)>),
    NodeFacts(Vec<NodeFacts>),
    /// The ids of the messages, and those of their arrays.
    Sent(Vec<String>, Vec<String>),
    Gathered(Gathered),
    Assessed(Assessment),
    /// Each with a payload. Any number of these come before `Done`.
    Replies(Vec<Batch>),
    Done {},
    /// The run has ended.
    Over(String),
    Failed(String),
}

/// Its nodes have consecutive ids, and are named by their partitions.
#[derive(Serialize)]
struct Simulation {
    nodes: u32,
    first_id: u64,
    name_prefix: &'static str,
    /// The bytes that this host has for it.
    memory: u64,
    fills_gpus: bool,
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

/// Starts to serve the run's ServerApp if the runner is to call it. Returns the app's standard input,
/// and what is left to do once the app has ended.
pub fn serve(files: &AppFiles) -> io::Result<(OwnedFd, impl Future<Output = ()> + use<>)> {
    let (app, input) =
        files.read().map(|native| ServerApp::start(files, native)).transpose()?.unzip();
    let wind_down = async move {
        if let Some(Exchange::Pool(pool)) = app.as_ref().map(|app| &app.exchange) {
            pool.close().await;
        }
    };
    Ok((input.map_or_else(|| File::open("/dev/null").map(Into::into), Ok)?, wind_down))
}

enum Exchange {
    Server,
    Pool(Arc<Pool>),
}

struct ServerApp {
    link: Arc<Link>,
    exchange: Exchange,
    native: Native,
    /// `None` for a run that takes no checkpoints.
    keeper: Option<Keeper>,
    files: AppFiles,
    run_id: OnceLock<u64>,
    /// Held while news is on its way.
    telling: Mutex<()>,
    /// The news that has not reached the server.
    untold: parking_lot::Mutex<std::collections::VecDeque<News>>,
}

impl ServerApp {
    fn start(files: &AppFiles, native: Native) -> io::Result<(Arc<Self>, OwnedFd)> {
        let (server, token) = (native.server.clone(), std::fs::read_to_string(files.token())?);
        let link = Arc::new(link_with_token(Arc::new(move || location(server.clone())), &token)?);
        let exchange = match native.is_simulation {
            true => Exchange::Pool(Pool::start(files, link.clone())?),
            false => Exchange::Server,
        };
        let keeper = files.read().filter(|own: &AttemptFolders| own.attempt.is_some());
        let (keeper, files) = (keeper.map(Keeper::new), files.clone());
        let (run_id, telling, untold) = Default::default();
        let app = Arc::new(Self { link, exchange, native, keeper, files, run_id, telling, untold });
        let (calls, other_end) = Channel::pair()?;
        tokio::spawn(app.clone().take_calls(calls));
        Ok((app, other_end))
    }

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
        Ok(match (request, &self.exchange) {
            (Request::Begin {}, _) => self.begin().await?,
            (Request::Nodes {}, _) => server::nodes(&self.link).await?,
            (Request::NodeFacts {}, _) => server::node_facts(&self.link).await?,
            (Request::Send(batch), exchange) => {
                let payload = Payload::of(payload.context("the frame has no payload")?);
                let payload = payload.map_err(anyhow::Error::from)?;
                match exchange {
                    Exchange::Server => server::send(self.transfer(), batch, payload).await?,
                    Exchange::Pool(pool) => pool.send(batch, payload).await?,
                }
            }
            (Request::Collect { ids, seconds }, exchange) => {
                let limit =
                    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
                match exchange {
                    Exchange::Server => {
                        server::collect(self.transfer(), ids, limit, answers).await?
                    }
                    Exchange::Pool(pool) => pool.collect(ids, limit, answers).await?,
                }
                Answer::Done {}
            }
            (Request::Finish { failure }, _) => {
                // A warning must not be lost with a server that is away.
                let _ = self.tell().await;
                let sub_status = if failure.is_some() { "failed" } else { "completed" }.to_owned();
                let request =
                    PushTaskOutputRequest { sub_status, details: failure.unwrap_or_default() };
                let _ = timeout(FINISH_LIMIT, self.link.call(&FINISH, request)).await;
                Answer::Done {}
            }
            (Request::Tell(news), exchange) => {
                let ends_run = news.halt.is_some() || news.refusal.is_some();
                self.untold.lock().push_back(news);
                let app = self.clone();
                match exchange {
                    Exchange::Pool(_) if !ends_run && !self.is_server_there().await => {
                        tokio::spawn(async move { app.tell().await });
                    }
                    _ => self.tell().await?,
                }
                Answer::Done {}
            }
            (Request::Gather(ids), Exchange::Server) => {
                let request = CheckpointNodes { ids };
                Answer::Gathered(self.link.call(&checkpoints::GATHER, request).await?)
            }
            (Request::Gather(ids), Exchange::Pool(pool)) => {
                let (then, now) = (ids.len(), pool.plan().await.nodes as usize);
                let lack = (then != now).then(|| format!("it had {then} nodes, and now has {now}"));
                Answer::Gathered(Gathered { has_other_nodes: false, lack })
            }
            (Request::Assess {} | Request::Keep {}, Exchange::Pool(_))
                if !self.is_server_there().await =>
            {
                Answer::Failed("the server is away".to_owned())
            }
            (Request::Assess {}, _) => Answer::Assessed(self.assess().await?),
            (Request::Keep {}, _) => {
                let keeper = self.keeper.as_ref().context("the run takes no checkpoints")?;
                keeper.keep(&self.link).await?;
                Answer::Done {}
            }
        })
    }

    /// A simulation does without a checkpoint rather than wait for the server.
    async fn is_server_there(&self) -> bool {
        let beat = timeout(FINISH_LIMIT, self.link.call_once(&HEARTBEAT, Empty {})).await;
        beat.is_ok_and(|answer| answer.err().is_none_or(|status| is_refusal(&status)))
    }

    /// Returns once the server has all news.
    async fn tell(&self) -> Result<(), tonic::Status> {
        let _telling = self.telling.lock().await;
        while let Some(news) = { self.untold.lock().pop_front() } {
            self.link.call(&checkpoints::TELL, news).await?;
        }
        Ok(())
    }

    /// The server must have read what the ledger says of lost and of usable replies.
    async fn assess(&self) -> Result<Assessment, TransferError> {
        self.tell().await?;
        let news_end = match &self.exchange {
            Exchange::Server => 0,
            Exchange::Pool(pool) => pool.news_end().await?,
        };
        loop {
            let assessment = self.link.call(&checkpoints::ASSESS, Empty {}).await?;
            if assessment.report_offset >= news_end {
                return Ok(assessment);
            }
            sleep(CATCH_UP_PAUSE).await;
        }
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
        let mut simulation = None;
        if let Exchange::Pool(pool) = &self.exchange {
            pool.begin(&self.files, &input, self.native.installs_dependencies)?;
            let plan = pool.plan().await;
            simulation = Some(Simulation {
                nodes: plan.nodes,
                fills_gpus: plan.fills_gpus,
                first_id: NodeId::simulated(0).0,
                name_prefix: SIMULATED,
                memory: resources::memory(),
            });
        }
        let (run, fab) = input.run.zip(input.fab).context("the server sent no run")?;
        if self.run_id.set(run.run_id).is_ok() {
            tokio::spawn(self.clone().beat());
        }
        let release = self.native.flwr_release.as_ref().and_then(|version| version.parse().ok());
        let installs = self.native.installs_dependencies;
        let install = move || {
            let project =
                Project::new(&flwr::home(release)?, &run, installs)?.install(&fab.content)?;
            let facts = Box::new(RunFacts::of(&run));
            Ok(Answer::Begun { run: Box::new(run.into()), facts, project, attempt, simulation })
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

//! Answers a ServerApp's calls. This runs in the app's shim, so it outlasts the server.
//!
//! Its messages go through the [`server`], or to the [`pool`] of a simulation.
//!
//! Each call of the app's grid is a frame that carries a channel of its own for the answers. So any
//! number of the app's threads can wait at once.

mod calls;
mod facts;
mod pool;
mod server;
pub mod standalone;

use std::{
    fs::File,
    io,
    os::fd::OwnedFd,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Context;
use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::{
    sync::{Mutex, OnceCell, watch},
    time::{sleep, timeout},
};
use umbel_host::{channel::Channel, python::flwr};
use umbel_net::ClientTls;
use umbel_wire::{
    flower::{
        Empty, PullTaskInputResponse, PushTaskOutputRequest, SERVER_NODE_ID, SuccessResponse,
        TASK_TOKEN_HEADER,
    },
    umbel::runner::{Assessment, CheckpointNodes, Gathered, News, RunSetup},
};

pub use self::pool::hosts::JobHosts;
use self::{
    calls::{Answer, AttemptFields, Callee, Request, take_calls},
    facts::RunFacts,
    pool::{Pool, hosts::Owner},
};
use crate::{
    attend::attempt::AttemptFolders,
    attend::files::{AppFiles, Contact, Native, Processes, Trust},
    checkpoints::{self, Keeper},
    frames::Project,
    link::{Link, Locate, Rpc, ServerLocation, is_refusal},
    payload::Payload,
    transfer::{self, Transfer, TransferError},
    workers::RunFolders,
};

const BEGIN: Rpc<Empty, PullTaskInputResponse> = Rpc::large("/flwr.proto.Runtime/PullTaskInput");
pub(crate) const DESCRIBE: Rpc<Empty, RunSetup> = Rpc::new("/umbel.v1.runner.AppRunner/Describe");
const HEARTBEAT: Rpc<Empty, SuccessResponse> = Rpc::new("/flwr.proto.Runtime/SendTaskHeartbeat");
const FINISH: Rpc<PushTaskOutputRequest, Empty> = Rpc::new("/flwr.proto.Runtime/PushTaskOutput");

const HEARTBEAT_EVERY: Duration = Duration::from_secs(5);
/// If the server is away for longer, it learns from the process's exit how the app ended.
const FINISH_LIMIT: Duration = Duration::from_secs(2);
/// For the server to read the reports that bear on a checkpoint.
const CATCH_UP_PAUSE: Duration = Duration::from_millis(10);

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
    setup: OnceCell<RunSetup>,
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
            true => Exchange::Pool(Pool::start(Owner::Run(files.clone()))?),
            false => Exchange::Server,
        };
        let keeper = files.read().filter(|own: &AttemptFolders| own.attempt.is_some());
        let (keeper, files) = (keeper.map(Keeper::new), files.clone());
        let (run_id, setup, telling, untold) = Default::default();
        let app = Arc::new(Self {
            link,
            exchange,
            native,
            keeper,
            files,
            run_id,
            setup,
            telling,
            untold,
        });
        let (calls, other_end) = Channel::pair()?;
        tokio::spawn(take_calls(app.clone(), calls));
        let own = app.clone();
        tokio::spawn(async move { own.setup().await.map(drop) });
        Ok((app, other_end))
    }

    /// The first call lets a simulation's workers start.
    async fn setup(&self) -> Result<&RunSetup, tonic::Status> {
        let describe = async || {
            let setup = self.link.call(&DESCRIBE, Empty {}).await?;
            if let Exchange::Pool(pool) = &self.exchange {
                pool.set_up(&setup);
            }
            Ok(setup)
        };
        self.setup.get_or_try_init(describe).await
    }
}

impl Callee for ServerApp {
    async fn answer(
        self: &Arc<Self>,
        request: Request,
        payload: Option<Payload>,
        answers: &Channel,
    ) -> Result<Answer, TransferError> {
        Ok(match (request, &self.exchange) {
            (Request::Begin {}, _) => self.begin().await?,
            (Request::Nodes {}, _) => server::nodes(&self.link).await?,
            (Request::NodeFacts {}, _) => server::node_facts(&self.link).await?,
            (Request::Send(batch), exchange) => {
                let payload = payload.context("the frame has no payload")?;
                match exchange {
                    Exchange::Server => server::send(self.transfer(), batch, payload).await?,
                    Exchange::Pool(pool) => pool.send(batch, payload).await?,
                }
            }
            (Request::Collect(wait), Exchange::Server) => {
                let limit = wait.limit();
                server::collect(self.transfer(), wait.ids, limit, answers).await?;
                Answer::Done {}
            }
            (Request::Collect(wait), Exchange::Pool(pool)) => {
                let limit = wait.limit();
                pool.collect(wait.ids, limit, wait.now, answers).await?
            }
            (Request::Pool(request), Exchange::Pool(pool)) => {
                pool.answer(request, payload, answers).await?
            }
            (Request::Pool(_), Exchange::Server) => {
                Answer::Failed("the run is no simulation".to_owned())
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
                let ends_run =
                    news.halt.is_some() || news.refusal.is_some() || news.pause.is_some();
                if news.pause.is_some() {
                    // Its search reads the run's figures as soon as it has paused.
                    self.news_end().await?;
                    let end = self.files.reports().metadata().map_err(anyhow::Error::from)?.len();
                    self.assess(end).await?;
                }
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
                let (then, now) = (ids.len(), pool.nodes() as usize);
                let lack = (then != now).then(|| format!("it had {then} nodes, and now has {now}"));
                Answer::Gathered(Gathered { has_other_nodes: false, lack })
            }
            (Request::Assess {} | Request::Keep {}, Exchange::Pool(_))
                if !self.is_server_there().await =>
            {
                Answer::Failed("the server is away".to_owned())
            }
            (Request::Assess {}, _) => Answer::Assessed(self.assess(self.news_end().await?).await?),
            (Request::Keep {}, _) => {
                let keeper = self.keeper.as_ref().context("the run takes no checkpoints")?;
                keeper.keep(&self.link).await?;
                Answer::Done {}
            }
        })
    }
}

impl ServerApp {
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

    /// Where the ledger's last word on lost and on usable replies ends.
    async fn news_end(&self) -> anyhow::Result<u64> {
        match &self.exchange {
            Exchange::Server => Ok(0),
            Exchange::Pool(pool) => pool.news_end().await,
        }
    }

    /// Waits until the server has read so much of the run's reports.
    async fn assess(&self, news_end: u64) -> Result<Assessment, TransferError> {
        self.tell().await?;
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
        let (RunSetup { plan, seed, has_own_nodes, pause_after, .. }, mut simulation) =
            (self.setup().await?.clone(), None);
        if let Exchange::Pool(pool) = &self.exchange {
            let folders = RunFolders::with_server_app(&self.files)?;
            pool.begin(folders, &input, self.native.installs_dependencies)?;
            simulation = Some(pool.describe(plan.unwrap_or_default())?);
        }
        let (run, fab) = input.run.zip(input.fab).context("the server sent no run")?;
        if self.run_id.set(run.run_id).is_ok() {
            tokio::spawn(self.clone().beat());
            if has_own_nodes && simulation.is_none() {
                tokio::spawn(server::watch_breakpoints(run.run_id));
            }
        }
        let release = self.native.flwr_release.as_ref().and_then(|version| version.parse().ok());
        let installs = self.native.installs_dependencies;
        let install = move || {
            let project =
                Project::new(&flwr::home(release)?, &run, installs)?.install(&fab.content)?;
            let facts = Box::new(RunFacts::of(&run));
            Ok(Answer::Begun {
                run: Box::new(run.into()),
                facts,
                project,
                attempt,
                simulation,
                seed,
                has_own_nodes,
                pause_after,
            })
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

//! The Fleet API as one SuperNode process sees it. Each process gets a relay of its own.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    net::TcpListener,
    sync::{OnceCell, SetOnce},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use umbel_net::{Body, Connection, Protocol, Reply, refusal};
use umbel_wire::{
    Audience, Fault, FaultKind,
    flower::{
        CreateNodeResponse, Empty, Node, PullMessagesResponse,
        releases::{self, JoinCall},
    },
};

use super::{
    activity::{FleetCall, Tracker},
    admission::Admission,
    body::SharedBody,
    forward::{CallOutcome, forward},
    tree::ProcessTree,
    upload::forward_upload,
};
use crate::upstream::Upstream;
use umbel_runner::link::is_refusal;

/// The node's standing with the server, which outlasts its processes.
pub(crate) struct Membership {
    pub upstream: Upstream,
    pub recycle: bool,
    /// A fault that the server has not heard of yet.
    pub unreported: Mutex<Option<String>>,
}

impl Membership {
    pub async fn report(&self) -> Result<(), tonic::Status> {
        let Some(cause) = self.unreported.lock().clone() else { return Ok(()) };
        match self.upstream.report_fault(cause).await {
            Err(status) if !is_refusal(&status) => return Err(status),
            // A server that does not know the node has no use for the cause.
            Ok(()) | Err(_) => *self.unreported.lock() = None,
        }
        Ok(())
    }

    async fn attach(&self, release: &str) -> Result<u64, tonic::Status> {
        self.report().await?;
        let joiner = crate::upstream::Joiner::SuperNode { recycle: self.recycle };
        self.upstream.attach(Some(release.to_owned()), joiner).await
    }
}

/// Why the server will not have this process.
#[derive(Clone)]
pub(crate) enum Rejection {
    AtAttach(String),
    Forgotten,
}

pub(crate) struct Relay {
    membership: Arc<Membership>,
    admission: Admission,
    pub tree: Mutex<ProcessTree>,
    pub activity: Arc<Tracker>,
    pub node_id: OnceCell<u64>,
    pub rejection: SetOnce<Rejection>,
    /// Cuts off a process that is being ended, so that it takes no message with it.
    pub retired: CancellationToken,
}

pub(crate) fn bind() -> io::Result<(TcpListener, SocketAddr)> {
    let listener = umbel_net::bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

impl Relay {
    pub fn new(membership: Arc<Membership>, port: u16, tree: ProcessTree) -> Arc<Self> {
        Arc::new(Self {
            membership,
            admission: Admission::new(port),
            tree: Mutex::new(tree),
            activity: Arc::default(),
            node_id: OnceCell::new(),
            rejection: SetOnce::new(),
            retired: CancellationToken::new(),
        })
    }

    /// Serves until the guard is dropped.
    pub fn serve(self: &Arc<Self>, listener: TcpListener) -> DropGuard {
        // Weak, so that open connections do not keep an ended tree's guard process alive.
        let relay = Arc::downgrade(self);
        let service = tower::service_fn(move |request: Request<hyper::body::Incoming>| {
            let relay = relay.upgrade();
            async move {
                let protocol = Protocol::of(request.headers());
                let request =
                    request.map(|body| SharedBody::new(body.map_err(Into::into).boxed_unsync()));
                let answer = match relay {
                    Some(relay) => relay.answer(protocol, request).await,
                    None => Err(restarting()),
                };
                Ok::<_, Infallible>(
                    answer.unwrap_or_else(|f| refusal(&f, protocol, Audience::Node)),
                )
            }
        });
        let stop = CancellationToken::new();
        tokio::spawn(umbel_net::serve(listener, service, stop.clone()));
        stop.drop_guard()
    }

    async fn answer(
        &self,
        protocol: Protocol,
        request: Request<SharedBody>,
    ) -> Result<Response<Body>, Fault> {
        let connection: Arc<Connection> =
            request.extensions().get().cloned().expect("the listener adds the connection");
        self.admission.admit(&connection, request.headers()).inspect_err(|fault| {
            tracing::warn!("refused a call from {}: {fault}", connection.peer);
        })?;
        let body = request.body().clone();
        let reply = |reply: Reply| reply.into_response(protocol, Audience::Node);
        let answer = match FleetCall::at(request.uri().path()) {
            None => Err(Fault::new(FaultKind::Unsupported, "only the Fleet API is relayed")),
            // The id is the supervisor's to give up. Answering lets a retired process exit at once.
            Some(FleetCall::Leave) => Ok(reply(Reply::message(&Empty {}))),
            Some(rpc) => {
                let answer = async {
                    match rpc {
                        FleetCall::Create => {
                            let headers = request.into_parts().0.headers;
                            let node = Some(self.join(JoinCall::Create, &headers).await?);
                            Ok(reply(Reply::message(&CreateNodeResponse { node })))
                        }
                        FleetCall::Join => {
                            let headers = request.into_parts().0.headers;
                            Ok(reply(Reply::message(
                                &self.join(JoinCall::Activate, &headers).await?,
                            )))
                        }
                        _ => self.pass_on(rpc, protocol, connection, request).await,
                    }
                };
                self.retired.run_until_cancelled(answer).await.unwrap_or_else(|| Err(restarting()))
            }
        };
        body.drain().await;
        answer
    }

    async fn join(&self, call: JoinCall, headers: &HeaderMap) -> Result<Node, Fault> {
        let release = releases::of_node(call, headers);
        let _open = self.activity.begin(FleetCall::Join);
        match self.node_id.get_or_try_init(|| self.membership.attach(release)).await {
            Ok(&node_id) => Ok(Node { node_id }),
            Err(status) => {
                if is_refusal(&status) {
                    let _ = self.rejection.set(Rejection::AtAttach(status.message().to_owned()));
                }
                Err(unreachable(status))
            }
        }
    }

    async fn pass_on(
        &self,
        rpc: FleetCall,
        protocol: Protocol,
        connection: Arc<Connection>,
        request: Request<SharedBody>,
    ) -> Result<Response<Body>, Fault> {
        let call = self.activity.begin(rpc);
        let upstream = &self.membership.upstream;
        let answer = match rpc {
            FleetCall::Upload => forward_upload(upstream, connection, request).await,
            _ => forward(upstream, request, rpc).await,
        };
        let answer = answer.map_err(|error| unreachable(format!("{error:#}")))?;
        match answer.outcome(protocol) {
            CallOutcome::Accepted => {
                let pulled = answer.message(protocol).filter(|_| rpc == FleetCall::Pull);
                let pulled = pulled.and_then(|bytes| PullMessagesResponse::decode(bytes).ok());
                if pulled.is_some_and(|pulled| !pulled.messages_list.is_empty()) {
                    self.tree.lock().expect_app();
                }
                call.succeed();
            }
            CallOutcome::Refused => {}
            CallOutcome::Unauthenticated => {
                let _ = self.rejection.set(Rejection::Forgotten);
                return Err(restarting());
            }
            CallOutcome::Broken => return Err(unreachable("the answer is not Umbel's")),
        }
        Ok(answer.into_response())
    }
}

fn restarting() -> Fault {
    Fault::unavailable("`umbel node` is ending this SuperNode")
}

/// The cause stays out of the text: SuperNodes give up on errors that contain certain words.
fn unreachable(cause: impl std::fmt::Display) -> Fault {
    tracing::debug!("a call did not reach the server: {cause}");
    Fault::unavailable("`umbel node` cannot reach the server")
}

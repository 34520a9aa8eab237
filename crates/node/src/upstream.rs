//! The one connection to the server, made anew whenever it breaks or falls silent.
//!
//! It is HTTP/2 whichever protocol the SuperNode speaks: the server tells gRPC from Flower's HTTP
//! by content type, and HTTP/2's pings expose a dead path even while a pull is being held.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use chrono::Utc;
use http::{HeaderMap, Request, Response};
use hyper_util::rt::TokioIo;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::watch,
    time::timeout,
};
use tokio_io_timeout::TimeoutStream;
use tonic::{
    Status,
    body::Body,
    metadata::MetadataMap,
    transport::{Channel, Endpoint},
};
use tower::ServiceExt;
use umbel_net::{ClientTls, Protocol, secure};
use umbel_wire::{
    flower::signature::{GRPC_HEADERS, HTTP_HEADERS},
    umbel::{
        AttachRequest, DetachRequest, ReportFaultRequest, WatchRequest,
        supervision_client::SupervisionClient,
    },
};

use crate::Identity;

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const PING_EVERY: Duration = Duration::from_secs(5);
/// Any byte counts, not only a ping's answer, which may queue behind an upload on a slow link.
const SILENCE_LIMIT: Duration = Duration::from_secs(15);
/// For calls that the server answers at once.
const CALL_LIMIT: Duration = Duration::from_secs(10);
const WATCH_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Server {
    /// `HOST:PORT`
    pub address: String,
    pub tls: Option<ClientTls>,
}

/// Asked before each new connection, so the server may move.
pub type Locate = Arc<dyn Fn() -> io::Result<Server> + Send + Sync>;

pub(crate) struct Upstream {
    channel: Channel,
    in_touch: watch::Sender<bool>,
    pub identity: Identity,
}

impl Upstream {
    /// Connects only when the first call is made.
    pub fn new(
        identity: Identity,
        address: &str,
        locate: Locate,
        in_touch: watch::Sender<bool>,
    ) -> anyhow::Result<Self> {
        let complained = Arc::new(AtomicBool::new(false));
        let connector = tower::service_fn(move |_| {
            let (locate, complained) = (locate.clone(), complained.clone());
            async move {
                let connected = connect(locate).await;
                let repeated = complained.swap(connected.is_err(), Ordering::Relaxed);
                if let (Err(error), false) = (&connected, repeated) {
                    tracing::warn!("{error:#}; trying again until it answers");
                }
                connected.map(|stream| TokioIo::new(Box::pin(stream)))
            }
        });
        let channel = Endpoint::from_shared(format!("http://{address}"))
            .with_context(|| format!("{address} is not a HOST:PORT address"))?
            .http2_adaptive_window(true)
            .http2_keep_alive_interval(PING_EVERY)
            .keep_alive_timeout(Duration::from_secs(600))
            .keep_alive_while_idle(true)
            .connect_with_connector_lazy(connector);
        Ok(Self { channel, in_touch, identity })
    }

    pub fn signature(&self, protocol: Protocol) -> HeaderMap {
        let names = match protocol {
            Protocol::Grpc => GRPC_HEADERS,
            Protocol::Http => HTTP_HEADERS,
        };
        self.identity.signer.headers(names, Utc::now())
    }

    pub async fn send(&self, request: Request<Body>) -> anyhow::Result<Response<Body>> {
        Ok(self.channel.clone().oneshot(request).await?)
    }

    pub async fn attach(&self, request: AttachRequest) -> Result<u64, Status> {
        let answer = within(CALL_LIMIT, self.client().attach(self.signed(request))).await;
        Ok(self.noted(answer)?.node_id)
    }

    /// Why the server wants a restart, if it does.
    pub async fn watch(&self) -> Result<Option<String>, Status> {
        let answer = within(WATCH_LIMIT, self.client().watch(self.signed(WatchRequest {}))).await;
        Ok(self.noted(answer)?.restart)
    }

    pub async fn report_fault(&self, cause: String) -> Result<(), Status> {
        let request = self.signed(ReportFaultRequest { cause });
        within(CALL_LIMIT, self.client().report_fault(request)).await.map(drop)
    }

    pub async fn detach(&self, cause: String) -> Result<(), Status> {
        let request = self.signed(DetachRequest { cause });
        within(CONNECT_LIMIT, self.client().detach(request)).await.map(drop)
    }

    /// A refusal counts as a failure too, since it may be a proxy's.
    fn noted<M>(&self, answer: Result<M, Status>) -> Result<M, Status> {
        let now = answer.is_ok();
        self.in_touch.send_if_modified(|in_touch| std::mem::replace(in_touch, now) != now);
        answer
    }

    fn client(&self) -> SupervisionClient<Channel> {
        SupervisionClient::new(self.channel.clone())
    }

    fn signed<M>(&self, message: M) -> tonic::Request<M> {
        let mut request = tonic::Request::new(message);
        *request.metadata_mut() = MetadataMap::from_headers(self.signature(Protocol::Grpc));
        request
    }
}

/// Whether the server heard the call and said no, so that repeating it is of no use.
pub(crate) fn is_refusal(status: &Status) -> bool {
    use tonic::Code::*;
    matches!(
        status.code(),
        InvalidArgument
            | NotFound
            | AlreadyExists
            | PermissionDenied
            | FailedPrecondition
            | Unimplemented
            | Unauthenticated
    )
}

async fn within<M>(
    limit: Duration,
    call: impl Future<Output = Result<tonic::Response<M>, Status>>,
) -> Result<M, Status> {
    let answer = timeout(limit, call).await;
    Ok(answer.map_err(|_| Status::unavailable("the server did not answer in time"))??.into_inner())
}

async fn connect(locate: Locate) -> anyhow::Result<impl AsyncRead + AsyncWrite> {
    let Server { address, tls } =
        tokio::task::spawn_blocking(move || locate()).await?.context("cannot find the server")?;
    let stream = timeout(CONNECT_LIMIT, TcpStream::connect(&address))
        .await
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .with_context(|| format!("cannot reach the server at {address}"))?;
    stream.set_nodelay(true)?;
    // Keeps heartbeats from queueing behind megabytes of upload. Sandboxed kernels may lack it.
    let _ = SockRef::from(&stream).set_tcp_notsent_lowat(256 << 10);

    let mut stream = TimeoutStream::new(stream);
    stream.set_read_timeout(Some(SILENCE_LIMIT));
    let stream = secure(Box::pin(stream), &address, tls.as_ref()).await;
    let stream = stream.with_context(|| format!("no TLS with the server at {address}"))?;
    tracing::info!("connected to the server at {address}");
    Ok(stream)
}

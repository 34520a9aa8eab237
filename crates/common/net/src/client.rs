//! The client with which the command line, `umbel node` and replicas call a server.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, Uri, Version, header::HOST};
use http_body_util::BodyExt;
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
    rt::Executor,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::CertificateDer;
use tokio::{net::ToSocketAddrs, sync::Mutex};
use tokio_io_timeout::TimeoutStream;
use tokio_util::{either::Either, sync::CancellationToken};
use tower::{BoxError, Service};

use crate::{Body, ClientTls, DialError, Dialler, ForwardProxy, Stream, Way};

/// HTTP/2's default of 16 KiB makes a large download cost four times as many calls to the kernel.
const FRAME_BYTES: u32 = 64 << 10;

/// How to connect to a server.
#[derive(Clone, Default)]
pub struct Connector {
    /// The `HOST:PORT` that requests name and that the certificate must be for.
    pub address: String,
    pub tls: Option<ClientTls>,
    /// Left out for calls that stay on this host or among replicas.
    pub proxy: Option<ForwardProxy>,
    /// HTTP/2 is spoken unless this is set.
    pub http1: bool,
    pub ping: Option<Ping>,
    /// The connection breaks if no byte arrives for this long. That suits a slow link better than a
    /// limit on a ping, whose answer may queue behind an upload.
    pub silence_limit: Option<Duration>,
    /// By default they adapt to the link.
    pub windows: Option<Windows>,
    /// Cancelling it ends the connection, and the calls on it.
    pub stop: CancellationToken,
}

#[derive(Clone, Copy)]
pub struct Ping {
    pub every: Duration,
    pub timeout: Duration,
}

/// HTTP/2's flow-control windows, in bytes.
#[derive(Clone, Copy)]
pub struct Windows {
    pub stream: u32,
    pub connection: u32,
}

/// One connection. Clones share it.
#[derive(Clone)]
pub struct Client {
    sender: Sender,
    scheme: &'static str,
    address: Arc<str>,
    chain: Arc<[CertificateDer<'static>]>,
}

#[derive(Clone)]
enum Sender {
    Http1(Arc<Mutex<http1::SendRequest<Body>>>),
    Http2(http2::SendRequest<Body>),
}

/// Runs the tasks of a connection until the token is cancelled.
#[derive(Clone)]
struct ConnectionTasks(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for ConnectionTasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.child_token().run_until_cancelled_owned(task));
    }
}

impl Connector {
    pub async fn connect(&self) -> io::Result<Client> {
        self.handshake(self.dial().await.map_err(io::Error::other)?.0).await
    }

    /// Dials `peer` directly, in the place of the address.
    pub async fn connect_to(&self, peer: impl ToSocketAddrs) -> io::Result<Client> {
        self.handshake(Stream::Left(self.dialler().tcp(peer).await?)).await
    }

    pub async fn dial(&self) -> Result<(Stream, Way), DialError> {
        self.dialler().dial().await
    }

    fn dialler(&self) -> Dialler<'_> {
        let short_queue = self.silence_limit.is_some();
        Dialler { short_queue, ..Dialler::new(&self.address, self.proxy.as_ref()) }
    }

    /// For a caller that has dialled by itself.
    pub async fn handshake(&self, stream: Stream) -> io::Result<Client> {
        let mut stream = TimeoutStream::new(stream);
        stream.set_read_timeout(self.silence_limit);
        let (stream, protocol) = (Box::pin(stream), if self.http1 { "http/1.1" } else { "h2" });
        let (stream, chain) = match &self.tls {
            Some(tls) => {
                let secured = tls.handshake(stream, &self.address, protocol).await;
                let secured = secured.map_err(|error| tls.explain(error))?;
                let chain = secured.get_ref().1.peer_certificates().unwrap_or_default().into();
                (Either::Right(secured), chain)
            }
            None => (Either::Left(stream), Arc::default()),
        };
        let stream = TokioIo::new(stream);

        let tasks = ConnectionTasks(self.stop.clone());
        let sender = if self.http1 {
            let (sender, connection) = http1::handshake(stream).await.map_err(io::Error::other)?;
            tasks.execute(connection);
            Sender::Http1(Arc::new(Mutex::new(sender)))
        } else {
            let (sender, connection) =
                self.http2(&tasks).handshake(stream).await.map_err(io::Error::other)?;
            tasks.execute(connection);
            Sender::Http2(sender)
        };
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        Ok(Client { sender, scheme, address: self.address.as_str().into(), chain })
    }

    fn http2(&self, tasks: &ConnectionTasks) -> http2::Builder<ConnectionTasks> {
        let mut builder = http2::Builder::new(tasks.clone());
        builder.timer(TokioTimer::new()).max_frame_size(FRAME_BYTES);
        if let Some(Ping { every, timeout }) = self.ping {
            builder.keep_alive_interval(every).keep_alive_timeout(timeout);
            builder.keep_alive_while_idle(self.silence_limit.is_some());
        }
        match self.windows {
            Some(Windows { stream, connection }) => builder
                .initial_stream_window_size(stream)
                .initial_connection_window_size(connection),
            None => builder.adaptive_window(true),
        };
        builder
    }
}

impl Client {
    /// The certificates that the server presented.
    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.chain
    }

    pub fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.try_lock().is_ok_and(|sender| sender.is_closed()),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }

    /// A request whose URI names no host is for the connector's address.
    pub async fn send(self, mut request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        let uri = request.uri().clone();
        let host = uri.authority().map_or(&*self.address, |authority| authority.as_str());
        let path =
            Uri::builder().path_and_query(uri.path_and_query().map_or("/", |path| path.as_str()));
        Ok(match self.sender {
            Sender::Http1(sender) => {
                *request.uri_mut() = path.build()?;
                request.headers_mut().insert(HOST, host.try_into()?);
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Sender::Http2(mut sender) => {
                *request.uri_mut() = path.scheme(self.scheme).authority(host).build()?;
                *request.version_mut() = Version::HTTP_2;
                sender.send_request(request).await?
            }
        })
    }
}

/// For tonic's generated clients.
impl<B> Service<Request<B>> for Client
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Incoming>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Incoming>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.clone().send(request.map(|body| body.map_err(Into::into).boxed_unsync())).boxed()
    }
}

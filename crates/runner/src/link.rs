//! The one connection to the server, made anew whenever it breaks or falls silent.
//!
//! It is HTTP/2, whose pings expose a dead path even while a call is being held.

mod outage;

use std::{
    collections::HashSet,
    fmt, io,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Context;
use backon::Retryable;
use bytes::Bytes;
use chrono::Utc;
use futures_util::{Stream, StreamExt, stream};
use http::{
    HeaderMap, HeaderValue, Method, StatusCode, Uri,
    header::{CONTENT_TYPE, TE},
    uri::PathAndQuery,
};
use http_body_util::BodyExt;
use prost::Message;
use tokio::{
    sync::{Mutex, watch},
    time::{sleep, timeout},
};
use tonic::{Code, Status, client::Grpc, metadata::MetadataMap};
use tonic_prost::ProstCodec;
use umbel_host::no_proxy;
use umbel_net::{
    Client, ClientTls, Connector, Expiry, ExpiryWarnings, ForwardProxy, Ping, Way, chunks,
};
use umbel_wire::{Fault, retry::pauses};

use self::outage::Outage;

pub const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// A dead path shows as silence long before a ping times out.
const PING: Ping = Ping { every: Duration::from_secs(5), timeout: Duration::from_secs(600) };
const FIRST_SILENCE_SECONDS: u64 = 15;
const MOST_SILENCE_SECONDS: u64 = 480;
/// A request of this size can keep a ping waiting on a slow line.
const LARGE_BYTES: usize = 64 << 10;
/// A proxy answers pings itself, so a call that it has lost needs a limit too. This one allows for
/// any hold and a megabyte on a very slow line.
const CALL_LIMIT: Duration = Duration::from_mins(3);
const LARGE_LIMIT: Duration = Duration::from_hours(1);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct ServerLocation {
    /// `HOST:PORT`
    pub address: String,
    pub tls: Option<ClientTls>,
}

/// Asked before each new connection, so the server may move.
pub type Locate = Arc<dyn Fn() -> io::Result<ServerLocation> + Send + Sync>;

/// A gRPC call, with the types of its request and its answer.
pub struct Rpc<Request, Answer> {
    pub path: &'static str,
    limit: Duration,
    types: PhantomData<fn(Request) -> Answer>,
}

impl<Request, Answer> Rpc<Request, Answer> {
    pub const fn new(path: &'static str) -> Self {
        Self { path, limit: CALL_LIMIT, types: PhantomData }
    }

    /// One that may move many megabytes.
    pub const fn large(path: &'static str) -> Self {
        Self { limit: LARGE_LIMIT, ..Self::new(path) }
    }
}

enum Connection {
    NotTried,
    Up(Client),
    /// The last attempt to connect failed, and the log has said so.
    Down(Outage),
}

pub struct Link {
    connection: Mutex<Connection>,
    locate: Locate,
    expiry_warnings: parking_lot::Mutex<ExpiryWarnings>,
    /// Makes the headers that show who calls.
    credential: Box<dyn Fn() -> HeaderMap + Send + Sync>,
    /// Changes when calls begin to fail, and when they succeed again.
    in_touch: watch::Sender<bool>,
    silence_seconds: AtomicU64,
    /// The paths of the calls that the server has answered.
    served: std::sync::Mutex<HashSet<&'static str>>,
}

impl Link {
    /// Connects only when the first call is made.
    pub fn new(
        locate: Locate,
        credential: impl Fn() -> HeaderMap + Send + Sync + 'static,
        in_touch: watch::Sender<bool>,
    ) -> Self {
        Self {
            connection: Mutex::new(Connection::NotTried),
            locate,
            expiry_warnings: Default::default(),
            credential: Box::new(credential),
            in_touch,
            silence_seconds: FIRST_SILENCE_SECONDS.into(),
            served: Default::default(),
        }
    }

    pub async fn client(&self) -> anyhow::Result<Client> {
        let mut connection = self.connection.lock().await;
        if let Connection::Up(client) = &*connection
            && !client.is_closed()
        {
            return Ok(client.clone());
        }
        let silence = Duration::from_secs(self.silence_seconds.load(Ordering::Relaxed));
        match connect(self.locate.clone(), silence).await {
            Ok((client, expiries)) => {
                for warning in self.expiry_warnings.lock().due(&expiries, Utc::now()) {
                    tracing::warn!("{warning}");
                }
                *connection = Connection::Up(client.clone());
                Ok(client)
            }
            Err(error) => {
                let (cause, now) = (format!("{error:#}"), Instant::now());
                let mut outage = match std::mem::replace(&mut *connection, Connection::NotTried) {
                    Connection::Down(outage) => outage,
                    Connection::NotTried | Connection::Up(_) => Outage::new(now),
                };
                if outage.is_news(&cause, now) {
                    tracing::warn!("{cause}; trying again until it answers");
                }
                *connection = Connection::Down(outage);
                Err(error)
            }
        }
    }

    pub fn note_contact(&self, is_in_touch: bool) {
        self.in_touch.send_if_modified(|was| std::mem::replace(was, is_in_touch) != is_in_touch);
    }

    /// Tries until the server answers. An error is the server's refusal.
    pub async fn call<Request, Answer>(
        &self,
        rpc: &Rpc<Request, Answer>,
        request: Request,
    ) -> Result<Answer, Status>
    where
        Request: Message + Clone + 'static,
        Answer: Message + Default + 'static,
    {
        until_answered(|| self.call_once(rpc, request.clone())).await
    }

    pub async fn call_once<Request, Answer>(
        &self,
        rpc: &Rpc<Request, Answer>,
        request: Request,
    ) -> Result<Answer, Status>
    where
        Request: Message + 'static,
        Answer: Message + Default + 'static,
    {
        let size = request.encoded_len();
        let call = |client, headers| async move {
            let mut request = tonic::Request::new(request);
            *request.metadata_mut() = MetadataMap::from_headers(headers);
            let mut grpc = Grpc::new(client).max_decoding_message_size(usize::MAX);
            grpc.unary(request, PathAndQuery::from_static(rpc.path), ProstCodec::default()).await
        };
        let answer = self.attempt(rpc.limit, size, call).await;
        let mut served = self.served.lock().expect("nothing panics under the lock");
        match answer {
            Ok(_) => _ = served.insert(rpc.path),
            // A proxy says this while it has no route to the server.
            Err(status) if status.code() == Code::Unimplemented && served.contains(rpc.path) => {
                return Err(Status::unavailable(status.message()));
            }
            Err(_) => {}
        }
        answer.map(tonic::Response::into_inner)
    }

    /// Like [`Self::call_once`], where tonic would hold too much in memory. `message` is the encoded
    /// request of `size` bytes, and `take` is given the answer's bytes as they come, with gRPC's prefix.
    pub(crate) async fn stream_once(
        &self,
        path: &'static str,
        size: u32,
        message: impl Stream<Item = Result<Bytes, Fault>> + Send + 'static,
        mut take: impl FnMut(Bytes),
    ) -> Result<(), Status> {
        let broken = |error: &dyn fmt::Display| Status::unavailable(error.to_string());
        let call = |client: Client, headers| async move {
            let prefix = Bytes::from([&[0], &size.to_be_bytes()[..]].concat());
            let mut request = http::Request::new(chunks(stream::iter([Ok(prefix)]).chain(message)));
            (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static(path));
            *request.headers_mut() = headers;
            let grpc = [(CONTENT_TYPE, "application/grpc"), (TE, "trailers")];
            request
                .headers_mut()
                .extend(grpc.map(|(name, text)| (name, HeaderValue::from_static(text))));
            let (head, mut body) = client.send(request).await.map_err(|e| broken(&e))?.into_parts();
            let mut status = Status::from_header_map(&head.headers);
            while let Some(frame) = body.frame().await {
                match frame.map_err(|error| broken(&error))?.into_data() {
                    Ok(data) if head.status.is_success() => take(data),
                    Ok(_) => {}
                    Err(other) => status = other.trailers_ref().and_then(Status::from_header_map),
                }
            }
            match status {
                Some(status) if status.code() == Code::Ok => Ok(()),
                Some(status) => Err(status),
                // A proxy's refusal of the request itself would only be repeated.
                None if head.status.is_client_error()
                    && head.status != StatusCode::TOO_MANY_REQUESTS =>
                {
                    Err(Status::failed_precondition(format!("HTTP status {}", head.status)))
                }
                None => Err(broken(&format!("an answer with HTTP status {}", head.status))),
            }
        };
        self.attempt(LARGE_LIMIT, size as usize, call).await
    }

    async fn attempt<T, F: Future<Output = Result<T, Status>>>(
        &self,
        limit: Duration,
        request_bytes: usize,
        call: impl FnOnce(Client, HeaderMap) -> F,
    ) -> Result<T, Status> {
        let start = self.call_start();
        let answer = timeout(limit, async {
            let client = self.client().await;
            let client = client.map_err(|error| Status::unavailable(format!("{error:#}")))?;
            call(client, (self.credential)()).await
        });
        let answer =
            answer.await.unwrap_or_else(|_| Err(Status::unavailable("no answer came in time")));
        let has_broken = answer.as_ref().is_err_and(|status| !is_refusal(status));
        // What a refusal means is for the caller to say.
        if has_broken || answer.is_ok() {
            self.note_contact(answer.is_ok());
        }
        if has_broken {
            self.note_break(start, request_bytes);
        }
        answer
    }

    pub fn call_start(&self) -> CallStart {
        CallStart { at: Instant::now(), silence: self.silence_seconds.load(Ordering::Relaxed) }
    }

    /// A relay with large buffers swallows an upload at once, and passes a ping on only behind it.
    /// With a fixed limit on silence, that upload would start afresh for ever.
    pub fn note_break(&self, CallStart { at, silence }: CallStart, request_bytes: usize) {
        if request_bytes >= LARGE_BYTES && at.elapsed().as_secs() >= silence * 2 / 3 {
            self.silence_seconds
                .fetch_max(MOST_SILENCE_SECONDS.min(silence * 2), Ordering::Relaxed);
        }
    }
}

/// When a call began, and the seconds of silence that its connection allows.
pub struct CallStart {
    at: Instant,
    silence: u64,
}

/// Repeats a call until the server answers. An error is the server's refusal.
pub async fn until_answered<T, F: Future<Output = Result<T, Status>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Status> {
    let tries =
        attempt.retry(pauses(FIRST_PAUSE, LONGEST_PAUSE)).when(|status| !is_refusal(status));
    tries.notify(|status, _| tracing::debug!("a call failed: {}", status.message())).await
}

pub fn refused(status: Status) -> anyhow::Error {
    anyhow::anyhow!("the server refused: {}", status.message())
}

/// Whether the server heard the call and said no, so that repeating it is of no use.
pub fn is_refusal(status: &Status) -> bool {
    use tonic::Code::*;
    // tonic makes up codes for a broken connection too, and keeps the cause as the source.
    std::error::Error::source(status).is_none()
        && matches!(
            status.code(),
            InvalidArgument
                | NotFound
                | AlreadyExists
                | PermissionDenied
                | ResourceExhausted
                | FailedPrecondition
                | Unimplemented
                | Unauthenticated
        )
}

/// Waits until it is known where the server is, and returns its address.
pub async fn first_address(locate: &Locate) -> anyhow::Result<String> {
    let mut has_said = false;
    loop {
        match locate() {
            Ok(ServerLocation { address, .. }) => {
                let parsed = address.parse::<http::uri::Authority>();
                parsed.with_context(|| format!("{address} is not a HOST:PORT address"))?;
                return Ok(address);
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            Err(error) if !has_said => tracing::info!("waiting for the server: {error}"),
            Err(_) => {}
        }
        has_said = true;
        sleep(Duration::from_millis(500)).await;
    }
}

async fn connect(locate: Locate, silence_limit: Duration) -> anyhow::Result<(Client, Vec<Expiry>)> {
    let ServerLocation { address, tls } =
        tokio::task::spawn_blocking(move || locate()).await?.context("cannot find the server")?;
    let connector = Connector {
        proxy: ForwardProxy::for_address(&address),
        address,
        tls,
        ping: Some(PING),
        silence_limit: Some(silence_limit),
        ..Connector::default()
    };
    let address = &connector.address;
    let dialled = connector.dial().await;
    let (stream, way) = dialled.with_context(|| format!("cannot reach the server at {address}"))?;
    let client = connector.handshake(stream).await;
    let client = client.with_context(|| format!("no TLS with the server at {address}{way}"))?;
    tracing::info!("connected to the server at {address}{way}");
    no_proxy::note_way(address, matches!(way, Way::Through(_)));
    let expiries = connector.tls.iter().flat_map(|tls| tls.expiries(client.chain())).collect();
    Ok((client, expiries))
}

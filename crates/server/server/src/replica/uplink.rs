//! A follower's connections to the owner.
//!
//! Each client's connection gets one of its own. So the owner sees a client come and go as if it
//! were connected directly, a signature proves nothing for another client, and no client's large
//! transfer holds up another's.

use std::{io, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use http::{Request, Response, Uri, Version, header::HOST};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use umbel_net::{Body, ClientTls, Protocol, refusal};
use umbel_wire::{Audience, Fault};

use crate::replica::{
    contact::{Contact, Origin, TLS_NAME},
    gateway::RETRY_PAUSE,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an owner that has handed over gets to finish its calls. A frozen one never would.
const LAST_ANSWERS: Duration = Duration::from_secs(1);
/// The most of one download that waits here for a slow client.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// Enough for stalled downloads to leave room for a client's other calls.
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;

/// Another replica, as the owner of one generation.
pub(crate) struct Remote {
    pub generation: i64,
    pub contact: Contact,
    name: String,
    tls: ClientTls,
    /// When the last attempt to connect failed, unless one has succeeded since.
    failed_at: Mutex<Option<Instant>>,
    /// Ends all connections to it.
    retired: CancellationToken,
}

/// Runs the tasks of a connection until the token is cancelled.
#[derive(Clone)]
struct Tasks(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.child_token().run_until_cancelled_owned(task));
    }
}

impl Remote {
    pub fn new(generation: i64, name: &str, contact: Contact) -> Option<Self> {
        let (tls, name) = (contact.tls()?, name.to_owned());
        let (failed_at, retired) = Default::default();
        Some(Self { generation, contact, name, tls, failed_at, retired })
    }

    pub fn retire(self: Arc<Self>) {
        tokio::spawn(async move {
            sleep(LAST_ANSWERS).await;
            self.retired.cancel();
        });
    }

    /// The cause goes only to the log: some clients exit on a status that speaks of a handshake.
    pub async fn connect(self: &Arc<Self>) -> Result<Uplink, Fault> {
        let unreachable =
            || Fault::unavailable(format!("cannot reach the owner, replica {}", self.name));
        // A whole fleet's calls may be waiting, and need not all find out for themselves.
        if self.failed_at.lock().is_some_and(|at| at.elapsed() < RETRY_PAUSE) {
            return Err(unreachable());
        }
        match timeout(CONNECT_TIMEOUT, self.dial()).await.map_err(io::Error::from).flatten() {
            Ok(sender) => {
                *self.failed_at.lock() = None;
                Ok(Uplink { remote: self.clone(), sender })
            }
            Err(error) => {
                if self.failed_at.lock().replace(Instant::now()).is_none() {
                    tracing::warn!("{}: {error}", unreachable());
                }
                Err(unreachable())
            }
        }
    }

    async fn dial(&self) -> io::Result<SendRequest<Body>> {
        let stream = TcpStream::connect(&self.contact.address).await?;
        stream.set_nodelay(true)?;
        let stream = self.tls.handshake(stream, TLS_NAME, "h2").await?;
        let tasks = Tasks(self.retired.clone());
        let (sender, connection) = Builder::new(tasks.clone())
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        hyper::rt::Executor::execute(&tasks, connection);
        Ok(sender)
    }
}

#[derive(Clone)]
pub(crate) struct Uplink {
    remote: Arc<Remote>,
    sender: SendRequest<Body>,
}

impl Uplink {
    pub fn leads_to(&self, remote: &Arc<Remote>) -> bool {
        Arc::ptr_eq(&self.remote, remote) && !self.sender.is_closed()
    }

    /// After an error, the call may or may not have had its effect.
    pub async fn send(
        mut self,
        mut request: Request<Body>,
        origin: &Origin,
    ) -> Result<Response<Body>, Fault> {
        let (protocol, version) = (Protocol::of(request.headers()), request.version());
        self.remote.contact.introduce(origin, request.headers_mut());
        *request.uri_mut() = absolute_uri(&request)?;
        *request.version_mut() = Version::HTTP_2;
        // They hold the client's connection, which must be free to close.
        request.extensions_mut().clear();
        request.headers_mut().remove(HOST);

        let lost = Fault::unavailable(format!(
            "lost the owner, replica {}, during the call",
            self.remote.name
        ));
        let mut response = self.sender.send_request(request).await.map_err(|_| lost.clone())?;
        *response.version_mut() = version;
        Ok(response.map(|body| match protocol {
            // Its client sees the connection break, and retries.
            Protocol::Http => body.map_err(Into::into).boxed_unsync(),
            Protocol::Grpc => ending_in_status(body, lost),
        }))
    }
}

/// HTTP/2 has the host that the client dialled in the URI, and HTTP/1 in a header.
fn absolute_uri(request: &Request<Body>) -> Result<Uri, Fault> {
    let uri = request.uri();
    let host = || request.headers().get(HOST)?.as_bytes().try_into().ok();
    let authority = uri.authority().cloned().or_else(host);
    let built = Uri::builder()
        .scheme("https")
        .authority(authority.as_ref().map_or(TLS_NAME, |authority| authority.as_str()))
        .path_and_query(uri.path_and_query().map_or("/", |path| path.as_str()));
    built.build().map_err(Fault::malformed)
}

/// A gRPC client takes a reset stream for INTERNAL, on which a SuperNode exits.
fn ending_in_status(body: hyper::body::Incoming, lost: Fault) -> Body {
    // A refusal has its status in the headers, which must then end the stream.
    if http_body::Body::is_end_stream(&body) {
        return Body::default();
    }
    let frames = stream::unfold(Some((BodyStream::new(body), lost)), async |state| {
        let (mut frames, lost) = state?;
        Some(match frames.next().await? {
            Ok(frame) => (Ok(frame), Some((frames, lost))),
            Err(_) => {
                let (status, _) = refusal(&lost, Protocol::Grpc, Audience::Node).into_parts();
                (Ok(Frame::trailers(status.headers)), None)
            }
        })
    });
    StreamBody::new(frames).boxed_unsync()
}

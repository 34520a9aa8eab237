//! One client's connections to the server, and the stock clients' way of retrying.

use std::{
    convert::Infallible,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicU32, AtomicU64, Ordering},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use prost::Message;

use crate::{rpc::Rpc, target::Dialect};

const GRPC_PREFIX_BYTES: usize = 5;
const LONGEST_BACKOFF: Duration = Duration::from_secs(20);

static RETRIES: AtomicU64 = AtomicU64::new(0);

/// How many calls of this process have had to be made again.
pub fn retries() -> u64 {
    RETRIES.load(Ordering::Relaxed)
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Retryable(String),
    #[error(transparent)]
    Final(#[from] anyhow::Error),
}

impl Failure {
    fn broken(error: impl std::error::Error) -> Self {
        Self::Retryable(format!("{error:?}"))
    }
}

/// Repeats `attempt` after a random wait below 1, 2, 4 … 20 s.
pub async fn retrying<T, F>(rpc: Rpc, mut attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T, Failure>>,
{
    let mut backoff = Duration::from_secs(1);
    loop {
        match attempt().await {
            Ok(answer) => return Ok(answer),
            Err(Failure::Final(error)) => return Err(error.context(format!("{rpc} failed"))),
            Err(Failure::Retryable(cause)) => {
                if RETRIES.fetch_add(1, Ordering::Relaxed) == 0 {
                    eprintln!("the first call to be retried is {rpc}: {cause}");
                }
            }
        }
        tokio::time::sleep(backoff.mul_f64(rand::random())).await;
        backoff = LONGEST_BACKOFF.min(backoff * 2);
    }
}

/// Whether a request is sent to its end.
#[derive(Clone, Copy)]
pub enum Sending {
    Whole,
    /// Holds back the last piece for good.
    Stalled,
}

pub struct Channel {
    pub dialect: Dialect,
    address: SocketAddr,
    client: Client<HttpConnector, BoxBody<Bytes, Infallible>>,
}

impl Channel {
    pub fn new(dialect: Dialect, address: SocketAddr) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_local_address(own_host(address));
        let mut builder = Client::builder(TokioExecutor::new());
        match dialect {
            // What grpcio starts with.
            Dialect::Grpc => builder
                .http2_only(true)
                .http2_initial_stream_window_size(4 << 20)
                .http2_initial_connection_window_size(8 << 20)
                .http2_max_frame_size(4 << 20)
                .pool_idle_timeout(None),
            // Like httpx: a connection for each call in progress, reused for 5 s.
            Dialect::Http => {
                builder.pool_timer(TokioTimer::new()).pool_idle_timeout(Duration::from_secs(5))
            }
        };
        Self { dialect, address, client: builder.build(connector) }
    }

    pub async fn call<Res: Message + Default>(
        &self,
        rpc: Rpc,
        headers: impl Fn() -> HeaderMap,
        request: &impl Message,
    ) -> Result<Res> {
        let pieces = [request.encode_to_vec().into()];
        retrying(rpc, || self.try_call(rpc, headers(), &pieces)).await
    }

    /// `pieces` make up one encoded request.
    pub async fn try_call<Res: Message + Default>(
        &self,
        rpc: Rpc,
        headers: HeaderMap,
        pieces: &[Bytes],
    ) -> Result<Res, Failure> {
        let response = self.send(rpc, headers, pieces, Sending::Whole).await?;
        let mut answer = Vec::new();
        self.read(response, |piece| {
            answer.extend_from_slice(piece);
            Ok(())
        })
        .await?;
        Ok(Res::decode(Bytes::from(answer)).context("the answer is not the expected protobuf")?)
    }

    pub async fn send(
        &self,
        rpc: Rpc,
        headers: HeaderMap,
        pieces: &[Bytes],
        sending: Sending,
    ) -> Result<Response<Incoming>, Failure> {
        let len: usize = pieces.iter().map(Bytes::len).sum();
        let mut pieces = pieces.to_vec();
        if self.dialect == Dialect::Grpc {
            pieces[0] = [&[0][..], &(len as u32).to_be_bytes(), &pieces[0]].concat().into();
        }
        let mut request =
            Request::post(format!("http://{}{}", self.address, rpc.path(self.dialect)))
                .body(body(pieces, sending))
                .context("cannot build the request")?;
        *request.headers_mut() = headers;
        for &(name, value) in constant_headers(self.dialect) {
            request.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        if self.dialect == Dialect::Http {
            request.headers_mut().insert(header::CONTENT_LENGTH, len.into());
        }
        self.client.request(request).await.map_err(Failure::broken)
    }

    /// Hands the answer's message to `sink` as it arrives.
    pub async fn read(
        &self,
        response: Response<Incoming>,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<(), Failure> {
        let (head, mut body) = response.into_parts();
        if head.status != StatusCode::OK {
            let detail = body.collect().await.map_err(Failure::broken)?.to_bytes();
            let refusal = format!("{}: {}", head.status, detail.escape_ascii());
            return Err(match head.status.as_u16() {
                502..=504 => Failure::Retryable(refusal),
                _ => anyhow!(refusal).into(),
            });
        }
        let mut prefix_left = if self.dialect == Dialect::Grpc { GRPC_PREFIX_BYTES } else { 0 };
        // A gRPC refusal has its status in the headers.
        let mut trailers = head.headers;
        while let Some(frame) = body.frame().await {
            match frame.map_err(Failure::broken)?.into_data() {
                Ok(data) => {
                    let skipped = prefix_left.min(data.len());
                    prefix_left -= skipped;
                    sink(&data[skipped..])?;
                }
                Err(frame) => trailers = frame.into_trailers().unwrap_or_default(),
            }
        }
        match self.dialect {
            Dialect::Grpc => grpc_outcome(&trailers),
            Dialect::Http => Ok(()),
        }
    }
}

/// A loopback address for each client. From one address, ten thousand would use up the ports, and
/// the kernel's search for a free one would slow the generator long before that.
fn own_host(server: SocketAddr) -> Option<IpAddr> {
    static NEXT: AtomicU32 = AtomicU32::new(Ipv4Addr::new(127, 1, 0, 1).to_bits());
    let next = || Ipv4Addr::from_bits(NEXT.fetch_add(1, Ordering::Relaxed)).into();
    (server.ip() == Ipv4Addr::LOCALHOST).then(next)
}

fn body(mut pieces: Vec<Bytes>, sending: Sending) -> BoxBody<Bytes, Infallible> {
    let frames = |pieces: Vec<Bytes>| stream::iter(pieces).map(|piece| Ok(Frame::data(piece)));
    match sending {
        Sending::Whole if pieces.len() == 1 => Full::new(pieces.remove(0)).boxed(),
        Sending::Whole => BodyExt::boxed(StreamBody::new(frames(pieces))),
        Sending::Stalled => {
            pieces.pop();
            BodyExt::boxed(StreamBody::new(frames(pieces).chain(stream::pending())))
        }
    }
}

fn constant_headers(dialect: Dialect) -> &'static [(&'static str, &'static str)] {
    match dialect {
        Dialect::Grpc => &[
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            ("grpc-accept-encoding", "identity, deflate, gzip"),
            ("user-agent", "umbel-load"),
        ],
        Dialect::Http => &[
            ("content-type", "application/protobuf"),
            ("accept", "application/protobuf"),
            ("accept-encoding", "gzip, deflate"),
            ("user-agent", "umbel-load"),
            ("flwr-package-name", "flwr"),
            ("flwr-package-version", "1.42.0"),
            ("flwr-component-name", "umbel-load"),
        ],
    }
}

fn grpc_outcome(trailers: &HeaderMap) -> Result<(), Failure> {
    let status = trailers.get("grpc-status").context("the answer has no gRPC status")?;
    let refusal = || format!("gRPC status {status:?}: {:?}", trailers.get("grpc-message"));
    match status.as_bytes() {
        b"0" => Ok(()),
        b"14" => Err(Failure::Retryable(refusal())),
        _ => Err(anyhow!(refusal()).into()),
    }
}

//! The one connection to the server, made anew whenever it breaks or falls silent.
//!
//! It is HTTP/2 whichever protocol the SuperNode speaks: the server tells gRPC from Flower's HTTP
//! by content type, and HTTP/2's pings expose a dead path even while a pull is being held.

use std::{io, sync::Arc, time::Duration};

use anyhow::Context;
use chrono::Utc;
use http::HeaderMap;
use tokio::{
    net::TcpStream,
    sync::{Mutex, watch},
    time::timeout,
};
use tonic::{Status, metadata::MetadataMap};
use umbel_net::{Client, ClientTls, Connector, Ping, Protocol};
use umbel_wire::{
    flower::signature::{GRPC_HEADERS, HTTP_HEADERS},
    umbel::{
        AttachRequest, DetachRequest, ReportFaultRequest, WatchRequest,
        supervision_client::SupervisionClient,
    },
};

use crate::Identity;

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// A dead path shows as silence long before a ping times out.
const PING: Ping = Ping { every: Duration::from_secs(5), timeout: Duration::from_secs(600) };
const SILENCE_LIMIT: Duration = Duration::from_secs(15);
/// For calls that the server answers at once.
const CALL_LIMIT: Duration = Duration::from_secs(10);
const WATCH_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct ServerLocation {
    /// `HOST:PORT`
    pub address: String,
    pub tls: Option<ClientTls>,
}

/// Asked before each new connection, so the server may move.
pub type Locate = Arc<dyn Fn() -> io::Result<ServerLocation> + Send + Sync>;

enum Link {
    NotTried,
    Up(Client),
    /// The last attempt to connect failed, and the log has said so.
    Down,
}

pub(crate) struct Upstream {
    link: Mutex<Link>,
    locate: Locate,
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
        address
            .parse::<http::uri::Authority>()
            .with_context(|| format!("{address} is not a HOST:PORT address"))?;
        Ok(Self { link: Mutex::new(Link::NotTried), locate, in_touch, identity })
    }

    pub async fn client(&self) -> anyhow::Result<Client> {
        let mut link = self.link.lock().await;
        if let Link::Up(client) = &*link
            && !client.is_closed()
        {
            return Ok(client.clone());
        }
        let connected = connect(self.locate.clone()).await;
        if let (Err(error), Link::NotTried | Link::Up(_)) = (&connected, &*link) {
            tracing::warn!("{error:#}; trying again until it answers");
        }
        *link = connected.as_ref().map_or(Link::Down, |client| Link::Up(client.clone()));
        connected
    }

    pub fn signature(&self, protocol: Protocol) -> HeaderMap {
        let names = match protocol {
            Protocol::Grpc => GRPC_HEADERS,
            Protocol::Http => HTTP_HEADERS,
        };
        self.identity.signer.headers(names, Utc::now())
    }

    pub async fn attach(&self, request: AttachRequest) -> Result<u64, Status> {
        let answer = within(CALL_LIMIT, async {
            self.supervision().await?.attach(self.signed(request)).await
        })
        .await;
        Ok(self.noted(answer)?.node_id)
    }

    /// Why the server wants a restart, if it does.
    pub async fn watch(&self) -> Result<Option<String>, Status> {
        let answer = within(WATCH_LIMIT, async {
            self.supervision().await?.watch(self.signed(WatchRequest {})).await
        })
        .await;
        Ok(self.noted(answer)?.restart)
    }

    pub async fn report_fault(&self, cause: String) -> Result<(), Status> {
        let request = self.signed(ReportFaultRequest { cause });
        within(CALL_LIMIT, async { self.supervision().await?.report_fault(request).await })
            .await
            .map(drop)
    }

    pub async fn detach(&self, cause: String) -> Result<(), Status> {
        let request = self.signed(DetachRequest { cause });
        within(CONNECT_LIMIT, async { self.supervision().await?.detach(request).await })
            .await
            .map(drop)
    }

    /// A refusal counts as a failure too, since it may be a proxy's.
    fn noted<M>(&self, answer: Result<M, Status>) -> Result<M, Status> {
        let now = answer.is_ok();
        self.in_touch.send_if_modified(|in_touch| std::mem::replace(in_touch, now) != now);
        answer
    }

    async fn supervision(&self) -> Result<SupervisionClient<Client>, Status> {
        let client =
            self.client().await.map_err(|error| Status::unavailable(format!("{error:#}")))?;
        Ok(SupervisionClient::new(client))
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

async fn connect(locate: Locate) -> anyhow::Result<Client> {
    let ServerLocation { address, tls } =
        tokio::task::spawn_blocking(move || locate()).await?.context("cannot find the server")?;
    let connector = Connector {
        address,
        tls,
        ping: Some(PING),
        silence_limit: Some(SILENCE_LIMIT),
        ..Connector::default()
    };
    let address = &connector.address;
    let stream = timeout(CONNECT_LIMIT, TcpStream::connect(address))
        .await
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .with_context(|| format!("cannot reach the server at {address}"))?;
    let client = connector
        .handshake(stream)
        .await
        .with_context(|| format!("no TLS with the server at {address}"))?;
    tracing::info!("connected to the server at {address}");
    Ok(client)
}

//! A follower's connections to the owner.
//!
//! Each client's connection gets one of its own. So the owner sees a client come and go as if it
//! were connected directly, a signature proves nothing for another client, and no client's large
//! transfer holds up another's.

use std::{io, sync::Arc, time::Duration};

use http::{Request, Response};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use umbel_net::{Body, Client, Connector, Windows, forward};
use umbel_wire::Fault;

use crate::replica::contact::{CallOrigin, Contact, TLS_NAME};

pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(250);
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
    connector: Connector,
    /// When the last attempt to connect failed, unless one has succeeded since.
    failed_at: Mutex<Option<Instant>>,
}

impl Remote {
    pub fn new(generation: i64, name: &str, contact: Contact) -> Option<Self> {
        let connector = Connector {
            address: TLS_NAME.to_owned(),
            tls: Some(contact.tls()?),
            windows: Some(Windows {
                stream: STREAM_WINDOW_BYTES,
                connection: CONNECTION_WINDOW_BYTES,
            }),
            ..Connector::default()
        };
        Some(Self {
            generation,
            contact,
            name: name.to_owned(),
            connector,
            failed_at: Mutex::default(),
        })
    }

    /// Ends all connections to it in a moment.
    pub fn retire(self: Arc<Self>) {
        tokio::spawn(async move {
            sleep(LAST_ANSWERS).await;
            self.connector.stop.cancel();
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
        match timeout(CONNECT_TIMEOUT, self.connector.connect_to(&self.contact.address))
            .await
            .map_err(io::Error::from)
            .flatten()
        {
            Ok(client) => {
                *self.failed_at.lock() = None;
                Ok(Uplink { remote: self.clone(), client })
            }
            Err(error) => {
                if self.failed_at.lock().replace(Instant::now()).is_none() {
                    tracing::warn!("{}: {error}", unreachable());
                }
                Err(unreachable())
            }
        }
    }
}

#[derive(Clone)]
pub(crate) struct Uplink {
    remote: Arc<Remote>,
    client: Client,
}

impl Uplink {
    pub fn leads_to(&self, remote: &Arc<Remote>) -> bool {
        Arc::ptr_eq(&self.remote, remote) && !self.client.is_closed()
    }

    /// After an error, the call may or may not have had its effect.
    pub async fn send(
        self,
        mut request: Request<Body>,
        origin: &CallOrigin,
    ) -> Result<Response<Body>, Fault> {
        self.remote.contact.introduce(origin, request.headers_mut());
        let lost = format!("lost the owner, replica {}, during the call", self.remote.name);
        forward(self.client, request, Fault::unavailable(lost)).await
    }
}

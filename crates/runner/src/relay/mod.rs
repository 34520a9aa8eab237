//! Carries a channel between a run's pool and a host on another machine, through the job's server.
//!
//! Clusters let hosts reach only the server's port. So the server listens on the host's socket in its
//! place, and joins each run that connects there to the host's calls. It stores nothing.

mod tunnel;

use std::{collections::HashMap, ffi::OsString, io, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use umbel_host::channel::{Channel, Listener};
use umbel_net::{Api, Call, Router, Routes};
use umbel_wire::{
    Audience, Fault, FaultKind,
    flower::{Empty, TASK_TOKEN_HEADER, object::digest},
    umbel::runner::*,
};

use self::tunnel::Tunnel;
use crate::{
    attend::files::Contact,
    exchange::{link_with_token, location},
    link::{Link, Rpc},
};

const JOIN: Rpc<RelayPlace, RelayPlace> = Rpc::new("/umbel.v1.runner.Relay/Join");
const PULL: Rpc<RelayPlace, Chunk> = Rpc::new("/umbel.v1.runner.Relay/Pull");
const PUSH: Rpc<Chunk, Empty> = Rpc::new("/umbel.v1.runner.Relay/Push");
const HOLD: Duration = Duration::from_secs(10);
/// A host that has not called for so long is lost to its run.
const SILENCE: Duration = Duration::from_mins(1);

/// The socket at which runs reach the host with this place in its job.
pub fn socket_of(folder: &std::path::Path, host: u32) -> PathBuf {
    folder.join(format!("host-{host}"))
}

/// The server's side.
pub struct Relay {
    folder: PathBuf,
    token: [u8; 32],
    joined: Mutex<HashMap<u32, Joined>>,
}

struct Joined {
    connection: u64,
    tunnel: Arc<Tunnel>,
    last_call: Instant,
}

impl Api for Relay {
    type Caller = Arc<Self>;
    const AUDIENCE: Audience = Audience::Node;

    fn admit(self: &Arc<Self>, call: &Call) -> Result<Arc<Self>, Fault> {
        match call.headers.get(TASK_TOKEN_HEADER).map(|token| digest(token.as_bytes())) {
            Some(hash) if hash == self.token => Ok(self.clone()),
            _ => Err(Fault::new(FaultKind::Unauthenticated, "the caller is not of this job")),
        }
    }
}

impl Relay {
    /// `folder` takes the sockets, and `token` is the job's.
    pub fn router(folder: PathBuf, token: &str) -> Router {
        let relay = Self { folder, token: digest(token.as_bytes()), joined: Mutex::default() };
        let routes = Routes::new(Arc::new(relay), "umbel.v1.runner.Relay")
            .unary("Join", Self::join)
            .unary("Pull", Self::pull)
            .unary(umbel_net::Rpc::limited("Push", 2 * PIECE_BYTES as usize), Self::push);
        Router::default().with(routes)
    }

    async fn join(self: Arc<Self>, place: RelayPlace) -> Result<RelayPlace, Fault> {
        // The host has restarted, if it still has a run.
        self.joined.lock().remove(&place.host).inspect(|old| old.tunnel.close());
        let listener = Listener::bind(&socket_of(&self.folder, place.host));
        let Ok(run) = timeout(HOLD, listener.map_err(Fault::unavailable)?.accept()).await else {
            return Ok(RelayPlace::default());
        };
        let tunnel = Arc::new(Tunnel::new(run.map_err(Fault::unavailable)?));
        let connection = uuid::Uuid::new_v4().as_u64_pair().1;
        let joined = Joined { connection, tunnel: tunnel.clone(), last_call: Instant::now() };
        self.joined.lock().insert(place.host, joined);
        tokio::spawn(async move {
            let is_heard =
                |it: &Joined| it.connection == connection && it.last_call.elapsed() < SILENCE;
            while self.joined.lock().get(&place.host).is_some_and(is_heard) {
                sleep(HOLD).await;
            }
            tunnel.close();
        });
        Ok(RelayPlace { connection, ..place })
    }

    fn tunnel(&self, place: RelayPlace) -> Result<Arc<Tunnel>, Fault> {
        let mut all = self.joined.lock();
        let own = all.get_mut(&place.host).filter(|it| it.connection == place.connection);
        let own =
            own.ok_or_else(|| Fault::new(FaultKind::Conflict, "the host has lost its run"))?;
        own.last_call = Instant::now();
        Ok(own.tunnel.clone())
    }

    async fn pull(self: Arc<Self>, place: RelayPlace) -> Result<Chunk, Fault> {
        Ok(timeout(HOLD, self.tunnel(place)?.read(place)).await.unwrap_or_default())
    }

    async fn push(self: Arc<Self>, chunk: Chunk) -> Result<Empty, Fault> {
        let tunnel = self.tunnel(chunk.place.unwrap_or_default())?;
        // A call that breaks off must not leave a chunk half written.
        let written = tokio::spawn(async move { tunnel.write(chunk).await });
        written.await.map(|()| Empty {}).map_err(Fault::unavailable)
    }
}

/// The host's side.
#[derive(Serialize, Deserialize)]
pub struct Dialler {
    pub server: Contact,
    pub token_file: OsString,
    pub host: u32,
}

impl Dialler {
    pub(crate) fn link(&self) -> io::Result<Link> {
        let (server, token) = (self.server.clone(), std::fs::read_to_string(&self.token_file)?);
        link_with_token(Arc::new(move || location(server.clone())), token.trim())
    }

    /// Waits for a run. The future carries its frames, until the channel has been dropped.
    pub(crate) async fn join<'a>(
        &self,
        link: &'a Link,
    ) -> anyhow::Result<(Channel, impl Future<Output = ()> + 'a)> {
        let mut place = RelayPlace::default();
        while place.connection == 0 {
            place = link.call(&JOIN, RelayPlace { host: self.host, ..place }).await?;
        }
        let (channel, other_end) = Channel::pair()?;
        let tunnel = Tunnel::new(Channel::new(other_end)?);
        let carry = async move {
            let pulling = async {
                let mut next = place;
                while let Ok(chunk) = link.call(&PULL, next).await {
                    next.chunk += u64::from(chunk.place.is_some());
                    let is_last = chunk.is_last;
                    tunnel.write(chunk).await;
                    if is_last {
                        break;
                    }
                }
                tunnel.close();
                std::future::pending().await
            };
            let pushing = async {
                for chunk in 0.. {
                    let chunk = tunnel.read(RelayPlace { chunk, ..place }).await;
                    if chunk.is_last | link.call(&PUSH, chunk).await.is_err() {
                        return tunnel.close();
                    }
                }
            };
            tokio::select! {
                () = pulling => {}
                () = pushing => {}
            }
        };
        Ok((channel, carry))
    }
}

//! Lets only the supervised SuperNode use the relay: on a shared host, loopback is everyone's.
//!
//! The first caller must hold its socket in a process below the supervisor. From then on, callers
//! must prove the throwaway key that the first one signed with.

use std::{net::SocketAddr, sync::OnceLock};

use http::HeaderMap;
use umbel_host::Socket;
use umbel_net::Connection;
use umbel_wire::{
    Fault, FaultKind,
    flower::{
        object::Digest,
        signature::{SignatureError, Signed},
    },
};

pub(crate) struct Admission {
    relay_port: u16,
    child_key: OnceLock<Digest>,
}

#[derive(Clone)]
struct Admitted;

impl Admission {
    pub fn new(relay_port: u16) -> Self {
        Self { relay_port, child_key: OnceLock::new() }
    }

    pub fn admit(&self, connection: &Connection, headers: &HeaderMap) -> Result<(), Fault> {
        if connection.memo.lock().get::<Admitted>().is_some() {
            return Ok(());
        }
        let key = proven_key(headers).map_err(|e| Fault::new(FaultKind::Unauthenticated, e))?;
        if self.child_key.get().is_none() && is_descendant(connection.peer, self.relay_port) {
            self.child_key.get_or_init(|| key);
        }
        if self.child_key.get() != Some(&key) {
            let text = "this port serves only the SuperNode that `umbel node` started";
            return Err(Fault::new(FaultKind::Unauthenticated, text));
        }
        connection.memo.lock().insert(Admitted);
        Ok(())
    }
}

/// The timestamp's age is not checked: only root can overhear loopback to replay it.
fn proven_key(headers: &HeaderMap) -> Result<Digest, SignatureError> {
    Ok(Signed::from_headers(headers)?.proven_key()?.fingerprint())
}

fn is_descendant(peer: SocketAddr, relay_port: u16) -> bool {
    Socket::of_peer(peer, relay_port)
        .is_some_and(|socket| socket.is_held_by(&umbel_host::process::descendants()))
}

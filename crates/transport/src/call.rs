//! What is known about a call before its body is read.

use std::{net::SocketAddr, sync::Arc};

use http::{Extensions, HeaderMap, header::CONTENT_TYPE, uri::Authority};
use parking_lot::Mutex;

use crate::pace::Pace;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    Http,
}

impl Protocol {
    pub fn of(headers: &HeaderMap) -> Self {
        match headers.get(CONTENT_TYPE) {
            Some(value) if value.as_bytes().starts_with(b"application/grpc") => Self::Grpc,
            _ => Self::Http,
        }
    }
}

/// One TCP connection. The listener puts it into the extensions of each of its requests.
pub struct Connection {
    pub peer: SocketAddr,
    /// What an API remembers about the connection. Dropped when the connection closes.
    pub memo: Mutex<Extensions>,
    pub(crate) pace: Pace,
}

impl Connection {
    pub fn new(peer: SocketAddr) -> Arc<Self> {
        Arc::new(Self { peer, memo: Mutex::default(), pace: Pace::default() })
    }
}

pub struct Call {
    pub protocol: Protocol,
    pub headers: HeaderMap,
    /// The host and port that the caller dialled.
    pub authority: Option<Authority>,
    pub connection: Arc<Connection>,
}

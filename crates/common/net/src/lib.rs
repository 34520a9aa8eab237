//! gRPC and Flower's protobuf-over-HTTP, on one port and through one set of handlers.
//!
//! Flower's calls are framed here, because tonic reads a whole message into memory before a handler
//! sees it, and large objects must stream through. Umbel's own services use tonic's generated
//! servers, and pages use axum. Every call is admitted on its headers, before its body is read.

mod call;
mod client;
mod dial;
mod expiry;
mod forward_proxy;
mod incoming;
mod layers;
mod listener;
mod metrics;
mod outgoing;
mod pace;
mod proxy;
mod rate;
mod refusals;
mod router;
mod tls;

pub use call::{Call, Connection, Protocol, add_delay, delay};
pub use client::{Client, Connector, Ping, Windows};
pub use dial::{DialError, Dialler, Stream, Way};
pub use expiry::{CertificateRole, Expiry, ExpiryWarnings, is_issued_by};
pub use forward_proxy::{ForwardProxy, ProxyFault};
pub use incoming::Incoming;
pub use layers::{Api, Public, Revocation, until_revoked};
pub use listener::{Handler, ListenerConfig, bind, serve};
pub use outgoing::{Body, PageError, Reply, chunks, full, refusal};
pub use pace::Pause;
pub use proxy::forward;
pub use rate::HostRate;
pub use router::{Router, Routes, Rpc, admitted};
pub use tls::{ClientTls, ServerTls, TlsError, read_certificates};

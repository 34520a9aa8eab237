//! gRPC and Flower's protobuf-over-HTTP, on one port and through one set of handlers.
//!
//! The framing is done here rather than by tonic's server, which reads a whole message into memory
//! before a handler sees it. Here a caller is admitted on its headers alone, and large objects
//! stream through in both directions.

mod call;
mod incoming;
mod listener;
mod metrics;
mod outgoing;
mod pace;
mod router;
mod tls;

pub use call::{Call, Connection, Protocol, add_delay, delay};
pub use incoming::Incoming;
pub use listener::{Door, Handler, bind, serve};
pub use outgoing::{Body, Reply, chunks, full, refusal, until};
pub use pace::Pause;
pub use router::{Api, Expulsion, Router, Routes, Rpc};
pub use tls::{ClientTls, ServerTls, TlsError, secure};

//! What travels between Umbel and its clients: messages, objects, app bundles, signatures and
//! status codes. Nothing here does I/O or holds state.

pub mod fab;
pub mod fault;
pub mod nesting;
pub mod object;
pub mod release;
pub mod repack;
pub mod signature;
pub mod state_files;
pub mod time;

pub use fault::{Audience, Fault, FaultKind};

/// Flower's messages, from `proto/flower/`.
pub mod flower {
    tonic::include_proto!("flwr.proto");
}

/// Umbel's own API, from `proto/umbel/`.
pub mod umbel {
    tonic::include_proto!("umbel.v1");
}

pub const FLOWER_DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("flower");

/// The id that Flower reserves for the server and its ServerApps.
pub const SERVER_NODE_ID: u64 = 1;

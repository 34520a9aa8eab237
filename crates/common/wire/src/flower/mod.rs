//! Flower's protocol: the messages of `proto/flower/`, and the formats that travel inside them.

pub mod fab;
pub mod object;
pub mod releases;
pub mod repack;
pub mod signature;
pub mod time;

tonic::include_proto!("flwr.proto");

pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("flower");

/// The id that Flower reserves for the server and its ServerApps.
pub const SERVER_NODE_ID: u64 = 1;

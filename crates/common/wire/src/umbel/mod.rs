//! Umbel's own API: the messages of `proto/umbel/`.

tonic::include_proto!("umbel.v1");

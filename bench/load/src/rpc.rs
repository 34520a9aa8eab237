//! Names of calls, and the fields that stock needs but Umbel's protos leave out.

use std::fmt;

use bytes::Bytes;

use crate::target::Dialect;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Fleet,
    Control,
    Runtime,
}

#[derive(Clone, Copy)]
pub struct Rpc(pub Api, pub &'static str);

impl Rpc {
    pub fn path(self, dialect: Dialect) -> String {
        let Self(api, name) = self;
        match (dialect, api) {
            (Dialect::Grpc, Api::Runtime) => format!("/flwr.proto.ServerAppIo/{name}"),
            (Dialect::Grpc, _) => format!("/flwr.proto.{api:?}/{name}"),
            (Dialect::Http, _) => {
                let mut path = format!("/v1/{api:?}/");
                for (index, letter) in name.char_indices() {
                    if index > 0 && letter.is_ascii_uppercase() {
                        path.push('-');
                    }
                    path.push(letter);
                }
                path.to_ascii_lowercase()
            }
        }
    }
}

impl fmt::Display for Rpc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}/{}", self.0, self.1)
    }
}

#[derive(prost::Message)]
pub struct NodePushed {
    #[prost(string, repeated, tag = "3")]
    pub objects_to_push: Vec<String>,
    #[prost(string, tag = "4")]
    pub session_id: String,
}

#[derive(prost::Message)]
pub struct AppPushed {
    #[prost(string, repeated, tag = "1")]
    pub message_ids: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub objects_to_push: Vec<String>,
    #[prost(string, tag = "3")]
    pub session_id: String,
}

/// What follows the content in a `PushObjectRequest`.
#[derive(prost::Message)]
pub struct PushObjectEnd {
    #[prost(string, tag = "5")]
    pub session_id: String,
}

/// `PushAppOutputsRequest` of 1.22.
#[derive(prost::Message)]
pub struct AppOutputs {
    #[prost(string, tag = "1")]
    pub token: String,
    #[prost(uint64, tag = "2")]
    pub run_id: u64,
    #[prost(bytes = "bytes", optional, tag = "3")]
    pub context: Option<Bytes>,
}

/// `SendAppHeartbeatRequest` of 1.22.
#[derive(prost::Message)]
pub struct AppHeartbeat {
    #[prost(uint64, tag = "1")]
    pub run_id: u64,
    #[prost(double, tag = "2")]
    pub interval: f64,
}

//! One call on a connection of its own, over HTTP/1.1 or gRPC, keeping whatever comes back.

use std::{error::Error, fmt, io, time::Duration};

use http::{
    HeaderMap, Request, Response, StatusCode,
    header::{CONTENT_TYPE, LOCATION, SERVER, TE, VIA},
};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use prost::Message;
use tonic::Code;
use umbel_net::{Body, Connector, Protocol, full};

use crate::doctor::{
    Subject,
    dial::{Peer, within},
    finding::quote,
};

const MAX_ANSWER_BYTES: usize = 64 << 10;
const PROTOBUF: &str = "application/protobuf";

/// One call's paths in both protocols.
#[derive(Clone, Copy)]
pub(crate) struct CallPaths {
    pub grpc: &'static str,
    pub http: &'static str,
}

/// A way to the server.
#[derive(Clone, Copy)]
pub(crate) struct Transport<'a> {
    pub target: &'a Subject,
    pub peer: Peer,
    pub protocol: Protocol,
}

/// A call that did not bring the expected message.
pub(crate) enum FailedCall {
    Broken(io::Error),
    Answered(Box<RawAnswer>),
}

pub(crate) struct RawAnswer {
    status: StatusCode,
    /// With the trailers.
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Transport<'_> {
    pub fn name(&self) -> &'static str {
        match self.protocol {
            Protocol::Grpc => "gRPC",
            Protocol::Http => "HTTP",
        }
    }

    pub fn path(&self, route: CallPaths) -> &'static str {
        match self.protocol {
            Protocol::Grpc => route.grpc,
            Protocol::Http => route.http,
        }
    }

    pub async fn call<M: Message + Default>(
        &self,
        route: CallPaths,
        headers: HeaderMap,
        message: &impl Message,
        limit: Duration,
    ) -> Result<M, FailedCall> {
        let exchange = async {
            let mut request = self.request(route, message).map_err(io::Error::other)?;
            request.headers_mut().extend(headers);
            let (address, tls) = (self.target.address.clone(), self.target.tls.clone());
            let connector = Connector {
                address,
                tls,
                http1: self.protocol == Protocol::Http,
                ..Connector::default()
            };
            let _closes = connector.stop.clone().drop_guard();
            let client = connector.handshake(self.peer.open(self.target).await?).await?;
            let response = client.send(request).await;
            RawAnswer::read(response.map_err(io::Error::other)?).await.map_err(io::Error::other)
        };
        let answer = within(limit, exchange).await.map_err(FailedCall::Broken)?;
        answer.message(self.protocol).ok_or_else(|| FailedCall::Answered(Box::new(answer)))
    }

    fn request(&self, route: CallPaths, message: &impl Message) -> http::Result<Request<Body>> {
        let (request, encoded) = (Request::post(self.path(route)), message.encode_to_vec());
        match self.protocol {
            Protocol::Http => request.header(CONTENT_TYPE, PROTOBUF).body(full(encoded)),
            Protocol::Grpc => {
                let framed = [&[0][..], &(encoded.len() as u32).to_be_bytes(), &encoded].concat();
                request
                    .header(CONTENT_TYPE, "application/grpc")
                    .header(TE, "trailers")
                    .body(full(framed))
            }
        }
    }
}

impl RawAnswer {
    async fn read(response: Response<Incoming>) -> hyper::Result<Self> {
        let (head, mut body) = response.into_parts();
        let mut answer = Self { status: head.status, headers: head.headers, body: Vec::new() };
        while answer.body.len() < MAX_ANSWER_BYTES {
            match body.frame().await {
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(data) => answer.body.extend_from_slice(&data),
                    Err(frame) => answer.headers.extend(frame.into_trailers().unwrap_or_default()),
                },
                // A refusal is worth quoting even if the connection broke after it.
                Some(Err(error)) if answer.status.is_success() => return Err(error),
                Some(Err(_)) | None => break,
            }
        }
        Ok(answer)
    }

    fn grpc_status(&self) -> Option<tonic::Status> {
        // Only these two: tonic trusts the status details, which a stranger may have mangled.
        let headers = ["grpc-status", "grpc-message"].into_iter().filter_map(|name| {
            Some((http::HeaderName::from_static(name), self.headers.get(name)?.clone()))
        });
        tonic::Status::from_header_map(&headers.collect())
    }

    fn message<M: Message + Default>(&self, protocol: Protocol) -> Option<M> {
        let encoded = match protocol {
            _ if self.status != StatusCode::OK => return None,
            Protocol::Http if self.headers.get(CONTENT_TYPE)? == PROTOBUF => &self.body[..],
            Protocol::Grpc if self.grpc_status()?.code() == Code::Ok => self.body.get(5..)?,
            _ => return None,
        };
        M::decode(encoded).ok()
    }

    fn detail(&self) -> Option<String> {
        let json: serde_json::Value = serde_json::from_slice(&self.body).ok()?;
        Some(json["detail"].as_str()?.to_owned())
    }
}

impl FailedCall {
    /// The text of a refusal with this status, if it has the form that Umbel gives them.
    pub fn refusal(&self, grpc: Code, http: StatusCode) -> Option<String> {
        let Self::Answered(answer) = self else { return None };
        match answer.grpc_status() {
            Some(status) => (status.code() == grpc).then(|| status.message().to_owned()),
            None => answer.detail().filter(|_| answer.status == http),
        }
    }
}

/// Worded to follow "the call".
impl fmt::Display for FailedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let answer = match self {
            Self::Answered(answer) => answer,
            Self::Broken(error) => {
                let mut cause: &dyn Error = error;
                while let Some(source) = cause.source() {
                    cause = source;
                }
                return write!(f, "failed ({cause})");
            }
        };
        let body = String::from_utf8_lossy(&answer.body);
        match answer.grpc_status() {
            Some(status) => {
                write!(f, "got gRPC status {:?} {}", status.code(), quote(status.message()))?;
            }
            None if answer.status.is_success()
                && Protocol::of(&answer.headers) == Protocol::Grpc =>
            {
                write!(f, "got an answer without gRPC's trailers")?;
            }
            None => write!(f, "got HTTP {} {}", answer.status, quote(&body))?,
        }
        for name in [SERVER, VIA, LOCATION] {
            if let Some(value) = answer.headers.get(&name) {
                write!(f, ", {name}: {}", quote(&String::from_utf8_lossy(value.as_bytes())))?;
            }
        }
        Ok(())
    }
}

//! Frames answers and refusals.

use std::future::ready;

use axum::response::IntoResponse;
use bytes::{BufMut, Bytes};
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{
    HeaderMap, HeaderValue, Response,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody, combinators::UnsyncBoxBody};
use prost::Message;
use tower::BoxError;
use umbel_wire::{Audience, Fault};

use crate::Protocol;

pub type Body = UnsyncBoxBody<Bytes, BoxError>;

const GRPC: &str = "application/grpc";
const PROTOBUF: &str = "application/protobuf";
const PROTOBUF_STREAM: &str = "application/flower-protobuf-stream";

/// A handler's answer.
pub struct Reply(Shape);

enum Shape {
    /// Encoded behind five spare bytes, so that gRPC's prefix needs no copy.
    Whole(Bytes),
    Pieces {
        len: u32,
        pieces: BoxStream<'static, Result<Bytes, Fault>>,
    },
    Stream(BoxStream<'static, Result<StreamPart, Fault>>),
}

enum StreamPart {
    /// A message with its prefix, or the start of one.
    Prefixed(Bytes),
    /// More of the message that was started.
    Continued(Bytes),
}

impl StreamPart {
    fn bytes(self, protocol: Protocol) -> Bytes {
        match (self, protocol) {
            // Flower's HTTP streams have gRPC's length prefix without its flag byte.
            (Self::Prefixed(bytes), Protocol::Http) => bytes.slice(1..),
            (Self::Prefixed(bytes), Protocol::Grpc) | (Self::Continued(bytes), _) => bytes,
        }
    }
}

fn prefixed(message: &impl Message) -> Bytes {
    let len = message.encoded_len();
    let mut buffer = Vec::with_capacity(5 + len);
    buffer.put_slice(&prefix(len as u32));
    message.encode(&mut buffer).expect("a Vec grows as needed");
    buffer.into()
}

pub(crate) fn prefix(len: u32) -> [u8; 5] {
    let [a, b, c, d] = len.to_be_bytes();
    [0, a, b, c, d]
}

impl Reply {
    pub fn message(message: &impl Message) -> Self {
        Self(Shape::Whole(prefixed(message)))
    }

    /// One message of `len` bytes, already encoded, that is sent as its pieces come.
    pub fn pieces(
        len: u32,
        pieces: impl Stream<Item = Result<Bytes, Fault>> + Send + 'static,
    ) -> Self {
        Self(Shape::Pieces { len, pieces: pieces.boxed() })
    }

    pub fn stream<M: Message>(
        messages: impl Stream<Item = Result<M, Fault>> + Send + 'static,
    ) -> Self {
        let parts = messages.map_ok(|message| StreamPart::Prefixed(prefixed(&message)));
        Self(Shape::Stream(parts.boxed()))
    }

    /// A stream whose first message is given as for [`Self::pieces`].
    pub fn pieces_then_stream<M: Message>(
        len: u32,
        pieces: impl Stream<Item = Result<Bytes, Fault>> + Send + 'static,
        messages: impl Stream<Item = Result<M, Fault>> + Send + 'static,
    ) -> Self {
        let parts = stream::iter([Ok(StreamPart::Prefixed(Bytes::copy_from_slice(&prefix(len))))])
            .chain(pieces.map_ok(StreamPart::Continued))
            .chain(messages.map_ok(|message| StreamPart::Prefixed(prefixed(&message))));
        Self(Shape::Stream(parts.boxed()))
    }

    pub fn into_response(self, protocol: Protocol, audience: Audience) -> Response<Body> {
        match (protocol, self.0) {
            (Protocol::Grpc, Shape::Whole(framed)) => grpc(stream::iter([Ok(framed)]), audience),
            (Protocol::Grpc, Shape::Stream(parts)) => {
                grpc(parts.map_ok(move |part| part.bytes(protocol)), audience)
            }
            (Protocol::Grpc, Shape::Pieces { len, pieces }) => {
                let prefix = Bytes::copy_from_slice(&prefix(len));
                grpc(stream::iter([Ok(prefix)]).chain(pieces), audience)
            }
            (Protocol::Http, Shape::Whole(framed)) => typed(PROTOBUF, full(framed.slice(5..))),
            (Protocol::Http, Shape::Pieces { len, pieces }) => {
                let mut response = typed(PROTOBUF, chunks(pieces));
                response.headers_mut().insert(CONTENT_LENGTH, len.into());
                response
            }
            (Protocol::Http, Shape::Stream(parts)) => {
                typed(PROTOBUF_STREAM, chunks(parts.map_ok(move |part| part.bytes(protocol))))
            }
        }
    }
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// HTTP has no way to report a fault in mid-body, so one breaks the connection.
pub fn chunks(pieces: impl Stream<Item = Result<Bytes, Fault>> + Send + 'static) -> Body {
    StreamBody::new(pieces.map_ok(Frame::data).err_into()).boxed_unsync()
}

fn typed(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn grpc(
    data: impl Stream<Item = Result<Bytes, Fault>> + Send + 'static,
    audience: Audience,
) -> Response<Body> {
    let ok = || tonic::Status::ok("");
    let frames = data
        .map_err(move |fault| fault.grpc_status(audience))
        .chain(stream::once(async move { Err(ok()) }))
        .scan(false, |ended, item| {
            let frame = (!*ended).then(|| item.map_or_else(trailers, Frame::data));
            *ended |= frame.as_ref().is_some_and(Frame::is_trailers);
            ready(frame.map(Ok))
        });
    typed(GRPC, StreamBody::new(frames).boxed_unsync())
}

fn trailers(status: tonic::Status) -> Frame<Bytes> {
    let mut headers = HeaderMap::new();
    status.add_header(&mut headers).expect("the message is percent-encoded");
    Frame::trailers(headers)
}

/// Makes a gRPC body that breaks off end with a status, since a gRPC client takes a reset stream
/// for INTERNAL, and a SuperNode exits on that. An HTTP client sees its connection break, and retries.
pub(crate) fn ending_in_status(
    body: Body,
    protocol: Protocol,
    audience: Audience,
    explain: impl Fn(BoxError) -> Fault + Send + 'static,
) -> Body {
    // A refusal has its status in the headers, and no frame may follow those.
    if protocol == Protocol::Http || http_body::Body::is_end_stream(&body) {
        return body;
    }
    let frames = BodyStream::new(body).scan(false, move |ended, frame| {
        let had_ended = std::mem::replace(ended, frame.is_err());
        let frame = frame.unwrap_or_else(|error| trailers(explain(error).grpc_status(audience)));
        ready((!had_ended).then_some(Ok(frame)))
    });
    StreamBody::new(frames).boxed_unsync()
}

/// A refusal, as a page's handler returns it.
pub struct PageError(Fault);

impl From<Fault> for PageError {
    fn from(fault: Fault) -> Self {
        Self(fault)
    }
}

impl IntoResponse for PageError {
    fn into_response(self) -> axum::response::Response {
        refusal(&self.0, Protocol::Http, Audience::Operator).into_response()
    }
}

pub fn refusal(fault: &Fault, protocol: Protocol, audience: Audience) -> Response<Body> {
    match protocol {
        Protocol::Grpc => fault.grpc_status(audience).into_http(),
        Protocol::Http => {
            let status = fault.status(audience);
            let mut json = serde_json::json!({ "detail": fault.message });
            if let Some(code) = status.flower {
                json["code"] = code.into();
            }
            let mut response = typed("application/json", full(json.to_string()));
            *response.status_mut() = status.http;
            response
        }
    }
}

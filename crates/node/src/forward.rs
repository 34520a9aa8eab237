//! Passes one call to the server and its answer back. Objects stream through in both directions.

use std::{
    future::ready,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderMap, Request, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use parking_lot::Mutex;
use tonic::{Code, Status};
use tower::BoxError;
use umbel_net::{Body, Protocol};
use umbel_wire::flower::signature::{GRPC_HEADERS, HTTP_HEADERS};

use crate::upstream::Upstream;

/// A request body that the relay can take back.
#[derive(Clone)]
pub(crate) struct Lent(Arc<Mutex<Option<Body>>>);

impl Lent {
    pub fn new(body: Body) -> Self {
        Self(Arc::new(Mutex::new(Some(body))))
    }

    /// Reads what the server did not. An answer to a half-read request ends in a reset, which a
    /// SuperNode may take for a fatal error.
    pub async fn drain(&self) {
        let Some(mut body) = self.0.lock().take() else { return };
        while let Some(Ok(_)) = body.frame().await {}
    }
}

impl http_body::Body for Lent {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut *self.0.lock() {
            Some(body) => Pin::new(body).poll_frame(context),
            None => Poll::Ready(Some(Err("the request was withdrawn".into()))),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accepted,
    /// For the SuperNode to deal with.
    Refused,
    /// The server does not know the key, or does not accept the signature.
    Unauthenticated,
    /// Trouble on the way, in a form that a SuperNode would not retry.
    Broken,
}

pub(crate) enum Answer {
    Streaming(Response<Body>),
    Whole { response: Response<Bytes>, trailers: Option<HeaderMap> },
}

/// Sends the call under the node's signature. Only an accepted download is left to stream.
pub(crate) async fn forward(
    upstream: &Upstream,
    mut request: Request<Lent>,
    is_download: bool,
) -> anyhow::Result<Answer> {
    let protocol = Protocol::of(request.headers());
    let headers = request.headers_mut();
    // The SuperNode keeps its own deadline, and reads an expired one of ours as a fatal status.
    let dropped = ["host", "connection", "keep-alive", "transfer-encoding", "grpc-timeout"];
    for name in dropped.into_iter().chain(GRPC_HEADERS).chain(HTTP_HEADERS) {
        headers.remove(name);
    }
    headers.extend(upstream.signature(protocol));
    *request.version_mut() = http::Version::HTTP_2;
    request.extensions_mut().clear();

    let (mut head, body) = upstream.send(request.map(tonic::body::Body::new)).await?.into_parts();
    head.version = http::Version::default();
    if is_download && head.status.is_success() && !head.headers.contains_key(Status::GRPC_STATUS) {
        return Ok(Answer::Streaming(Response::from_parts(head, retryable(protocol, body))));
    }
    let collected = body.collect().await?;
    let trailers = collected.trailers().cloned();
    Ok(Answer::Whole { response: Response::from_parts(head, collected.to_bytes()), trailers })
}

/// A break in mid-body must end a gRPC call with UNAVAILABLE. Over HTTP it breaks the connection,
/// which is retried too.
fn retryable(protocol: Protocol, body: tonic::body::Body) -> Body {
    let frames = BodyStream::new(body).scan(false, move |ended, frame| {
        let broke = frame.is_err();
        let frame = frame.or_else(|error| match protocol {
            Protocol::Http => Err(error.into()),
            Protocol::Grpc => {
                let mut trailers = HeaderMap::new();
                Status::unavailable("the server's answer broke off").add_header(&mut trailers)?;
                Ok(Frame::trailers(trailers))
            }
        });
        ready((!std::mem::replace(ended, broke)).then_some(frame))
    });
    StreamBody::new(frames).boxed_unsync()
}

impl Answer {
    pub fn verdict(&self, protocol: Protocol) -> Verdict {
        let Self::Whole { response, trailers } = self else { return Verdict::Accepted };
        let grpc = Status::from_header_map(trailers.as_ref().unwrap_or(response.headers()));
        match (protocol, grpc.map(|status| status.code()), response.status()) {
            (Protocol::Grpc, Some(Code::Ok), _) | (Protocol::Http, _, StatusCode::OK) => {
                Verdict::Accepted
            }
            (Protocol::Grpc, Some(Code::Unauthenticated), _)
            | (Protocol::Http, _, StatusCode::UNAUTHORIZED) => Verdict::Unauthenticated,
            // Umbel gives none of these: they come from a proxy on the way.
            (Protocol::Grpc, None | Some(Code::Internal | Code::Unknown | Code::Cancelled), _)
            | (Protocol::Http, _, StatusCode::INTERNAL_SERVER_ERROR | StatusCode::BAD_GATEWAY) => {
                Verdict::Broken
            }
            _ => Verdict::Refused,
        }
    }

    /// The encoded message of a whole answer.
    pub fn message(&self, protocol: Protocol) -> Option<Bytes> {
        let Self::Whole { response, .. } = self else { return None };
        let prefix = if protocol == Protocol::Grpc { 5 } else { 0 };
        (response.body().len() >= prefix).then(|| response.body().slice(prefix..))
    }

    pub fn into_response(self) -> Response<Body> {
        let (mut response, trailers) = match self {
            Self::Streaming(response) => return response,
            Self::Whole { response, trailers } => (response, trailers),
        };
        // gRPC reads a status in the headers only if no other frame follows.
        if response.body().is_empty() && trailers.is_none() {
            return response.map(|_| Body::default());
        }
        if trailers.is_some() {
            response.headers_mut().remove(header::CONTENT_LENGTH);
        }
        response.map(|data| {
            let frames = [Frame::data(data)].into_iter().chain(trailers.map(Frame::trailers));
            StreamBody::new(futures_util::stream::iter(frames.map(Ok))).boxed_unsync()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(protocol: Protocol, http: u16, grpc: Option<Code>) -> Verdict {
        let mut response = Response::builder().status(http).body(Bytes::new()).unwrap();
        if let Some(code) = grpc {
            Status::new(code, "").add_header(response.headers_mut()).unwrap();
        }
        Answer::Whole { response, trailers: None }.verdict(protocol)
    }

    #[test]
    fn a_proxys_error_is_told_from_the_servers_refusal() {
        use Protocol::*;
        use Verdict::*;
        assert_eq!(verdict(Grpc, 200, Some(Code::PermissionDenied)), Refused);
        assert_eq!(verdict(Http, 403, None), Refused);
        assert_eq!(verdict(Grpc, 200, Some(Code::Unauthenticated)), Unauthenticated);
        assert_eq!(verdict(Http, 401, None), Unauthenticated);
        assert_eq!(verdict(Grpc, 502, None), Broken);
        assert_eq!(verdict(Http, 502, None), Broken);
    }
}

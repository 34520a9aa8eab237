//! Passes one call to the server and its answer back. Objects stream through in both directions.

use bytes::Bytes;
use http::{
    HeaderMap, Request, Response, StatusCode,
    header::{self, HOST},
};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tonic::{Code, Status};
use umbel_net::{Body, Protocol};
use umbel_wire::{
    Fault,
    flower::signature::{GRPC_HEADERS, HTTP_HEADERS},
};

use super::{activity::FleetCall, body::SharedBody};
use crate::upstream::Upstream;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum CallOutcome {
    Accepted,
    /// For the SuperNode to deal with.
    Refused,
    /// The server does not know the key, or does not accept the signature.
    Unauthenticated,
    /// Trouble on the way, in a form that a SuperNode would not retry.
    Broken,
}

pub(crate) enum ServerAnswer {
    Streaming(Response<Body>),
    Whole { response: Response<Bytes>, trailers: Option<HeaderMap> },
}

/// Sends the call under the node's signature. Only an accepted download is left to stream.
pub(crate) async fn forward(
    upstream: &Upstream,
    mut request: Request<SharedBody>,
    call: FleetCall,
) -> anyhow::Result<ServerAnswer> {
    let protocol = Protocol::of(request.headers());
    let headers = request.headers_mut();
    for name in [HOST.as_str()].into_iter().chain(GRPC_HEADERS).chain(HTTP_HEADERS) {
        headers.remove(name);
    }
    headers.extend(upstream.signature(protocol));
    // The SuperNode has named the relay as its host, and a proxy on the way must see the server's.
    *request.uri_mut() = request.uri().path().parse()?;

    let lost = Fault::unavailable("the server's answer broke off");
    let response =
        umbel_net::forward(upstream.link.client().await?, request.map(BodyExt::boxed_unsync), lost)
            .await?;
    let (head, body) = response.into_parts();
    let is_accepted = head.status.is_success() && !head.headers.contains_key(Status::GRPC_STATUS);
    if call == FleetCall::Download && is_accepted {
        return Ok(ServerAnswer::Streaming(Response::from_parts(head, body)));
    }
    let collected = body.collect().await.map_err(anyhow::Error::from_boxed)?;
    let trailers = collected.trailers().cloned();
    Ok(ServerAnswer::Whole { response: Response::from_parts(head, collected.to_bytes()), trailers })
}

impl ServerAnswer {
    pub fn outcome(&self, protocol: Protocol) -> CallOutcome {
        let Self::Whole { response, trailers } = self else { return CallOutcome::Accepted };
        let grpc = Status::from_header_map(trailers.as_ref().unwrap_or(response.headers()));
        match (protocol, grpc.map(|status| status.code()), response.status()) {
            (Protocol::Grpc, Some(Code::Ok), _) | (Protocol::Http, _, StatusCode::OK) => {
                CallOutcome::Accepted
            }
            (Protocol::Grpc, Some(Code::Unauthenticated), _)
            | (Protocol::Http, _, StatusCode::UNAUTHORIZED) => CallOutcome::Unauthenticated,
            // Umbel gives none of these: they come from a proxy on the way.
            (Protocol::Grpc, None | Some(Code::Internal | Code::Unknown | Code::Cancelled), _)
            | (Protocol::Http, _, StatusCode::INTERNAL_SERVER_ERROR | StatusCode::BAD_GATEWAY) => {
                CallOutcome::Broken
            }
            _ => CallOutcome::Refused,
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

    fn outcome(protocol: Protocol, http: u16, grpc: Option<Code>) -> CallOutcome {
        let mut response = Response::builder().status(http).body(Bytes::new()).unwrap();
        if let Some(code) = grpc {
            Status::new(code, "").add_header(response.headers_mut()).unwrap();
        }
        ServerAnswer::Whole { response, trailers: None }.outcome(protocol)
    }

    #[test]
    fn a_proxys_error_is_told_from_the_servers_refusal() {
        use CallOutcome::*;
        use Protocol::*;
        assert_eq!(outcome(Grpc, 200, Some(Code::PermissionDenied)), Refused);
        assert_eq!(outcome(Http, 403, None), Refused);
        assert_eq!(outcome(Grpc, 200, Some(Code::Unauthenticated)), Unauthenticated);
        assert_eq!(outcome(Http, 401, None), Unauthenticated);
        assert_eq!(outcome(Grpc, 502, None), Broken);
        assert_eq!(outcome(Http, 502, None), Broken);
    }
}

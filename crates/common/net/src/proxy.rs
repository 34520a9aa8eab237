//! Passes a call on to a server, as `umbel node` and replicas do. Bodies stream through both ways.

use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use umbel_wire::{Audience, Fault};

use crate::{Body, Client, Protocol, call::dialled, outgoing::ending_in_status};

/// These belong to one hop. The caller keeps its own deadline, and would read an expired one of
/// ours as a fatal status.
const NOT_PASSED_ON: [&str; 5] =
    ["host", "connection", "keep-alive", "transfer-encoding", "grpc-timeout"];

/// The server sees the host that the request names, if it names one. `lost` is the fault for a
/// connection that breaks, after which the call may or may not have had its effect.
pub async fn forward(
    client: Client,
    mut request: Request<Body>,
    lost: Fault,
) -> Result<Response<Body>, Fault> {
    let (protocol, version) = (Protocol::of(request.headers()), request.version());
    if let Some(host) = dialled(request.uri(), request.headers()) {
        let uri = Uri::builder().scheme("http").authority(host);
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = uri.path_and_query(path).build().map_err(Fault::malformed)?;
    }
    for name in NOT_PASSED_ON {
        request.headers_mut().remove(name);
    }
    // They hold the caller's connection, which must be free to close.
    request.extensions_mut().clear();

    let mut response = client.send(request).await.map_err(|error| {
        tracing::debug!("{lost}: {error}");
        lost.clone()
    })?;
    *response.version_mut() = version;
    Ok(response.map(|body| {
        let body = body.map_err(Into::into).boxed_unsync();
        ending_in_status(body, protocol, Audience::Node, move |_| lost.clone())
    }))
}

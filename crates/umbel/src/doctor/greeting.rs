//! The first call, made in both protocols: is it Umbel that answers?

use chrono::{DateTime, Utc};
use http::{HeaderMap, StatusCode};
use tonic::Code;
use umbel_net::Protocol;
use umbel_wire::umbel::{DescribeRequest, Description};

use crate::doctor::{
    Finding, Step, Verdict, dial,
    exchange::{CallPaths, FailedCall, Transport},
    finding::quote,
};

const DESCRIBE: CallPaths =
    CallPaths { grpc: "/umbel.v1.Probe/Describe", http: "/v1/probe/describe" };
const MESH_DENIAL: &str = "RBAC: access denied";
const MESH_ADVICE: &str = "A service mesh (Istio, as in Kubeflow) denies the call by policy. Add \
    an AuthorizationPolicy in the server's namespace that allows this client on this port, or \
    exempt the port with the pod annotation traffic.sidecar.istio.io/excludeInboundPorts.";

pub(crate) struct ServerInfo {
    pub server: Description,
    /// The server read its clock between these two times on ours.
    pub between: [DateTime<Utc>; 2],
}

pub(crate) async fn greet(line: Transport<'_>) -> Result<ServerInfo, FailedCall> {
    let asked = Utc::now();
    let limit = line.target.timeouts.answer;
    let server = line.call(DESCRIBE, HeaderMap::new(), &DescribeRequest {}, limit).await?;
    Ok(ServerInfo { server, between: [asked, Utc::now()] })
}

fn step(line: Transport) -> Step {
    match line.protocol {
        Protocol::Grpc => Step::Grpc,
        Protocol::Http => Step::Http,
    }
}

fn is_mesh_denial(miss: &FailedCall) -> bool {
    miss.to_string().contains(MESH_DENIAL)
}

pub(crate) fn intercepted(
    step: Step,
    line: Transport,
    route: CallPaths,
    miss: &FailedCall,
) -> Finding {
    let (address, path) = (&line.target.address, line.path(route));
    if let FailedCall::Broken(_) = miss {
        return step.problem(
            Verdict::NoAnswer,
            format!("{address} accepts connections, but the call {path} {miss}"),
            "A tunnel or load balancer has no server behind it, or the server is frozen. Run \
             `umbel doctor` on the server's host to tell which.",
        );
    }
    let advice = if is_mesh_denial(miss) {
        MESH_ADVICE
    } else {
        "A proxy, gateway or other server answers at this address. Check the port; have a proxy \
         pass on /v1/, /flwr.proto.* and /umbel.v1.* to Umbel, with no login page of its own."
    };
    let text = format!("something in between answered instead of Umbel: {path} {miss}");
    step.problem(Verdict::Intercepted, text, advice)
}

/// For one protocol, when at least one of the two works.
pub(crate) fn judge_one(line: Transport, greeting: &Result<ServerInfo, FailedCall>) -> Finding {
    let miss = match greeting {
        Ok(ServerInfo { server, .. }) => {
            let version = server.version.escape_debug();
            return step(line).ok(format!("Umbel {version} answers over {}", line.name()));
        }
        Err(miss) if is_mesh_denial(miss) => return intercepted(step(line), line, DESCRIBE, miss),
        Err(miss) => miss,
    };
    match line.protocol {
        Protocol::Grpc => Step::Grpc.problem(
            Verdict::GrpcBroken,
            format!("a proxy passes HTTP and breaks gRPC: the call {miss}"),
            "Older Flower releases and the umbel command need HTTP/2 with trailers all the way. \
             Forward the port as plain TCP, or in nginx turn on http2 and use grpc_pass.",
        ),
        Protocol::Http => Step::Http.problem(
            Verdict::HttpBroken,
            format!("a proxy passes gRPC and breaks HTTP/1.1: the call {miss}"),
            "Newer Flower releases call /v1/ over HTTP/1.1. Forward the port as plain TCP, or in \
             nginx add a proxy_pass for /v1/.",
        ),
    }
}

pub(crate) struct Unanswered<'a> {
    pub line: Transport<'a>,
    pub miss: FailedCall,
}

/// When neither protocol works.
pub(crate) async fn judge_both(http: Unanswered<'_>, grpc: Unanswered<'_>) -> Finding {
    let Transport { target, peer, .. } = http.line;
    if target.tls.is_none() {
        let (is_tls, words) =
            tokio::join!(dial::speaks_tls(target, peer), dial::first_words(target, peer));
        if is_tls {
            return Step::Tls.problem(
                Verdict::ServerNeedsTls,
                format!("{} speaks TLS, and was called in plaintext", target.address),
                "Replace --insecure with --root-certificates and a copy of the server's CA, \
                 tls/ca.pem in its state directory.",
            );
        }
        if let (Some(words), FailedCall::Broken(_), FailedCall::Broken(_)) =
            (words, &http.miss, &grpc.miss)
            && !words.starts_with("HTTP/")
        {
            return dial::another_protocol(target, &words);
        }
    }
    if let Some(cause) = http.miss.refusal(Code::Unavailable, StatusCode::SERVICE_UNAVAILABLE) {
        return unwell(&cause);
    }
    let grpc_says_more = is_mesh_denial(&grpc.miss) && !is_mesh_denial(&http.miss)
        || matches!((&http.miss, &grpc.miss), (FailedCall::Broken(_), FailedCall::Answered(_)));
    let Unanswered { line, miss } = if grpc_says_more { grpc } else { http };
    intercepted(Step::Server, line, DESCRIBE, &miss)
}

pub(crate) fn unwell(cause: &str) -> Finding {
    Step::Server.problem(
        Verdict::ServerUnwell,
        format!("the server cannot serve now: {}", quote(cause)),
        "Read the server's log, and run `umbel doctor --dir DIR` on its host.",
    )
}

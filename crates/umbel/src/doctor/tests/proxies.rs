use http::Request;
use umbel_net::Protocol;
use umbel_wire::flower::signature::Signer;

use crate::doctor::{Subject, Verdict::*, tests::mocks::*};

fn is_grpc<B>(request: &Request<B>) -> bool {
    Protocol::of(request.headers()) == Protocol::Grpc
}

fn calls<B>(request: &Request<B>, word: &str) -> bool {
    request.uri().path().to_lowercase().contains(word)
}

#[tokio::test]
async fn a_mesh_that_denies_everything_or_only_some_paths() {
    for denied in ["/", "fleet", "control", "umbel.v1"] {
        let mesh = Umbel::default().behind(move |request| {
            let status = [("grpc-status", "7"), ("grpc-message", "RBAC:%20access%20denied")];
            calls(request, denied).then(|| match is_grpc(request) {
                true => page(200, &status, ""),
                false => page(403, &[("server", "istio-envoy")], "RBAC: access denied"),
            })
        });
        let said = diagnose(&target(mesh.await), &[Intercepted]).await;
        assert_says(&said, "answered instead of Umbel");
        assert_says(&said, "\"RBAC: access denied\"");
        assert_says(&said, "AuthorizationPolicy");
    }
}

#[tokio::test]
async fn a_login_page_is_quoted_without_the_mesh_hint() {
    for status in [200, 302] {
        let gateway = Umbel::default()
            .behind(move |_| Some(page(status, &[("location", "/sso")], "<p>Sign\nin</p>")));
        let said = diagnose(&target(gateway.await), &[Intercepted]).await;
        assert_says(&said, "\"<p>Sign in</p>\", location: \"/sso\"");
        assert!(!said.contains("mesh"), "{said}");
    }
}

#[tokio::test]
async fn a_proxy_that_passes_only_one_protocol() {
    for (breaks_grpc, verdict) in [(true, GrpcBroken), (false, HttpBroken)] {
        let proxy = Umbel::default().behind(move |request| {
            (is_grpc(request) == breaks_grpc).then(|| page(502, &[], "no upstream"))
        });
        assert_says(&diagnose(&target(proxy.await), &[verdict]).await, "502 Bad Gateway");
    }
}

#[tokio::test]
async fn a_proxy_that_drops_trailers() {
    let proxy = Umbel::default().behind(|request| {
        is_grpc(request).then(|| page(200, &[("content-type", "application/grpc")], vec![0; 5]))
    });
    assert_says(&diagnose(&target(proxy.await), &[GrpcBroken]).await, "without gRPC's trailers");
}

#[tokio::test]
async fn a_proxy_that_cuts_held_calls() {
    let proxy =
        Umbel::default().behind(|request| calls(request, "hold").then(|| page(504, &[], "")));
    let said = diagnose(&target(proxy.await), &[HeldCallCut, HeldCallCut]).await;
    assert_says(&said, "504 Gateway Timeout");
}

#[tokio::test]
async fn a_proxy_that_limits_bodies() {
    let proxy = Umbel::default().behind(|request| {
        let size = hyper::body::Body::size_hint(request.body()).lower();
        (size > 10 << 20).then(|| page(413, &[], "too large"))
    });
    let said = diagnose(&target(proxy.await), &[BodyLimited, BodyLimited]).await;
    assert_says(&said, "client_max_body_size");
}

#[tokio::test]
async fn a_proxy_that_strips_the_signature() {
    let proxy = Umbel::default().behind(|request| {
        request.headers_mut().remove("flwr-signature-bin");
        None
    });
    let target = Subject { key: Some(Signer::generate().into()), ..target(proxy.await) };
    assert_says(&diagnose(&target, &[Intercepted]).await, "flwr-signature-bin is missing");
}

use chrono::{TimeDelta, Utc};
use http::{HeaderMap, Request};
use http_body_util::Full;
use prost::Message;
use tower::ServiceExt;
use umbel_wire::{
    flower::{
        signature::{HTTP_HEADERS, PublicKey, Signer},
        time::iso,
    },
    umbel::{Description, HoldRequest},
};

use crate::doctor::{Level, Step, Subject, Verdict::*, WantedApi, tests::mocks::*};

fn umbel(change: impl FnOnce(&mut Description)) -> Umbel {
    let mut umbel = Umbel::default();
    change(&mut umbel.description);
    umbel
}

async fn level_of(step: Step, target: &Subject) -> Level {
    target.examine().await.findings.iter().find(|finding| finding.step == step).unwrap().level
}

#[tokio::test]
async fn a_port_for_another_api() {
    let control = umbel(|server| server.apis = vec!["control".to_owned()]).start().await;
    assert_eq!(level_of(Step::Api, &target(control)).await, Level::Note);
    let node = Subject { apis: vec![WantedApi::Fleet], ..target(control) };
    assert_says(&diagnose(&node, &[WrongPort]).await, "(for SuperNodes) on port 9092");

    let health = umbel(|server| server.apis.clear()).start().await;
    assert_says(&diagnose(&target(health), &[WrongPort]).await, "(for the CLI) on port 9093");
}

#[tokio::test]
async fn a_key_must_be_given_and_registered() {
    let signer = Signer::generate();
    let registered = PublicKey::from_pem(signer.public_pem().as_bytes()).unwrap().fingerprint();
    let mut server = umbel(|server| server.node_authentication = true);
    server.registered = Some(registered);
    let address = server.start().await;
    let node = |key: Option<Signer>| Subject {
        is_node: true,
        key: key.map(Into::into),
        ..target(address)
    };
    diagnose(&node(Some(signer)), &[]).await;
    diagnose(&node(None), &[KeyMissing]).await;
    let stranger = node(Some(Signer::generate()));
    assert_says(&diagnose(&stranger, &[KeyNotRegistered]).await, "umbel nodes add");
}

#[tokio::test]
async fn a_token_is_tried_if_there_is_one() {
    let address = umbel(|server| server.accounts = true).start().await;
    let cli = |token: &str| Subject { token: token.parse().ok(), ..target(address) };
    assert_eq!(level_of(Step::Account, &target(address)).await, Level::Note);
    assert_eq!(level_of(Step::Account, &cli(GOOD_TOKEN)).await, Level::Ok);
    assert_says(&diagnose(&cli("Bearer old"), &[TokenRefused]).await, "\"unknown token\"");
}

#[tokio::test]
async fn clocks_that_disagree() {
    let server_ahead_by = async |minutes| {
        let address = Umbel::default().behind(move |request| {
            let time = iso(Utc::now() + TimeDelta::minutes(minutes));
            let description = Description { time, ..Umbel::default().description };
            let headers = [("content-type", "application/protobuf")];
            (request.uri() == "/v1/probe/describe")
                .then(|| page(200, &headers, description.encode_to_vec()))
        });
        target(address.await)
    };
    assert_eq!(level_of(Step::Clock, &server_ahead_by(30).await).await, Level::Note);
    assert_says(&diagnose(&server_ahead_by(120).await, &[ClockSkew]).await, "behind the server's");
    assert_says(&diagnose(&server_ahead_by(-120).await, &[ClockSkew]).await, "ahead of the");
}

#[tokio::test]
async fn a_server_in_trouble() {
    let sick = umbel(|server| server.trouble = Some("disk is full".to_owned())).start().await;
    assert_says(&diagnose(&target(sick), &[ServerUnwell]).await, "disk is full");
    let busy = Umbel::default().behind(|_| Some(page(503, &[], r#"{"detail": "too many"}"#)));
    assert_says(&diagnose(&target(busy.await), &[ServerUnwell]).await, "too many");
}

#[tokio::test]
async fn the_service_refuses_what_is_beyond_its_bounds() {
    let status = async |name, headers, body: Vec<u8>| {
        let request = Request::post(format!("/v1/probe/{name}"));
        let mut request = request.body(Full::<bytes::Bytes>::from(body)).unwrap();
        *request.headers_mut() = headers;
        Umbel::default().router().oneshot(request).await.unwrap().status()
    };
    let too_long = HoldRequest { milliseconds: 60_001 }.encode_to_vec();
    assert_eq!(status("hold", HeaderMap::new(), too_long).await, 400);
    assert_eq!(status("discard", HeaderMap::new(), vec![0; (11 << 20) + 1]).await, 413);

    let signed = |time| Signer::generate().headers(HTTP_HEADERS, time);
    let mut forged = signed(Utc::now());
    forged.insert(HTTP_HEADERS[0], signed(Utc::now())[HTTP_HEADERS[0]].clone());
    for headers in [HeaderMap::new(), forged, signed(Utc::now() - TimeDelta::hours(2))] {
        assert_eq!(status("check-key", headers, Vec::new()).await, 401);
    }
}

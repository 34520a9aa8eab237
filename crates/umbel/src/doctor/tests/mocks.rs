//! A server with the real probe service, and things to put in front of it.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;
use umbel_net::{Api, Body, Call, Router, Routes};
use umbel_server::probe as service;
use umbel_wire::{
    Audience, Fault, FaultKind,
    flower::{object::Digest, signature::Signed},
    umbel::Description,
};

use crate::doctor::{Finding, Subject, Timeouts, Verdict};

pub const GOOD_TOKEN: &str = "Bearer good";

#[derive(Clone)]
pub struct Umbel {
    pub description: Description,
    pub registered: Option<Digest>,
}

impl Default for Umbel {
    fn default() -> Self {
        let description = Description {
            version: "9.9".to_owned(),
            apis: vec!["fleet".to_owned(), "control".to_owned()],
            ports: [("fleet".to_owned(), 9092), ("control".to_owned(), 9093)].into(),
            max_clock_skew_seconds: 3600,
            ..Default::default()
        };
        Self { description, registered: None }
    }
}

impl service::Probed for Umbel {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn admits(&self, key: Digest) -> Result<bool, Fault> {
        Ok(!self.description.node_authentication || self.registered == Some(key))
    }
}

type Objection = dyn Fn(&Call) -> Option<String> + Send + Sync;

struct Gate(Box<Objection>);

impl Api for Gate {
    type Caller = ();
    const AUDIENCE: Audience = Audience::Operator;

    fn admit(self: &Arc<Self>, call: &Call) -> Result<(), Fault> {
        self.0(call).map_or(Ok(()), |text| Err(Fault::new(FaultKind::Unauthenticated, text)))
    }
}

impl Umbel {
    pub fn router(self) -> Router {
        let accounts = self.description.accounts;
        let fleet =
            Gate(Box::new(|call| Some(Signed::from_headers(&call.headers).err()?.to_string())));
        let control = Gate(Box::new(move |call| {
            let good = call.headers.get("authorization").is_some_and(|token| token == GOOD_TOKEN);
            (accounts && !good).then(|| "unknown token".to_owned())
        }));
        let routes = |gate, service, prefix, name: &'static str| {
            let no_run = |(), ()| async { Err::<(), _>(Fault::new(FaultKind::UnknownRun, "no")) };
            Routes::new(Arc::new(gate), service).over_http(prefix).unary(name, no_run)
        };
        service::router(self)
            .with(routes(fleet, "flwr.proto.Fleet", "/v1/fleet", "GetRun"))
            .with(routes(control, "flwr.proto.Control", "/v1/control", "ListRuns"))
    }

    pub async fn start(self) -> SocketAddr {
        self.behind(|_| None).await
    }

    /// `proxy` may change a request, or answer it in the server's place.
    pub async fn behind(
        self,
        proxy: impl Fn(&mut Request<Incoming>) -> Option<Response<Body>> + Clone + Send + 'static,
    ) -> SocketAddr {
        let (listener, address) = listen().await;
        let router = self.router();
        let service = tower::service_fn(move |mut request| {
            let (answer, router) = (proxy(&mut request), router.clone());
            async move {
                let Some(answer) = answer else { return router.oneshot(request).await };
                let _ = request.into_body().collect().await;
                Ok::<_, Infallible>(answer)
            }
        });
        tokio::spawn(umbel_net::serve(listener, service, CancellationToken::new()));
        address
    }
}

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub async fn each_connection<F>(handle: impl Fn(TcpStream) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output: Send> + Send + 'static,
{
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(handle(stream));
        }
    });
    address
}

pub fn page(
    status: u16,
    headers: &[(&str, &str)],
    body: impl Into<bytes::Bytes>,
) -> Response<Body> {
    let head = headers.iter().fold(Response::builder(), |head, &(k, v)| head.header(k, v));
    head.status(status).body(Full::new(body.into()).map_err(Into::into).boxed_unsync()).unwrap()
}

pub fn target(address: impl ToString) -> Subject {
    let timeouts = Timeouts::of(Duration::from_secs(60));
    let address = address.to_string();
    Subject {
        address,
        tls: None,
        proxy: None,
        apis: Vec::new(),
        is_node: false,
        key: None,
        token: None,
        timeouts,
    }
}

pub async fn examine(target: &Subject) -> Vec<Finding> {
    let examination = target.examine().await;
    let endured = examination.endure(Duration::from_millis(10)).await;
    [examination.findings, endured].concat()
}

/// Asserts that the problems are exactly `expected`, and returns all that was said of them.
pub async fn diagnose(target: &Subject, expected: &[Verdict]) -> String {
    let findings = examine(target).await;
    let problems = findings.iter().filter(|finding| finding.verdict.is_some());
    let verdicts: Vec<_> = problems.clone().filter_map(|finding| finding.verdict).collect();
    assert_eq!(verdicts, expected, "{findings:#?}");
    problems.map(|found| format!("{}\n{}\n", found.text, found.advice.as_ref().unwrap())).collect()
}

#[track_caller]
pub fn assert_says(said: &str, words: &str) {
    assert!(said.contains(words), "no `{words}` in: {said}");
}

//! The dashboard, the JSON that it reads, and `/metrics`. All of it only reads.

mod campaign;
mod curves;
mod nodes;
mod overview;
mod page;
mod runs;
mod timeline;

use std::sync::Arc;

use futures_util::FutureExt;
use http::{Response, header};
use serde::Deserialize;
use serde_json::{Value, json};
use umbel_coordinator::Coordinator;
use umbel_net::{Api, Body, Protocol, Router, full, refusal};
use umbel_run_state::AccountRole;
use umbel_wire::{Audience, Fault, FaultKind};

use crate::{
    Control,
    access::{Caller, Guarded, This, routes},
};

const API: &str = "/dashboard/api/";

/// Each view reads the parts that it knows.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Query {
    /// A run, a node or a campaign.
    id: String,
    state: Option<String>,
    search: String,
    skip: usize,
    before: Option<i64>,
    after: i64,
}

fn respond(kind: &'static str, body: impl Into<bytes::Bytes>) -> Response<Body> {
    let response = Response::builder()
        .header(header::CONTENT_TYPE, kind)
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::X_FRAME_OPTIONS, "DENY");
    response.body(full(body.into())).expect("the headers are ASCII")
}

fn refuse(fault: &Fault) -> Response<Body> {
    refusal(fault, Protocol::Http, Audience::Operator)
}

/// For a listener that has no accounts: the figures name no run, node or user.
pub fn metrics_router(coordinator: Coordinator) -> Router {
    Router::default().with_get("/metrics", move |_, _| {
        std::future::ready(respond(prometheus::TEXT_FORMAT, coordinator.metrics())).boxed()
    })
}

pub fn router(control: &Arc<Control>) -> Router {
    let viewer = Some(AccountRole::Viewer);
    let guard = Arc::new(Guarded::new(control, viewer));
    let scraped = guard.clone();
    let reports =
        routes(control, "umbel.v1.Operator", viewer).unary("ReportCampaign", campaign::report);
    Router::default()
        .with(reports)
        // The page holds no data, and asks for a token where one is needed.
        .with_get("/", |_, _| {
            std::future::ready(respond("text/html; charset=utf-8", crate::dashboard::page::page()))
                .boxed()
        })
        .with_get("/metrics", move |call, _| {
            let answer = scraped
                .admit(call)
                .map(|_| respond(prometheus::TEXT_FORMAT, scraped.coordinator.metrics()));
            std::future::ready(answer.unwrap_or_else(|fault| refuse(&fault))).boxed()
        })
        .with_get(API, move |call, uri| {
            let (caller, control, uri) = (guard.admit(call), guard.clone(), uri.clone());
            let answer = async move {
                let query = serde_urlencoded::from_str(uri.query().unwrap_or_default())
                    .map_err(Fault::malformed);
                let (caller, now) = (caller?, control.coordinator.now());
                let data = view(&uri.path()[API.len()..], control, caller, query?).await?;
                Ok(respond(
                    "application/json",
                    json!({ "now": millis(now), "data": data }).to_string(),
                ))
            };
            answer.map(|answer| answer.unwrap_or_else(|fault| refuse(&fault))).boxed()
        })
}

async fn view(name: &str, control: This, caller: Caller, query: Query) -> Result<Value, Fault> {
    let coordinator = &control.coordinator;
    match name {
        "overview" => overview::view(coordinator).await,
        "nodes" => nodes::list(coordinator, query).await,
        "node" => nodes::one(coordinator, &query.id).await,
        "runs" => runs::list(coordinator, query).await,
        "run" => runs::one(coordinator, &query.id).await,
        "log" => runs::log(coordinator, query).await,
        "outputs" => runs::outputs(coordinator, &caller, &query.id).await,
        "timeline" => timeline::view(coordinator, query).await,
        "curves" => curves::view(coordinator, query.id.split_terminator(',').collect()).await,
        "campaigns" => {
            Ok(json!(crate::campaigns::list(control, caller, Default::default()).await?))
        }
        "campaign" => campaign::view(control, caller, query).await,
        "csv" => campaign::csv(control, caller, query.id).await,
        _ => Err(Fault::new(FaultKind::Unsupported, format!("the dashboard has no view `{name}`"))),
    }
}

/// As browsers count time.
fn millis(time: umbel_run_state::Time) -> i64 {
    time.0 / 1000
}

//! The dashboard, the JSON that it reads, and `/metrics`. All of it only reads.

mod campaign;
mod curves;
mod means;
mod nodes;
mod overview;
mod page;
mod query;
mod runs;
mod timeline;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Path, Query, Request, State, rejection::QueryRejection},
    middleware::{self, Next},
    response::IntoResponse,
    routing::get,
};
pub use campaign::report;
use http::header;
use serde_json::{Value, json};
use umbel_coordinator::{Coordinator, Token};
use umbel_net::{Api, Call, PageError};
use umbel_run_state::AccountRole;
use umbel_wire::{Fault, FaultKind};

use self::query::{ViewQuery, millis};
use crate::{
    Control,
    access::{Caller, ControlApi},
};

fn respond(kind: &'static str, body: impl IntoResponse) -> impl IntoResponse {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
    ];
    (headers, body)
}

/// `/metrics`. With `control`, it needs a viewer's account if the server has accounts. The figures
/// name no run, node or user.
pub fn metrics_page(coordinator: Coordinator, control: Option<&Arc<Control>>) -> Router {
    let viewers = control.map(for_viewers);
    let scrape = async move |call: Call| {
        viewers.map(|viewers| viewers.admit(&call)).transpose()?;
        Ok::<_, PageError>(respond(prometheus::TEXT_FORMAT, coordinator.metrics()))
    };
    Router::new().route("/metrics", get(scrape))
}

fn for_viewers(control: &Arc<Control>) -> Arc<ControlApi> {
    ControlApi::new(control, Some(AccountRole::Viewer))
}

/// The page holds no data, and asks for a token where one is needed.
fn front_page() -> Router {
    Router::new().route("/", get(async || respond("text/html; charset=utf-8", page::page())))
}

fn views(control: &Arc<Control>) -> Router {
    Router::new().route("/dashboard/api/{view}", get(data)).with_state(for_viewers(control))
}

pub fn pages(control: &Arc<Control>) -> Router {
    front_page().merge(views(control))
}

pub fn pages_for(control: &Arc<Control>, token: &Token) -> Router {
    let wanted = Token::hash(format!("Bearer {}", token.0).as_bytes());
    let admit = move |request: Request, next: Next| async move {
        let sent = request.headers().get(header::AUTHORIZATION);
        if sent.map(|value| Token::hash(value.as_bytes())) != Some(wanted) {
            let text = "this needs the token in the link that `umbel dashboard` has printed";
            return Err(PageError::from(Fault::new(FaultKind::Unauthenticated, text)));
        }
        Ok(next.run(request).await)
    };
    front_page().merge(views(control).route_layer(middleware::from_fn(admit)))
}

async fn data(
    State(viewers): State<Arc<ControlApi>>,
    call: Call,
    Path(name): Path<String>,
    query: Result<Query<ViewQuery>, QueryRejection>,
) -> Result<impl IntoResponse, PageError> {
    let caller = viewers.admit(&call)?;
    let (now, is_live) = (caller.coordinator.now(), caller.coordinator.is_serving());
    let data = view(&name, caller, query.map_err(Fault::malformed)?.0).await?;
    Ok(respond(
        "application/json",
        json!({ "now": millis(now), "is_live": is_live, "data": data }).to_string(),
    ))
}

async fn view(name: &str, caller: Caller, query: ViewQuery) -> Result<Value, Fault> {
    let coordinator = &caller.coordinator.clone();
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
        "campaigns" => Ok(json!(crate::campaigns::list(caller, Default::default()).await?)),
        "campaign" => campaign::view(caller, query).await,
        "means" => campaign::means(caller, query).await,
        "csv" => campaign::csv(caller, query.id).await,
        _ => Err(Fault::new(FaultKind::Unsupported, format!("the dashboard has no view `{name}`"))),
    }
}

//! `GET /health`, `GET /health/live` and the standard gRPC health service.

use std::{sync::Arc, time::Duration};

use axum::routing::get;
use futures_util::stream;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus,
};
use umbel_net::{PageError, Public, Reply, Router, Routes};
use umbel_wire::{Fault, umbel::operator_server::SERVICE_NAME};

use crate::replica::Replica;

type Check = Arc<dyn Fn() -> Result<(), Fault> + Send + Sync>;

fn status(check: &Check) -> HealthCheckResponse {
    let status = check().map_or(ServingStatus::NotServing, |()| ServingStatus::Serving);
    HealthCheckResponse { status: status.into() }
}

/// What a replica says about itself, and does not pass on to the owner.
pub fn of_replica(replica: Replica, instance: Option<String>) -> Router {
    let router = router(move || replica.health());
    let Some(instance) = instance else { return router };
    let identify = async |id: String, request| umbel_control_api::identify(&id, request);
    router.with(Routes::new(Arc::new(Public(instance)), SERVICE_NAME).unary("GetServer", identify))
}

pub fn router(check: impl Fn() -> Result<(), Fault> + Send + Sync + 'static) -> Router {
    let check: Check = Arc::new(check);
    let routes = Routes::new(Arc::new(Public(check.clone())), "grpc.health.v1.Health")
        .unary("Check", async |check: Check, _: HealthCheckRequest| Ok(status(&check)))
        .replying("Watch", async |check: Check, _: HealthCheckRequest| {
            Ok(Reply::stream(stream::unfold((check, None), |(check, told)| async move {
                while told == Some(status(&check)) {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                let status = status(&check);
                Some((Ok(status), (check, Some(status))))
            })))
        });
    let pages = axum::Router::new()
        .route("/health", get(async move || check().map_err(PageError::from)))
        .route("/health/live", get("Umbel is running.\n"));
    Router::default().with(routes).with_pages(pages)
}

//! `GET /health`, `GET /health/live` and the standard gRPC health service.

use std::{sync::Arc, time::Duration};

use axum::routing::get;
use futures_util::stream;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus,
};
use umbel_net::{Api, Call, PageError, Reply, Router, Routes};
use umbel_wire::{
    Audience, Fault,
    umbel::{GetServerRequest, operator_server::SERVICE_NAME},
};

use crate::replica::Replica;

struct HealthService {
    check: Box<dyn Fn() -> Result<(), Fault> + Send + Sync>,
}

impl Api for HealthService {
    type Caller = ();
    const AUDIENCE: Audience = Audience::Operator;

    fn admit(&self, _: &Call) -> Result<(), Fault> {
        Ok(())
    }
}

impl HealthService {
    fn status(&self) -> HealthCheckResponse {
        let status = (self.check)().map_or(ServingStatus::NotServing, |()| ServingStatus::Serving);
        HealthCheckResponse { status: status.into() }
    }
}

/// Tells the `umbel` command which process it has reached.
struct InstanceId(String);

impl Api for InstanceId {
    type Caller = ();
    const AUDIENCE: Audience = Audience::Operator;

    fn admit(&self, _: &Call) -> Result<(), Fault> {
        Ok(())
    }
}

/// What a replica says about itself, and does not pass on to the owner.
pub fn of_replica(replica: Replica, instance: Option<String>) -> Router {
    let router = router(move || replica.health());
    let Some(instance) = instance else { return router };
    router.with(Routes::new(Arc::new(InstanceId(instance)), SERVICE_NAME).unary(
        "GetServer",
        |identity: Arc<InstanceId>, (), request: GetServerRequest| async move {
            umbel_control_api::identify(&identity.0, request)
        },
    ))
}

pub fn router(check: impl Fn() -> Result<(), Fault> + Clone + Send + Sync + 'static) -> Router {
    let routes = Routes::new(
        Arc::new(HealthService { check: Box::new(check.clone()) }),
        "grpc.health.v1.Health",
    )
    .unary("Check", |health: Arc<HealthService>, (), _: HealthCheckRequest| async move {
        Ok(health.status())
    })
    .replying("Watch", |health: Arc<HealthService>, (), _: HealthCheckRequest| async move {
        Ok(Reply::stream(stream::unfold((health, None), |(health, told)| async move {
            while told == Some(health.status()) {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            let status = health.status();
            Some((Ok(status), (health, Some(status))))
        })))
    });
    let pages = axum::Router::new()
        .route("/health", get(async move || check().map_err(PageError::from)))
        .route("/health/live", get("Umbel is running.\n"));
    Router::default().with(routes).with_pages(pages)
}

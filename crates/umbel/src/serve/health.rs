//! `GET /health`, `GET /health/live` and the standard gRPC health service.

use std::{sync::Arc, time::Duration};

use futures_util::stream;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus,
};
use umbel_net::{Api, Call, Reply, Router, Routes};
use umbel_server::replica::Replica;
use umbel_wire::{
    Audience, Fault,
    umbel::{GetServerRequest, Server},
};

struct Health {
    check: Box<dyn Fn() -> Result<(), Fault> + Send + Sync>,
}

impl Api for Health {
    type Caller = ();
    const AUDIENCE: Audience = Audience::Operator;

    fn admit(&self, _: &Call) -> Result<(), Fault> {
        Ok(())
    }
}

impl Health {
    fn status(&self) -> HealthCheckResponse {
        let status = (self.check)().map_or(ServingStatus::NotServing, |()| ServingStatus::Serving);
        HealthCheckResponse { status: status.into() }
    }
}

/// Tells the `umbel` command which process it has reached.
struct Identity(String);

impl Api for Identity {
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
    router.with(Routes::new(Arc::new(Identity(instance)), "umbel.v1.Operator").unary(
        "GetServer",
        |identity: Arc<Identity>, (), _: GetServerRequest| async move {
            Ok(Server { instance: identity.0.clone(), version: env!("CARGO_PKG_VERSION").into() })
        },
    ))
}

pub fn router(check: impl Fn() -> Result<(), Fault> + Clone + Send + Sync + 'static) -> Router {
    let routes =
        Routes::new(Arc::new(Health { check: Box::new(check.clone()) }), "grpc.health.v1.Health")
            .unary("Check", |health: Arc<Health>, (), _: HealthCheckRequest| async move {
                Ok(health.status())
            })
            .replying("Watch", |health: Arc<Health>, (), _: HealthCheckRequest| async move {
                Ok(Reply::stream(stream::unfold((health, None), |(health, told)| async move {
                    while told == Some(health.status()) {
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                    let status = health.status();
                    Some((Ok(status), (health, Some(status))))
                })))
            });
    Router::default()
        .with(routes)
        .with_health(check)
        .with_page("/health/live", "Umbel is running.\n")
}

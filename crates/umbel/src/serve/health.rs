//! `GET /health` and the standard gRPC health service.

use std::{sync::Arc, time::Duration};

use futures_util::stream;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus,
};
use umbel_coordinator::Coordinator;
use umbel_transport::{Api, Call, Reply, Router, Routes};
use umbel_wire::{Audience, Fault};

struct Health(Coordinator);

impl Api for Health {
    type Caller = ();
    const AUDIENCE: Audience = Audience::Operator;

    fn admit(&self, _: &Call) -> Result<(), Fault> {
        Ok(())
    }
}

impl Health {
    fn status(&self) -> HealthCheckResponse {
        let status = self.0.health().map_or(ServingStatus::NotServing, |()| ServingStatus::Serving);
        HealthCheckResponse { status: status.into() }
    }
}

pub fn router(coordinator: Coordinator) -> Router {
    let routes = Routes::new(Arc::new(Health(coordinator.clone())), "grpc.health.v1.Health")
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
    Router::default().with(routes).with_health(move || coordinator.health())
}

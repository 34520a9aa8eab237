//! What Umbel's own ServerApp runner calls, in the place of Flower's calls for messages.

use std::{sync::Arc, time::Duration};

use umbel_coordinator::ObjectCaller;
use umbel_messages::{announce_with_objects, outgoing_with_objects};
use umbel_net::{Routes, Rpc};
use umbel_run_state::{AppProof, Patience};
use umbel_wire::{Fault, flower::Empty, umbel::runner::*};

use crate::{Runtime, dialects::tasks::Tasks, operations::BATCH_BYTES};

/// Well within what proxies wait.
const LONGEST_HOLD: Duration = Duration::from_secs(25);

pub fn routes(runtime: Runtime) -> Routes<Tasks> {
    Routes::new(Arc::new(Tasks(runtime)), "umbel.v1.runner.AppRunner")
        .unary(Rpc::limited("Send", BATCH_BYTES), send)
        .unary(Rpc::limited("Await", BATCH_BYTES), await_replies)
        .unary(Rpc::limited("Collect", BATCH_BYTES), collect)
        .unary("Describe", describe)
}

async fn describe(api: Arc<Tasks>, app: AppProof, _: Empty) -> Result<SimulationSetup, Fault> {
    let options = api.0.coordinator.run_of_app(app).await?.options;
    api.0
        .coordinator
        .peek(|state, _| {
            Some(SimulationSetup {
                plan: options.execution.simulation.as_ref().map(umbel_messages::simulation_plan),
                needs_all_nodes: options.needs_all_nodes,
                answer_micros: state
                    .settings()
                    .answer_timeout
                    .map(|limit| limit.as_micros() as u64),
                log_bytes: state.settings().limits.log_bytes,
            })
        })
        .map(Option::unwrap_or_default)
}

async fn send(api: Arc<Tasks>, app: AppProof, messages: Messages) -> Result<MissingObjects, Fault> {
    let coordinator = &api.0.coordinator;
    let (named, batch) = umbel_messages::instructions(&messages.envelopes, &messages.trees)?;
    let announce = coordinator.send(app, named, batch);
    announce_with_objects(coordinator, ObjectCaller::App(app), messages.objects, announce).await
}

async fn await_replies(
    api: Arc<Tasks>,
    app: AppProof,
    request: AwaitRequest,
) -> Result<Messages, Fault> {
    let coordinator = &api.0.coordinator;
    let patience = Patience::UpTo(Duration::from_micros(request.hold_micros).min(LONGEST_HOLD));
    let replies = coordinator.replies(app, &request.message_ids, patience).await?;
    Ok(outgoing_with_objects(coordinator, ObjectCaller::App(app), replies).await)
}

async fn collect(api: Arc<Tasks>, app: AppProof, request: CollectRequest) -> Result<Empty, Fault> {
    let ids = request.reply_ids.iter().map(|id| umbel_messages::object_id(id));
    api.0.coordinator.confirm_replies(app, &ids.collect::<Result<Vec<_>, _>>()?).await?;
    Ok(Empty {})
}

//! What Umbel's own ServerApp runner calls, in the place of Flower's calls for messages.

use std::{sync::Arc, time::Duration};

use umbel_coordinator::ObjectCaller;
use umbel_messages::{ToProto, announce_with_objects, outgoing_with_objects};
use umbel_net::{Routes, Rpc};
use umbel_run_state::Patience;
use umbel_wire::{Fault, flower::Empty, umbel::runner::*};

use crate::{
    Runtime,
    dialects::tasks::Tasks,
    operations::{App, BATCH_BYTES},
};

/// Well within what proxies wait.
const LONGEST_HOLD: Duration = Duration::from_secs(25);

pub fn routes(runtime: Runtime) -> Routes<Tasks> {
    Routes::new(Arc::new(Tasks(runtime)), "umbel.v1.runner.AppRunner")
        .unary(Rpc::limited("Send", BATCH_BYTES), send)
        .unary(Rpc::limited("Await", BATCH_BYTES), await_replies)
        .unary(Rpc::limited("Collect", BATCH_BYTES), collect)
        .unary("Describe", describe)
}

async fn describe(app: App, _: Empty) -> Result<RunSetup, Fault> {
    let options = app.coordinator.run_of_app(app.proof).await?.options;
    let simulation = options.execution.simulation.as_ref();
    app.coordinator
        .peek(|state, _| {
            Some(RunSetup {
                plan: simulation.map(umbel_messages::simulation_plan),
                needs_all_nodes: options.needs_all_nodes,
                answer_micros: state
                    .settings()
                    .answer_timeout
                    .map(|limit| limit.as_micros() as u64),
                log_bytes: state.settings().limits.log_bytes,
                devices: simulation.and_then(|it| it.devices.as_ref()).map(|it| it.0.to_proto()),
                seed: options.execution.seed,
                has_own_nodes: state.settings().job_nodes.is_some(),
                pause_after: options.execution.pause_after,
                is_inline: options.execution.debug.is_some(),
            })
        })
        .map(Option::unwrap_or_default)
}

async fn send(app: App, messages: Messages) -> Result<MissingObjects, Fault> {
    let coordinator = &app.coordinator;
    let (named, batch) = umbel_messages::instructions(&messages.envelopes, &messages.trees)?;
    let announce = coordinator.send(app.proof, named, batch);
    announce_with_objects(coordinator, ObjectCaller::App(app.proof), messages.objects, announce)
        .await
}

async fn await_replies(app: App, request: AwaitRequest) -> Result<Messages, Fault> {
    let coordinator = &app.coordinator;
    let patience = Patience::UpTo(Duration::from_micros(request.hold_micros).min(LONGEST_HOLD));
    let replies = coordinator.replies(app.proof, &request.message_ids, patience).await?;
    Ok(outgoing_with_objects(coordinator, ObjectCaller::App(app.proof), replies).await)
}

async fn collect(app: App, request: CollectRequest) -> Result<Empty, Fault> {
    let ids = request.reply_ids.iter().map(|id| umbel_messages::object_id(id));
    app.coordinator.confirm_replies(app.proof, &ids.collect::<Result<Vec<_>, _>>()?).await?;
    Ok(Empty {})
}

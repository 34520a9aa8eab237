//! What a simulation calls to get virtual nodes of its own, and what their group calls.

use std::sync::Arc;

use umbel_coordinator::{Coordinator, NodeCaller, fault};
use umbel_fleet_api::{GroupApi, group_routes};
use umbel_net::Routes;
use umbel_run_state::{AppProof, Refusal};
use umbel_wire::{
    Fault,
    flower::Empty,
    umbel::runner::{BroughtNodes, SimulationPlan},
};

use crate::{Runtime, dialects::tasks::Tasks};

impl GroupApi for Tasks {
    fn coordinator(&self) -> &Coordinator {
        &self.0.coordinator
    }

    fn group(&self, caller: &AppProof) -> Result<NodeCaller, Fault> {
        self.0.coordinator.group_of_simulation(*caller)
    }
}

pub fn routes(runtime: Runtime) -> Routes<Tasks> {
    group_routes(Routes::new(Arc::new(Tasks(runtime)), "umbel.v1.runner.SimulationRunner"))
        .unary("Describe", describe)
        .unary("BringNodes", bring_nodes)
}

async fn describe(api: Arc<Tasks>, app: AppProof, _: Empty) -> Result<SimulationPlan, Fault> {
    let run = api.0.coordinator.run_of_app(app).await?;
    let plan = run.options.execution.simulation.as_ref().map(umbel_messages::simulation_plan);
    plan.ok_or_else(|| fault(Refusal::NotYourRun(run.id)))
}

async fn bring_nodes(api: Arc<Tasks>, app: AppProof, _: Empty) -> Result<BroughtNodes, Fault> {
    Ok(BroughtNodes { id_mask: api.0.coordinator.bring_nodes(app).await?.mask() })
}

//! What only a ServerApp's `grid.run` and `grid.get_nodes()` show. The fields have flwr's names.

use serde::Serialize;
use umbel_wire::flower::{NodeInfo, Run};

#[derive(Serialize)]
pub(super) struct RunFacts {
    pending_at: String,
    starting_at: String,
    running_at: String,
    status: String,
    primary_task_type: String,
    account_name: String,
}

impl RunFacts {
    pub fn of(run: &Run) -> Self {
        let Run { pending_at, starting_at, running_at, primary_task_type, account_name, .. } =
            run.clone();
        let status = run.status.as_ref().map(|it| it.status.clone()).unwrap_or_default();
        Self { pending_at, starting_at, running_at, status, primary_task_type, account_name }
    }
}

#[derive(Serialize)]
pub(super) struct NodeFacts {
    node_id: u64,
    name: Option<String>,
    status: String,
    owner_aid: String,
    owner_name: String,
    registered_at: String,
    last_activated_at: Option<String>,
    last_deactivated_at: Option<String>,
    heartbeat_interval: f64,
}

impl From<NodeInfo> for NodeFacts {
    fn from(node: NodeInfo) -> Self {
        Self {
            node_id: node.node_id,
            name: node.name,
            status: node.status,
            owner_aid: node.owner_aid,
            owner_name: node.owner_name,
            registered_at: node.registered_at,
            last_activated_at: node.last_activated_at,
            last_deactivated_at: node.last_deactivated_at,
            heartbeat_interval: node.heartbeat_interval,
        }
    }
}

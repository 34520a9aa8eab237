//! Nodes and errors as the `flwr` command expects them.

use umbel_messages::{ACCOUNT_ID, ACCOUNT_NAME};
use umbel_net::Protocol;
use umbel_run_state::{NodeRecord, Presence};
use umbel_wire::{Fault, FaultKind, flower::NodeInfo};

/// Over gRPC, the command recognises a missing run by this exact text.
pub fn reword(protocol: Protocol) -> impl Fn(Fault) -> Fault {
    move |fault| match (fault.kind, protocol) {
        (FaultKind::UnknownRun, Protocol::Grpc) => Fault::new(fault.kind, "Run ID not found"),
        _ => fault,
    }
}

pub(crate) fn node_info(node: &NodeRecord) -> NodeInfo {
    let status = match node.presence {
        Presence::Connected | Presence::Stalled | Presence::Restarting => "online".to_owned(),
        Presence::Registered | Presence::Offline | Presence::Unregistered => {
            node.presence.to_string()
        }
    };
    NodeInfo {
        node_id: node.id.0,
        owner_aid: ACCOUNT_ID.to_owned(),
        owner_name: ACCOUNT_NAME.to_owned(),
        status,
        registered_at: node.registered_at.iso(),
        last_activated_at: (node.presence != Presence::Registered)
            .then(|| node.registered_at.iso()),
        last_deactivated_at: (node.presence == Presence::Offline).then(|| node.since.iso()),
        heartbeat_interval: node.heartbeat_interval.as_secs_f64(),
        name: node.name.clone(),
    }
}

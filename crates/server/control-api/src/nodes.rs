//! What `umbel nodes` calls.

use umbel_auth::parse_key_list;
use umbel_coordinator::{NodeCommand, store_fault};
use umbel_run_state::{KeyId, NodeId};
use umbel_wire::{
    Fault,
    umbel::{AddNodeRequest, LabelNodeRequest, ListNodesRequest, Node, NodeList, NodeRequest},
};

use crate::{access::Caller, views, why::find_node};

pub async fn list(caller: Caller, request: ListNodesRequest) -> Result<NodeList, Fault> {
    let coordinator = &caller.coordinator;
    let live = coordinator
        .read(|state, _| state.nodes().listed().map(|node| views::node(state, node)).collect());
    let mut nodes: Vec<Node> = live.await?;
    if request.all {
        let gone = coordinator.history().unregistered_nodes().await.map_err(store_fault)?;
        nodes.extend(gone.iter().filter(|record| record.group().is_none()).map(views::stored_node));
    }
    nodes.sort_by(|a, b| {
        (a.name.is_none(), &a.name, &a.id).cmp(&(b.name.is_none(), &b.name, &b.id))
    });
    Ok(NodeList { nodes })
}

pub async fn add(caller: Caller, request: AddNodeRequest) -> Result<Node, Fault> {
    let keys = parse_key_list(&request.public_key).map_err(Fault::malformed)?;
    let [key] = &keys[..] else {
        return Err(Fault::malformed(format!(
            "the file must hold one public key, and holds {}",
            keys.len()
        )));
    };
    request.name.as_deref().map(|name| umbel_wire::check_name("node", name)).transpose()?;
    let key = KeyId(key.fingerprint());
    let id =
        caller.coordinator.enrol_node(key, request.name, request.labels, caller.name()).await?;
    describe(&caller, id).await
}

pub async fn drain(
    caller: Caller,
    NodeRequest { node, reason }: NodeRequest,
) -> Result<Node, Fault> {
    let reason = if reason.is_empty() { "an operator drained it".to_owned() } else { reason };
    command(&caller, &node, NodeCommand::Drain(reason)).await
}

pub async fn resume(caller: Caller, request: NodeRequest) -> Result<Node, Fault> {
    command(&caller, &request.node, NodeCommand::Resume).await
}

pub async fn label(caller: Caller, request: LabelNodeRequest) -> Result<Node, Fault> {
    command(&caller, &request.node, NodeCommand::Label(request.labels)).await
}

pub async fn remove(caller: Caller, request: NodeRequest) -> Result<Node, Fault> {
    command(&caller, &request.node, NodeCommand::Remove).await
}

async fn command(caller: &Caller, node: &str, command: NodeCommand) -> Result<Node, Fault> {
    describe(caller, caller.coordinator.command_node(node, command, caller.name()).await?).await
}

async fn describe(caller: &Caller, id: NodeId) -> Result<Node, Fault> {
    let node = find_node(&caller.coordinator, &id.to_string()).await?;
    caller.coordinator.read(|state, _| views::node(state, &node)).await
}

//! Nodes register, connect, send heartbeats and leave.

use std::time::Duration;

use umbel_run_state::{Actor, NewNode};
use umbel_wire::{
    Fault, FaultKind,
    flower::{
        releases::{self, JoinCall},
        signature::PublicKey,
        *,
    },
};

use crate::admission::{Joiner, SignedCaller};

/// What stock nodes declare.
const USUAL_INTERVAL: f64 = 30.0;
const GOODBYE: &str = "it said goodbye";
const AT_ONCE: Duration = Duration::from_secs(1);

pub fn introduce(caller: &SignedCaller, heartbeat_interval: f64) -> Result<NewNode, Fault> {
    if !(1.0..=1800.0).contains(&heartbeat_interval) {
        return Err(Fault::malformed("the heartbeat interval must be from 1 to 1800 s"));
    }
    let interval = Duration::from_secs(heartbeat_interval as u64);
    Ok(caller.by_key().introduce(caller.host.to_string(), interval))
}

fn check_key(caller: &SignedCaller, pem: &[u8]) -> Result<(), Fault> {
    if PublicKey::from_pem(pem).map_err(Fault::malformed)?.fingerprint() != caller.by_key().key.0 {
        let text = "the key in the request is not the one that signed the call";
        return Err(Fault::new(FaultKind::Unauthenticated, text));
    }
    Ok(())
}

pub async fn register(
    caller: SignedCaller,
    request: RegisterNodeFleetRequest,
) -> Result<Node, Fault> {
    check_key(&caller, &request.public_key)?;
    let new = introduce(&caller, USUAL_INTERVAL)?;
    if caller.listed_keys.is_some() {
        let text = "this server has node authentication: start the SuperNode with a registered key (--auth-supernode-private-key)";
        return Err(Fault::new(FaultKind::Conflict, text));
    }
    let id = caller.coordinator.register_node(&new).await?;
    Ok(Node { node_id: id.0 })
}

pub async fn activate(
    Joiner { caller, headers }: Joiner,
    request: ActivateNodeRequest,
) -> Result<Node, Fault> {
    check_key(&caller, &request.public_key)?;
    let release = Some(releases::of_node(JoinCall::Activate, &headers).to_owned());
    let new = NewNode { release, ..introduce(&caller, request.heartbeat_interval)? };
    let id = match caller.listed_keys {
        // A listed key was admitted, and becomes a node on its first call.
        Some(_) => caller.coordinator.create_node(&new).await?,
        None => caller.coordinator.activate_node(&new).await?,
    };
    Ok(Node { node_id: id.0 })
}

/// Registers and activates in one call.
pub async fn create(
    Joiner { caller, headers }: Joiner,
    request: CreateNodeRequest,
) -> Result<CreateNodeResponse, Fault> {
    let release = Some(releases::of_node(JoinCall::Create, &headers).to_owned());
    let new = NewNode { release, ..introduce(&caller, request.heartbeat_interval)? };
    let id = caller.coordinator.create_node(&new);
    Ok(CreateNodeResponse { node: Some(Node { node_id: id.await?.0 }) })
}

/// A SuperNode that pings has joined like any other, and could read no message that it was given.
pub async fn turn_away(caller: SignedCaller, _: Empty) -> Result<Empty, Fault> {
    let cause = releases::too_old("SuperNode");
    caller.coordinator.turn_away_node(caller.by_key(), &cause).await?;
    Err(Fault::new(FaultKind::Conflict, cause))
}

pub async fn deactivate(caller: SignedCaller, node: Node) -> Result<Empty, Fault> {
    caller.coordinator.deactivate_node(caller.naming(Some(node)), GOODBYE, Actor::Node).await?;
    Ok(Empty {})
}

pub async fn unregister(caller: SignedCaller, node: Node) -> Result<Empty, Fault> {
    caller.coordinator.unregister_node(caller.naming(Some(node)), GOODBYE).await?;
    Ok(Empty {})
}

pub async fn delete(caller: SignedCaller, request: DeleteNodeRequest) -> Result<Empty, Fault> {
    let named = caller.naming(request.node);
    let held_for = caller.coordinator.peek(|state, now| {
        let node = state.nodes().get(named.id(state).ok()?)?;
        Some(now.since(node.record.holding.as_ref()?.since))
    })?;
    let cause = match held_for.is_some_and(|time| time < AT_ONCE) {
        true => format!("{GOODBYE} {}", releases::leaving_at_once()),
        false => GOODBYE.to_owned(),
    };
    caller.coordinator.unregister_node(named, &cause).await?;
    Ok(Empty {})
}

pub async fn heartbeat(
    caller: SignedCaller,
    request: SendNodeHeartbeatRequest,
) -> Result<SuccessResponse, Fault> {
    caller.coordinator.heartbeat(caller.naming(request.node)).await?;
    Ok(SuccessResponse { success: true })
}

//! Nodes register, connect, send heartbeats and leave.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use umbel_run_state::{Actor, NewNode, NodeId, Refusal, State, Time};
use umbel_wire::{
    Fault, FaultKind,
    flower::{
        releases::{
            Greeting, {self},
        },
        signature::PublicKey,
        *,
    },
};

use crate::{
    Fleet,
    admission::{Caller, Joining, Newcomers},
};

/// What stock nodes declare.
const USUAL_INTERVAL: f64 = 30.0;
const GOODBYE: &str = "it said goodbye";
const AT_ONCE: Duration = Duration::from_secs(1);

pub fn introduce(caller: &Caller, heartbeat_interval: f64) -> Result<NewNode, Fault> {
    if !(1.0..=1800.0).contains(&heartbeat_interval) {
        return Err(Fault::malformed("the heartbeat interval must be from 1 to 1800 s"));
    }
    let interval = Duration::from_secs(heartbeat_interval as u64);
    Ok(caller.by_key().introduce(caller.host.to_string(), interval))
}

fn check_key(caller: &Caller, pem: &[u8]) -> Result<(), Fault> {
    if PublicKey::from_pem(pem).map_err(Fault::malformed)?.fingerprint() != caller.by_key().key.0 {
        let text = "the key in the request is not the one that signed the call";
        return Err(Fault::new(FaultKind::Unauthenticated, text));
    }
    Ok(())
}

pub async fn register(
    api: Arc<Newcomers>,
    caller: Caller,
    request: RegisterNodeFleetRequest,
) -> Result<Node, Fault> {
    check_key(&caller, &request.public_key)?;
    let new = introduce(&caller, USUAL_INTERVAL)?;
    if api.0.listed_keys.is_some() {
        let text = "this server has node authentication: start the SuperNode with a registered key (--auth-supernode-private-key)";
        return Err(Fault::new(FaultKind::Conflict, text));
    }
    let id = api
        .0
        .coordinator
        .transact(|state, now| {
            state.require_room_for(new.key)?;
            Ok(state.register(&new, now))
        })
        .await?;
    Ok(Node { node_id: id.0 })
}

pub async fn activate(
    api: Arc<Joining>,
    (caller, headers): (Caller, HeaderMap),
    request: ActivateNodeRequest,
) -> Result<Node, Fault> {
    check_key(&caller, &request.public_key)?;
    let (fleet, release) =
        (&api.0, Some(releases::of_node(Greeting::Activate, &headers).to_owned()));
    let new = NewNode { release, ..introduce(&caller, request.heartbeat_interval)? };
    let id = fleet
        .coordinator
        .transact(|state, now| {
            // A listed key was admitted, and becomes a node on its first call.
            if fleet.listed_keys.is_some() {
                state.require_room_for(new.key)?;
                state.register(&new, now);
            }
            state.activate(&new, now)
        })
        .await?;
    Ok(Node { node_id: id.0 })
}

/// Registers and activates in one call.
pub async fn create(
    api: Arc<Joining>,
    (caller, headers): (Caller, HeaderMap),
    request: CreateNodeRequest,
) -> Result<CreateNodeResponse, Fault> {
    let (fleet, release) = (&api.0, Some(releases::of_node(Greeting::Create, &headers).to_owned()));
    let new = NewNode { release, ..introduce(&caller, request.heartbeat_interval)? };
    let id = fleet.coordinator.transact(|state, now| {
        state.require_room_for(new.key)?;
        state.register(&new, now);
        state.activate(&new, now)
    });
    Ok(CreateNodeResponse { node: Some(Node { node_id: id.await?.0 }) })
}

/// A SuperNode that pings has joined like any other, and could read no message that it was given.
pub async fn turn_away(fleet: Arc<Fleet>, caller: Caller, _: Empty) -> Result<Empty, Fault> {
    let cause = releases::too_old("SuperNode");
    let removed = fleet.coordinator.as_node(caller.by_key(), |state, id, now| {
        match state.is_enrolled(caller.by_key().key) {
            true => state.drain(id, &cause, now),
            false => state.unregister(id, &cause, Actor::Server, now),
        }
        Ok(())
    });
    removed.await?;
    Err(Fault::new(FaultKind::Conflict, cause))
}

pub async fn deactivate(fleet: Arc<Fleet>, caller: Caller, node: Node) -> Result<Empty, Fault> {
    let done = fleet.coordinator.as_node(caller.naming(Some(node)), |state, id, now| {
        state.deactivate(id, GOODBYE, Actor::Node, now);
        Ok(Empty {})
    });
    done.await
}

pub async fn unregister(fleet: Arc<Fleet>, caller: Caller, node: Node) -> Result<Empty, Fault> {
    leave(fleet, caller, node, |_, _, _| GOODBYE.to_owned()).await
}

async fn leave(
    fleet: Arc<Fleet>,
    caller: Caller,
    node: Node,
    cause: fn(&State, NodeId, Time) -> String,
) -> Result<Empty, Fault> {
    let caller = caller.naming(Some(node));
    let done = fleet.coordinator.transact(|state, now| {
        match caller.id(state) {
            // What an operator has registered, only an operator removes.
            Ok(id) if fleet.listed_keys.is_some() || state.is_enrolled(caller.key) => {
                state.deactivate(id, &cause(state, id, now), Actor::Node, now)
            }
            Ok(id) => state.unregister(id, &cause(state, id, now), Actor::Node, now),
            // A retry finds its node gone.
            Err(Refusal::UnknownKey) if caller.named.is_some_and(|id| state.node(id).is_none()) => {
            }
            Err(refusal) => return Err(refusal),
        }
        Ok(Empty {})
    });
    done.await
}

pub async fn delete(
    fleet: Arc<Fleet>,
    caller: Caller,
    request: DeleteNodeRequest,
) -> Result<Empty, Fault> {
    leave(fleet, caller, request.node.unwrap_or_default(), cause_of_deletion).await
}

fn cause_of_deletion(state: &State, id: NodeId, now: Time) -> String {
    let hold = state.node(id).and_then(|node| node.record.holding.as_ref());
    match hold.is_some_and(|hold| now.since(hold.since) < AT_ONCE) {
        true => format!("{GOODBYE} {}", releases::leaving_at_once()),
        false => GOODBYE.to_owned(),
    }
}

pub async fn heartbeat(
    fleet: Arc<Fleet>,
    caller: Caller,
    request: SendNodeHeartbeatRequest,
) -> Result<SuccessResponse, Fault> {
    fleet.coordinator.heartbeat(caller.naming(request.node)).await?;
    Ok(SuccessResponse { success: true })
}

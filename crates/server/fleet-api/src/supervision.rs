//! What `umbel node` tells the server, and asks of it.

use std::{sync::Arc, time::Duration};

use umbel_coordinator::Token;
use umbel_run_state::{Actor, Attachment, NewNode, Refusal};
use umbel_wire::{Fault, flower::releases::is_version, umbel::*};

use crate::{
    Fleet,
    admission::{Caller, Newcomers},
    membership::introduce,
};

const WATCH_HOLD: Duration = Duration::from_secs(20);
const MAX_CAUSE_BYTES: usize = 1000;

fn clipped(cause: &str) -> &str {
    &cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)]
}

pub async fn attach(
    api: Arc<Newcomers>,
    caller: Caller,
    request: AttachRequest,
) -> Result<AttachResponse, Fault> {
    let AttachRequest { name, labels, recycle, heartbeat_interval, join_token, release } = request;
    umbel_messages::check_node_name(&name)?;
    let release = release.filter(|text| is_version(text));
    let new = NewNode { release, ..introduce(&caller, heartbeat_interval)? };
    let id = api.0.coordinator.transact(|state, now| {
        if let Some(token) = join_token {
            state.join(&new, &name, Token::hash(token.as_bytes()), now)?;
        }
        if !api.0.admits(state, new.key) {
            return Err(Refusal::NotAdmitted);
        }
        state.attach(&new, Attachment { name, labels, recycle }, now)
    });
    Ok(AttachResponse { node_id: id.await?.0 })
}

pub async fn watch(
    fleet: Arc<Fleet>,
    caller: Caller,
    _: WatchRequest,
) -> Result<WatchResponse, Fault> {
    Ok(WatchResponse {
        restart: fleet.coordinator.restart_order(caller.by_key(), WATCH_HOLD).await?,
    })
}

pub async fn report_fault(
    fleet: Arc<Fleet>,
    caller: Caller,
    request: ReportFaultRequest,
) -> Result<ReportFaultResponse, Fault> {
    let done = fleet.coordinator.as_node(caller.by_key(), |state, id, now| {
        state.report_fault(id, clipped(&request.cause), now);
        Ok(ReportFaultResponse {})
    });
    done.await
}

pub async fn detach(
    fleet: Arc<Fleet>,
    caller: Caller,
    request: DetachRequest,
) -> Result<DetachResponse, Fault> {
    let done = fleet.coordinator.as_node(caller.by_key(), |state, id, now| {
        state.deactivate(id, clipped(&request.cause), Actor::Supervisor, now);
        Ok(DetachResponse {})
    });
    done.await
}

//! What `umbel node` tells the server, and asks of it.

use std::{sync::Arc, time::Duration};

use umbel_run_state::{Actor, Attachment};
use umbel_wire::{Fault, umbel::*};

use crate::{Fleet, admission::Caller, membership::introduce};

const WATCH_HOLD: Duration = Duration::from_secs(20);
const MAX_CAUSE_BYTES: usize = 1000;

/// A name of digits alone could be taken for an id.
fn is_valid_name(name: &str) -> bool {
    name.len() <= 64
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        && !name.bytes().all(|byte| byte.is_ascii_digit())
}

fn clipped(cause: &str) -> &str {
    &cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)]
}

pub async fn attach(
    fleet: Arc<Fleet>,
    caller: Caller,
    request: AttachRequest,
) -> Result<AttachResponse, Fault> {
    let AttachRequest { name, labels, recycle, heartbeat_interval } = request;
    if !is_valid_name(&name) {
        return Err(Fault::malformed(
            "a node's name is 1 to 64 of A-Z a-z 0-9 . _ - and not all digits",
        ));
    }
    let new = introduce(&caller, heartbeat_interval)?;
    let attachment = Attachment { name, labels, recycle };
    let id = fleet.coordinator.transact(|state, now| state.attach(&new, attachment, now)).await?;
    Ok(AttachResponse { node_id: id.0 })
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

//! What `umbel node` tells the server, and asks of it.

use std::time::Duration;

use tonic::{Request, Response, Status};
use umbel_coordinator::{Admission, Token};
use umbel_net::admitted;
use umbel_run_state::{Attachment, NewNode, NodeId, Site};
use umbel_wire::{
    Fault, FaultKind, check_name,
    flower::{Empty, object::digest, releases::is_version},
    umbel::{runner::GROUP_REVISION, supervision_server::Supervision, *},
};

use crate::{admission::SignedCaller, membership::introduce};

pub(crate) const WATCH_HOLD: Duration = Duration::from_secs(20);
const MAX_CAUSE_BYTES: usize = 1000;

fn clipped(cause: &str) -> &str {
    &cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)]
}

/// A line break would let a node write a line that does not bear its name.
pub(crate) fn one_line(text: &str) -> String {
    clipped(text).replace(char::is_control, " ")
}

/// Flower reserves the ids 0 and 1.
fn id_of(name: &str) -> NodeId {
    let hash = digest(name.as_bytes());
    NodeId(u64::from_le_bytes(*hash.first_chunk().expect("a hash has 32 bytes")).max(2))
}

fn other_revision() -> Fault {
    let text =
        "`umbel node --virtual` must be of the same release as its server: upgrade the older one";
    Fault::new(FaultKind::Conflict, text)
}

/// A group that had joined before the server's upgrade would otherwise repeat this call in silence.
pub async fn turn_away_group(_: SignedCaller, _: Empty) -> Result<Empty, Fault> {
    Err(other_revision())
}

pub struct Service;

#[tonic::async_trait]
impl Supervision for Service {
    async fn attach(
        &self,
        request: Request<AttachRequest>,
    ) -> Result<Response<AttachResponse>, Status> {
        let (caller, request): (SignedCaller, _) = admitted(request);
        let AttachRequest {
            name,
            labels,
            recycle,
            heartbeat_interval,
            join_token,
            release,
            partitions,
            is_native,
            place_in_job,
            group_revision,
            reviews_runs,
            pause,
            umbel_version,
            python_version,
        } = request;
        if partitions.is_some() && group_revision != GROUP_REVISION {
            return Err(other_revision().into());
        }
        check_name("node", &name)?;
        let release = release.filter(|text| is_version(text));
        let mut new = NewNode { release, ..introduce(&caller, heartbeat_interval)? };
        if caller.ids_follow_names {
            // A run that is resumed on other hosts must find the same ids there.
            new.fresh_id =
                id_of(&place_in_job.map_or(name.clone(), |place| format!("local-{place}")));
        }
        let join_token = join_token.map(|token| Token::hash(token.as_bytes()));
        let partitions = partitions.map(|Partitions { first, count }| {
            let end = first.checked_add(count).filter(|&end| count > 0 && end <= i32::MAX as u32);
            end.map(|end| first..end)
                .ok_or_else(|| Fault::malformed("the group has no valid partitions"))
        });
        let partitions = partitions.transpose()?;
        let supervision = match (is_native, recycle) {
            (true, _) => umbel_run_state::Supervision::Native,
            (false, true) => umbel_run_state::Supervision::Recycling,
            (false, false) => umbel_run_state::Supervision::Supervised,
        };
        let site = Site {
            reviews_runs,
            pause: pause.as_deref().map(one_line),
            umbel_version: umbel_version.filter(|text| is_version(text)),
            python_version: python_version.filter(|text| is_version(text)),
            ..Site::default()
        };
        let signed_at = caller.by_key().signed_at;
        let attachment = Attachment { name, labels, supervision, partitions, site, signed_at };
        let admission = Admission { join_token, is_listed: caller.lists(new.key) };
        let id = caller.coordinator.attach_node(&new, attachment, admission).await?;
        Ok(Response::new(AttachResponse { node_id: id.0, group_revision: GROUP_REVISION }))
    }

    async fn watch(
        &self,
        request: Request<WatchRequest>,
    ) -> Result<Response<WatchResponse>, Status> {
        let (caller, _): (SignedCaller, _) = admitted(request);
        let restart = caller.coordinator.restart_order(caller.by_key(), WATCH_HOLD).await?;
        Ok(Response::new(WatchResponse { restart }))
    }

    async fn report_fault(
        &self,
        request: Request<ReportFaultRequest>,
    ) -> Result<Response<ReportFaultResponse>, Status> {
        let (caller, request): (SignedCaller, _) = admitted(request);
        caller.coordinator.report_node_fault(caller.by_key(), clipped(&request.cause)).await?;
        Ok(Response::new(ReportFaultResponse {}))
    }

    async fn detach(
        &self,
        request: Request<DetachRequest>,
    ) -> Result<Response<DetachResponse>, Status> {
        let (caller, request): (SignedCaller, _) = admitted(request);
        let cause = clipped(&request.cause);
        caller.coordinator.detach_node(caller.by_key(), cause).await?;
        Ok(Response::new(DetachResponse {}))
    }
}

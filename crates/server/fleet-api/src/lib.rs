//! The API that SuperNodes and their supervisors call. It translates and authenticates; all state
//! is the coordinator's.

mod admission;
mod membership;
mod messages;
mod supervision;

use std::{collections::HashSet, sync::Arc, time::Duration};

pub use admission::SignatureChecks;
use umbel_coordinator::Coordinator;
use umbel_net::{Router, Routes, Rpc};
use umbel_run_state::KeyId;

/// A reply's envelope and tree: room for about 200,000 objects.
const REPLY_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Fleet {
    pub coordinator: Coordinator,
    pub signature_checks: SignatureChecks,
    /// Beyond this, a signed timestamp is refused.
    pub max_clock_skew: Duration,
    /// With node authentication: the keys that get in besides those enrolled.
    pub listed_keys: Option<Arc<HashSet<KeyId>>>,
}

impl Fleet {
    pub fn router(self) -> Router {
        let fleet = Arc::new(self);
        let newcomers = Arc::new(admission::Newcomers(Fleet::clone(&fleet)));
        let register = Routes::new(newcomers.clone(), "flwr.proto.Fleet")
            .over_http("/v1/fleet")
            .unary("RegisterNode", membership::register);
        let attach =
            Routes::new(newcomers, "umbel.v1.Supervision").unary("Attach", supervision::attach);
        let join =
            Routes::new(Arc::new(admission::Joining(Fleet::clone(&fleet))), "flwr.proto.Fleet")
                .unary("CreateNode", membership::create)
                .over_http("/v1/fleet")
                .unary("ActivateNode", membership::activate);
        let flower = Routes::new(fleet.clone(), "flwr.proto.Fleet")
            .unary("Ping", membership::turn_away)
            .unary("DeleteNode", membership::delete)
            .over_http("/v1/fleet")
            .unary("DeactivateNode", membership::deactivate)
            .unary("UnregisterNode", membership::unregister)
            .unary("SendNodeHeartbeat", membership::heartbeat)
            .unary("PullMessages", messages::pull)
            .unary(Rpc::limited("PushMessages", REPLY_BYTES), messages::push)
            .unary("GetRun", messages::get_run)
            .unary("GetFab", messages::get_fab)
            .raw("PushObject", messages::push_object)
            .replying("PullObject", messages::pull_object)
            .unary("ConfirmMessageReceived", messages::confirm);
        let supervision = Routes::new(fleet, "umbel.v1.Supervision")
            .unary("Watch", supervision::watch)
            .unary("ReportFault", supervision::report_fault)
            .unary("Detach", supervision::detach);
        Router::default().with(register).with(attach).with(join).with(flower).with(supervision)
    }
}

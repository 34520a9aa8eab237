//! The API that SuperNodes and their supervisors call. It translates and authenticates; all state
//! is the coordinator's.

mod admission;
mod membership;
mod messages;
mod review;
mod runner;
mod sharing;
mod supervision;

use std::sync::Arc;

pub use admission::{Fleet, SignatureChecks};
use umbel_net::{Router, Routes, Rpc};
use umbel_wire::umbel::{
    runner::{INLINE_BYTES, PIECE_BYTES},
    supervision_server::{SERVICE_NAME, SupervisionServer},
};

/// A reply's envelope and tree: room for about 200,000 objects.
const REPLY_BYTES: usize = 16 << 20;
/// Room for a thousand refusals, each with its reason.
const REVIEW_BYTES: usize = 1 << 20;

impl Fleet {
    pub fn router(self: &Arc<Self>) -> Router {
        let newcomers = Arc::new(admission::Newcomers(self.clone()));
        let register = Routes::new(newcomers.clone(), "flwr.proto.Fleet")
            .over_http("/v1/fleet")
            .unary("RegisterNode", membership::register);
        let supervisors = SupervisionServer::new(supervision::Service);
        let attach =
            Routes::new(newcomers, SERVICE_NAME).generated(supervisors.clone(), ["Attach"]);
        let join = Routes::new(Arc::new(admission::Joining(self.clone())), "flwr.proto.Fleet")
            .unary("CreateNode", membership::create)
            .over_http("/v1/fleet")
            .unary("ActivateNode", membership::activate);
        let flower = Routes::new(self.clone(), "flwr.proto.Fleet")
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
        let runner = Routes::new(self.clone(), "umbel.v1.runner.NodeRunner")
            .unary("Take", runner::take)
            .unary("Confirm", runner::confirm)
            .unary(Rpc::limited("Reply", REPLY_BYTES), runner::reply)
            .unary("Watch", runner::watch)
            .unary(Rpc::limited("Review", REVIEW_BYTES), review::review)
            .unary("ListSpent", runner::list_spent)
            .unary(Rpc::limited("Share", 2 * INLINE_BYTES as usize), sharing::share)
            .unary(Rpc::limited("ShareFile", 2 * PIECE_BYTES as usize), sharing::share_file);
        let old_groups = Routes::new(self.clone(), "umbel.v1.runner.GroupRunner")
            .unary("Watch", supervision::turn_away_group);
        let supervision = Routes::new(self.clone(), SERVICE_NAME)
            .generated(supervisors, ["Watch", "ReportFault", "Detach"]);
        Router::default()
            .with(register)
            .with(attach)
            .with(join)
            .with(flower)
            .with(runner)
            .with(old_groups)
            .with(supervision)
    }
}

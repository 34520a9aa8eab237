//! What a SuperNode is doing, as far as its calls show.

use std::sync::Arc;

use parking_lot::Mutex;

/// The calls that the relay treats differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FleetCall {
    Create,
    Join,
    Leave,
    Heartbeat,
    Pull,
    Download,
    Confirm,
    Upload,
    Other,
}

impl FleetCall {
    /// `None` outside the Fleet API: the SuperNode does not get to supervise itself.
    pub fn at(path: &str) -> Option<Self> {
        let name = path.strip_prefix("/flwr.proto.Fleet/").or(path.strip_prefix("/v1/fleet/"))?;
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return None;
        }
        Some(match name.replace('-', "").to_ascii_lowercase().as_str() {
            "createnode" => Self::Create,
            "registernode" | "activatenode" => Self::Join,
            "deletenode" | "deactivatenode" | "unregisternode" => Self::Leave,
            "sendnodeheartbeat" => Self::Heartbeat,
            "pullmessages" => Self::Pull,
            "pullobject" | "getfab" => Self::Download,
            "confirmmessagereceived" => Self::Confirm,
            "pushmessages" | "pushobject" => Self::Upload,
            _ => Self::Other,
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum NodePhase {
    /// Has not called yet.
    #[default]
    Starting,
    /// Joining, pulling or downloading: it needs nothing but the server.
    Fetching,
    /// Has a whole message, and waits for its ClientApp's reply.
    Working,
    /// Sends the reply, piece by piece as the ClientApp hands it over.
    Replying,
    /// As `Replying`, after a failed call: it may be sleeping before another try.
    Retrying,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Activity {
    pub phase: NodePhase,
    /// Calls begun so far, heartbeats among them.
    pub calls: u64,
    /// Calls begun so far by its main loop.
    pub steps: u64,
    /// Calls of its main loop that are under way.
    pub open: u32,
}

#[derive(Default)]
pub(crate) struct Tracker(Mutex<Activity>);

impl Tracker {
    pub fn now(&self) -> Activity {
        *self.0.lock()
    }

    pub fn begin(self: &Arc<Self>, rpc: FleetCall) -> OpenCall {
        let mut activity = self.0.lock();
        activity.calls += 1;
        if rpc != FleetCall::Heartbeat {
            activity.steps += 1;
            activity.open += 1;
            activity.phase = match (rpc, activity.phase) {
                (FleetCall::Upload, NodePhase::Retrying) => NodePhase::Retrying,
                (FleetCall::Upload, _) => NodePhase::Replying,
                (FleetCall::Other, phase) if phase != NodePhase::Starting => phase,
                _ => NodePhase::Fetching,
            };
        }
        OpenCall { tracker: self.clone(), rpc, succeeded: false }
    }
}

/// Counts as failed unless told otherwise, since a caller that gives up only drops it.
pub(crate) struct OpenCall {
    tracker: Arc<Tracker>,
    rpc: FleetCall,
    succeeded: bool,
}

impl OpenCall {
    pub fn succeed(mut self) {
        self.succeeded = true;
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        let mut activity = self.tracker.0.lock();
        if self.rpc != FleetCall::Heartbeat {
            activity.open -= 1;
        }
        activity.phase = match (self.rpc, self.succeeded, activity.phase) {
            (FleetCall::Confirm, true, NodePhase::Fetching) => NodePhase::Working,
            (FleetCall::Upload, false, NodePhase::Replying) => NodePhase::Retrying,
            (_, _, phase) => phase,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_protocols_name_the_same_calls_and_nothing_else_passes() {
        assert_eq!(FleetCall::at("/flwr.proto.Fleet/PullMessages"), Some(FleetCall::Pull));
        assert_eq!(FleetCall::at("/v1/fleet/pull-messages"), Some(FleetCall::Pull));
        for path in ["/umbel.v1.Supervision/Detach", "/v1/control/stop-run", "/v1/fleet/../x"] {
            assert_eq!(FleetCall::at(path), None);
        }
    }

    #[test]
    fn only_an_accepted_confirmation_starts_the_work() {
        let tracker = Arc::<Tracker>::default();
        drop(tracker.begin(FleetCall::Confirm));
        assert_eq!(tracker.now().phase, NodePhase::Fetching);
        tracker.begin(FleetCall::Confirm).succeed();
        drop(tracker.begin(FleetCall::Heartbeat));
        assert_eq!(
            tracker.now(),
            Activity { phase: NodePhase::Working, calls: 3, steps: 2, open: 0 }
        );
    }

    #[test]
    fn one_failed_upload_among_parallel_ones_is_remembered_until_the_next_pull() {
        let tracker = Arc::<Tracker>::default();
        drop(tracker.begin(FleetCall::Upload));
        tracker.begin(FleetCall::Upload).succeed();
        assert_eq!(tracker.now().phase, NodePhase::Retrying);
        let _pull = tracker.begin(FleetCall::Pull);
        assert_eq!((tracker.now().phase, tracker.now().open), (NodePhase::Fetching, 1));
    }
}

//! What is known about a node.

use std::{collections::BTreeMap, fmt, time::Duration};

use strum::{Display, EnumString, VariantArray};

use super::sites::ReviewOrder;
use crate::{HumanDuration, KeyId, MessageId, NodeId, PullId, RunId, Site, Time};

/// A node that has been away for longer is taken to be gone, and no run waits for it unasked.
pub(super) const RECENTLY: Duration = Duration::from_hours(1);

/// What operators see. It follows from presence, hold, drain and pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum NodeState {
    Registered,
    Ready,
    Busy,
    Lingering,
    Stalled,
    Offline,
    Drained,
    /// By its site. It is given no messages, and the runs that it takes part in wait for it.
    Paused,
    Unregistered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Presence {
    Registered,
    Connected,
    /// Alive, and past a deadline for pulling or answering.
    Stalled,
    /// Broken, by the word of a supervisor that is restarting it.
    Restarting,
    Offline,
    Unregistered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Supervision {
    None,
    Supervised,
    /// Supervised, and restarted after each run that it worked for.
    Recycling,
    /// Umbel's own node, which calls ClientApps itself and keeps their `context.state`.
    Native,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum HoldPhase {
    Downloading,
    /// The server has lost the objects. The node may have them all, or be denied the next.
    Withdrawn,
    /// A download was denied, so the confirmation must be too.
    Denied,
    Working,
}

/// A *group* is one process that is many *virtual* nodes. It makes their calls, so their signs of
/// life are its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    Real,
    /// No run is shown the group itself.
    Group,
    Virtual {
        group: NodeId,
        partition: u32,
    },
}

/// The one message that a node has taken. It outlasts the message and its run, because the node
/// carries on with it until it pulls again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hold {
    pub run: RunId,
    pub message: MessageId,
    pub kind: String,
    pub since: Time,
    pub phase: HoldPhase,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRecord {
    pub id: NodeId,
    pub key: KeyId,
    pub kind: NodeKind,
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub supervision: Supervision,
    /// An operator or a join token has vouched for its key.
    pub enrolled: bool,
    /// The host that it last connected from.
    pub address: String,
    /// What its latest process showed of its software.
    pub release: Option<String>,
    pub heartbeat_interval: Duration,
    pub registered_at: Time,
    pub presence: Presence,
    /// The operator's reason.
    pub drained: Option<String>,
    pub site: Site,
    pub holding: Option<Hold>,
    /// Its process has worked for a run, and keeps memory from it.
    pub used: bool,
    pub state: NodeState,
    pub since: Time,
    pub reason: String,
}

/// What the end of a connection, or of a held pull, says about its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// Nothing, as when a pull is answered or a proxy closes its connection after each call.
    Routine,
    /// The node's side went away.
    HungUp,
}

/// Signs of life seen by this server process.
#[derive(Clone, Debug, Default)]
pub struct Liveness {
    pub last_call: Option<Time>,
    pub last_heartbeat: Option<Time>,
    pub last_pull: Option<Time>,
    /// Seconds that its clock is ahead of ours.
    pub skew: f64,
    pub(crate) reported_skew: f64,
    /// Why its process has said that it leaves, while a run awaits its return.
    pub(crate) farewell: Option<String>,
    /// By the number of their lane.
    pub(crate) pulls: BTreeMap<u32, LatestPull>,
    /// Of a group: the number that its process has drawn.
    pub(crate) process: Option<u64>,
    pub(crate) displaced_pulls: DisplacedPulls,
    /// When it last ended a pull, connected or let go of a message.
    pub(crate) idle_since: Time,
    /// Since when it has been free to take a message.
    pub(crate) free_since: Time,
    pub(crate) reviews: ReviewOrder,
    /// Set while it would be offline, if its runs did not wait for it.
    pub outage: Option<NodeOutage>,
}

#[derive(Clone, Debug)]
pub struct NodeOutage {
    pub(crate) cause: String,
    /// How long it may be silent in all.
    pub(crate) patience: Duration,
}

impl fmt::Display for NodeOutage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let patience = HumanDuration(self.patience);
        write!(f, "{}, and is awaited until it has been silent for {patience}", self.cause)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct LatestPull {
    /// `None` once it has been answered.
    pub held: Option<PullId>,
    /// By the node's own clock.
    pub signed_at: Time,
}

/// Pulls that displaced a held one. Two processes with one key do that to each other every few
/// seconds; one process does it only after a timeout.
#[derive(Clone, Debug, Default)]
pub(crate) struct DisplacedPulls {
    pub last: Time,
    pub in_a_row: u32,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub record: NodeRecord,
    pub liveness: Liveness,
}

impl NodeRecord {
    pub(crate) fn holds(&self, run: RunId, message: MessageId) -> Option<HoldPhase> {
        let hold = self.holding.as_ref()?;
        (hold.run == run && hold.message == message).then_some(hold.phase)
    }

    /// The group of a virtual node.
    pub fn group(&self) -> Option<NodeId> {
        match self.kind {
            NodeKind::Virtual { group, .. } => Some(group),
            NodeKind::Real | NodeKind::Group => None,
        }
    }

    pub fn partition(&self) -> Option<u32> {
        match self.kind {
            NodeKind::Virtual { partition, .. } => Some(partition),
            NodeKind::Real | NodeKind::Group => None,
        }
    }

    pub fn is_group(&self) -> bool {
        matches!(self.kind, NodeKind::Group)
    }

    /// Sorts named nodes first, and `gpu-9` before `gpu-10`. Virtual nodes come last, in the order
    /// of their partitions, however those are spread over groups.
    pub(crate) fn listing_key(&self) -> impl Ord + use<> {
        let name = self.name.as_ref().filter(|_| self.partition().is_none());
        let bytes = name.map_or(&[][..], |name| name.as_bytes());
        let parts = bytes.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let width = |part: &[u8]| if part[0].is_ascii_digit() { part.len() } else { usize::MAX };
        let parts: Vec<_> = parts.map(|part| (width(part), part.to_vec())).collect();
        (self.partition(), name.is_none(), parts, self.id)
    }

    /// Whether a message to it has a chance of an answer.
    pub(crate) fn takes_messages(&self) -> bool {
        use NodeState::{Busy, Lingering, Paused, Ready};
        matches!(self.state, Ready | Busy | Lingering | Paused)
    }

    pub(crate) fn has_left_lately(&self, now: Time) -> bool {
        self.state == NodeState::Offline && now.since(self.since) < RECENTLY
    }
}

/// The node as a sentence names it.
impl fmt::Display for NodeRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) if self.is_group() => write!(f, "group {name}"),
            Some(name) => write!(f, "node {name}"),
            None => write!(f, "node {} ({})", self.id, self.address),
        }
    }
}

/// A node's place in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Participation {
    Shown,
    /// Its present process has taken a message of the run, and may keep state for it.
    Worked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParticipantRecord {
    pub run: RunId,
    pub node: NodeId,
    pub participation: Participation,
}

//! Events: the history that `umbel events` shows.

use std::str::FromStr;

use strum::{Display, EnumString};

use crate::{CampaignStatus, NodeId, NodeState, RunId, RunStatus, Time};

/// Who brought a transition about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Actor {
    Node,
    Supervisor,
    App,
    Executor,
    Operator,
    Server,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Subject {
    Run,
    Node,
    Server,
}

/// What happened: something entered a state, or there was an incident.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub enum EventKind {
    Node(NodeState),
    Run(RunStatus),
    #[display("{CAMPAIGN_PREFIX}{_0}")]
    Campaign(CampaignStatus),
    Incident(Incident),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Incident {
    /// A run lost a node or a reply.
    Short,

    // What a site says of a run.
    Undecided,
    Accepted,
    Refused,

    // Of a node.
    Restarted,
    ClockSkew,
    DuplicateKey,
    Enrolled,
    Labelled,
    /// Its site has changed its pause, and its state stays as it was.
    PauseChanged,
    /// It has missed its deadline for calling, and its runs wait for it.
    OutOfTouch,

    // Of the server.
    Started,
    Stopping,
    Swept,

    // What operators do, for the audit trail.
    Backup,
    Pruned,
    LoginApproved,
    TokenCreated,
    TokenRevoked,
    FederationCreated,
    FederationJoined,
    FederationLeft,
    FederationArchived,
    SimulationConfigured,
    CampaignForgotten,
}

const CAMPAIGN_PREFIX: &str = "campaign-";

impl FromStr for EventKind {
    type Err = strum::ParseError;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        (word.parse().map(Self::Node))
            .or_else(|_| word.parse().map(Self::Run))
            .or_else(|_| word.parse().map(Self::Incident))
            .or_else(|_| {
                word.strip_prefix(CAMPAIGN_PREFIX).unwrap_or("").parse().map(Self::Campaign)
            })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub at: Time,
    pub subject: Subject,
    pub run: Option<RunId>,
    pub node: Option<NodeId>,
    pub kind: EventKind,
    /// A sentence for people. No code reads it, so it can be reworded freely.
    pub cause: String,
    pub actor: Actor,
    /// The operator's account, where the server has accounts.
    pub account: Option<String>,
    /// Set for the two events that every message brings about, which a node's history leaves out.
    pub is_routine: bool,
}

/// Why something happens, and who brings it about.
#[derive(Clone, Copy)]
pub(crate) struct Cause<'a> {
    pub actor: Actor,
    pub text: &'a str,
    pub is_routine: bool,
}

impl Actor {
    pub(crate) fn because(self, text: &str) -> Cause<'_> {
        Cause { actor: self, text, is_routine: false }
    }
}

impl Cause<'_> {
    pub fn routine(self) -> Self {
        Self { is_routine: true, ..self }
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn each_kind_is_read_back_from_its_word() {
        let kinds = (NodeState::VARIANTS.iter().copied().map(EventKind::Node))
            .chain(RunStatus::VARIANTS.iter().copied().map(EventKind::Run))
            .chain(CampaignStatus::VARIANTS.iter().copied().map(EventKind::Campaign))
            .chain([Incident::CampaignForgotten, Incident::Started].map(EventKind::Incident));
        for kind in kinds {
            assert_eq!(kind.to_string().parse(), Ok(kind));
        }
    }
}

//! Umbel's own API: the messages of `proto/umbel/`.

mod json;
pub mod reports;
pub mod runner;

use std::fmt;

tonic::include_proto!("umbel.v1");

/// Raise it when a field of the Operator service changes its type or its meaning.
pub const REVISION: u32 = 4;

impl fmt::Display for event::Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NodeState(number) => NodeState::try_from(number).unwrap_or_default().fmt(f),
            Self::RunStatus(number) => RunStatus::try_from(number).unwrap_or_default().fmt(f),
            Self::Incident(number) => Incident::try_from(number).unwrap_or_default().fmt(f),
            Self::CampaignStatus(number) => {
                write!(f, "campaign-{}", CampaignStatus::try_from(number).unwrap_or_default())
            }
        }
    }
}

impl serde::Serialize for event::Kind {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

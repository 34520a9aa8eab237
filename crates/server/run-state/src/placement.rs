//! Where a run may go. It starts only when enough of those nodes are ready, and nothing stands in
//! for them.

use std::{collections::BTreeSet, num::NonZeroU32, time::Duration};

use serde::{Deserialize, Deserializer, Serialize};

use crate::{
    Labels, Limit, Node, NodeId, NodeRecord, RunRecord, Span, State, Time, roster::abridge,
};

/// Flower's ids of federations start with an account. Here all are the server's.
pub const FEDERATION_PREFIX: &str = "@none/";
const USUAL_WAIT: Duration = Duration::from_hours(1);

/// A node must meet every condition that is given. This is also its form in TOML.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Placement {
    /// Without it: all that are named or in the federation, else one.
    pub min_nodes: Option<NonZeroU32>,
    /// Names or ids.
    pub nodes: Option<BTreeSet<String>>,
    #[serde(deserialize_with = "bare_name")]
    pub federation: Option<String>,
    pub wait: Option<Limit>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

/// `flwr` prints a federation's name with an account in front.
fn bare_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let id = String::deserialize(deserializer)?;
    Ok(Some(id.strip_prefix(FEDERATION_PREFIX).unwrap_or(&id).to_owned()))
}

impl Placement {
    /// Such a run starts with whatever nodes there are, even none.
    pub fn is_anywhere(&self) -> bool {
        *self == Self::default()
    }

    /// Whether it picks some nodes out of all.
    pub fn selects(&self) -> bool {
        self.nodes.is_some() || self.federation.is_some() || !self.labels.is_empty()
    }

    /// Takes from `base` each setting that it lacks.
    pub fn over(self, base: Self) -> Self {
        Self {
            min_nodes: self.min_nodes.or(base.min_nodes),
            nodes: self.nodes.or(base.nodes),
            federation: self.federation.or(base.federation),
            wait: self.wait.or(base.wait),
            labels: base.labels.into_iter().chain(self.labels).collect(),
        }
    }

    /// Why no nodes could ever meet it.
    pub fn check(&self) -> Result<(), String> {
        match (self.nodes.as_ref().map(BTreeSet::len), self.min_nodes) {
            (Some(0), _) => Err("`nodes` is empty; leave it out to use any node".to_owned()),
            (Some(named), Some(least)) if least.get() as usize > named => {
                Err(format!("`min-nodes` is {least}, but `nodes` names only {named}"))
            }
            _ => Ok(()),
        }
    }

    fn names(&self, node: &NodeRecord) -> bool {
        self.nodes.as_ref().is_none_or(|names| {
            node.name.as_ref().is_some_and(|name| names.contains(name))
                || names.contains(&node.id.to_string())
        })
    }

    fn missing_label(&self, node: &NodeRecord) -> Option<String> {
        let missing = self.labels.iter().find(|&(key, value)| node.labels.get(key) != Some(value));
        missing.map(|(key, value)| format!("{key}={value}"))
    }
}

impl State {
    pub(crate) fn suits(&self, placement: &Placement, node: &NodeRecord) -> bool {
        placement.names(node)
            && placement.missing_label(node).is_none()
            && self.members(placement).is_none_or(|members| members.contains(&node.id))
    }

    fn members(&self, placement: &Placement) -> Option<&BTreeSet<NodeId>> {
        static NOBODY: BTreeSet<NodeId> = BTreeSet::new();
        let federation = self.federation(placement.federation.as_deref()?);
        Some(federation.map_or(&NOBODY, |federation| &federation.nodes))
    }

    /// How many nodes it asks for, if it says.
    pub(crate) fn minimum(&self, placement: &Placement) -> Option<usize> {
        (placement.min_nodes.map(|least| least.get() as usize))
            .or_else(|| placement.nodes.as_ref().map(BTreeSet::len))
            .or_else(|| self.members(placement).map(|members| members.len().max(1)))
    }

    /// How many suitable nodes are ready and how many are needed, while those are too few.
    pub(crate) fn shortfall(&self, placement: &Placement, now: Time) -> Option<(usize, usize)> {
        let needed = self.minimum(placement).unwrap_or(usize::from(!placement.is_anywhere()));
        let is_ready =
            |node: &&Node| self.can_offer(node, now) && self.suits(placement, &node.record);
        let ready = self.nodes().filter(is_ready).take(needed).count();
        (ready < needed).then_some((ready, needed))
    }

    /// As in "3 of 5 ready; gpu-04 stalled, gpu-05 never seen".
    pub(crate) fn describe_shortfall(&self, placement: &Placement, now: Time) -> Option<String> {
        let (ready, needed) = self.shortfall(placement, now)?;
        let obstacle = |node: &Node| self.obstacle(placement, node, now);
        let absent: Vec<_> = match (&placement.nodes, self.members(placement)) {
            (Some(names), _) => (names.iter())
                .filter_map(|name| match self.find_node(name) {
                    Ok(id) => obstacle(&self.nodes[&id]),
                    Err(_) => Some(format!("{name} never seen")),
                })
                .collect(),
            (None, Some(members)) => (members.iter())
                .filter_map(|id| match self.nodes.get(id) {
                    Some(node) => obstacle(node),
                    None => Some(format!("{id} unregistered")),
                })
                .collect(),
            (None, None) => (self.nodes())
                .filter(|node| self.suits(placement, &node.record))
                .filter_map(obstacle)
                .collect(),
        };
        let why = match absent.len() {
            0 => format!("no {}node {}", if ready > 0 { "other " } else { "" }, wish(placement)),
            count => abridge(absent.into_iter(), count),
        };
        Some(format!("{ready} of {needed} ready; {why}"))
    }

    fn obstacle(&self, placement: &Placement, node: &Node, now: Time) -> Option<String> {
        let record = &node.record;
        let what = match (placement.missing_label(record), &placement.federation) {
            (Some(label), _) => format!("lacks the label {label}"),
            (None, Some(name)) if !self.suits(placement, record) => {
                format!("is not in federation {name}")
            }
            _ if self.can_offer(node, now) => return None,
            _ if record.takes_messages() && node.pulse.last_call.is_none() => {
                "not heard since the server started".to_owned()
            }
            _ if record.takes_messages() && self.cut.contains_key(&record.id) => {
                "disconnected".to_owned()
            }
            _ => record.state.to_string(),
        };
        Some(format!("{} {what}", record.name.clone().unwrap_or_else(|| record.id.to_string())))
    }

    /// The deadline counts from the submission, but nodes get time to find a restarted server.
    pub(crate) fn placement_overdue(&self, run: &RunRecord, now: Time) -> Option<String> {
        let placement = &run.terms.placement;
        let wait = placement.wait.map_or(Some(USUAL_WAIT), |limit| limit.0)?;
        let grace = wait.min(self.settings.restart_grace);
        if run.is_simulation()
            || now.since(run.submitted_at) <= wait
            || self.charged(run.submitted_at, now) <= grace
        {
            return None;
        }
        let shortfall = self.describe_shortfall(placement, now)?;
        Some(format!("its nodes did not come within {}: {shortfall}", Span(wait)))
    }
}

/// Follows "no node".
fn wish(placement: &Placement) -> String {
    let labels: Vec<_> = placement.labels.iter().map(|(k, v)| format!("{k}={v}")).collect();
    match &placement.federation {
        Some(name) => format!("is in federation {name}"),
        None if labels.is_empty() => "is known".to_owned(),
        None => format!("has the labels {}", labels.join(", ")),
    }
}

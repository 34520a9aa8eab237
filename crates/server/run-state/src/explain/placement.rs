//! Says which nodes a run lacks, and why.

use std::collections::BTreeSet;

use super::{Explainer, abridge_to};
use crate::{Node, NodeId, NodeState, Placement, RunRecord, Time};

const MOST_NAMED: usize = 10;

impl Explainer<'_> {
    /// Names the nodes, each with its site's objection to the run, or its state and the reason for it.
    pub(crate) fn name_all(&self, nodes: &[&Node], run: &RunRecord) -> String {
        let named = nodes.iter().map(|node| match self.objection(node, run) {
            Some(objection) if node.record.state != NodeState::Paused => {
                format!("{} (its site {objection})", node.record)
            }
            _ => format!("{} ({}: {})", node.record, node.record.state, self.reason(node)),
        });
        abridge_to(MOST_NAMED, named)
    }

    /// Names the nodes, each with its state unless it is ready. The server may have forgotten some.
    pub(crate) fn name_ids(&self, ids: &BTreeSet<NodeId>) -> String {
        let known = self.nodes.in_groups(ids.iter().filter_map(|&id| self.nodes.get(id)));
        let known = known.into_iter().map(|Node { record, .. }| match record.state {
            NodeState::Ready | NodeState::Busy => record.to_string(),
            state => format!("{record} ({state})"),
        });
        let forgotten = ids.iter().filter(|&&id| self.nodes.get(id).is_none());
        let mut all: Vec<_> =
            known.chain(forgotten.map(|id| format!("node {id} (removed)"))).collect();
        all.sort();
        abridge_to(MOST_NAMED, all)
    }

    /// Which nodes a pending run lacks, if it lacks any.
    pub(crate) fn describe_lack(&self, run: &RunRecord, now: Time) -> Option<String> {
        self.describe_shortfall(run, now).or_else(|| {
            let known = self.nodes.missed(run, now, now);
            let known = known.filter(|_| run.options.awaits_known_nodes);
            let missed = self.nodes.in_groups(known.chain(self.nodes.awaited_by(run, now)));
            (!missed.is_empty()).then(|| {
                format!(
                    "{}; `umbel nodes remove NODE` ends the wait for one that is gone for good",
                    self.name_all(&missed, run)
                )
            })
        })
    }

    /// As in "3 of 5 ready; gpu-04 stalled, gpu-05 never seen".
    fn describe_shortfall(&self, run: &RunRecord, now: Time) -> Option<String> {
        let placement = &run.options.placement;
        let (ready, needed) = self.nodes.shortfall(run, now)?;
        let obstacle = |node: &Node| self.obstacle(run, node, now);
        let absent: Vec<_> = match (&placement.nodes, self.nodes.members(placement)) {
            (Some(names), _) => (names.iter())
                .filter_map(|name| match self.nodes.find(name) {
                    Ok(id) => self.nodes.get(id).and_then(obstacle),
                    Err(_) => Some(format!("{name} never seen")),
                })
                .collect(),
            (None, Some(members)) => (members.iter())
                .filter_map(|id| match self.nodes.get(*id) {
                    Some(node) => obstacle(node),
                    None => Some(format!("{id} unregistered")),
                })
                .collect(),
            (None, None) => {
                let suitable =
                    self.nodes.iter().filter(|node| self.nodes.suits(placement, &node.record));
                self.nodes.in_groups(suitable).into_iter().filter_map(obstacle).collect()
            }
        };
        let why = match absent.len() {
            0 => format!("no {}node {}", if ready > 0 { "other " } else { "" }, wish(placement)),
            _ => abridge_to(MOST_NAMED, absent),
        };
        Some(format!("{ready} of {needed} ready; {why}"))
    }

    fn obstacle(&self, run: &RunRecord, node: &Node, now: Time) -> Option<String> {
        let (placement, record) = (&run.options.placement, &node.record);
        let what =
            match (placement.missing_label(&self.nodes.caller(node).record), &placement.federation)
            {
                (Some(label), _) => format!("lacks the label {label}"),
                (None, Some(name)) if !self.nodes.meets(placement, record) => {
                    format!("is not in federation {name}")
                }
                _ if record.state == NodeState::Paused => format!("paused ({})", record.reason),
                _ if let Some(objection) = self.objection(node, run) => objection,
                _ if self.nodes.can_offer(node, now) => return None,
                _ if self.nodes.caller(node).liveness.outage.is_some() => "out of touch".to_owned(),
                _ if record.takes_messages() && node.liveness.last_call.is_none() => {
                    "not heard since the server started".to_owned()
                }
                _ if record.takes_messages() && self.nodes.disconnected_at(record.id).is_some() => {
                    "disconnected".to_owned()
                }
                _ => record.state.to_string(),
            };
        Some(format!("{} {what}", record.name.clone().unwrap_or_else(|| record.id.to_string())))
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

//! A group joins with its virtual nodes. Their messages take the same way as those of real nodes.

use std::ops::Range;

use super::State;
use crate::{Actor, KeyId, NewNode, NodeId, NodeKind, NodeRecord, Refusal, Time};

impl State {
    /// Makes the node a group with exactly these partitions, or with `None` a real node.
    pub(super) fn set_members(
        &mut self,
        id: NodeId,
        new: &NewNode,
        partitions: Option<Range<u32>>,
        now: Time,
    ) {
        let wanted = partitions.clone().unwrap_or_default();
        let is_left_out = |node: &&NodeRecord| !wanted.contains(&node.partition().unwrap_or(0));
        let left_out = self.nodes.virtual_nodes(id).filter(is_left_out).map(|node| node.id);
        for member in left_out.collect::<Vec<_>>() {
            self.unregister(member, "its group no longer has it", Actor::Supervisor, now);
        }
        self.nodes.set_kind(id, partitions.map_or(NodeKind::Real, |_| NodeKind::Group));
        let NodeRecord { name, drained, .. } = self.nodes.record(id).clone();
        let cause = Actor::Supervisor.because("its group has joined").routine();
        for partition in wanted {
            let fresh_id = NodeId(id.0.wrapping_add(u64::from(partition) + 1).max(2));
            let new = NewNode { key: KeyId::of_member(id, partition), fresh_id, ..new.clone() };
            let kind = NodeKind::Virtual { group: id, partition };
            let member = self.nodes.register(&new, kind, cause, &mut self.cx, now);
            self.nodes
                .rename(member, format!("{}:{partition}", name.as_deref().unwrap_or_default()));
            drained.iter().for_each(|reason| self.nodes.set_drained(member, Some(reason)));
        }
    }

    /// Refuses a second process with a group's key, which would have other states for its nodes.
    /// `process` is a number that each has drawn.
    pub fn require_sole_process(
        &mut self,
        caller: NodeId,
        process: u64,
        now: Time,
    ) -> Result<(), Refusal> {
        self.nodes.require_sole_process(caller, process, &mut self.cx, now)
    }
}

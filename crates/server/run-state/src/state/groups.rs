//! A group joins, and takes and answers the messages of its virtual nodes in batches.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use super::State;
use crate::{
    Actor, Envelope, ErrorCode, HoldPhase, KeyId, MessageId, NewNode, NodeId, NodeKind, NodeRecord,
    NodeState, ObjectId, ObjectSource, Presence, Refusal, Reply, RunId, RunRecord, Time, Topic,
};

/// The virtual nodes that one of a group's workers serves in one run.
#[derive(Clone, Copy, Debug)]
pub struct Lane {
    pub run: RunId,
    /// It serves the partitions that leave this remainder when divided by `of`.
    pub number: u32,
    pub of: u32,
}

impl Lane {
    fn serves(self, group: NodeId, node: &NodeRecord) -> bool {
        node.group() == Some(group)
            && node.partition().and_then(|part| part.checked_rem(self.of)) == Some(self.number)
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct GroupOrders {
    /// These have messages for the group, which does not know them yet.
    pub new_runs: Vec<RunRecord>,
    pub ended_runs: Vec<RunId>,
    /// Its nodes are too late to answer these.
    pub overdue: Vec<MessageId>,
}

/// Joining.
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
}

/// Messages.
impl State {
    pub(super) fn wake_group(&mut self, group: NodeId) {
        self.cx.wake(Topic::Inbox(group));
        self.cx.wake(Topic::Orders(group));
    }

    fn is_in(&self, group: NodeId, id: NodeId) -> bool {
        self.nodes.get(id).is_some_and(|node| node.record.group() == Some(group))
    }

    /// Refuses a second process with the group's key, which would have other states for its nodes.
    /// `process` is a number that each has drawn.
    pub fn require_sole_process(
        &mut self,
        group: NodeId,
        process: u64,
        now: Time,
    ) -> Result<(), Refusal> {
        self.nodes.require_sole_process(group, process, &mut self.cx, now)
    }

    /// Writes into the log of a run that the group takes part in.
    pub fn take_group_remarks(&mut self, group: NodeId, run: RunId, remarks: &[String], now: Time) {
        if !remarks.is_empty() && self.nodes.has_part_in(group, run) {
            let name = self.nodes.name(group);
            remarks.iter().for_each(|text| self.remark(run, &format!("{name} {text}"), now));
        }
    }

    /// `known` are the runs that the group works for.
    pub fn group_orders(&self, group: NodeId, known: &[RunId]) -> GroupOrders {
        // A call that the group's last process left behind may have taken all of a run's messages.
        // Only a lane of this process can hand them back.
        let is_held = |run| {
            self.nodes
                .holders(group)
                .any(|node| node.holding.as_ref().is_some_and(|hold| hold.run == run))
        };
        let is_new = |run: &&RunRecord| {
            !known.contains(&run.id)
                && (self.messages.queue(run.id).any(|(id, _)| self.is_in(group, id))
                    || is_held(run.id))
        };
        let stalled = self.nodes.holders(group).filter(|node| node.presence == Presence::Stalled);
        GroupOrders {
            new_runs: self.runs.iter().filter(is_new).cloned().collect(),
            ended_runs: known.iter().copied().filter(|&run| !self.runs.is_running(run)).collect(),
            overdue: stalled.filter_map(|node| Some(node.holding.as_ref()?.message)).collect(),
        }
    }

    /// A run, for a group that has one of its messages.
    pub fn run_for_group(&self, group: NodeId, run: RunId) -> Result<&RunRecord, Refusal> {
        let record = self.runs.running(run)?;
        let has_one = self.messages.of_run(run).any(|message| self.is_in(group, message.node));
        if has_one { Ok(record) } else { Err(Refusal::NotYourRun(run)) }
    }

    /// Confirms the messages that the lane has `begun`. Of the others that its nodes hold, those that
    /// it never began are queued again, and the rest fail. `sent_at` is by the group's clock.
    pub fn settle_lane(
        &mut self,
        group: NodeId,
        lane: Lane,
        begun: &BTreeSet<MessageId>,
        sent_at: Time,
        now: Time,
    ) -> Result<(), Refusal> {
        self.runs.running(lane.run)?;
        self.nodes.note_group_pull(group, now);
        let holders = self.nodes.holders(group).filter(|node| lane.serves(group, node));
        let held = holders.filter_map(|node| {
            let hold = node.holding.as_ref().filter(|hold| hold.run == lane.run)?;
            Some((node.id, hold.message))
        });
        for (id, message) in held.collect::<Vec<_>>() {
            if begun.contains(&message) {
                self.confirm_delivery(id, lane.run, message, now)?;
            } else if !self.nodes.is_overtaken(id, sent_at) {
                self.let_go(id, now);
            }
        }
        Ok(())
    }

    /// Offers the lane its oldest messages, each with the partition of its node.
    pub fn offer_to_lane(
        &mut self,
        group: NodeId,
        lane: Lane,
        most: usize,
        sent_at: Time,
        now: Time,
    ) -> Result<Vec<(u32, Arc<Envelope>)>, Refusal> {
        self.runs.running(lane.run)?;
        let mut seen = BTreeSet::new();
        let chosen = self.messages.queue(lane.run).filter_map(|(id, message)| {
            let node = &self.nodes.get(id)?.record;
            let is_free =
                lane.serves(group, node) && node.state == NodeState::Ready && seen.insert(id);
            is_free.then_some((id, node.partition()?, message))
        });
        let mut offered = Vec::new();
        for (id, partition, message) in chosen.take(most).collect::<Vec<_>>() {
            // This notes the call's time, so that an older call cannot take the message back.
            self.nodes.is_overtaken(id, sent_at);
            offered.push((partition, self.offer(id, (lane.run, message), now)));
        }
        Ok(offered)
    }

    pub(super) fn locate_for_group(
        &self,
        group: NodeId,
        run: RunId,
        id: ObjectId,
    ) -> Result<ObjectSource, Refusal> {
        self.runs.running(run)?;
        let holds = self.nodes.holders(group).filter_map(|node| node.holding.as_ref());
        let found = holds
            .filter(|hold| hold.run == run && hold.phase != HoldPhase::Working)
            .filter_map(|hold| self.messages.source_within((run, hold.message), id))
            .find(|source| *source != ObjectSource::NotFound);
        Ok(found.unwrap_or(ObjectSource::NotFound))
    }

    /// Announces replies, each after its node, and returns the objects to upload. One that is refused
    /// costs only its own message.
    pub fn reply_for_group(
        &mut self,
        group: NodeId,
        replies: Vec<(NodeId, Reply)>,
        now: Time,
    ) -> Result<Vec<ObjectId>, Refusal> {
        let mut missing = BTreeSet::new();
        for (id, reply) in replies {
            let key = (reply.run, reply.answers);
            self.runs.running(reply.run)?;
            if !self.is_in(group, id) {
                return Err(Refusal::NotYourMessage);
            }
            match self.reply(id, reply, now) {
                Ok(objects) => missing.extend(objects),
                Err(refusal) if self.messages.held_by(id, &self.nodes) == Some(key) => {
                    let cause =
                        format!("the reply of {} was refused: {refusal}", self.nodes.name(id));
                    self.fail_message(key, ErrorCode::ReplyUnavailable, &cause, now);
                }
                Err(_) => {}
            }
        }
        Ok(missing.into_iter().collect())
    }
}

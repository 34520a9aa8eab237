//! A group joins, and takes and answers the messages of its virtual nodes in batches.

use std::{collections::BTreeSet, sync::Arc};

use super::State;
use crate::{
    Actor, Envelope, ErrorCode, HoldPhase, IdRange, KeyId, Members, MessageId, NewNode, NodeId,
    NodeKind, NodeRecord, NodeState, ObjectId, ObjectSource, Presence, Refusal, Reply, RunId,
    RunRecord, Supervision, Time, Topic,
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
    /// Makes the node a group with exactly these virtual nodes, or with `None` a real node.
    pub(super) fn set_members(
        &mut self,
        id: NodeId,
        new: &NewNode,
        members: Option<Members>,
        run: Option<RunId>,
        now: Time,
    ) {
        let wanted = members.as_ref().map_or(0..0, |members| members.partitions.clone());
        let is_left_out = |node: &&NodeRecord| !wanted.contains(&node.partition().unwrap_or(0));
        let left_out = self.nodes.virtual_nodes(id).filter(is_left_out).map(|node| node.id);
        for member in left_out.collect::<Vec<_>>() {
            self.unregister(member, "its group no longer has it", Actor::Supervisor, now);
        }
        let Some(members) = members else { return self.nodes.set_kind(id, NodeKind::Real) };

        self.nodes.set_kind(id, NodeKind::Group { run });
        if let Some(range) = members.range.filter(|_| run.is_none()) {
            self.nodes.set_labels(id, [range.label()].into());
        }
        let NodeRecord { name, drained, .. } = self.nodes.record(id).clone();
        let cause = Actor::Supervisor.because("its group has joined").routine();
        for partition in wanted {
            let (key, fresh_id) =
                (KeyId::of_member(id, partition), members.fresh_id(id, partition));
            let kind = NodeKind::Virtual { group: id, partition, run };
            let new = NewNode { key, fresh_id, ..new.clone() };
            let member = self.nodes.register(&new, kind, cause, &mut self.cx, now);
            self.nodes.rename(member, members.name(name.as_deref().unwrap_or_default(), partition));
            drained.iter().for_each(|reason| self.nodes.set_drained(member, Some(reason)));
        }
    }

    /// Gives a simulation virtual nodes of its own, which go when it ends, unless its job has them.
    /// Returns where the ids of the run's nodes lie. A repeat changes nothing.
    pub fn bring_nodes(&mut self, run: RunId, now: Time) -> Result<IdRange, Refusal> {
        let record = self.runs.unfinished(run)?;
        if !record.brings_its_nodes(self.settings()) {
            return Ok(IdRange::asked_by(&record.options.placement)
                .filter(|_| record.is_simulation())
                .unwrap_or_default());
        }
        if let Some(group) = self.nodes.of_simulation(run) {
            return Ok(IdRange::of_group(group));
        }
        let settings = record.options.execution.simulation.as_ref();
        let count = settings.and_then(|settings| settings.num_supernodes);
        let partitions = 0..count.ok_or(Refusal::NotYourRun(run))?.get();
        let range = self.nodes.free_id_range();
        let (key, name) = (KeyId::of_simulation(run), format!("simulation:{run}"));
        let members = Members { partitions, range: Some(range) };
        let new = NewNode {
            release: record.environment.as_ref().and_then(|used| used.release.clone()),
            ..NewNode::unseen(key, range.group())
        };
        self.nodes.require_room_for_simulation(members.partitions.len(), &self.cx)?;

        let cause = Actor::Server.because("its run has started");
        let group =
            self.nodes.register(&new, NodeKind::Group { run: Some(run) }, cause, &mut self.cx, now);
        self.nodes.rename(group, name);
        self.set_members(group, &new, Some(members), Some(run), now);
        self.begin_process(group, &new, Supervision::Supervised, now);
        self.add_participants(run, now);
        Ok(range)
    }

    /// The set of the job's virtual nodes that the fewest unfinished runs have.
    pub(super) fn free_job_set(&self) -> Option<IdRange> {
        let users = |&set: &IdRange| {
            let unfinished = self.runs.iter().filter(|run| run.outcome().is_none());
            unfinished.filter(|run| IdRange::asked_by(&run.options.placement) == Some(set)).count()
        };
        (0..self.settings().job_sets).map(IdRange).min_by_key(users)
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

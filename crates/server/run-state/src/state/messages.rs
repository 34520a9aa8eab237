//! A message's way, in the order of its steps: the ServerApp sends it, and its node takes it and
//! replies.

use std::{collections::BTreeMap, sync::Arc};

use super::State;
use crate::{
    Actor, Envelope, ErrorCode, Hold, HoldPhase, Instruction, Lane, MessageId, MessageRecord,
    NodeId, NodeState, ObjectId, Parting, PullId, Refusal, Reply, Role, RunId, RunRecord, Stage,
    Time, Topic,
    message::{MessageKey, MessageStep, Numbering},
    node::NodeStep,
};

const TRACEBACK: &str = "\nTraceback (most recent call last):\n";
/// A node that cannot download a message pulls again without confirming it.
pub(super) const MOST_OFFERS: u32 = 5;

#[derive(Debug, PartialEq, Eq)]
pub enum Pulled {
    Message(Arc<Envelope>),
    Nothing,
    /// The node has pulled again, restarted or left: this pull must end empty.
    Superseded,
}

/// The ServerApp sends.
impl State {
    /// Announces a batch, and returns the objects to upload. A message that is known already is
    /// left as it is. One that cannot be delivered is accepted, and answered with an error.
    pub fn send(
        &mut self,
        run: RunId,
        batch: Vec<Instruction>,
        now: Time,
    ) -> Result<Vec<ObjectId>, Refusal> {
        let first_seq = self.runs.running(run)?.messages;
        let keys: Vec<_> = batch.iter().map(|new| (run, new.envelope.tree.root())).collect();
        // A root that is stored already would escape the comparison with its envelope.
        let is_taken = |key: &&MessageKey| {
            self.messages.get(**key).is_none() && self.messages.is_announced(run, key.1)
        };
        if let Some(&(_, id)) = keys.iter().find(is_taken) {
            return Err(Refusal::IdInUse(id));
        }
        self.runs.note_progress(run, &self.cx, now);

        let mut ordinals = BTreeMap::new();
        for (new, &key) in batch.into_iter().zip(&keys) {
            if self.messages.get(key).is_none() {
                let seq = self.runs.count_message(run);
                let ordinal = *ordinals
                    .entry(new.kind.clone())
                    .or_insert_with(|| self.runs.count_batch(run, &new.kind));
                self.messages.add(run, new, Numbering { seq, batch: first_seq, ordinal }, now);
            }
        }

        let uploading =
            keys.into_iter().filter(|&key| self.messages.record(key).stage == Stage::Uploading);
        let mut missing: Vec<_> =
            uploading.flat_map(|key| self.messages.missing(key, Role::Instruction)).collect();
        missing.sort_unstable();
        missing.dedup();
        Ok(missing)
    }

    /// All objects of the message are stored.
    pub(super) fn enqueue(&mut self, key: MessageKey, now: Time) {
        self.messages.adopt_named_round(key);
        let id = self.messages.record(key).node;
        let is_placed =
            |node| self.runs.get(key.0).is_some_and(|run| self.nodes.is_reachable(node, run));
        let cause = match self.nodes.get(id) {
            Some(node) if !is_placed(node) => {
                format!("{} is outside the run's placement", node.record)
            }
            Some(_) if let Some(refusal) = self.refusal_of(id, key.0) => refusal,
            Some(node) if node.record.takes_messages() => {
                node.record.group().into_iter().for_each(|group| self.cx.wake(Topic::Inbox(group)));
                self.messages.advance(key, MessageStep::Enqueue, &mut self.cx, now);
                return;
            }
            Some(node) => {
                format!("{} is {}: {}", node.record, node.record.state, node.record.reason)
            }
            None => format!("node {id} is not registered"),
        };
        self.fail_message(key, ErrorCode::NodeUnavailable, &cause, now);
    }
}

/// The node takes the message and replies.
impl State {
    /// Whether a pull was delayed in the network until after its own retry had taken a message.
    /// `signed_at` is by the node's clock.
    pub fn is_overtaken(&mut self, lane: impl Into<Lane>, signed_at: Time) -> bool {
        self.nodes.is_overtaken(lane.into(), signed_at)
    }

    /// A lane pulls only when it is done with its last message, so this settles that one.
    pub fn begin_pull(&mut self, lane: impl Into<Lane>, now: Time) -> PullId {
        let lane = lane.into();
        let pull = self.nodes.begin_pull(lane, &mut self.cx, now);
        let done: Vec<_> = match self.nodes.record(lane.caller).is_group() {
            true => self.nodes.holders_in(lane).map(|node| node.id).collect(),
            // A node that was stalled for not pulling holds nothing.
            false => vec![lane.caller],
        };
        done.into_iter().for_each(|id| self.let_go(id, now));
        pull
    }

    /// The node is done with the message that it holds, whether or not it has replied.
    fn let_go(&mut self, id: NodeId, now: Time) {
        if let Some(key) = self.messages.held_by(id, &self.nodes) {
            let (node, message) = (self.nodes.record(id), self.messages.record(key));
            match message.stage {
                Stage::Offered if let Some(refusal) = self.refusal_of(id, key.0) => {
                    self.fail_message(key, ErrorCode::NodeUnavailable, &refusal, now);
                }
                Stage::Offered if message.offers < MOST_OFFERS => {
                    self.messages.advance(key, MessageStep::Requeue, &mut self.cx, now);
                }
                Stage::Offered => {
                    let cause =
                        format!("{node} was offered it {MOST_OFFERS} times and never confirmed it");
                    self.fail_message(key, ErrorCode::MessageUnavailable, &cause, now);
                }
                // flwr 1.43 confirms a failed download too. Another offer would not help, since that
                // release remembers the message's id and never passes it to a ClientApp again.
                _ => {
                    let cause =
                        format!("{node} went on to its next message without delivering a reply");
                    self.fail_message(key, ErrorCode::ReplyUnavailable, &cause, now);
                }
            }
        }
        self.drop_hold(id, now);
        self.advance_node(id, NodeStep::Pull, Actor::Node.because("it pulled"), now);
        let record = self.nodes.record(id);
        if !record.takes_messages() {
            self.fail_queued(id, &format!("{record} is {}: {}", record.state, record.reason), now);
        }
    }

    /// Offers the lane its oldest message, if it has one.
    pub fn poll_pull(&mut self, lane: impl Into<Lane>, pull: PullId, now: Time) -> Pulled {
        let lane = lane.into();
        if !self.nodes.is_pulling(lane, pull) {
            return Pulled::Superseded;
        }
        let Some(key) = self.oldest_for(lane) else { return Pulled::Nothing };
        self.nodes.end_pull(lane, pull, Parting::Routine, now);
        Pulled::Message(self.offer(key, now))
    }

    fn oldest_for(&self, lane: Lane) -> Option<MessageKey> {
        let is_free = |id| {
            let node = self.nodes.get(id).map(|node| &node.record);
            node.is_some_and(|node| lane.serves(node) && node.state == NodeState::Ready)
        };
        let caller = self.nodes.get(lane.caller)?;
        let is_accepted = |run: RunId| self.nodes.has_accepted(caller, run);
        if !caller.record.is_group() {
            let oldest = self.messages.inbox(lane.caller).find(|key| is_accepted(key.0));
            return oldest.filter(|_| is_free(lane.caller));
        }
        let first_of = |run: RunId| {
            let (_, message) = self.messages.queue(run).find(|&(id, _)| is_free(id))?;
            Some((run, message))
        };
        let accepted = self.runs.iter().map(|run| run.id).filter(|&run| is_accepted(run));
        accepted.filter_map(first_of).min_by_key(|&key| self.messages.record(key).sent_at)
    }

    fn offer(&mut self, key @ (run, message): MessageKey, now: Time) -> Arc<Envelope> {
        self.messages.advance(key, MessageStep::Offer, &mut self.cx, now);

        let record = self.messages.record(key);
        let cause = format!("it took the {} message of round {}", record.kind, record.round);
        let (id, kind) = (record.node, record.kind.clone());
        self.nodes
            .take_hold(id, Hold { run, message, kind, since: now, phase: HoldPhase::Downloading });
        self.refresh_node(id, Actor::Node.because(&cause).routine(), now);
        let envelope = self.messages.envelope(key, Role::Instruction);
        envelope.expect("a live message has its envelope").clone()
    }

    /// The pull ends without a message.
    pub fn end_pull(&mut self, lane: impl Into<Lane>, pull: PullId, how: Parting, now: Time) {
        self.nodes.end_pull(lane.into(), pull, how, now);
    }

    /// A run, for a node that holds one of its messages, or whose site is to decide on it.
    pub fn run_for_node(&self, id: NodeId, run: RunId) -> Result<&RunRecord, Refusal> {
        let record = self.runs.unfinished(run)?;
        if self.nodes.get(id).is_some_and(|node| self.nodes.is_asked_about(node, record)) {
            return Ok(record);
        }
        self.runs.running(run)?;
        let holds = self.nodes.hold(id).is_some_and(|hold| hold.run == run);
        if holds { Ok(record) } else { Err(Refusal::NotYourRun(run)) }
    }

    /// The node has downloaded the message. This is denied only if one of its downloads was, even
    /// after the run has ended. A wrong denial leaves a stock node one reply behind for good, and a
    /// wrong acceptance leaves it waiting for good.
    pub fn confirm_delivery(
        &mut self,
        id: NodeId,
        run: RunId,
        message: MessageId,
        now: Time,
    ) -> Result<(), Refusal> {
        match self.nodes.record(id).holds(run, message) {
            Some(HoldPhase::Denied) => return Err(Refusal::Withdrawn),
            Some(HoldPhase::Working) | None => return Ok(()),
            Some(HoldPhase::Downloading | HoldPhase::Withdrawn) => {}
        }
        self.nodes.set_hold_phase(id, HoldPhase::Working);
        self.messages.advance((run, message), MessageStep::Confirm, &mut self.cx, now);
        self.tidy((run, message));
        Ok(())
    }

    /// Writes what a node or its group says about a run into its log, unless the message has been
    /// confirmed before.
    pub fn take_remarks(
        &mut self,
        id: NodeId,
        run: RunId,
        message: MessageId,
        remarks: &[String],
        now: Time,
    ) {
        if self.nodes.record(id).holds(run, message) == Some(HoldPhase::Downloading) {
            let caller = self.nodes.name(self.nodes.record(id).group().unwrap_or(id));
            remarks.iter().for_each(|text| self.remark(run, &format!("{caller} {text}"), now));
        }
    }

    /// Announces a reply, and returns the objects to upload. One reply is accepted for a message.
    /// A second one, or one that comes too late, is dropped with nothing to upload.
    pub fn reply(&mut self, id: NodeId, reply: Reply, now: Time) -> Result<Vec<ObjectId>, Refusal> {
        let Reply { run, answers, app_error, crashed, envelope } = reply;
        self.runs.running(run)?;
        let key = (run, answers);
        let Some(record) = self.messages.get(key) else { return Ok(Vec::new()) };
        match record.stage {
            _ if record.node != id => return Err(Refusal::NotYourMessage),
            Stage::Uploading | Stage::Queued => return Err(Refusal::NotYourMessage),
            Stage::Offered | Stage::Confirmed => {
                // A root that is stored already would escape the comparison with its envelope.
                if self.messages.is_announced(run, envelope.tree.root()) {
                    return Err(Refusal::IdInUse(envelope.tree.root()));
                }
                if let Some(error) = &app_error {
                    let (record, node) = (record.clone(), self.nodes.name(id));
                    self.note_client_error(&record, &node, error, crashed, now);
                }
                self.messages.advance(
                    key,
                    MessageStep::BeginReply { app_error },
                    &mut self.cx,
                    now,
                );
                self.nodes.set_hold_phase(id, HoldPhase::Working);
                // The reply is added first, so that what it shares with the message stays stored.
                self.messages.add_reply(key, envelope);
                self.tidy(key);
            }
            // This is a retry if it announces the same objects.
            Stage::Replying { .. }
                if self
                    .messages
                    .envelope(key, Role::Reply)
                    .is_some_and(|known| known.tree == envelope.tree) => {}
            Stage::Replying { .. }
            | Stage::Answered { .. }
            | Stage::Failed { .. }
            | Stage::Abandoned => return Ok(Vec::new()),
        }
        Ok(self.messages.missing(key, Role::Reply).collect())
    }

    /// `error` may end in a traceback.
    pub(super) fn note_client_error(
        &mut self,
        message: &MessageRecord,
        node: &str,
        error: &str,
        crashed: bool,
        now: Time,
    ) {
        let (run, kind, round) = (message.run, &message.kind, message.round);
        let (error, traceback) = error.split_at(error.find(TRACEBACK).unwrap_or(error.len()));
        let text =
            format!("{node} answered the {kind} message of round {round} with an error: {error}");
        if crashed {
            self.runs.mark_short(run, self.known_node(message), &text, &mut self.cx, now);
        }
        // This error ends the run before its ServerApp can log it.
        let is_fatal = |run: &RunRecord| run.options.needs_all_nodes && run.client_error.is_none();
        if self.runs.get(run).is_some_and(is_fatal) {
            self.remark(run, &format!("{text}{traceback}"), now);
        }
        self.runs.note_client_error(run, text);
    }

    /// Each reply may lose another metric, so only the first is named.
    pub(super) fn warn_of_lost_metric(&mut self, run: RunId, warning: &str, now: Time) {
        let known = self.runs.get(run).and_then(|run| run.warning.as_ref());
        if !known.is_some_and(|text| text.contains(crate::LOSS_TOPIC)) {
            self.warn(run, warning, now);
        }
    }

    /// All objects of the reply are stored.
    pub(super) fn accept_reply(&mut self, key: MessageKey, now: Time) {
        if self.messages.advance(key, MessageStep::CompleteReply, &mut self.cx, now) {
            let MessageRecord { node, ref stage, ref kind, .. } = *self.messages.record(key);
            if *stage == (Stage::Answered { app_error: None }) {
                self.runs.note_usable_reply(key.0, kind);
                self.note_replier(key.0, node, now);
            }
            if let Some(warning) = self.messages.keep_metrics(key) {
                self.warn_of_lost_metric(key.0, &warning, now);
            }
            self.tidy(key);
            self.drop_hold(node, now);
            self.refresh_node(node, Actor::Node.because("it delivered its reply").routine(), now);
        }
    }
}

/// Consequences.
impl State {
    /// Answers with an error in the node's place, which makes the run short. `cause` names the node.
    pub(super) fn fail_message(
        &mut self,
        key: MessageKey,
        code: ErrorCode,
        cause: &str,
        now: Time,
    ) {
        if self.messages.advance(key, MessageStep::Fail(code, cause.to_owned()), &mut self.cx, now)
        {
            self.note_failure(&self.messages.record(key).clone(), cause, now);
        }
        self.tidy(key);
    }

    pub(super) fn note_failure(&mut self, message: &MessageRecord, cause: &str, now: Time) {
        let MessageRecord { run, kind, round, .. } = message;
        let loss = format!("no reply to the {kind} message of round {round}: {cause}");
        self.runs.mark_short(*run, self.known_node(message), &loss, &mut self.cx, now);
    }

    /// A simulated node has no record for an event to name.
    fn known_node(&self, message: &MessageRecord) -> Option<NodeId> {
        self.runs.get(message.run).filter(|run| !run.is_simulation()).map(|_| message.node)
    }

    pub(super) fn tidy(&mut self, key: MessageKey) {
        self.messages.tidy(key, &self.nodes, &self.runs);
    }
}

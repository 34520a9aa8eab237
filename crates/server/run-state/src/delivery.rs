//! A node pulls a message, confirms it and replies.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use crate::{
    Actor, ErrorCode, Hold, HoldPhase, MessageId, Node, NodeId, NodeState, ObjectId, Parcel,
    Presence, PullId, Refusal, Role, RunId, RunRecord, Seat, Stage, State, Time, Topic,
    message::MessageKey,
};

/// A node that cannot download a message pulls again without confirming it.
const MOST_OFFERS: u32 = 5;
/// A pull that seems older than this comes from a clock that was set back.
const LONGEST_DELAY: Duration = Duration::from_mins(2);
pub(crate) const DELIVERED: &str = "it delivered its reply";

#[derive(Debug, PartialEq, Eq)]
pub enum Pulled {
    Message(Arc<Parcel>),
    Nothing,
    /// The node has pulled again, restarted or left: this pull must end empty.
    Superseded,
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub run: RunId,
    pub answers: MessageId,
    pub app_error: Option<String>,
    /// The error is the SuperNode's word that its ClientApp's process died.
    pub crashed: bool,
    pub parcel: Parcel,
}

pub(crate) fn inbox(node: NodeId) -> RangeInclusive<(NodeId, Time, RunId, u64)> {
    (node, Time(i64::MIN), RunId(0), 0)..=(node, Time(i64::MAX), RunId(u64::MAX), u64::MAX)
}

impl State {
    /// Whether a pull was held up in the network until after its own retry took a message. Taken
    /// for a new one, it would cost the node that message. `signed_at` is by the node's clock.
    pub fn is_overtaken(&mut self, id: NodeId, signed_at: Time) -> bool {
        let Node { record, pulse } = self.nodes.volatile(id);
        let lag = pulse.pull_signed_at.since(signed_at);
        let is_overtaken = record.holding.is_some() && !lag.is_zero() && lag < LONGEST_DELAY;
        if !is_overtaken {
            pulse.pull_signed_at = signed_at;
        }
        is_overtaken
    }

    /// A node pulls only when it is done with its last message, so this settles that one.
    pub fn begin_pull(&mut self, id: NodeId, now: Time) -> PullId {
        self.pulls += 1;
        let pull = PullId(self.pulls);
        let Node { record, pulse } = self.nodes.volatile(id);
        (pulse.last_pull, pulse.idle_since) = (Some(now), now);
        let presence = record.presence;
        if pulse.held_pull.replace(pull).is_some() {
            self.note_displaced_pull(id, now);
            self.wake(Topic::Inbox(id));
        }
        if let Some(key) = self.held_message(id) {
            let (node, message) = (&self.nodes[&id].record, &self.messages[&key].record);
            match message.stage {
                Stage::Offered if message.offers < MOST_OFFERS => {
                    let record = &mut self.messages.edit(key).record;
                    record.stage = Stage::Queued;
                    self.inboxes.insert(record.inbox_key(), key.1);
                }
                Stage::Offered => {
                    let cause =
                        format!("{node} was offered it {MOST_OFFERS} times and never confirmed it");
                    self.fail(key, ErrorCode::MessageUnavailable, &cause, now);
                }
                _ => {
                    let cause =
                        format!("{node} went on to its next message without delivering a reply");
                    self.fail(key, ErrorCode::ReplyUnavailable, &cause, now);
                }
            }
        }
        self.drop_hold(id, now);
        // The old process of a restarting node may pull once more before it is ended.
        if !matches!(presence, Presence::Connected | Presence::Restarting) {
            self.nodes.edit(id).record.presence = Presence::Connected;
        }
        self.refresh(id, "it pulled", Actor::Node, now);
        let record = &self.nodes[&id].record;
        if !record.takes_messages() {
            self.fail_queued(id, &format!("{record} is {}: {}", record.state, record.reason), now);
        }
        pull
    }

    /// Offers the node its oldest message, if it has one.
    pub fn poll_pull(&mut self, id: NodeId, pull: PullId, now: Time) -> Pulled {
        let Some(node) = self.nodes.get(&id).filter(|node| node.pulse.held_pull == Some(pull))
        else {
            return Pulled::Superseded;
        };
        let next =
            self.inboxes.range(inbox(id)).next().filter(|_| node.record.state == NodeState::Ready);
        let Some((&position @ (_, _, run, seq), &message)) = next else { return Pulled::Nothing };
        self.inboxes.remove(&position);

        let record = &mut self.messages.edit((run, message)).record;
        record.stage = Stage::Offered;
        record.offers += 1;
        record.offered_at = Some(now);
        let cause = format!("it took the {} message of round {}", record.kind, record.round);
        let kind = record.kind.clone();

        let Node { record, pulse } = self.nodes.edit(id);
        record.holding =
            Some(Hold { run, message, kind, since: now, phase: HoldPhase::Downloading });
        record.used = true;
        pulse.held_pull = None;
        if self.seats.get(&(id, run)) != Some(&Seat::Worked) {
            self.seats.insert((id, run), Seat::Worked);
        }
        self.refresh(id, &cause, Actor::Node, now);
        Pulled::Message(self.parcels[&(run, seq, Role::Instruction)].clone())
    }

    /// The pull ends without a message. `broken` says that the node's side of it went away.
    pub fn end_pull(&mut self, id: NodeId, pull: PullId, broken: bool, now: Time) {
        if self.nodes.get(&id).is_some_and(|node| node.pulse.held_pull == Some(pull)) {
            let pulse = &mut self.nodes.volatile(id).pulse;
            (pulse.held_pull, pulse.idle_since) = (None, now);
            if broken {
                self.mark_cut(id, now);
            }
        }
    }

    /// A run, for a node that holds one of its messages.
    pub fn run_for_node(&self, id: NodeId, run: RunId) -> Result<&RunRecord, Refusal> {
        let record = self.require_running(run)?;
        let holds = self.nodes[&id].record.holding.as_ref().is_some_and(|hold| hold.run == run);
        if holds { Ok(record) } else { Err(Refusal::NotYourRun(run)) }
    }

    /// Denied only if one of the node's downloads was, even after the run has ended. A wrong denial
    /// leaves a stock node one reply behind for good; a wrong acceptance leaves it waiting for good.
    pub fn confirm_delivery(
        &mut self,
        id: NodeId,
        run: RunId,
        message: MessageId,
        now: Time,
    ) -> Result<(), Refusal> {
        match self.nodes[&id].record.holds(run, message) {
            Some(HoldPhase::Denied) => return Err(Refusal::Withdrawn),
            Some(HoldPhase::Downloading | HoldPhase::Withdrawn) => {
                self.set_hold_phase(id, HoldPhase::Working)
            }
            Some(HoldPhase::Working) | None => return Ok(()),
        }
        let key = (run, message);
        if self.messages.get(&key).is_some_and(|held| held.record.stage == Stage::Offered) {
            let record = &mut self.messages.edit(key).record;
            (record.stage, record.confirmed_at) = (Stage::Confirmed, Some(now));
        }
        self.tidy(key);
        Ok(())
    }

    /// Announces a reply, and returns the objects to upload. One reply is accepted for a message;
    /// a later one, or one that comes too late, is dropped with nothing to upload.
    pub fn reply(&mut self, id: NodeId, reply: Reply, now: Time) -> Result<Vec<ObjectId>, Refusal> {
        let Reply { run, answers, app_error, crashed, parcel } = reply;
        self.require_running(run)?;
        let key = (run, answers);
        let Some(record) = self.messages.get(&key).map(|message| &message.record) else {
            return Ok(Vec::new());
        };
        if record.node != id {
            return Err(Refusal::NotYourMessage);
        }
        match record.stage {
            Stage::Uploading | Stage::Queued => return Err(Refusal::NotYourMessage),
            Stage::Offered | Stage::Confirmed => {
                // A root that is stored already would escape the comparison with its envelope.
                if self.objects.is_announced(run, parcel.tree.root()) {
                    return Err(Refusal::IdInUse(parcel.tree.root()));
                }
                self.parcels.insert((run, record.seq, Role::Reply), Arc::new(parcel.clone()));
                app_error.iter().for_each(|error| self.note_error(key, error, crashed, now));
                let record = &mut self.messages.edit(key).record;
                record.stage = Stage::Replying { app_error };
                record.confirmed_at.get_or_insert(now);
                record.replied_at = Some(now);
                self.set_hold_phase(id, HoldPhase::Working);
                // The reply is pinned first, so that what it shares with the message stays stored.
                self.pin(key, Role::Reply);
                self.tidy(key);
            }
            Stage::Replying { .. } => {}
            Stage::Answered { .. } | Stage::Failed { .. } | Stage::Abandoned => {
                return Ok(Vec::new());
            }
        }
        let accepted = self.parcel(key, Role::Reply).filter(|known| known.tree == parcel.tree);
        Ok(accepted.into_iter().flat_map(|reply| self.objects.missing(run, &reply.tree)).collect())
    }

    fn note_error(&mut self, key @ (run, _): MessageKey, error: &str, crashed: bool, now: Time) {
        let message = &self.messages[&key].record;
        let (id, kind, round) = (message.node, &message.kind, message.round);
        let node = self.name_node(id);
        let text =
            format!("{node} answered the {kind} message of round {round} with an error: {error}");
        if crashed {
            self.mark_short(run, id, &text, now);
        } else if self.runs[&run].record.client_error.is_none() {
            self.runs.edit(run).record.client_error = Some(text);
        }
    }

    /// All objects of the reply are stored.
    pub(crate) fn accept_reply(&mut self, key: MessageKey, app_error: Option<String>, now: Time) {
        let id = self.messages[&key].record.node;
        self.keep_metrics(key);
        self.settle(key, Stage::Answered { app_error }, now);
        self.drop_hold(id, now);
        self.refresh(id, DELIVERED, Actor::Node, now);
    }

    /// The message that the node holds, while that is still open.
    pub(crate) fn held_message(&self, id: NodeId) -> Option<MessageKey> {
        let hold = self.nodes.get(&id)?.record.holding.as_ref()?;
        let key = (hold.run, hold.message);
        let stage = &self.messages.get(&key)?.record.stage;
        matches!(stage, Stage::Offered | Stage::Confirmed | Stage::Replying { .. }).then_some(key)
    }

    pub(crate) fn set_hold_phase(&mut self, id: NodeId, phase: HoldPhase) {
        let holding = &self.nodes[&id].record.holding;
        if holding.as_ref().is_some_and(|hold| hold.phase != phase) {
            self.nodes.edit(id).record.holding.iter_mut().for_each(|hold| hold.phase = phase);
        }
    }

    pub(crate) fn drop_hold(&mut self, id: NodeId, now: Time) {
        if self.nodes[&id].record.holding.is_some() {
            let Node { record, pulse } = self.nodes.edit(id);
            pulse.idle_since = now;
            if let Some(hold) = record.holding.take() {
                self.tidy((hold.run, hold.message));
            }
        }
    }
}

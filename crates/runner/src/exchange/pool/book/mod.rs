//! A simulation's messages, from their sending until the ServerApp has their replies.
//!
//! A node's time is its own, so waiting for a worker counts against no deadline. A node that sleeps
//! is made to arrive when it would have if each node had a machine of its own. `lag` is how far that
//! clock is behind the real one. With devices, the [`schedule`] says instead when replies arrive.

pub(super) mod schedule;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use chrono::Utc;
use tokio::sync::watch;
use umbel_devices::Micros;
use umbel_run_state::{ErrorCode, HumanDuration, NodeId};
use umbel_wire::{
    flower::{self, CLIENT_APP_CRASHED, SERVER_NODE_ID},
    umbel::{
        reports::{Entry, Missed, Outcome, Report, Working},
        runner::RunSetup,
    },
};

use self::schedule::{Schedule, Trip};
use super::ledger::{self, Ledger};
use crate::{
    frames::{Batch, Body},
    payload::Payload,
    workers::{
        bare_reply,
        host::{Order, Reply, Seq, Timing},
    },
};

/// Hosts tell a node's time only now and then.
const SLACK: Duration = Duration::from_millis(100);
const MOST_NAMED: usize = 100;
const LONGEST_ERROR: usize = 16 << 10;

struct Sent {
    entry: Entry,
    metadata: flower::Metadata,
    /// By the clock that lags.
    sent_at: Instant,
    timing: Timing,
    /// How long its host has kept the reply back.
    delay: Duration,
    is_given_up: bool,
    reply: Option<(Batch, Payload)>,
    news: watch::Sender<()>,
    /// Of a message to a device.
    trip: Option<Trip>,
}

/// A message that a worker is to answer.
pub(super) struct Dispatch {
    pub batch: Arc<Batch>,
    pub payload: Arc<Payload>,
    pub place: usize,
    pub seq: Seq,
    pub partition: u32,
    /// When its device begins to compute.
    pub clock: Option<Micros>,
}

/// How long the ServerApp waits for a reply.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    None,
    UpTo(Duration),
    Endless,
}

pub(super) enum Collected {
    Reply(Batch, Payload),
    Nothing,
    /// Ask again when there is news.
    NotYet(watch::Receiver<()>),
    /// It has come, and a node that waits for a worker may yet turn out to be quicker.
    NotDue,
}

pub(super) struct Book {
    pub ledger: Ledger,
    pub setup: RunSetup,
    /// Of the simulation that goes on.
    pub nodes: u32,
    pub schedule: Option<Schedule>,
    pub dispatches: Vec<Dispatch>,
    /// For the hosts, each with the partition that it is about.
    pub orders: Vec<(u32, Order)>,
    /// The run is about to fail, and its ServerApp must not train on without a node.
    pub is_halted: bool,
    messages: HashMap<String, Sent>,
    /// The ids of those without a reply.
    open: BTreeMap<Seq, String>,
    /// For each node, the latest message whose reply came after the ServerApp had gone on.
    late: HashMap<u64, String>,
    count: u64,
    /// By message type.
    batches: HashMap<String, u32>,
    lag: Duration,
}

fn micros() -> i64 {
    Utc::now().timestamp_micros()
}

/// An error reply that Umbel makes up, as the server does for real nodes.
fn made_up(to: &flower::Metadata, code: ErrorCode, reason: String) -> Option<(Batch, Payload)> {
    let to =
        flower::Metadata { src_node_id: SERVER_NODE_ID, dst_node_id: SERVER_NODE_ID, ..to.clone() };
    Some((bare_reply(&to, Some((code.number(), reason))), Payload::new().ok()?))
}

impl Book {
    pub fn new(ledger: Ledger) -> Self {
        let (setup, orders, messages, open, late, batches, lag) = Default::default();
        Self {
            ledger,
            setup,
            nodes: 0,
            schedule: None,
            dispatches: Vec::new(),
            orders,
            is_halted: false,
            messages,
            open,
            late,
            count: 0,
            batches,
            lag,
        }
    }

    /// A message that is known already is left as it is.
    pub fn send(&mut self, batch: &Arc<Batch>, payload: &Arc<Payload>, now: Instant) {
        let (first_seq, mut ordinals) = (self.count, HashMap::new());
        let rounds: Vec<_> = batch.contents.iter().map(ledger::named_round).collect();
        for (place, message) in batch.messages.iter().enumerate() {
            let metadata = flower::Metadata::from(message.metadata.clone());
            let (id, kind, seq) = (metadata.message_id.clone(), &metadata.message_type, self.count);
            if self.messages.contains_key(&id) {
                continue;
            }
            let ordinal = *ordinals.entry(kind.clone()).or_insert_with(|| {
                *self.batches.entry(kind.clone()).and_modify(|count| *count += 1).or_insert(1)
            });
            let named = match message.body {
                Body::Content(place) => rounds.get(place).copied().flatten(),
                Body::Error(..) => None,
            };
            let named = metadata.group_id.parse().ok().or(named);
            let entry = Entry {
                seq,
                id: id.clone(),
                node: metadata.dst_node_id,
                message_type: kind.clone(),
                group: metadata.group_id.clone(),
                round: named.unwrap_or(ordinal),
                names_round: named.is_some(),
                batch: first_seq,
                sent: micros(),
                began: None,
                computed: None,
                ended: 0,
                given_up: None,
                bytes: (batch.bytes_of(message), 0),
                outcome: Outcome::Abandoned,
            };
            let (node, sent_at) = (NodeId(entry.node), now - self.lag);
            let (timing, delay, is_given_up, reply, news, trip) = Default::default();
            let sent =
                Sent { entry, metadata, sent_at, timing, delay, is_given_up, reply, news, trip };
            self.messages.insert(id.clone(), sent);
            self.open.insert(seq, id);
            self.count += 1;
            match node.simulated_partition().filter(|&partition| partition < self.nodes) {
                Some(partition) => {
                    let (batch, payload) = (batch.clone(), payload.clone());
                    let dispatch =
                        Dispatch { batch, payload, place, seq, partition, clock: message.clock };
                    match self.schedule {
                        Some(_) => self.set_off(dispatch),
                        None => self.dispatches.push(dispatch),
                    }
                }
                None => self.fail(
                    seq,
                    ErrorCode::NodeUnavailable,
                    format!("node {node} is not registered"),
                ),
            }
        }
    }

    fn settle(&mut self, seq: Seq, outcome: Outcome, reply: Option<(Batch, Payload)>) {
        let Some(sent) = self.open.remove(&seq).and_then(|id| self.messages.get_mut(&id)) else {
            return;
        };
        let is_usable = matches!(outcome, Outcome::Replied { .. });
        self.is_halted |= self.setup.needs_all_nodes && !is_usable;
        if let Some((batch, _)) = &reply {
            sent.entry.bytes.1 = batch.bytes();
        }
        (sent.reply, sent.entry.outcome) = (reply, outcome);
        sent.news.send_replace(());
        let id = sent.entry.id.clone();
        if sent.trip.is_some() {
            return self.time_reply(&id);
        }
        let ended = sent.entry.sent.max(micros() - sent.delay.as_micros() as i64);
        let began =
            sent.timing.held.map(|held| sent.entry.sent.max(ended - held.as_micros() as i64));
        self.ledger.add(&Report::Message(Entry { began, ended, ..sent.entry.clone() }));
        if sent.is_given_up {
            self.keep_late(&id);
        }
    }

    /// Keeps only a node's latest reply that came too late. The ServerApp seldom asks for these, and
    /// each may be as large as the model.
    fn keep_late(&mut self, id: &str) {
        let Entry { node, seq, .. } = self.messages[id].entry;
        if let Some(older) = self.late.insert(node, id.to_owned())
            && self.messages.get(&older).is_some_and(|it| it.is_given_up && it.entry.seq < seq)
        {
            self.messages.remove(&older);
        }
    }

    fn fail(&mut self, seq: Seq, code: ErrorCode, reason: String) {
        let sent = self.open.get(&seq).and_then(|id| self.messages.get(id));
        let reply = sent.and_then(|sent| made_up(&sent.metadata, code, reason.clone()));
        self.settle(seq, Outcome::Failed { code: code.to_string(), reason }, reply);
    }

    /// Applies the message's TTL, and the server's deadline for answers.
    pub fn advance(&mut self, seq: Seq, timing: Timing) {
        let Some(sent) = self.open.get(&seq).and_then(|id| self.messages.get_mut(id)) else {
            return;
        };
        sent.timing = timing;
        sent.news.send_replace(());
        let node = NodeId(sent.entry.node);
        let ttl = Duration::try_from_secs_f64(sent.metadata.ttl).unwrap_or(Duration::MAX);
        let limit = self.setup.answer_micros.map(Duration::from_micros);
        let (order, code, deadline) = match limit.filter(|&limit| timing.own > limit) {
            Some(limit) => {
                (Order::Withdraw(seq), ErrorCode::NodeUnavailable, HumanDuration(limit).to_string())
            }
            None if timing.own > ttl && sent.trip.is_none() => {
                let order = timing.held.map_or(Order::Withdraw(seq), |_| Order::GiveUp(seq));
                (
                    order,
                    ErrorCode::MessageUnavailable,
                    format!("the message's TTL of {}", HumanDuration(ttl)),
                )
            }
            None => return,
        };
        self.orders.extend(node.simulated_partition().map(|partition| (partition, order)));
        self.fail(
            seq,
            code,
            format!("node {} did not answer within {deadline}", node.simulated_name()),
        );
    }

    pub fn reply(&mut self, Reply { seq, timing, delay, batch }: Reply, payload: Payload) {
        self.advance(seq, timing);
        if let Some(sent) = self.open.get(&seq).and_then(|id| self.messages.get_mut(id)) {
            sent.delay = delay;
        }
        let outcome = match batch.messages.first().map(|reply| &reply.body) {
            Some(Body::Error(code, reason)) => Outcome::Error {
                reason: reason[..reason.floor_char_boundary(LONGEST_ERROR)].to_owned(),
                has_crashed: *code == CLIENT_APP_CRASHED,
            },
            _ => ledger::replied(batch.contents.first().unwrap_or(&Vec::new())),
        };
        self.settle(seq, outcome, Some((batch, payload)));
    }

    /// The time up to which all arrivals are known.
    pub fn clock(&mut self, now: Instant) -> Instant {
        let awaited = self.open.values().map(|id| &self.messages[id]).filter(|it| !it.is_given_up);
        let earliest = awaited.map(|sent| sent.sent_at + sent.timing.own + SLACK).min();
        self.lag =
            self.lag.max(earliest.map_or(Duration::ZERO, |at| now.saturating_duration_since(at)));
        now - self.lag
    }

    /// Without a `clock`, the order of arrivals does not matter to the caller.
    pub fn collect(&mut self, id: &str, patience: Patience, clock: Option<Instant>) -> Collected {
        let Some(sent) = self.messages.get_mut(id) else {
            let (message_id, message_type) = (id.to_owned(), "system".to_owned());
            let asked = flower::Metadata { message_id, message_type, ..Default::default() };
            let reply =
                made_up(&asked, ErrorCode::MessageUnavailable, ErrorCode::UNKNOWN.to_owned());
            return reply
                .map_or(Collected::Nothing, |(batch, payload)| Collected::Reply(batch, payload));
        };
        let Entry { seq, node, round, .. } = sent.entry;
        if matches!(patience, Patience::UpTo(limit) if sent.timing.own > limit) {
            (sent.is_given_up, sent.entry.given_up) = (true, Some(micros()));
            let message_type = sent.entry.message_type.clone();
            self.ledger.add(&Report::Missed(Missed { node, message_type, round }));
            self.orders
                .extend(NodeId(node).simulated_partition().map(|it| (it, Order::GiveUp(seq))));
            self.is_halted |= self.setup.needs_all_nodes;
            return Collected::Nothing;
        }
        let is_early = |clock| sent.timing.has_slept && sent.sent_at + sent.timing.own > clock;
        match (&sent.reply, clock.is_some_and(is_early)) {
            (None, _) | (_, true) if patience == Patience::None => Collected::Nothing,
            (None, _) => Collected::NotYet(sent.news.subscribe()),
            (Some(_), true) => Collected::NotDue,
            (Some(_), false) => (self.messages.remove(id).and_then(|sent| sent.reply))
                .map_or(Collected::Nothing, |(batch, payload)| Collected::Reply(batch, payload)),
        }
    }

    pub fn has_slept(&self, id: &str) -> bool {
        self.messages.get(id).is_some_and(|sent| sent.timing.has_slept)
    }

    /// Tells the server what the run waits for, if it has waited for so long.
    pub fn note_waits(&mut self, least: Duration) {
        let (now, open) = (micros(), self.open.values().map(|id| &self.messages[id]));
        let Some(since) = open.clone().next().map(|oldest| oldest.entry.sent) else { return };
        let working = open.filter_map(|sent| {
            let (node, message_type) = (sent.entry.node, sent.entry.message_type.clone());
            Some(Working { node, message_type, since: now - sent.timing.held?.as_micros() as i64 })
        });
        if now - since >= least.as_micros() as i64 {
            let (open, working) = (self.open.len() as u64, working.take(MOST_NAMED).collect());
            self.ledger.add(&Report::Waiting { since, open, working });
        }
    }

    /// The simulation has ended.
    pub fn abandon(&mut self) {
        self.dispatches.clear();
        self.abandon_trips();
        for seq in Vec::from_iter(self.open.keys().copied()) {
            self.settle(seq, Outcome::Abandoned, None);
        }
        self.messages.clear();
    }
}

//! Simulated time: when each reply arrives, by the speeds of its device.
//!
//! A device works through its messages in the order in which they were sent. How long one takes is
//! known only from its reply, so a device's next message goes to a worker only after that. The
//! ServerApp keeps the clock, and says with each call what time it is.

use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use umbel_devices::{Column, Fleet, Micros, NEVER, micros};
use umbel_run_state::{ErrorCode, HumanDuration, NodeId, Time};
use umbel_wire::umbel::{
    reports::{Entry, Outcome, Report},
    runner::StateNote,
};

use super::{Book, Collected, Dispatch, Patience, Sent, ledger, made_up};
use crate::{
    frames::{Batch, Record},
    payload::Payload,
};

const NO_EXAMPLES: &str = "some replies to training have no `num-examples`, so `seconds-per-example` has cost their devices no time";

pub(crate) struct Schedule {
    pub fleet: Fleet,
    /// What the devices and the dropouts are drawn from.
    seed: String,
    lines: HashMap<u32, Line>,
    has_warned: bool,
}

/// One device's messages.
#[derive(Default)]
struct Line {
    /// When it ends the messages whose fates are known.
    free_at: Micros,
    /// Set while a worker has its next message, to the earliest time at which that can end.
    busy_until: Option<Micros>,
    waiting: VecDeque<Dispatch>,
}

pub(super) struct Trip {
    partition: u32,
    sent: Micros,
    expires: Micros,
    /// When the device began its download, when that ended, and when the device goes offline.
    began: Option<(Micros, Micros, Micros)>,
    fate: Option<Fate>,
    /// The ledger has it.
    is_written: bool,
}

#[derive(Clone, Copy)]
enum Fate {
    /// With the time at which the upload began.
    Arrives { at: Micros, computed: Micros },
    /// The device has dropped out, or has gone offline at this time.
    Lost(Micros),
    /// The reply would come after the message's TTL.
    Expires,
}

/// How a wait has ended. `clock.py` reads this.
#[derive(Default, Serialize)]
pub struct Waited {
    now: Micros,
    /// For each message that is still on its way, a time before which nothing comes of it.
    quiet_until: Vec<(String, Micros)>,
    /// For each message that the ServerApp has given up or that is lost, the state that it has left
    /// on its node, if a worker had it.
    unanswered: Vec<(String, Option<StateNote>)>,
}

/// What a checkpoint keeps of the devices: by partition, until when one is busy with the messages
/// that the ServerApp no longer waits for.
#[derive(Default, Serialize, Deserialize)]
pub struct Backlog(Vec<(u32, Micros)>);

pub(crate) enum Outlook {
    /// A reply that could matter is still being computed.
    NotYet(watch::Receiver<()>),
    Known(Vec<(Batch, Payload)>, Waited),
}

/// The stages of secure aggregation that only exchange keys have none.
fn has_arrays(batch: &Batch) -> bool {
    let mut records = batch.contents.iter().flatten();
    records.any(|(_, record)| matches!(record, Record::Arrays(all) if !all.is_empty()))
}

impl Trip {
    /// When the ServerApp gets its reply, or the error that stands for that.
    fn due(&self) -> Option<Micros> {
        self.fate.map(|fate| if let Fate::Arrives { at, .. } = fate { at } else { self.expires })
    }
}

impl Schedule {
    pub fn new(fleet: Fleet, seed: String, Backlog(busy): Backlog) -> Self {
        let line = |(partition, free_at)| (partition, Line { free_at, ..Line::default() });
        Self { fleet, seed, lines: busy.into_iter().map(line).collect(), has_warned: false }
    }

    /// The partitions that are online, and until when that stays so.
    pub fn online(&self, nodes: u32, now: Micros) -> (Vec<u32>, Micros) {
        let (mut online, mut until) = (Vec::new(), NEVER);
        for partition in 0..nodes {
            let span = self.fleet.device(&self.seed, partition).online_from(now);
            online.extend((span.start == now).then_some(partition));
            until = until.min(if span.start == now { span.end } else { span.start });
        }
        (online, until)
    }

    /// A file of devices with the numbers that were drawn.
    pub fn as_csv(&self, nodes: u32) -> csv::Result<Vec<u8>> {
        let mut file = csv::Writer::from_writer(Vec::new());
        let columns =
            <Column as strum::VariantArray>::VARIANTS.iter().filter(|&&it| self.fleet.has(it));
        file.write_field("partition")?;
        file.write_record(columns.clone().map(ToString::to_string))?;
        for partition in 0..nodes {
            let values = self.fleet.device(&self.seed, partition).values;
            file.write_field(partition.to_string())?;
            file.write_record(
                columns.clone().map(|it| values.get(it).map(f64::to_string).unwrap_or_default()),
            )?;
        }
        file.into_inner().map_err(|error| error.into_error().into())
    }

    /// Before this, the ServerApp gets nothing for the message.
    fn earliest(&self, trip: &Trip) -> Micros {
        let busy_until = self.lines.get(&trip.partition).and_then(|line| line.busy_until);
        trip.due().unwrap_or_else(|| busy_until.unwrap_or(0).max(trip.sent).min(trip.expires))
    }
}

impl Book {
    /// The message's `clock` says when it was sent.
    pub(super) fn set_off(&mut self, dispatch: Dispatch) {
        let (Some(schedule), Some(sent)) = (
            &mut self.schedule,
            self.open.get(&dispatch.seq).and_then(|id| self.messages.get_mut(id)),
        ) else {
            return;
        };
        let (partition, at) = (dispatch.partition, dispatch.clock.unwrap_or(0));
        let (seed, kind) = (&schedule.seed, &sent.entry.message_type);
        let number = dispatch.batch.messages[dispatch.place].seed.as_ref().map_or(0, |seed| seed.1);
        let name = format!("{seed} dropout {partition} {kind} {number}");
        let fate = schedule.fleet.device(seed, partition).drops(&name).then_some(Fate::Lost(at));
        let expires = at + micros(sent.metadata.ttl);
        sent.trip =
            Some(Trip { partition, sent: at, expires, began: None, fate, is_written: false });
        if fate.is_some() {
            self.open.remove(&dispatch.seq);
        } else {
            schedule.lines.entry(partition).or_default().waiting.push_back(dispatch);
            self.begin_next(partition);
        }
    }

    /// Hands the device's next message to a worker, unless one has its last.
    fn begin_next(&mut self, partition: u32) {
        let Some(Schedule { fleet, seed, lines, .. }) = &mut self.schedule else { return };
        let (device, line) = (fleet.device(seed, partition), lines.entry(partition).or_default());
        while line.busy_until.is_none()
            && let Some(dispatch) = line.waiting.pop_front()
        {
            let sent = self.open.get(&dispatch.seq).and_then(|id| self.messages.get_mut(id));
            let Some(Sent { trip: Some(trip), entry, news, .. }) = sent else { continue };
            let online = device.online_from(trip.sent.max(line.free_at));
            if online.start > trip.expires || online.is_empty() {
                let is_offline = online.start > line.free_at.max(trip.sent);
                trip.fate = Some(if is_offline { Fate::Lost(trip.sent) } else { Fate::Expires });
                news.send_replace(());
                self.open.remove(&dispatch.seq);
                continue;
            }
            let downloaded = online.start + device.download(entry.bytes.0);
            trip.began = Some((online.start, downloaded, online.end));
            line.busy_until = Some((downloaded + device.work(0.0, 0.0)).min(online.end));
            self.dispatches.push(Dispatch { clock: Some(downloaded), ..dispatch });
        }
    }

    /// A worker has answered the message, so its fate is known.
    pub(super) fn time_reply(&mut self, id: &str) {
        let (Some(schedule), Some(sent)) = (&mut self.schedule, self.messages.get_mut(id)) else {
            return;
        };
        let Some(trip @ &mut Trip { partition, began: Some((_, downloaded, offline)), .. }) =
            sent.trip.as_mut()
        else {
            return;
        };
        let (outcome, device) =
            (&sent.entry.outcome, schedule.fleet.device(&schedule.seed, partition));
        let (examples, is_usable) =
            (ledger::examples(outcome), matches!(outcome, Outcome::Replied { .. }));
        let slept =
            sent.reply.iter().flat_map(|(batch, _)| &batch.messages).find_map(|it| it.clock);
        let work = device.work(examples.unwrap_or(0.0), sent.timing.own.as_secs_f64());
        let computed = downloaded + work + slept.unwrap_or(0).min(NEVER);
        let at = computed + device.upload(sent.entry.bytes.1);
        trip.fate = Some(match at {
            _ if at > offline => Fate::Lost(offline),
            _ if at > trip.expires => Fate::Expires,
            _ => Fate::Arrives { at, computed },
        });
        if examples.is_none()
            && sent.reply.iter().any(|(batch, _)| has_arrays(batch))
            && sent.entry.message_type.starts_with("train")
            && schedule.fleet.has(Column::SecondsPerExample)
            && !std::mem::replace(&mut schedule.has_warned, true)
        {
            self.ledger.add(&Report::Warning { text: NO_EXAMPLES.to_owned() });
        }
        let line = schedule.lines.entry(partition).or_default();
        (line.free_at, line.busy_until) = (at.min(offline).min(NEVER), None);
        // A real fault counts whatever the device would have done with the reply.
        if !is_usable {
            self.write_trip(id, None);
        }
        self.begin_next(partition);
    }

    /// Once for each message. `given_up` is when the ServerApp stopped waiting for it.
    fn write_trip(&mut self, id: &str, given_up: Option<Micros>) {
        let Some(Sent { trip: Some(trip), entry, .. }) = self.messages.get_mut(id) else { return };
        if std::mem::replace(&mut trip.is_written, true) {
            return;
        }
        let time = |time: Micros| Time::SIMULATED_START.0 + time.min(NEVER) as i64;
        let is_fault = matches!(entry.outcome, Outcome::Error { .. } | Outcome::Failed { .. });
        let (own, name) = (entry.outcome.clone(), NodeId(entry.node).simulated_name());
        let (ended, computed, outcome) = match trip.fate {
            Some(Fate::Arrives { at, computed }) => (at, Some(computed), own),
            Some(Fate::Lost(at)) if !is_fault => {
                let (code, reason) =
                    (ErrorCode::DroppedOut.to_string(), format!("node {name} dropped out"));
                (at, None, Outcome::Failed { code, reason })
            }
            _ => (
                given_up.unwrap_or(trip.expires),
                None,
                if is_fault { own } else { Outcome::Abandoned },
            ),
        };
        self.ledger.add(&Report::Message(Entry {
            sent: time(trip.sent),
            began: trip.began.map(|(began, ..)| time(began.min(ended))),
            computed: trip
                .began
                .map(|(_, from, _)| (time(from.min(ended)), time(computed.unwrap_or(ended)))),
            ended: time(ended),
            given_up: given_up.map(time),
            outcome,
            ..entry.clone()
        }));
    }

    /// What the ServerApp gets if it asks for these replies at `now`.
    pub fn wait(&mut self, ids: &[String], now: Micros, patience: Patience) -> Outlook {
        let (mut replies, mut waited) = (Vec::new(), Waited { now, ..Waited::default() });
        let deadline = match patience {
            Patience::None => now,
            Patience::UpTo(limit) => now + micros(limit.as_secs_f64()),
            Patience::Endless => Micros::MAX,
        };
        let earliest = |book: &Self, id: &str| {
            let trip = book.messages.get(id)?.trip.as_ref()?;
            Some((book.schedule.as_ref()?.earliest(trip), trip.fate))
        };
        // A message that is given up is computed too, since it changes its node's state.
        let may_matter = |at| at <= deadline || patience != Patience::None;
        let open =
            ids.iter().rfind(|id| matches!(earliest(self, id), Some((at, None)) if may_matter(at)));
        if let Some(id) = open {
            return Outlook::NotYet(self.messages[id].news.subscribe());
        }
        for id in ids {
            match earliest(self, id) {
                Some((due, _)) if due > deadline && patience == Patience::None => {
                    waited.quiet_until.push((id.clone(), due));
                }
                Some((due, fate)) => {
                    let is_in_time = due <= deadline && matches!(fate, Some(Fate::Arrives { .. }));
                    let end = due.min(deadline);
                    waited.now = waited.now.max(end.min(NEVER));
                    self.write_trip(id, (!is_in_time).then_some(end));
                    if !is_in_time {
                        let reply =
                            self.messages[id].reply.iter().flat_map(|(batch, _)| &batch.messages);
                        waited
                            .unanswered
                            .push((id.clone(), reply.filter_map(|it| it.note.clone()).next()));
                    }
                    replies.extend(self.hand_over(id, due, deadline));
                }
                // It went to no device, and has an error for its reply.
                None => {
                    if let Collected::Reply(batch, payload) = self.collect(id, Patience::None, None)
                    {
                        replies.push((batch, payload));
                    }
                }
            }
        }
        Outlook::Known(replies, waited)
    }

    fn hand_over(&mut self, id: &str, due: Micros, deadline: Micros) -> Option<(Batch, Payload)> {
        let sent = self.messages.get_mut(id)?;
        let arrives = matches!(sent.trip.as_ref()?.fate, Some(Fate::Arrives { .. }));
        if due > deadline {
            sent.is_given_up = true;
            sent.reply.take_if(|_| !arrives);
            self.keep_late(id);
            return None;
        }
        let sent = self.messages.remove(id)?;
        let (mut batch, payload) = sent.reply.filter(|_| arrives).or_else(|| {
            let ttl = HumanDuration(std::time::Duration::from_micros(micros(sent.metadata.ttl)));
            let name = NodeId(sent.entry.node).simulated_name();
            let reason = format!("node {name} did not answer within the message's TTL of {ttl}");
            made_up(&sent.metadata, ErrorCode::MessageUnavailable, reason)
        })?;
        batch.messages.iter_mut().for_each(|reply| reply.clock = Some(due));
        Some((batch, payload))
    }

    /// For a checkpoint, after which the messages that the ServerApp still waits for are sent again.
    pub fn backlog(&self) -> Backlog {
        let lines = self.schedule.iter().flat_map(|schedule| &schedule.lines);
        let mut busy: HashMap<_, _> =
            lines.map(|(&partition, line)| (partition, line.free_at)).collect();
        let awaited = self.messages.values().filter(|sent| !sent.is_given_up);
        for trip in awaited.filter_map(|sent| sent.trip.as_ref()) {
            if let Some(((began, ..), free_at)) = trip.began.zip(busy.get_mut(&trip.partition)) {
                *free_at = began.min(*free_at);
            }
        }
        Backlog(busy.into_iter().collect())
    }

    /// Whether a worker has got to a message by now depends on the host, so none of these has a fate.
    pub(super) fn abandon_trips(&mut self) {
        let Some(schedule) = &mut self.schedule else { return };
        schedule.lines.clear();
        let mut left = Vec::new();
        for (id, sent) in &mut self.messages {
            if let Some(trip) = sent.trip.as_mut().filter(|trip| !trip.is_written) {
                (trip.fate, trip.began, trip.expires) = (None, None, trip.sent);
                self.open.remove(&sent.entry.seq);
                left.push(id.clone());
            }
        }
        left.iter().for_each(|id| self.write_trip(id, None));
    }
}

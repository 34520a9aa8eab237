//! What each round has cost in time and bytes, from the rows of its messages.

use std::collections::BTreeMap;

use umbel_run_state::{ErrorCode, RunId, StoredMessage, StoredTrip, Time};

use crate::series::{Series, Training};

/// Of the figures in which a hand-written loop has the costs of its own rounds.
pub const SOURCE: &str = "round";
pub const SECONDS: &str = "round.seconds";
/// From the ServerApp, and to it.
pub const BYTES: [&str; 2] = ["round.bytes-sent", "round.bytes-received"];
const DROPOUTS: &str = "round.dropouts";
const LATE: &str = "round.late";

pub fn is_cost(figure: &str) -> bool {
    [SECONDS, BYTES[0], BYTES[1], DROPOUTS, LATE].contains(&figure)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clock {
    /// It runs on between two attempts, and that time belongs to no round.
    Real,
    Simulated,
}

/// Of one round.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    attempt: RunId,
    /// When a node first took up a message. A simulation's workers have imported the app by then.
    began: Time,
    /// When the ServerApp got the last reply that it waited for, or stopped waiting.
    last_awaited: Time,
    /// `None` for messages that an earlier release has stored.
    sent: Option<u64>,
    received: u64,
    dropouts: u64,
    late: u64,
}

impl Cost {
    pub fn of(message: &StoredMessage) -> Self {
        let StoredTrip {
            sent_at,
            offered_at,
            settled_at,
            given_up_at,
            sent_bytes,
            reply_bytes,
            error_code,
        } = message.trip;
        let has_dropped_out = error_code == Some(ErrorCode::DroppedOut);
        Self {
            attempt: message.metrics.run,
            began: offered_at.unwrap_or(sent_at),
            last_awaited: (settled_at.filter(|_| message.collected).or(given_up_at))
                .unwrap_or(sent_at),
            sent: sent_bytes,
            received: reply_bytes.filter(|_| message.collected).unwrap_or(0),
            dropouts: has_dropped_out.into(),
            late: (given_up_at.is_some() && !message.collected && !has_dropped_out).into(),
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.began = self.began.min(other.began);
        self.last_awaited = self.last_awaited.max(other.last_awaited);
        self.sent = self.sent.into_iter().chain(other.sent).reduce(|one, other| one + other);
        self.received += other.received;
        self.dropouts += other.dropouts;
        self.late += other.late;
    }
}

/// The rounds add up to the whole time, also where they overlap. A real one lasts until the next begins,
/// which takes in the ServerApp's own work. That takes no simulated time, so a simulated round ends
/// with its last reply, and a wait for nodes belongs to the next.
///
/// `reached` is when the earlier trainings ended, and is moved on to the end of this one.
pub(crate) fn curves(
    rounds: &BTreeMap<u32, Cost>,
    clock: Clock,
    reached: &mut Option<Time>,
) -> Training {
    let mut all = Training::new();
    let following = rounds.values().skip(1).map(Some).chain([None]);
    for ((&round, cost), next) in rounds.iter().zip(following) {
        let before = reached.unwrap_or(if round == 1 { Time::SIMULATED_START } else { cost.began });
        let end =
            *reached.insert(reached.map_or(cost.last_awaited, |it| it.max(cost.last_awaited)));
        let next = next.filter(|next| next.attempt == cost.attempt);
        let seconds = match clock {
            Clock::Real => next.map_or(end, |next| next.began).since(cost.began),
            Clock::Simulated => end.since(before),
        };
        let values = [
            (SECONDS, Some(seconds.as_secs_f64())),
            (BYTES[0], cost.sent.map(|bytes| bytes as f64)),
            (BYTES[1], cost.sent.map(|_| cost.received as f64)),
            (DROPOUTS, (clock == Clock::Simulated).then_some(cost.dropouts as f64)),
            (LATE, cost.sent.map(|_| cost.late as f64)),
        ];
        for (name, value) in values.into_iter().filter_map(|(name, it)| Some((name, it?))) {
            let fresh = || Series { is_umbel_mean: false, values: BTreeMap::new() };
            all.entry(name.to_owned()).or_insert_with(fresh).values.insert(round, value);
        }
    }
    all
}

/// Takes the costs that the runner has measured for a hand-written loop. If it has withdrawn them,
/// those of the messages stay only if they have as many rounds as the loop's own figures.
pub(crate) fn prefer(of_messages: &mut Training, measured: Training, figures: Option<&Training>) {
    let last_round = |all: &Training| {
        let own = all.values().filter(|series| !series.is_umbel_mean);
        own.filter_map(|series| series.values.keys().next_back().copied()).max()
    };
    let is_withdrawn = measured.contains_key("round.withdrawn");
    if measured.contains_key("round.unknown")
        || is_withdrawn && last_round(of_messages) != figures.and_then(last_round)
    {
        of_messages.clear();
    } else if !is_withdrawn {
        of_messages.extend(measured);
    }
}

/// The sum of some costs up to each round, from round 0.
pub(crate) fn total<'a>(costs: impl Iterator<Item = &'a BTreeMap<u32, f64>>) -> BTreeMap<u32, f64> {
    let mut totals = BTreeMap::new();
    for (&round, value) in costs.flatten() {
        totals.entry(0).or_insert(0.0);
        *totals.entry(round).or_insert(0.0) += value;
    }
    totals.values_mut().fold(0.0, |before, own| {
        *own += before;
        *own
    });
    totals
}

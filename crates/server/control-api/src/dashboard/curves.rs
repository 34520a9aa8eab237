//! A run's metrics, round by round.

use std::{
    collections::{BTreeMap, HashMap},
    sync::LazyLock,
};

use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use umbel_coordinator::{Coordinator, store_fault};
use umbel_run_state::{MetricsRecord, RunId};
use umbel_wire::Fault;

use crate::{
    averages::{MetricSum, sums},
    runs::run_id,
};

const MOST_RUNS: usize = 200;
const MOST_KEYS: usize = 64;
const MOST_POINTS: usize = 400;
const ROWS_AT_ONCE: u64 = 5000;
/// Past so many sums, all are dropped and read anew.
const MOST_KEPT: usize = 200_000;

#[derive(Clone, Default)]
struct Sums {
    /// The replies to all messages before this one are in.
    next_seq: u64,
    rounds: BTreeMap<String, BTreeMap<u32, MetricSum>>,
}

impl Sums {
    fn add(&mut self, reply: &MetricsRecord) {
        for (key, part) in sums(reply) {
            if self.rounds.len() < MOST_KEYS || self.rounds.contains_key(&key) {
                self.rounds.entry(key).or_default().entry(reply.round).or_default().merge(part);
            }
        }
    }

    fn size(&self) -> usize {
        1 + self.rounds.values().map(BTreeMap::len).sum::<usize>()
    }

    /// A long curve is thinned from its end, so that it keeps its last point.
    fn points(&self) -> Value {
        let curves = self.rounds.iter().map(|(key, rounds)| {
            let points = rounds.iter().rev().step_by(rounds.len().div_ceil(MOST_POINTS)).rev();
            (
                key.clone(),
                points.map(|(round, part)| json!([round, part.figure()])).collect::<Value>(),
            )
        });
        Value::Object(curves.collect())
    }
}

/// Keeps what is summed, so that a page that asks again and again costs only the new replies.
static KEPT: LazyLock<Mutex<HashMap<RunId, Sums>>> = LazyLock::new(Mutex::default);

async fn of_run(coordinator: &Coordinator, run: RunId) -> Result<Value, Fault> {
    let unanswered = coordinator.read(|state, _| {
        let next = state.runs().unfinished(run).map_or(u64::MAX, |run| run.messages);
        state.messages().first_unanswered(run).unwrap_or(next)
    });
    let unanswered = unanswered.await?;
    let mut settled = KEPT.lock().get(&run).cloned().unwrap_or_default();
    let (mut early, known, mut from) = (Vec::new(), settled.next_seq, settled.next_seq);
    loop {
        let replies = coordinator
            .history()
            .metrics_from(run, from, ROWS_AT_ONCE)
            .await
            .map_err(store_fault)?;
        let is_last = (replies.len() as u64) < ROWS_AT_ONCE;
        for reply in replies {
            from = reply.seq + 1;
            match reply.seq < unanswered {
                true => {
                    settled.add(&reply);
                    settled.next_seq = from;
                }
                false => early.push(reply),
            }
        }
        if is_last {
            break;
        }
    }
    if settled.next_seq > known {
        let mut kept = KEPT.lock();
        if kept.values().map(Sums::size).sum::<usize>() > MOST_KEPT {
            kept.clear();
        }
        kept.insert(run, settled.clone());
    }
    early.iter().for_each(|reply| settled.add(reply));
    Ok(settled.points())
}

/// By run, and then by metric.
pub async fn view(coordinator: &Coordinator, runs: Vec<&str>) -> Result<Value, Fault> {
    let mut all = Map::new();
    for run in runs.into_iter().take(MOST_RUNS) {
        all.insert(run.to_owned(), of_run(coordinator, run_id(run)?).await?);
    }
    Ok(all.into())
}

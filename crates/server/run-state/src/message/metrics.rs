//! The numbers in replies, kept for each round and node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{ErrorCode, NodeId, RunId, Time};

/// For one reply or one report.
const MOST_KEYS: usize = 1000;
const MOST_NUMBERS: usize = 5000;
const LONGEST_KEY: usize = 200;
/// How the warning of a lost metric begins. A run gets only one such warning.
pub(crate) const LOSS_TOPIC: &str = "a reply's metric ";
/// The strategy API before messages keeps a client's metrics in config records of these names.
pub(super) const LEGACY_RECORDS: [&str; 2] = ["fitres.metrics", "evaluateres.metrics"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Metric {
    One(f64),
    Many(Vec<f64>),
}

pub type Metrics = BTreeMap<String, Metric>;

/// What an object says that may go into its reply's metrics. It is kept with the object, since an
/// object that two replies share is uploaded only once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ObjectSummary {
    /// A record dict: the ids of its records, by name.
    Names(BTreeMap<String, String>),
    Metrics(Metrics),
    /// The numbers in a config record.
    Config(Metrics),
    /// A record of which not everything was kept. `lost` is one of the keys that were left out.
    Partial {
        kept: Box<ObjectSummary>,
        lost: String,
    },
}

/// The warning for a run in which a reply has lost this metric.
pub(super) fn loss_warning(key: &str) -> String {
    format!(
        "{LOSS_TOPIC}{key} was left out, as are others like it: Umbel keeps {MOST_KEYS} names of up to {LONGEST_KEY} bytes, and {MOST_NUMBERS} numbers"
    )
}

#[derive(Clone, Debug, PartialEq)]
pub struct MetricsRecord {
    pub run: RunId,
    /// The `seq` of the message that was answered.
    pub seq: u64,
    pub node: NodeId,
    pub kind: String,
    pub round: u32,
    pub values: Metrics,
}

/// What rounds and figures are made from: a message, and the numbers in its reply.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredMessage {
    /// Its values are empty if there is no reply, or if the reply has no numbers.
    pub metrics: MetricsRecord,
    pub batch: u64,
    /// Its batch had no other message.
    pub is_alone: bool,
    pub names_round: bool,
    pub collected: bool,
    pub trip: StoredTrip,
}

/// The times and sizes in a message's row, as [`MessageRecord`](crate::MessageRecord) has them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StoredTrip {
    pub sent_at: Time,
    pub offered_at: Option<Time>,
    pub settled_at: Option<Time>,
    pub given_up_at: Option<Time>,
    pub sent_bytes: Option<u64>,
    pub reply_bytes: Option<u64>,
    pub error_code: Option<ErrorCode>,
}

/// Figures that the ServerApp has computed itself.
#[derive(Clone, Debug, PartialEq)]
pub struct FiguresRecord {
    pub run: RunId,
    /// Orders the run's records. Where two have the same figure, the later one counts.
    pub position: u64,
    /// From 1.
    pub training: u32,
    /// `train` or `evaluate` for a strategy's aggregates, and `server` for the app's own evaluation.
    pub source: String,
    pub round: u32,
    pub values: Metrics,
}

/// A call of `Strategy.start` or the like, as the runner reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrainingRecord {
    pub run: RunId,
    pub number: u32,
    /// The `seq` of its first message.
    pub first_message: u64,
    /// It starts from the model that the training before it ended with.
    pub continues: bool,
}

/// As many as the limits allow. Long lists are left out first, and then the keys of the largest
/// numbered family, so that a key for each class does not push `accuracy` out. It also returns one
/// of the keys that were left out, if any was.
pub fn limited(entries: impl IntoIterator<Item = (String, Metric)>) -> (Metrics, Option<String>) {
    let size = |metric: &Metric| match metric {
        Metric::One(_) => 1,
        Metric::Many(list) => list.len(),
    };
    let mut entries = Vec::from_iter(entries);
    let family = |key: &str| key.replace(|letter: char| letter.is_ascii_digit(), "");
    let mut members = BTreeMap::<_, usize>::new();
    entries.iter().for_each(|(key, _)| *members.entry(family(key)).or_default() += 1);
    entries.sort_by_cached_key(|(key, metric)| (size(metric), members[&family(key)], key.len()));
    let (mut kept, mut numbers, mut lost) = (Metrics::new(), 0, None);
    for (key, metric) in entries {
        let has_room = kept.len() < MOST_KEYS && numbers + size(&metric) <= MOST_NUMBERS;
        if has_room && key.len() <= LONGEST_KEY && !kept.contains_key(&key) {
            numbers += size(&metric);
            kept.insert(key, metric);
        } else {
            lost = Some(key[..key.floor_char_boundary(LONGEST_KEY)].to_owned());
        }
    }
    (kept, lost)
}

/// A key that two records have gets its record's name in front. In the older API, the loss and the
/// count of examples keep their names, and a metric of the same name becomes `metrics.<key>`.
pub(super) fn flatten(records: &[(&String, &Metrics)]) -> Vec<(String, Metric)> {
    let entries = || {
        let all = records.iter().flat_map(|&(name, values)| values.iter().map(move |v| (name, v)));
        all.take(MOST_NUMBERS)
    };
    let mut uses = BTreeMap::<_, usize>::new();
    entries().for_each(|(_, (key, _))| *uses.entry(key).or_default() += 1);
    let named = entries().map(|(name, (key, metric))| match uses[key] {
        1 => (key.clone(), metric.clone()),
        _ if LEGACY_RECORDS.contains(&name.as_str()) => (format!("metrics.{key}"), metric.clone()),
        _ if matches!(name.split_once('.'), Some(("fitres" | "evaluateres", field)) if field == key) => {
            (key.clone(), metric.clone())
        }
        _ => (format!("{name}.{key}"), metric.clone()),
    });
    named.collect()
}

/// Whether the numbers in a reply's config record of this name are among its metrics.
pub fn is_recorded_config(name: &str) -> bool {
    LEGACY_RECORDS.contains(&name)
}

/// The metrics of a reply with these records, and a warning if some are left out.
pub fn reply_metrics(records: &[(&String, &Metrics)]) -> (Metrics, Option<String>) {
    let (values, lost) = limited(flatten(records));
    (values, lost.as_deref().map(loss_warning))
}

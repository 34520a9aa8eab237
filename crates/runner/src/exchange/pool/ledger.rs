//! Writes down what a simulation's nodes have done, among the run's reports.
//!
//! The server commits each report once, whenever it reads it. So a simulation never waits for it.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Seek, Write},
};

use umbel_run_state::{Metric, Metrics, is_recorded_config, reply_metrics};
use umbel_wire::umbel::{
    reports::{Entry, Figure, Outcome, Report},
    runner::ShareRequest,
};

use crate::frames::{Content, Record, Value, Values};

/// What workers print while they end must not bury the report that the ServerApp has returned.
const LAST_OUTPUT_BYTES: u64 = 256 << 10;

pub(super) struct Ledger {
    /// Without a server there is none, and what a person must know is printed.
    file: Option<File>,
    unwritten: Vec<u8>,
    /// For what ClientApps print.
    output_room: u64,
    /// The types of the messages that have had a usable reply.
    answered: HashSet<String>,
    /// Whether `unwritten` has news for the run's verdict.
    has_news: bool,
    /// Where the last such news ends.
    pub news_end: u64,
}

impl Ledger {
    pub fn new(file: Option<File>) -> Self {
        let (unwritten, answered) = Default::default();
        Self { file, unwritten, output_room: 0, answered, has_news: false, news_end: 0 }
    }

    /// One piece of output past the server's limit makes the server say that it has dropped some.
    pub fn allow_output(&mut self, bytes: u64) {
        self.output_room = bytes.saturating_add(LAST_OUTPUT_BYTES);
    }

    pub fn expect_the_end(&mut self) {
        self.output_room = self.output_room.min(LAST_OUTPUT_BYTES);
    }

    pub fn add(&mut self, report: &Report) {
        if self.file.is_none() {
            if let Report::Warning { text } = report {
                eprintln!("umbel: warning: {text}");
            }
            return;
        }
        self.has_news |= match report {
            Report::Message(Entry { message_type, outcome: Outcome::Replied { .. }, .. }) => {
                !self.answered.contains(message_type) && self.answered.insert(message_type.clone())
            }
            Report::Message(_) | Report::Missed(_) => true,
            _ => false,
        };
        serde_json::to_writer(&mut self.unwritten, report).expect("a report is plain data");
        self.unwritten.push(b'\n');
    }

    pub fn add_shared(&mut self, host: &str, shared: ShareRequest) {
        let ShareRequest { pieces, platform, worker, uses, .. } = shared;
        if let Some(description) = platform {
            self.add(&Report::HostPlatform { host: host.to_owned(), worker, description });
        }
        if !uses.is_empty() {
            self.add(&Report::NodesUsed { uses });
        }
        for piece in pieces {
            if let Some(room) = self.output_room.checked_sub(piece.text.len() as u64) {
                self.output_room = room;
                self.add(&Report::Printed(piece));
            }
        }
    }

    /// One write, so that the lines of the ServerApp's hooks come before or after it.
    pub fn flush(&mut self) -> io::Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        while !self.unwritten.is_empty() {
            // What a full disk has not taken stays, so that no line is lost in silence.
            let written = file.write(&self.unwritten)?;
            self.unwritten.drain(..written);
        }
        if std::mem::take(&mut self.has_news) {
            self.news_end = file.stream_position()?;
        }
        Ok(())
    }
}

fn numbers(values: &Values, has_lists: bool) -> Metrics {
    let number = |(key, value): &(String, Value)| {
        let metric = match value {
            Value::Int(number) => Metric::One(*number as f64),
            Value::Float(number) => Metric::One((*number).into()),
            Value::IntList(list) if has_lists => {
                Metric::Many(list.iter().map(|&it| it as f64).collect())
            }
            Value::FloatList(list) if has_lists => {
                Metric::Many(list.iter().map(|&it| it.into()).collect())
            }
            _ => return None,
        };
        Some((key.clone(), metric))
    };
    values.iter().filter_map(number).collect()
}

/// The outcome of a reply with this content.
pub(super) fn replied(content: &Content) -> Outcome {
    let records = content.iter().filter_map(|(name, record)| match record {
        Record::Metrics(values) => Some((name, numbers(values, true))),
        Record::Config(values) if is_recorded_config(name) => Some((name, numbers(values, false))),
        Record::Config(_) | Record::Arrays(_) => None,
    });
    let records: Vec<_> = records.collect();
    let (values, warning) = reply_metrics(&Vec::from_iter(records.iter().map(|(k, v)| (*k, v))));
    let figure = |(key, metric)| match metric {
        Metric::One(number) => (key, Figure::One(format!("{number:?}"))),
        Metric::Many(list) => {
            (key, Figure::Many(list.iter().map(|it| format!("{it:?}")).collect()))
        }
    };
    Outcome::Replied { metrics: values.into_iter().map(figure).collect(), warning }
}

/// The round that a message with this content names in its config.
pub(super) fn named_round(content: &Content) -> Option<u32> {
    let configs = content.iter().flat_map(|(_, record)| match record {
        Record::Config(values) => &values[..],
        Record::Metrics(_) | Record::Arrays(_) => &[],
    });
    configs.into_iter().find_map(|(key, value)| match value {
        Value::Int(number) if key == "server-round" => (*number).try_into().ok(),
        _ => None,
    })
}

/// The number of examples that a reply with this outcome names.
pub(super) fn examples(outcome: &Outcome) -> Option<f64> {
    let Outcome::Replied { metrics, .. } = outcome else { return None };
    // Where two records of a reply share a key, all keys have their record's name in front.
    let is_count = |key: &str| key.ends_with(".num-examples") || key.ends_with(".num_examples");
    let plain = metrics.get("num-examples").or(metrics.get("num_examples"));
    match plain.or_else(|| Some(metrics.iter().find(|(key, _)| is_count(key))?.1))? {
        Figure::One(text) => text.parse().ok().filter(|count: &f64| count.is_finite()),
        Figure::Many(_) => None,
    }
}

//! A line of JSON for each thing that has reached the node or left it.
//!
//! What is to leave is recorded first, and stays if that fails. So the audit may list a reply that
//! the server never got, and never lacks one that it did.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
};

use anyhow::Context;
use chrono::{SecondsFormat, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use umbel_runner::{
    frames::{self, Batch, Body, Record},
    summary::RecordSummary,
};
use umbel_wire::flower::{Run, fab::Manifest, object::digest, scalar};

use crate::NodeFiles;

#[derive(Clone)]
pub struct Audit(PathBuf);

#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// By this host's clock.
    pub time: String,
    #[serde(flatten)]
    pub event: Event,
    /// The keys whose values the node has only been told. It has computed or seen the others itself.
    pub servers_word: Vec<String>,
}

/// Run ids are text, since many readers of JSON would round them.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The node begins to work for a run, or goes on with it after a restart.
    Run {
        run: String,
        submitter: String,
        /// As the app's own `pyproject.toml` has them.
        app: String,
        version: String,
        hash: String,
        config: Map<String, Value>,
        approval: String,
    },
    Refusal {
        run: String,
        submitter: String,
        hash: String,
        reason: String,
    },
    Message(Exchange),
    Reply(Exchange),
    /// What a ClientApp has printed, and what the node has said of itself.
    Text {
        run: String,
        size: u64,
        hash: String,
    },
    /// A piece of a file from a ClientApp's `UMBEL_RUN_DIR`.
    File {
        run: String,
        name: String,
        offset: u64,
        size: u64,
        hash: String,
    },
    Approved {
        hash: String,
    },
    Refused {
        hash: String,
        reason: String,
    },
    Paused {
        reason: String,
    },
    Resumed,
}

#[derive(Serialize, Deserialize)]
pub struct Exchange {
    pub run: String,
    /// Of the message. Its reply has the same.
    pub message_id: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub round: Option<u32>,
    /// Of a virtual node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<u32>,
    pub records: Vec<RecordSummary>,
    /// Of a reply: all its bytes, with the names and the metadata around the records.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// Of an error reply: the whole text that was sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

pub fn now() -> String {
    Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true)
}

/// JSON has no NaN and no infinity.
fn float(number: f64) -> Value {
    serde_json::Number::from_f64(number).map_or_else(|| number.to_string().into(), Value::Number)
}

pub(crate) fn overrides(run: &Run) -> Map<String, Value> {
    let entries = run.override_config.iter().filter_map(|(key, scalar)| {
        let value = match scalar.value.clone()? {
            scalar::Value::Bool(flag) => flag.into(),
            scalar::Value::Sint64(number) => number.into(),
            scalar::Value::Uint64(number) => number.into(),
            scalar::Value::Double(number) => float(number),
            scalar::Value::String(text) => text.into(),
        };
        Some((key.clone(), value))
    });
    entries.collect()
}

/// Its group id if that is a number, or else what Flower's strategies write into its config.
pub(crate) fn round_of(message: &Batch) -> Option<u32> {
    let configs = message.contents.iter().flatten().filter_map(|(_, record)| match record {
        Record::Config(values) => Some(values),
        Record::Arrays(_) | Record::Metrics(_) => None,
    });
    let mut named = configs.flatten().filter_map(|(key, value)| match value {
        frames::Value::Int(round) if key == "server-round" => (*round).try_into().ok(),
        _ => None,
    });
    message.messages.first()?.metadata.group_id.parse().ok().or_else(|| named.next())
}

pub(crate) fn error_of(reply: &Batch) -> Option<String> {
    reply.messages.iter().find_map(|message| match &message.body {
        Body::Error(_, reason) => Some(reason.clone()),
        Body::Content(_) => None,
    })
}

impl Event {
    pub(crate) fn run(run: &Run, manifest: Manifest, approval: String) -> Self {
        let defaults = manifest.config.into_iter().map(|(key, value)| match value {
            toml::Value::Float(number) => (key, float(number)),
            other => (key, serde_json::to_value(other).unwrap_or_default()),
        });
        Self::Run {
            run: run.run_id.to_string(),
            submitter: run.account_name.clone(),
            app: manifest.app,
            version: manifest.version,
            hash: run.fab_hash.clone(),
            config: defaults.chain(overrides(run)).collect(),
            approval,
        }
    }

    pub(crate) fn refusal(run: &Run, reason: &str) -> Self {
        let (submitter, hash) = (run.account_name.clone(), run.fab_hash.clone());
        Self::Refusal { run: run.run_id.to_string(), submitter, hash, reason: reason.to_owned() }
    }

    pub(crate) fn text(run: u64, text: &str) -> Self {
        let hash = hex::encode(digest(text.as_bytes()));
        Self::Text { run: run.to_string(), size: text.len() as u64, hash }
    }

    pub fn run_id(&self) -> Option<&str> {
        match self {
            Self::Run { run, .. }
            | Self::Refusal { run, .. }
            | Self::Message(Exchange { run, .. })
            | Self::Reply(Exchange { run, .. })
            | Self::Text { run, .. }
            | Self::File { run, .. } => Some(run),
            Self::Approved { .. } | Self::Refused { .. } | Self::Paused { .. } | Self::Resumed => {
                None
            }
        }
    }

    fn servers_word(&self) -> &'static [&'static str] {
        match self {
            Self::Run { .. } => &["run", "submitter"],
            Self::Refusal { .. } => &["run", "submitter", "hash"],
            Self::Message(_) | Self::Reply(_) => &["run", "type", "round"],
            Self::Text { .. } | Self::File { .. } => &["run"],
            Self::Approved { .. } | Self::Refused { .. } | Self::Paused { .. } | Self::Resumed => {
                &[]
            }
        }
    }
}

impl Audit {
    pub fn of(files: &NodeFiles) -> Self {
        Self(files.audit())
    }

    /// Opened for each entry, so that the site can move the file away to rotate it.
    pub(crate) fn open(&self) -> io::Result<File> {
        self.0.parent().map_or(Ok(()), umbel_host::make_private_dir)?;
        File::options().read(true).append(true).create(true).mode(0o600).open(&self.0)
    }

    /// Returns the file, for a caller that wants to sync it.
    pub fn record(&self, event: Event) -> anyhow::Result<File> {
        let servers_word = event.servers_word().iter().map(ToString::to_string).collect();
        let mut line = serde_json::to_vec(&Entry { time: now(), event, servers_word })?;
        line.push(b'\n');
        let mut append = || {
            let (mut file, mut last) = (self.open()?, [b'\n']);
            // A full disk or a power cut may have left half a line.
            if let Some(end) = file.metadata()?.len().checked_sub(1) {
                file.read_exact_at(&mut last, end)?;
            }
            line.splice(..0, (last != [b'\n']).then_some(b'\n'));
            file.write_all(&line).map(|()| file)
        };
        append().with_context(|| format!("cannot write the audit {}", self.0.display()))
    }

    /// For an event by which nothing leaves.
    pub(crate) fn note(&self, event: Event) {
        let _ = self.record(event).inspect_err(|error| tracing::warn!("{error:#}"));
    }

    /// An error stands for a line that is damaged, and the lines after it follow.
    pub fn entries(&self) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Entry>> + use<>> {
        let path = self.0.display().to_string();
        let file = File::open(&self.0).with_context(|| format!("cannot read {path}"))?;
        Ok(BufReader::new(file).split(b'\n').zip(1_u64..).map(move |(line, number)| {
            serde_json::from_slice(&line?).with_context(|| format!("{path}:{number} is damaged"))
        }))
    }
}

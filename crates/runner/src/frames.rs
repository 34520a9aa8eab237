//! Messages and runs as the runner's Python reads and writes them. `records.py` is the other side.
//!
//! A map is a list of pairs, because apps rely on the order of keys.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use umbel_wire::{
    flower::{self, scalar},
    umbel::runner::StateNote,
};

use crate::payload::Span;

/// A float travels as its bits, which is exact and can be NaN.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Float(u64);

impl From<f64> for Float {
    fn from(number: f64) -> Self {
        Self(number.to_bits())
    }
}

impl From<Float> for f64 {
    fn from(Float(bits): Float) -> Self {
        Self::from_bits(bits)
    }
}

/// A value of a metric record or of any config.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    Bool(bool),
    Int(i128),
    Float(Float),
    Str(String),
    Bytes(Span),
    BoolList(Vec<bool>),
    IntList(Vec<i128>),
    FloatList(Vec<Float>),
    StrList(Vec<String>),
    BytesList(Vec<Span>),
}

impl From<umbel_run_state::ConfigValue> for Value {
    fn from(value: umbel_run_state::ConfigValue) -> Self {
        use umbel_run_state::ConfigValue;
        match value {
            ConfigValue::Bool(flag) => Self::Bool(flag),
            ConfigValue::Integer(number) => Self::Int(number.into()),
            ConfigValue::Float(number) => Self::Float(number.into()),
            ConfigValue::Text(text) => Self::Str(text),
        }
    }
}

pub type Values = Vec<(String, Value)>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Array {
    pub dtype: String,
    pub shape: Vec<i64>,
    pub stype: String,
    /// Its bytes are those of these spans, one after another.
    pub data: Vec<Span>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Arrays(Vec<(String, Array)>),
    Metrics(Values),
    Config(Values),
}

/// Flower's `RecordDict`.
pub type Content = Vec<(String, Record)>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metadata {
    pub run_id: u64,
    pub message_id: String,
    pub src_node_id: u64,
    pub dst_node_id: u64,
    pub reply_to_message_id: String,
    pub group_id: String,
    pub created_at: Float,
    pub ttl: Float,
    pub message_type: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    /// A place among the batch's contents.
    Content(usize),
    /// A code and a reason.
    Error(i64, String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub metadata: Metadata,
    pub body: Body,
    #[serde(default)]
    pub note: Option<StateNote>,
    /// Of one that was received: equal for messages with equal arrays.
    #[serde(default)]
    pub arrays_id: String,
    /// Of one to a node that Umbel seeds: the run's seed, and the message's number.
    #[serde(default)]
    pub seed: Option<(String, u64)>,
    /// Of one from a script: the file with its ClientApp.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    /// In simulated microseconds. For a worker, when the device begins to compute. From a worker,
    /// how long the ClientApp has slept. For the ServerApp, when the reply has arrived.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clock: Option<u64>,
    /// For the ServerApp, the size of a reply.
    #[serde(default)]
    pub bytes: u64,
}

impl Message {
    pub fn new(metadata: Metadata, body: Body) -> Self {
        Self {
            metadata,
            body,
            note: None,
            arrays_id: String::new(),
            seed: None,
            program: None,
            clock: None,
            bytes: 0,
        }
    }
}

/// Messages that may share their contents. A payload goes with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub contents: Vec<Content>,
    pub messages: Vec<Message>,
}

impl Batch {
    /// A reply with this error, or with nothing in it, to the message with this metadata. `now` is
    /// in seconds since 1970.
    pub fn bare_reply(to: &flower::Metadata, error: Option<(i64, String)>, now: f64) -> Self {
        let metadata = Metadata::from(flower::Metadata {
            message_id: String::new(),
            src_node_id: to.dst_node_id,
            dst_node_id: to.src_node_id,
            reply_to_message_id: to.message_id.clone(),
            created_at: now,
            ttl: to.created_at + to.ttl - now,
            ..to.clone()
        });
        let contents = Vec::from_iter(error.is_none().then(Content::new));
        let body = error.map_or(Body::Content(0), |(code, reason)| Body::Error(code, reason));
        Self { contents, messages: vec![Message::new(metadata, body)] }
    }

    /// The size of what a message carries, apart from names and single numbers.
    pub fn bytes_of(&self, message: &Message) -> u64 {
        let spans = |all: &[Span]| all.iter().map(|span| span.1).sum::<u64>();
        let of_value = |value: &Value| match value {
            Value::Bool(_) | Value::Int(_) | Value::Float(_) => 0,
            Value::Str(text) => text.len() as u64,
            Value::Bytes(span) => spans(&[*span]),
            Value::BoolList(all) => all.len() as u64,
            Value::IntList(all) => 8 * all.len() as u64,
            Value::FloatList(all) => 8 * all.len() as u64,
            Value::StrList(all) => all.iter().map(|text| text.len() as u64).sum(),
            Value::BytesList(all) => spans(all),
        };
        let of_record = |(_, record): &(String, Record)| match record {
            Record::Arrays(all) => all.iter().map(|(_, array)| spans(&array.data)).sum::<u64>(),
            Record::Metrics(all) | Record::Config(all) => {
                all.iter().map(|(_, it)| of_value(it)).sum()
            }
        };
        let Body::Content(place) = message.body else { return 0 };
        self.contents.get(place).into_iter().flatten().map(of_record).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.messages.iter().map(|message| self.bytes_of(message)).sum()
    }

    /// For a batch of one reply.
    pub fn with_bytes(mut self) -> Self {
        let bytes = self.bytes();
        self.messages.iter_mut().for_each(|reply| reply.bytes = bytes);
        self
    }

    /// A batch of that message alone.
    pub fn only(&self, place: usize) -> Self {
        let mut message = self.messages[place].clone();
        let content = match &mut message.body {
            Body::Content(place) => self.contents.get(std::mem::take(place)).cloned(),
            Body::Error(..) => None,
        };
        Self { contents: Vec::from_iter(content), messages: vec![message] }
    }

    pub fn with_note(mut self, note: Option<StateNote>) -> Self {
        self.messages.iter_mut().for_each(|message| message.note = note.clone());
        self
    }
}

/// So many replies go in one frame, each with its payload.
pub(crate) const MOST_REPLIES: usize = 24;

/// Either form of the metadata from the other. Their fields have the same names.
macro_rules! convert_metadata {
    ($from:ty => $to:ty) => {
        impl From<$from> for $to {
            fn from(other: $from) -> Self {
                Self {
                    run_id: other.run_id,
                    message_id: other.message_id,
                    src_node_id: other.src_node_id,
                    dst_node_id: other.dst_node_id,
                    reply_to_message_id: other.reply_to_message_id,
                    group_id: other.group_id,
                    created_at: other.created_at.into(),
                    ttl: other.ttl.into(),
                    message_type: other.message_type,
                }
            }
        }
    };
}

convert_metadata!(flower::Metadata => Metadata);
convert_metadata!(Metadata => flower::Metadata);

/// The folder in flwr's home that has the dependencies of apps.
pub(crate) const ENVIRONMENTS: &str = "umbel-envs";

/// An app can change what it has installed, so each account's dependencies have a folder of their own.
pub fn environments_of(run: &flower::Run, parent: &std::path::Path) -> PathBuf {
    parent.join(hex::encode(&flower::object::digest(run.account_name.as_bytes())[..16]))
}

/// An app as it is installed on this host.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Project {
    pub folder: PathBuf,
    /// Where to install the dependencies that it declares, if they are to be installed.
    pub environments: Option<PathBuf>,
}

impl Project {
    /// `home` is flwr's.
    pub fn new(home: &std::path::Path, run: &flower::Run, installs: bool) -> std::io::Result<Self> {
        // Apps that Flower's own programs call write into the folder that flwr installs.
        let folder = umbel_host::python::install::folder(&home.join("umbel-runner"), run)?;
        let environments = std::path::absolute(home.join(ENVIRONMENTS))?;
        Ok(Self { folder, environments: installs.then_some(environments) })
    }

    /// Does nothing if the app is there. Blocks.
    pub fn install(self, fab: &[u8]) -> anyhow::Result<Self> {
        umbel_host::python::install::install(fab, &self.folder)?;
        Ok(self)
    }
}

/// What an app is told of its run.
#[derive(Clone, Debug, Serialize)]
pub struct Run {
    pub run_id: u64,
    pub fab_id: String,
    pub fab_version: String,
    pub fab_hash: String,
    pub federation: String,
    pub flwr_aid: String,
    pub overrides: Values,
}

impl From<flower::Run> for Run {
    fn from(run: flower::Run) -> Self {
        let flower::Run { run_id, fab_id, fab_version, fab_hash, federation, flwr_aid, .. } = run;
        let overrides = run.override_config.into_iter().filter_map(|(key, scalar)| {
            let value = match scalar.value? {
                scalar::Value::Bool(flag) => Value::Bool(flag),
                scalar::Value::Sint64(number) => Value::Int(number.into()),
                scalar::Value::Uint64(number) => Value::Int(number.into()),
                scalar::Value::Double(number) => Value::Float(number.into()),
                scalar::Value::String(text) => Value::Str(text),
            };
            Some((key, value))
        });
        let overrides = overrides.collect();
        Self { run_id, fab_id, fab_version, fab_hash, federation, flwr_aid, overrides }
    }
}

//! Calls, and a network that loses, delays and repeats them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rand::{Rng, SeedableRng, rngs::StdRng};
use umbel_run_state::*;

use super::app::Checkpoint;
use crate::samples::{EPOCH, object, to_app};

#[derive(Clone, Debug)]
pub enum NodeRequest {
    Heartbeat,
    Pull,
    GetRun(RunId),
    Download(RunId, ObjectId),
    Confirm(RunId, MessageId),
    Reply(Reply),
    Upload(Upload),
    Unregister,
    AwaitOrder,
    ReportFault,
    Detach,
    Review(Review),
    /// Only a group makes the following calls. `process` is a number that each has drawn.
    Watch(Vec<RunId>),
    Take {
        process: u64,
        lane: Lane,
        signed_at: Time,
    },
    For(NodeId, Box<NodeRequest>),
}

#[derive(Clone, Debug)]
pub enum AppRequest {
    Start,
    Heartbeat,
    ListNodes,
    Send(Vec<Instruction>),
    Upload(Upload),
    Collect(Vec<MessageId>),
    Download(ObjectId),
    Confirm(ObjectId),
    Log(String),
    Report(Outcome),
    /// Only the runner makes the following calls.
    ExpectCheckpoints,
    AskLosses,
    Gather(BTreeSet<NodeId>),
    Refuse(String),
    Halt,
    News(RecoveryNews),
}

#[derive(Clone, Debug)]
pub enum Request {
    Connect(NewNode, Option<Attachment>),
    Node(KeyId, NodeRequest),
    Submit(RunId),
    Claim(RunId, Claimant, TokenHash),
    App(TokenHash, AppRequest),
}

#[derive(Debug, PartialEq)]
pub enum Response {
    Done,
    Nothing,
    Node(NodeId),
    Nodes(Vec<NodeId>),
    Message(Arc<Envelope>),
    Missing(Vec<ObjectId>),
    Stored(Need),
    /// For each answered message, its answer and the objects to download.
    Answers(Vec<(MessageId, Answer, Tree)>),
    Orders(Orders),
    Proposals(Proposals),
    Losses(Option<Losses>),
    Gathered(Gathering),
}

pub type Verdict = Result<Response, Refusal>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(u64);

#[derive(Clone, Debug)]
pub struct Call {
    pub id: CallId,
    pub request: Request,
    pub arrives: Time,
    /// Its client has given up on it and tried again.
    pub is_stray: bool,
}

pub struct Network {
    pub rng: StdRng,
    pub now: Time,
    pub loss: f64,
    pub strays: f64,
    /// How often a ClientApp raises.
    pub app_errors: f64,
    pub in_flight: Vec<Call>,
    /// What each sender wrote into the root object of a message.
    pub addressing: BTreeMap<ObjectId, Addressing>,
    /// Nodes that a stray call has spoken for since they last pulled.
    pub impersonated: BTreeSet<KeyId>,
    /// Keys whose connection broke in this step.
    pub broken: Vec<KeyId>,
    /// The latest of each lineage, on a disk that all ServerApps share.
    pub checkpoints: BTreeMap<RunId, Checkpoint>,
    /// `None` stands for any error that clients retry.
    answers: BTreeMap<CallId, Option<Verdict>>,
    counter: u64,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: StdRng::seed_from_u64(seed),
            now: EPOCH,
            loss: 0.0,
            strays: 0.0,
            app_errors: 0.0,
            in_flight: Vec::new(),
            addressing: BTreeMap::new(),
            impersonated: BTreeSet::new(),
            broken: Vec::new(),
            checkpoints: BTreeMap::new(),
            answers: BTreeMap::new(),
            counter: 100,
        }
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.rng.random_range(0..bound)
    }

    pub fn within(&mut self, seconds: u64) -> Time {
        self.now + Duration::from_millis(self.rng.random_range(0..=seconds * 1000))
    }

    pub fn fresh(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// Its content comes from a small pool, so that messages, replies and runs have objects in common.
    pub fn envelope(&mut self, addressing: Addressing) -> Envelope {
        let root = object(self.fresh());
        self.addressing.insert(root, addressing);
        let content: Vec<_> = (0..self.below(4)).map(|_| object(self.below(5) as u64)).collect();
        crate::samples::envelope(root, &content)
    }

    pub fn reply(&mut self, run: RunId, node: NodeId, answers: MessageId) -> Reply {
        let envelope = self.envelope(to_app(run, node, answers));
        let app_error = self.chance(self.app_errors).then(|| "it raised".to_owned());
        Reply { run, answers, app_error, crashed: false, envelope }
    }

    pub fn answer(&mut self, id: CallId, verdict: Option<Verdict>) {
        let is_lost = self.chance(self.loss);
        self.answers.entry(id).or_insert(verdict.filter(|_| !is_lost));
    }

    fn post(&mut self, request: Request) -> CallId {
        let id = CallId(self.fresh());
        let from_client = !matches!(request, Request::Submit(_) | Request::Claim(..));
        if from_client && self.chance(self.strays) {
            self.answers.insert(id, None);
            let stray = CallId(self.fresh());
            let arrives = self.within(40);
            self.in_flight.push(Call { id: stray, request, arrives, is_stray: true });
        } else if self.chance(self.loss) {
            self.answers.insert(id, None);
        } else {
            let arrives = if self.chance(self.loss) { self.within(4) } else { self.now };
            self.in_flight.push(Call { id, request, arrives, is_stray: false });
        }
        id
    }
}

/// One thread of a client: it makes one call at a time, and retries until it is answered.
#[derive(Default)]
pub struct Line {
    pub asleep_until: Time,
    pub cut_off_until: Time,
    awaited: Option<CallId>,
}

impl Line {
    pub fn is_calling(&self) -> bool {
        self.awaited.is_some()
    }

    pub fn call(&mut self, net: &mut Network, request: impl Fn() -> Request) -> Option<Verdict> {
        let Some(id) = self.awaited else {
            if net.now >= self.asleep_until.max(self.cut_off_until) {
                self.awaited = Some(net.post(request()));
            }
            return None;
        };
        let answer = net.answers.remove(&id)?;
        self.awaited = None;
        if answer.is_none() {
            self.asleep_until = net.within(2);
            if let Request::Node(key, _) = request() {
                net.broken.push(key);
            }
        }
        answer
    }
}

impl Call {
    pub fn signer(&self) -> Option<KeyId> {
        match &self.request {
            Request::Connect(new, _) => Some(new.key),
            Request::Node(key, _) => Some(*key),
            Request::Submit(_) | Request::Claim(..) | Request::App(..) => None,
        }
    }

    /// Whether the server must take it to mean that the node has let go of its message, or lacks it.
    pub fn misleads(&self) -> bool {
        use NodeRequest::{Detach, Download, For, Pull, ReportFault};
        self.is_stray
            && match &self.request {
                Request::Connect(..) => true,
                Request::Node(_, For(_, request)) => matches!(**request, Download(..)),
                Request::Node(_, request) => {
                    matches!(request, Pull | ReportFault | Detach | Download(..))
                }
                _ => false,
            }
    }
}

//! A state with a clock, and the steps that most stories share.

use std::{
    collections::BTreeSet,
    ops::{Deref, DerefMut},
    time::Duration,
};

use umbel_run_state::*;

pub use crate::samples::*;

/// The content of every message, unless a story says otherwise.
pub const MODEL: ObjectId = ObjectId([7; 32]);

pub struct Story {
    state: State,
    pub now: Time,
    /// Nodes and ServerApps whose heartbeat thread gets through.
    pub beating: BTreeSet<NodeId>,
    pub running: BTreeSet<RunId>,
    /// Nodes that pull whenever they hold nothing.
    pub pulling: BTreeSet<NodeId>,
    journal: Changes,
    counter: u64,
}

impl Deref for Story {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Story {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

pub fn key(node: NodeId) -> KeyId {
    KeyId(bytes(node.0))
}

pub fn token(run: RunId) -> TokenHash {
    TokenHash(bytes(run.0))
}

#[track_caller]
pub fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in `{text}`");
}

impl Story {
    pub fn new() -> Self {
        Self::with(Settings::default())
    }

    pub fn with(settings: Settings) -> Self {
        Self {
            state: State::restore(Snapshot::default(), settings, EPOCH),
            now: EPOCH,
            beating: BTreeSet::new(),
            running: BTreeSet::new(),
            pulling: BTreeSet::new(),
            journal: Changes::default(),
            counter: 10,
        }
    }

    /// Carries out a transition at the present time.
    pub fn act<T>(&mut self, transition: impl FnOnce(&mut State, Time) -> T) -> T {
        transition(&mut self.state, self.now)
    }

    pub fn fresh(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    pub fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now = self.now + secs(1);
            for node in self.beating.clone() {
                self.state.touch(key(node), self.now);
                self.state.heartbeat(node, 0.0, self.now);
                if self.pulling.contains(&node)
                    && self.nodes().get(node).unwrap().record.holding.is_none()
                {
                    let pull = self.state.begin_pull(node, self.now);
                    self.state.end_pull(node, pull, Parting::Routine, self.now);
                }
            }
            for &run in &self.running {
                _ = self.state.admit_app(AppProof::Token(token(run)), self.now);
            }
            self.state.tick(self.now);
        }
    }

    pub fn restart_after(&mut self, outage: Duration) {
        self.commit();
        self.now = self.now + outage;
        self.state = State::restore(self.snapshot(), self.settings().clone(), self.now);
    }

    pub fn commit(&mut self) -> &Changes {
        let changes = self.state.take_changes();
        self.journal.events.extend(changes.events);
        self.journal.logs.extend(changes.logs);
        self.journal.freed_blobs.extend(changes.freed_blobs);
        &self.journal
    }

    pub fn log(&mut self, run: RunId) -> String {
        let entries = self.commit().logs.iter().filter(|entry| entry.run == run);
        entries.map(|entry| entry.text.as_str()).collect()
    }

    pub fn plain_node(&mut self, address: &str) -> NodeId {
        let new = new_node(self.fresh(), address);
        self.state.register(&new, self.now).unwrap();
        let id = self.state.activate(&new, self.now).unwrap();
        self.come_alive(id)
    }

    pub fn named_node(&mut self, name: &str) -> NodeId {
        let id = NodeId(self.fresh());
        self.attach_as(id, name, false).unwrap()
    }

    pub fn attach_as(&mut self, id: NodeId, name: &str, recycle: bool) -> Result<NodeId, Refusal> {
        self.attach_with(
            id,
            name,
            if recycle { Supervision::Recycling } else { Supervision::Supervised },
        )
    }

    pub fn attach_with(
        &mut self,
        id: NodeId,
        name: &str,
        supervision: Supervision,
    ) -> Result<NodeId, Refusal> {
        let with = Attachment {
            name: name.to_owned(),
            labels: Default::default(),
            supervision,
            partitions: None,
            site: Site::default(),
            signed_at: Time::default(),
        };
        let id = self.state.attach(&new_node(id.0, "10.0.0.9"), with, self.now)?;
        Ok(self.come_alive(id))
    }

    fn come_alive(&mut self, id: NodeId) -> NodeId {
        self.beating.insert(id);
        self.pulling.insert(id);
        id
    }

    /// The node's process dies, and the server sees its connection close.
    pub fn kill(&mut self, node: NodeId) {
        self.beating.remove(&node);
        self.state.connection_opened(key(node));
        self.state.connection_closed(key(node), Parting::HungUp, self.now);
    }

    pub fn state_of(&self, node: NodeId) -> NodeState {
        self.nodes().get(node).unwrap().record.state
    }

    pub fn reason_of(&self, node: NodeId) -> &str {
        &self.nodes().get(node).unwrap().record.reason
    }

    pub fn pending_run(&mut self) -> RunId {
        let id = RunId(self.fresh());
        self.state.submit(new_run(id), self.now).unwrap();
        id
    }

    pub fn try_claim(&mut self, run: RunId, by: Claimant) -> bool {
        self.state.claim(Some(run), by, token(run), self.now).is_some()
    }

    pub fn launch(&mut self, run: RunId, by: Claimant) {
        assert!(self.try_claim(run, by), "run {run} cannot be claimed");
        self.state.admit_app(AppProof::Token(token(run)), self.now).unwrap();
        self.state.start(run, Showing::Token, self.now).unwrap();
        self.running.insert(run);
    }

    pub fn running_run(&mut self) -> RunId {
        let run = self.pending_run();
        self.launch(run, Claimant::Launcher);
        run
    }

    /// A launched ServerApp reports success, and the launcher stores its results.
    pub fn complete(&mut self, run: RunId) {
        self.state.report(run, Outcome::Completed, String::new(), self.now);
        self.state.conclude(run, Outcome::Completed, String::new(), self.now);
    }

    pub fn shown(&mut self, run: RunId) -> Vec<NodeId> {
        self.state.list_nodes(run, self.now).unwrap()
    }

    pub fn waits_for(&self, run: RunId) -> String {
        self.explain().wait(run, self.now).unwrap().text
    }

    pub fn short(&self, run: RunId) -> Option<&str> {
        self.runs().get(run).unwrap().short.as_deref()
    }

    /// The details of a run that must have failed.
    #[track_caller]
    pub fn failure(&self, run: RunId) -> &str {
        match &self.runs().get(run).unwrap().phase {
            Phase::Finished { outcome: Outcome::Failed, details, .. } => details,
            phase => panic!("the run has not failed: {phase:?}"),
        }
    }

    pub fn claimable_ids(&self) -> Vec<RunId> {
        self.claimable(self.now).iter().map(|run| run.id).collect()
    }

    pub fn model_envelope(&mut self) -> Envelope {
        envelope(object(self.fresh()), &[MODEL])
    }

    pub fn store(&mut self, envelope: &Envelope, ids: &[ObjectId], addressing: Addressing) {
        for &id in ids {
            let upload = upload(envelope, id, addressing);
            assert_eq!(
                self.state.store_object(addressing.from, upload, self.now),
                Ok(Need::Wanted)
            );
        }
    }

    pub fn send_all(&mut self, run: RunId, batch: Vec<Instruction>) -> Vec<MessageId> {
        let mut missing = self.state.send(run, batch.clone(), self.now).unwrap();
        for Instruction { node, envelope, .. } in &batch {
            let own: Vec<_> = missing.extract_if(.., |id| envelope.tree.contains(id)).collect();
            self.store(envelope, &own, to_node(run, *node));
        }
        batch.iter().map(|sent| sent.envelope.tree.root()).collect()
    }

    pub fn send_to(&mut self, run: RunId, node: NodeId) -> MessageId {
        let envelope = self.model_envelope();
        self.send_all(run, vec![instruction(node, envelope)])[0]
    }

    pub fn pull(&mut self, node: NodeId) -> Option<MessageId> {
        self.state.touch(key(node), self.now);
        let pull = self.state.begin_pull(node, self.now);
        let pulled = self.state.poll_pull(node, pull, self.now);
        self.state.end_pull(node, pull, Parting::Routine, self.now);
        if let Pulled::Message(envelope) = pulled { Some(envelope.tree.root()) } else { None }
    }

    /// Sends a message, which the node pulls and confirms.
    pub fn give(&mut self, run: RunId, node: NodeId) -> MessageId {
        let message = self.send_to(run, node);
        assert_eq!(self.pull(node), Some(message));
        self.state.confirm_delivery(node, run, message, self.now).unwrap();
        message
    }

    pub fn reply_to(&mut self, run: RunId, node: NodeId, answers: MessageId) -> Envelope {
        let envelope = self.model_envelope();
        let reply =
            Reply { run, answers, app_error: None, crashed: false, envelope: envelope.clone() };
        let missing = self.state.reply(node, reply, self.now).unwrap();
        self.store(&envelope, &missing, to_app(run, node, answers));
        envelope
    }

    /// What the ServerApp is told about a message once its call is no longer held.
    pub fn answer(&mut self, run: RunId, message: MessageId) -> Option<Answer> {
        match self
            .state
            .replies(run, &[Some(message)], Patience::Unknown, Time(0), self.now)
            .unwrap()
        {
            Replies::Ready(mut answers) => answers.pop().map(|(_, answer)| answer),
            hold => panic!("a call of long ago is still held: {hold:?}"),
        }
    }

    /// The reason in the error reply that a message must have.
    #[track_caller]
    pub fn error(&mut self, run: RunId, message: MessageId) -> String {
        match self.answer(run, message) {
            Some(Answer::Error(error)) => error.reason,
            other => panic!("no error reply: {other:?}"),
        }
    }
}

/// A running run with one node, `gpu-03`.
pub fn one_node() -> (Story, RunId, NodeId) {
    let mut story = Story::new();
    let node = story.named_node("gpu-03");
    let run = story.running_run();
    (story, run, node)
}

pub fn replied(envelope: Envelope) -> Option<Answer> {
    Some(Answer::Reply(envelope.into()))
}

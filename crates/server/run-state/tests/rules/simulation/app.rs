//! A run from its submission on: the claim, then a stock ServerApp that checks each answer.

use std::collections::{BTreeMap, VecDeque};

use umbel_run_state::*;

use super::{network::*, store::Store};
use crate::samples::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Submitting,
    Claiming,
    Working,
    /// Its own code is stuck for good, and its heartbeats go on.
    Stuck,
    Gone,
}

pub struct Habits {
    pub claimant: Claimant,
    pub rounds: usize,
    pub least_nodes: usize,
    pub outcome: Outcome,
    /// It asks for replies without the usual sleep.
    pub polls: bool,
    /// The seconds after which it gives up on a round.
    pub patience: Option<u64>,
    pub ttl: u64,
}

pub struct ServerApp {
    pub run: RunId,
    pub life: Life,
    pub habits: Habits,
    token: TokenHash,
    main: Line,
    heartbeats: Line,
    todo: VecDeque<AppRequest>,
    awaited: BTreeMap<MessageId, NodeId>,
    round_began: Time,
}

impl ServerApp {
    pub fn new(habits: Habits, submit_at: Time, net: &mut Network) -> Self {
        let mut main = Line::default();
        main.asleep_until = submit_at;
        Self {
            run: RunId(net.fresh()),
            life: Life::Submitting,
            habits,
            token: TokenHash(bytes(net.fresh())),
            main,
            heartbeats: Line::default(),
            todo: VecDeque::from([AppRequest::Start, AppRequest::ListNodes]),
            awaited: BTreeMap::new(),
            round_began: submit_at,
        }
    }

    pub fn lacks_nodes(&self) -> bool {
        matches!(self.todo.front(), Some(AppRequest::ListNodes))
    }

    pub fn step(&mut self, net: &mut Network, store: &Store) {
        let (run, token) = (self.run, self.token);
        if matches!(self.life, Life::Working | Life::Stuck)
            && self.heartbeats.call(net, || Request::App(token, AppRequest::Heartbeat)).is_some()
        {
            self.heartbeats.asleep_until = net.within(5) + secs(17);
        }
        match self.life {
            Life::Submitting if self.main.call(net, || Request::Submit(run)).is_some() => {
                assert!(store.runs.contains_key(&run), "an acknowledged run is not stored");
                self.life = Life::Claiming;
            }
            Life::Claiming => {
                if !self.main.is_calling() {
                    self.token = TokenHash(bytes(net.fresh()));
                }
                match self.main.call(net, || Request::Claim(run, self.habits.claimant, self.token))
                {
                    Some(Ok(Response::Done)) => self.life = Life::Working,
                    Some(Ok(_)) => self.main.asleep_until = net.now + secs(1),
                    Some(Err(_)) => self.life = Life::Gone,
                    None => {}
                }
            }
            Life::Working => {
                let next = &self.todo[0];
                if let Some(verdict) = self.main.call(net, || Request::App(token, next.clone())) {
                    let request = self.todo.pop_front().unwrap();
                    self.proceed(request, verdict, net, store);
                }
            }
            _ => {}
        }
    }

    fn proceed(&mut self, request: AppRequest, verdict: Verdict, net: &mut Network, store: &Store) {
        let run = self.run;
        match (request, verdict) {
            (_, Err(Refusal::NotRunning(_) | Refusal::UnknownToken)) => {
                assert!(store.runs[&run].outcome().is_some(), "run {run} has not ended");
                self.life = Life::Gone;
            }
            (AppRequest::ListNodes, Ok(Response::Nodes(nodes))) => self.begin_round(nodes, net),
            (AppRequest::Send(batch), Ok(Response::Missing(missing))) => {
                for Instruction { node, envelope, .. } in batch {
                    let id = envelope.tree.root();
                    assert!(store.sendings(run, id).next().is_some(), "a message is not stored");
                    self.awaited.insert(id, node);
                    let objects = envelope.tree.objects().iter().filter(|id| missing.contains(id));
                    let uploads = objects.map(|&id| upload(&envelope, id, to_node(run, node)));
                    self.todo.extend(uploads.map(AppRequest::Upload));
                }
            }
            (AppRequest::Upload(_), Ok(Response::Stored(Need::Wanted | Need::Satisfied))) => {}
            (AppRequest::Collect(_), Ok(Response::Answers(answers))) => {
                for (message, answer, tree) in answers {
                    self.check_answer(message, &answer, net, store);
                    self.todo.extend(tree.objects().iter().map(|&id| AppRequest::Download(id)));
                    self.todo.push_back(AppRequest::Confirm(tree.root()));
                }
                if !self.awaited.is_empty() && !self.habits.polls {
                    self.main.asleep_until = net.now + secs(3);
                }
            }
            (AppRequest::Download(id), Ok(Response::Nothing)) => {
                assert!(store.has_logged(run, "damaged"), "object {id} was reported missing");
                self.todo = VecDeque::from([AppRequest::Report(Outcome::Failed)]);
            }
            (AppRequest::Log(text), Ok(_)) => assert!(store.has_logged(run, &text), "a lost line"),
            (AppRequest::Report(_), Ok(_)) => {
                let phase = &store.runs[&run].phase;
                assert!(matches!(
                    phase,
                    Phase::Failing { .. } | Phase::Completing { .. } | Phase::Finished { .. }
                ));
                self.life = Life::Gone;
            }
            (_, Ok(Response::Done)) => {}
            (request, verdict) => panic!("run {run}: {request:?} was answered with {verdict:?}"),
        }
        if self.todo.is_empty() {
            self.await_replies(net);
        }
    }

    fn begin_round(&mut self, nodes: Vec<NodeId>, net: &mut Network) {
        if nodes.len() < self.habits.least_nodes {
            self.main.asleep_until = net.now + secs(1);
            return self.todo.push_back(AppRequest::ListNodes);
        }
        let batch = nodes.into_iter().map(|node| Instruction {
            ttl: secs(self.habits.ttl),
            ..instruction(node, net.envelope(to_node(self.run, node)))
        });
        self.todo.push_back(AppRequest::Send(batch.collect()));
        self.round_began = net.now;
    }

    fn await_replies(&mut self, net: &Network) {
        if self.habits.patience.is_some_and(|limit| net.now.since(self.round_began) > secs(limit)) {
            self.awaited.clear();
        }
        if !self.awaited.is_empty() {
            return self
                .todo
                .push_back(AppRequest::Collect(self.awaited.keys().copied().collect()));
        }
        self.habits.rounds = self.habits.rounds.saturating_sub(1);
        self.todo.push_back(AppRequest::Log(format!("{} rounds left\n", self.habits.rounds)));
        self.todo.push_back(match self.habits.rounds {
            0 => AppRequest::Report(self.habits.outcome),
            _ => AppRequest::ListNodes,
        });
    }

    fn check_answer(&mut self, message: MessageId, answer: &Answer, net: &Network, store: &Store) {
        let node = self.awaited.remove(&message).expect("a second answer to one message");
        match answer {
            Answer::Reply(reply) => {
                assert_eq!(net.addressing[&reply.tree.root()], to_app(self.run, node, message));
            }
            Answer::Error(ErrorReply { reason, .. }) => {
                let named = [store.nodes[&node].to_string(), format!("node {node}")];
                assert!(named.iter().any(|name| reason.contains(name)), "unnamed: {reason}");
                assert!(store.has_logged(self.run, reason), "not in the run's log: {reason}");
                assert!(store.runs[&self.run].short.is_some());
            }
            Answer::Unknown => panic!("acknowledged message {message} is unknown"),
        }
    }
}

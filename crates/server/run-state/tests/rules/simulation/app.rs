//! A run from its submission on: the claim, then a ServerApp that checks each answer.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use umbel_run_state::*;

use super::{
    network::*,
    store::{Store, lineage_of},
};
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
    pub rounds: u32,
    pub least_nodes: usize,
    pub outcome: Outcome,
    /// It asks for replies without the usual sleep.
    pub polls: bool,
    /// The seconds after which it gives up on a round.
    pub patience: Option<u64>,
    pub ttl: u64,
    /// Umbel's runner calls it, so it takes checkpoints.
    pub has_runner: bool,
    /// It ends its run after its first checkpoint, as after a batch system's warning.
    pub halts: bool,
}

#[derive(Clone)]
pub struct Checkpoint {
    run: RunId,
    round: u32,
    nodes: BTreeSet<NodeId>,
    losses: Losses,
    has_lost_reply: bool,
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
    /// How many rounds it has done, with those of the checkpoint that it went on from.
    round: u32,
    nodes: BTreeSet<NodeId>,
    /// Whether one of those rounds lacked a reply.
    pub has_lost_reply: bool,
}

impl ServerApp {
    pub fn new(run: RunId, habits: Habits, submit_at: Time, net: &mut Network) -> Self {
        let mut main = Line::default();
        main.asleep_until = submit_at;
        let first = habits.has_runner.then_some(AppRequest::ExpectCheckpoints);
        Self {
            run,
            life: Life::Submitting,
            habits,
            token: TokenHash(bytes(net.fresh())),
            main,
            heartbeats: Line::default(),
            todo: first.into_iter().chain([AppRequest::Start]).collect(),
            awaited: BTreeMap::new(),
            round_began: submit_at,
            round: 0,
            nodes: BTreeSet::new(),
            has_lost_reply: false,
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
            (AppRequest::News(RecoveryNews::Resumed(..)), Ok(_)) => {
                assert!(
                    !self.has_lost_reply || store.runs[&run].short.is_some(),
                    "resuming hid a loss"
                );
            }
            (AppRequest::Start, Ok(_)) => self.begin(net, store),
            (AppRequest::Gather(_), Ok(Response::Gathered(Gathering::Lacking(cause)))) => {
                self.todo = [AppRequest::Refuse(cause)].into();
            }
            (AppRequest::Gather(_), Ok(_))
            | (AppRequest::AskLosses, Ok(Response::Losses(None))) => {}
            (AppRequest::Refuse(_) | AppRequest::Halt, Ok(_)) => self.life = Life::Gone,
            (AppRequest::AskLosses, Ok(Response::Losses(Some(losses)))) => {
                let Self { round, has_lost_reply, .. } = *self;
                let record = &store.runs[&run];
                assert!(
                    !(has_lost_reply && record.options.needs_all_nodes),
                    "a checkpoint has a loss"
                );
                let checkpoint =
                    Checkpoint { run, round, nodes: self.nodes.clone(), losses, has_lost_reply };
                if record.outcome().is_none() {
                    net.checkpoints.insert(lineage_of(record), checkpoint);
                }
                let news = RecoveryNews::Checkpoint { training: 1, round, progress: round };
                if self.habits.halts {
                    self.todo.push_front(AppRequest::Halt);
                }
                self.todo.push_front(AppRequest::News(news));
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

    /// Goes on from the lineage's checkpoint, unless it is to start over.
    fn begin(&mut self, net: &mut Network, store: &Store) {
        let record = &store.runs[&self.run];
        let attempt = record.options.attempt.as_ref().unwrap();
        if record.recovery.started_over.is_some() {
            net.checkpoints.remove(&attempt.lineage);
        } else if let Some(from) = net.checkpoints.get(&attempt.lineage).cloned() {
            let taker = &store.runs[&from.run];
            assert_eq!(
                (&taker.app, &taker.config),
                (&record.app, &record.config),
                "a foreign checkpoint"
            );
            (self.round, self.has_lost_reply) = (from.round, from.has_lost_reply);
            let resumed = Resumed {
                run: from.run,
                training: 1,
                round: from.round,
                messages_matched: None,
                replies_matched: None,
            };
            self.todo.push_back(AppRequest::Gather(from.nodes));
            self.todo.push_back(AppRequest::News(RecoveryNews::Resumed(resumed, from.losses)));
        } else {
            assert_eq!(attempt.earlier_checkpoint, None, "a checkpoint was freed early");
        }
        self.todo.push_back(AppRequest::ListNodes);
    }

    fn begin_round(&mut self, nodes: Vec<NodeId>, net: &mut Network) {
        if nodes.len() < self.habits.least_nodes {
            self.main.asleep_until = net.now + secs(1);
            return self.todo.push_back(AppRequest::ListNodes);
        }
        self.nodes = nodes.iter().copied().collect();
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
        self.round += 1;
        self.todo.push_back(AppRequest::Log(format!("round {} is done\n", self.round)));
        self.todo.extend(self.habits.has_runner.then_some(AppRequest::AskLosses));
        self.todo.push_back(match self.round < self.habits.rounds {
            true => AppRequest::ListNodes,
            false => AppRequest::Report(self.habits.outcome),
        });
    }

    fn check_answer(&mut self, message: MessageId, answer: &Answer, net: &Network, store: &Store) {
        let node = self.awaited.remove(&message).expect("a second answer to one message");
        match answer {
            Answer::Reply(reply) => {
                assert_eq!(net.addressing[&reply.tree.root()], to_app(self.run, node, message));
            }
            Answer::Error(ErrorReply { reason, .. }) => {
                let caller = &store.nodes[&store.nodes[&node].group().unwrap_or(node)];
                let named =
                    [store.nodes[&node].to_string(), format!("node {node}"), caller.to_string()];
                assert!(named.iter().any(|name| reason.contains(name)), "unnamed: {reason}");
                assert!(store.has_logged(self.run, reason), "not in the run's log: {reason}");
                assert!(store.runs[&self.run].short.is_some());
                self.has_lost_reply = true;
            }
            Answer::Unknown => panic!("acknowledged message {message} is unknown"),
        }
    }
}

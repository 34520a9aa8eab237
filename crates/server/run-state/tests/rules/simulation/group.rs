//! The work of `umbel node --virtual`: lanes that take batches. It checks each answer that it is given.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::ControlFlow,
};

use umbel_run_state::*;

use super::{network::*, store::Store};
use crate::samples::*;

/// One process of a group.
pub struct Group {
    key: KeyId,
    process: u64,
    lanes: u32,
    orders: Line,
    workers: BTreeMap<RunId, Vec<Worker>>,
}

enum Job {
    /// Confirms what has been begun, hands back the rest, and takes at most so many messages.
    Take(usize),
    Call(NodeRequest),
    Train(NodeId, MessageId),
    /// The server has the whole reply, or will never get it.
    Forget(MessageId),
}

struct Worker {
    lane: Lane,
    line: Line,
    todo: VecDeque<Job>,
    begun: BTreeSet<MessageId>,
    trained: BTreeMap<MessageId, usize>,
}

impl Group {
    pub fn new(key: KeyId, net: &mut Network) -> Self {
        let (process, lanes) = (net.fresh(), 1 + net.below(2) as u32);
        Self { key, process, lanes, orders: Line::default(), workers: BTreeMap::new() }
    }

    /// Breaks when the process ends.
    pub fn step(
        &mut self,
        net: &mut Network,
        store: &Store,
        cut_off_until: Time,
    ) -> ControlFlow<()> {
        let Self { key, process, .. } = *self;
        let watch = NodeRequest::Watch { process, known: self.workers.keys().copied().collect() };
        self.orders.cut_off_until = cut_off_until;
        match self.orders.call(net, || Request::Node(key, watch.clone())) {
            None => {}
            Some(Ok(Response::Orders(orders))) => self.obey(orders, store),
            // A late call of the last process came before this one's first.
            Some(Err(Refusal::SharedKey)) => return ControlFlow::Break(()),
            Some(verdict) => panic!("a group's orders were {verdict:?}"),
        }
        for worker in self.workers.values_mut().flatten() {
            worker.line.cut_off_until = cut_off_until;
            worker.step(key, process, net, store);
        }
        ControlFlow::Continue(())
    }

    fn obey(&mut self, orders: GroupOrders, store: &Store) {
        for run in orders.ended_runs {
            assert!(store.runs[&run].outcome().is_some(), "run {run} has not ended");
            self.workers.remove(&run);
        }
        for RunRecord { id: run, .. } in orders.new_runs {
            let worker = |number| {
                let (line, todo, begun, trained) = Default::default();
                Worker { lane: Lane { run, number, of: self.lanes }, line, todo, begun, trained }
            };
            self.workers.insert(run, (0..self.lanes).map(worker).collect());
        }
        // A worker that is too late is ended, and its message gets no reply.
        let is_overdue = |job: &Job| matches!(job, Job::Call(NodeRequest::ReplyFor(_, reply)) if orders.overdue.contains(&reply.answers));
        let is_late = |worker: &&mut Worker| worker.todo.iter().any(is_overdue);
        for worker in self.workers.values_mut().flatten().filter(is_late) {
            worker.line = Line::default();
            worker.todo = [Job::Take(0)].into();
            worker.todo.extend(worker.begun.iter().copied().map(Job::Forget));
        }
    }
}

impl Worker {
    fn step(&mut self, key: KeyId, process: u64, net: &mut Network, store: &Store) {
        let run = self.lane.run;
        let is_undisturbed = !net.impersonated.contains(&key);
        if self.todo.is_empty() {
            self.todo.push_back(Job::Take(1 + net.below(3)));
        }
        let request = match self.todo[0] {
            Job::Take(most) => {
                let (lane, begun) = (self.lane, self.begun.clone());
                NodeRequest::Take { process, lane, begun, most, sent_at: net.now }
            }
            Job::Call(ref request) => request.clone(),
            Job::Train(node, message) => {
                let times = self.trained.entry(message).or_default();
                *times += usize::from(is_undisturbed);
                assert!(
                    *times <= store.sendings(run, message).count(),
                    "it trained twice on one message"
                );
                return self.train(node, message, net);
            }
            Job::Forget(message) => {
                self.begun.remove(&message);
                return drop(self.todo.pop_front());
            }
        };
        let Some(verdict) = self.line.call(net, || Request::Node(key, request.clone())) else {
            return;
        };
        self.todo.pop_front();
        match (request, verdict) {
            (_, Ok(Response::Batch(batch))) => {
                for (partition, envelope) in batch {
                    let (message, objects) = (envelope.tree.root(), envelope.tree.objects());
                    let Addressing { run: of, to: Party::Node(node), .. } =
                        net.addressing[&message]
                    else {
                        panic!("a lane was given a reply")
                    };
                    let record = &store.nodes[&node];
                    assert_eq!(store.nodes[&record.group().unwrap()].key, key);
                    assert_eq!((of, record.partition()), (run, Some(partition)));
                    assert_eq!(partition % self.lane.of, self.lane.number, "another lane's node");
                    self.todo.extend(
                        objects.iter().map(|&id| Job::Call(NodeRequest::Download(run, id))),
                    );
                    self.todo.push_back(Job::Train(node, message));
                }
            }
            (NodeRequest::ReplyFor(node, reply), Ok(Response::Missing(missing))) => {
                let addressing = to_app(run, node, reply.answers);
                for id in missing.into_iter().rev() {
                    let upload = upload(&reply.envelope, id, addressing);
                    self.todo.push_front(Job::Call(NodeRequest::Upload(upload)));
                }
            }
            (_, Ok(Response::Done | Response::Stored(_))) => {}
            // The message has failed meanwhile, which the run's verdict shows.
            (NodeRequest::Download(..), Ok(Response::Nothing)) => {
                assert!(
                    !is_undisturbed || store.runs[&run].short.is_some(),
                    "an object is missing"
                );
                self.todo.clear();
            }
            (_, Err(Refusal::NotRunning(_) | Refusal::SharedKey)) => self.todo.clear(),
            (request, verdict) => panic!("a lane's {request:?} was answered with {verdict:?}"),
        }
    }

    fn train(&mut self, node: NodeId, message: MessageId, net: &mut Network) {
        self.todo.pop_front();
        self.begun.insert(message);
        let is_slow = net.chance(0.1);
        self.line.asleep_until = net.within(if is_slow { 150 } else { 1 });
        let reply = NodeRequest::ReplyFor(node, net.reply(self.lane.run, node, message));
        self.todo.push_front(Job::Forget(message));
        self.todo.push_front(Job::Call(reply));
        if is_slow || net.chance(0.3) {
            self.todo.truncate(2);
            self.todo.push_front(Job::Take(0));
        }
    }
}

//! The work of `umbel node --virtual`: lanes that answer for many nodes. It checks each answer that it
//! is given.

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
    orders: Line,
    known: BTreeSet<RunId>,
    workers: Vec<Worker>,
}

struct Worker {
    lane: Lane,
    line: Line,
    held: Option<Held>,
    trained: BTreeMap<(RunId, MessageId), usize>,
}

/// A message, and the calls that are still to be made for it.
struct Held {
    node: NodeId,
    run: RunId,
    message: MessageId,
    todo: VecDeque<NodeRequest>,
}

impl Group {
    pub fn new(key: KeyId, caller: NodeId, net: &mut Network) -> Self {
        let (process, of) = (net.fresh(), 1 + net.below(2) as u32);
        let worker = |number| {
            let (line, held, trained) = Default::default();
            Worker { lane: Lane { caller, number, of }, line, held, trained }
        };
        let (orders, known) = Default::default();
        Self { key, process, orders, known, workers: (0..of).map(worker).collect() }
    }

    /// Breaks when the process ends.
    pub fn step(
        &mut self,
        net: &mut Network,
        store: &Store,
        cut_off_until: Time,
    ) -> ControlFlow<()> {
        let Self { key, process, .. } = *self;
        let watch = NodeRequest::Watch(self.known.iter().copied().collect());
        self.orders.cut_off_until = cut_off_until;
        match self.orders.call(net, || Request::Node(key, watch.clone())) {
            None => {}
            Some(Ok(Response::Orders(orders))) => self.obey(&orders, store),
            Some(verdict) => panic!("a group's orders were {verdict:?}"),
        }
        for worker in &mut self.workers {
            worker.line.cut_off_until = cut_off_until;
            match worker.held.take() {
                None => worker.take(key, process, net, store)?,
                Some(held) => worker.held = worker.work(held, key, net, store),
            }
            if worker.held.as_ref().is_some_and(|held| self.known.insert(held.run)) {
                self.orders = Line::default();
            }
        }
        ControlFlow::Continue(())
    }

    fn obey(&mut self, Orders { ended_runs, overdue }: &Orders, store: &Store) {
        for run in ended_runs {
            assert!(store.runs[run].outcome().is_some(), "run {run} has not ended");
            self.known.remove(run);
        }
        let is_over =
            |held: &mut Held| ended_runs.contains(&held.run) || overdue.contains(&held.message);
        for worker in &mut self.workers {
            if worker.held.take_if(is_over).is_some() {
                worker.line = Line::default();
            }
        }
    }
}

impl Worker {
    fn take(
        &mut self,
        key: KeyId,
        process: u64,
        net: &mut Network,
        store: &Store,
    ) -> ControlFlow<()> {
        let take = NodeRequest::Take { process, lane: self.lane, signed_at: net.now };
        match self.line.call(net, || Request::Node(key, take.clone())) {
            None | Some(Ok(Response::Nothing)) => {}
            Some(Ok(Response::Message(envelope))) => {
                let message = envelope.tree.root();
                let Addressing { run, to: Party::Node(node), .. } = net.addressing[&message] else {
                    panic!("a lane was given a reply")
                };
                let NodeKind::Virtual { group, partition } = store.nodes[&node].kind else {
                    panic!("a lane was given a real node's message")
                };
                let Lane { caller, number, of } = self.lane;
                assert_eq!((group, partition % of), (caller, number), "another lane's node");
                let downloads =
                    envelope.tree.objects().iter().map(|&id| NodeRequest::Download(run, id));
                let todo = downloads.chain([NodeRequest::Confirm(run, message)]).collect();
                self.held = Some(Held { node, run, message, todo });
            }
            // A late call of the last process came before this one's first.
            Some(Err(Refusal::SharedKey)) => return ControlFlow::Break(()),
            Some(verdict) => panic!("a lane's pull was answered with {verdict:?}"),
        }
        ControlFlow::Continue(())
    }

    /// `None` when the lane is done with the message.
    fn work(
        &mut self,
        mut held: Held,
        key: KeyId,
        net: &mut Network,
        store: &Store,
    ) -> Option<Held> {
        let Held { node, run, message, .. } = held;
        let is_undisturbed = !net.impersonated.contains(&key);
        let request = held.todo.front()?.clone();
        let call = || Request::Node(key, NodeRequest::For(node, request.clone().into()));
        let Some(verdict) = self.line.call(net, call) else { return Some(held) };
        held.todo.pop_front();
        let sendings = store.sendings(run, message).count();
        match (request, verdict) {
            (_, Err(Refusal::NotRunning(_) | Refusal::Withdrawn)) => return None,
            (NodeRequest::Confirm(..), Ok(Response::Done)) => {
                let times = self.trained.entry((run, message)).or_default();
                *times += usize::from(is_undisturbed);
                assert!(*times <= sendings, "it trained twice on one message");
                let longest = if net.chance(0.1) { 150 } else { 1 };
                self.line.asleep_until = net.within(longest);
                held.todo.push_back(NodeRequest::Reply(net.reply(run, node, message)));
            }
            (NodeRequest::Reply(reply), Ok(Response::Missing(missing))) => {
                let addressing = to_app(run, node, message);
                let uploads = missing.iter().map(|&id| upload(&reply.envelope, id, addressing));
                held.todo.extend(uploads.map(NodeRequest::Upload));
            }
            (_, Ok(Response::Done | Response::Stored(_))) => {}
            // The message has failed meanwhile, which the run's verdict shows.
            (NodeRequest::Download(..), Ok(Response::Nothing)) => {
                assert!(
                    !is_undisturbed || store.runs[&run].short.is_some(),
                    "an object is missing"
                );
                return None;
            }
            // A stray call has cost the node its message, or has sent that anew.
            (_, Err(Refusal::NotYourMessage)) if !is_undisturbed || sendings > 1 => return None,
            (request, verdict) => panic!("a lane's {request:?} was answered with {verdict:?}"),
        }
        Some(held)
    }
}

//! A stock SuperNode, with or without its supervisor. It checks each answer that it is given.

use std::collections::{BTreeMap, VecDeque};

use umbel_run_state::*;

use super::{group::Group, network::*, site::Reviewer, store::Store};
use crate::samples::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Working,
    /// Its main loop is stuck for good, and its heartbeats go on.
    Zombie,
    /// Its supervisor has seen it break, and is telling the server.
    Broken,
    Leaving,
    Dead,
}

pub struct SuperNode {
    pub identity: NewNode,
    pub supervisor: Option<Attachment>,
    pub id: Option<NodeId>,
    pub health: Health,
    /// Of a node that has a supervisor.
    pub reviewer: Reviewer,
    /// Takes the place of the main loop in a group of virtual nodes.
    group: Option<Group>,
    is_connected: bool,
    main: Line,
    heartbeats: Line,
    orders: Line,
    todo: VecDeque<NodeRequest>,
    was_denied: bool,
    trained: BTreeMap<(RunId, MessageId), usize>,
}

impl SuperNode {
    pub fn new(identity: NewNode, supervisor: Option<Attachment>) -> Self {
        Self {
            identity,
            supervisor,
            id: None,
            health: Health::Working,
            reviewer: Reviewer::default(),
            group: None,
            is_connected: false,
            main: Line::default(),
            heartbeats: Line::default(),
            orders: Line::default(),
            todo: VecDeque::new(),
            was_denied: false,
            trained: BTreeMap::new(),
        }
    }

    /// A new process starts. Without a supervisor it has a new key.
    pub fn restart(&mut self, net: &mut Network) {
        let key = self.identity.key;
        net.broken.push(key);
        for call in &mut net.in_flight {
            call.is_stray |= call.signer() == Some(key);
        }
        let (id, mut reviewer) = (self.id, std::mem::take(&mut self.reviewer));
        reviewer.restart();
        *self = match self.supervisor.take() {
            Some(with) => Self { id, reviewer, ..Self::new(self.identity.clone(), Some(with)) },
            None => Self::new(new_node(net.fresh(), &self.identity.address), None),
        };
        self.main.asleep_until = net.within(10);
    }

    /// It gets no call through before then. Each of its threads tries again in its own time.
    pub fn back_off(&mut self, until: Time, net: &mut Network) {
        for line in [&mut self.main, &mut self.heartbeats, &mut self.orders] {
            line.cut_off_until = line.cut_off_until.max(until + secs(net.below(10) as u64));
        }
    }

    pub fn step(&mut self, net: &mut Network, store: &Store) {
        let key = self.identity.key;
        let ask = |request: &NodeRequest| Request::Node(key, request.clone());
        if self.health == Health::Dead {
            return;
        }
        if !self.is_connected {
            return self.connect(net, store);
        }
        if let Some(verdict) = self.heartbeats.call(net, || ask(&NodeRequest::Heartbeat)) {
            assert!(verdict.is_ok() || self.health == Health::Leaving, "{verdict:?}");
            self.heartbeats.asleep_until = net.within(5) + secs(17);
        }
        if self.supervisor.is_some() && self.health != Health::Leaving {
            self.reviewer.step(key, self.orders.cut_off_until, net, store);
        }
        if let Some(group) = &mut self.group {
            let has_ended = match self.health {
                Health::Working => group.step(net, store, self.main.cut_off_until).is_break(),
                Health::Broken => self.main.call(net, || ask(&NodeRequest::Detach)).is_some(),
                _ => false,
            };
            return if has_ended {
                self.restart(net)
            };
        }
        if self.supervisor.is_some()
            && self.orders.call(net, || ask(&NodeRequest::AwaitOrder)) == Some(Ok(Response::Done))
        {
            return self.restart(net);
        }
        match self.health {
            Health::Working => {
                let request = self.todo.front().cloned().unwrap_or(NodeRequest::Pull);
                if matches!(request, NodeRequest::Pull) && !self.main.is_calling() {
                    net.impersonated.remove(&key);
                }
                if let Some(verdict) = self.main.call(net, || ask(&request)) {
                    self.todo.pop_front();
                    self.proceed(request, verdict, net, store);
                }
            }
            Health::Broken if self.main.call(net, || ask(&NodeRequest::ReportFault)).is_some() => {
                self.restart(net);
            }
            Health::Leaving if self.main.call(net, || ask(&NodeRequest::Unregister)).is_some() => {
                self.restart(net);
            }
            _ => {}
        }
    }

    pub fn fall_ill(&mut self, health: Health, net: &mut Network) {
        if self.is_connected && self.health == Health::Working {
            (self.health, self.main) = (health, Line::default());
            net.broken.extend((health == Health::Dead).then_some(self.identity.key));
        }
    }

    fn connect(&mut self, net: &mut Network, store: &Store) {
        if let Some(Attachment { site, signed_at, .. }) = &mut self.supervisor {
            let Reviewer { reviews_runs, pause, .. } = &self.reviewer;
            (site.reviews_runs, site.pause, *signed_at) = (*reviews_runs, pause.clone(), net.now);
        }
        let request = || Request::Connect(self.identity.clone(), self.supervisor.clone());
        let Some(verdict) = self.main.call(net, request) else { return };
        let Ok(Response::Node(id)) = verdict else { panic!("connecting gave {verdict:?}") };
        assert_eq!(*self.id.get_or_insert(id), id, "a key was given a second id");
        assert_eq!(store.nodes[&id].key, self.identity.key);
        let members = self.supervisor.as_ref().and_then(|with| with.partitions.as_ref());
        self.group = members.map(|_| Group::new(self.identity.key, id, net));
        self.is_connected = true;
    }

    fn proceed(
        &mut self,
        request: NodeRequest,
        verdict: Verdict,
        net: &mut Network,
        store: &Store,
    ) {
        let id = self.id.unwrap();
        // A stray pull cannot be told from a real one, so it may cost the node its message.
        let is_undisturbed = !net.impersonated.contains(&self.identity.key);
        match (request, verdict) {
            (NodeRequest::Pull, Ok(Response::Nothing)) => {
                self.main.asleep_until = net.now + secs(3)
            }
            (NodeRequest::Pull, Ok(Response::Message(envelope))) => {
                let (message, Addressing { run, to, .. }) =
                    (envelope.tree.root(), net.addressing[&envelope.tree.root()]);
                assert_eq!(to, Party::Node(id), "it was given another's message");
                assert!(store.sendings(run, message).any(|sent| sent.offers > 0));
                let downloads = envelope.tree.objects().iter();
                self.todo.push_back(NodeRequest::GetRun(run));
                self.todo.extend(downloads.map(|&object| NodeRequest::Download(run, object)));
                self.todo.push_back(NodeRequest::Confirm(run, message));
                self.was_denied = false;
            }
            (NodeRequest::GetRun(_) | NodeRequest::Download(..), Ok(Response::Done)) => {}
            (NodeRequest::Download(..), Err(Refusal::NotRunning(_) | Refusal::Withdrawn)) => {
                self.was_denied = true;
            }
            (NodeRequest::Download(_, object), Ok(Response::Nothing)) => {
                assert!(!is_undisturbed, "announced object {object} was reported missing");
                self.restart(net);
            }
            (NodeRequest::Confirm(run, message), verdict) => {
                let is_denied = verdict.is_err();
                assert!(!is_undisturbed || is_denied == self.was_denied, "confirmed: {verdict:?}");
                if !is_denied && !self.was_denied {
                    self.train(run, message, is_undisturbed, net, store);
                }
            }
            (NodeRequest::Reply(reply), Ok(Response::Missing(missing))) => {
                let addressing = to_app(reply.run, id, reply.answers);
                let uploads = missing.iter().map(|&id| upload(&reply.envelope, id, addressing));
                self.todo.extend(uploads.map(NodeRequest::Upload));
            }
            (NodeRequest::Upload(_), Ok(Response::Stored(_))) => {}
            (_, Err(Refusal::NotRunning(run))) => {
                assert!(store.runs[&run].outcome().is_some(), "run {run} has not ended");
                self.todo.clear();
            }
            (_, Err(Refusal::NotYourRun(_) | Refusal::NotYourMessage)) if !is_undisturbed => {
                self.todo.clear();
            }
            // A stray call has sent the message anew, after its error reply was collected.
            (NodeRequest::Reply(reply), Err(Refusal::NotYourMessage))
                if store.sendings(reply.run, reply.answers).count() > 1 => {}
            (request, verdict) => panic!("node {id}: {request:?} was answered with {verdict:?}"),
        }
    }

    fn train(
        &mut self,
        run: RunId,
        id: MessageId,
        is_sure: bool,
        net: &mut Network,
        store: &Store,
    ) {
        let times = self.trained.entry((run, id)).or_default();
        *times += usize::from(is_sure);
        assert!(*times <= store.sendings(run, id).count(), "it trained twice on one message");
        let longest = if net.chance(0.1) { 150 } else { 4 };
        self.main.asleep_until = net.within(longest);
        self.todo.push_back(NodeRequest::Reply(net.reply(run, self.id.unwrap(), id)));
    }
}

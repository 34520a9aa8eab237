//! A model of the coordinator: it holds calls, commits in groups and answers only afterwards.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    mem,
};

use bytes::Bytes;
use umbel_run_state::*;

use super::{checks::check_offer, network::*, store::Store};
use crate::samples::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Commit {
    Succeeds,
    Fails,
    /// It is written, and the server is told that it failed.
    SeemsToFail,
}

#[derive(Clone, Debug)]
enum Held {
    Pull(Lane, PullId),
    Collect { run: RunId, ids: Vec<MessageId>, asked_at: Time },
    Order(NodeId),
    Watch(NodeId, Vec<RunId>),
    Review(NodeId, Review),
}

struct Waiter {
    call: CallId,
    held: Held,
    topic: Topic,
    until: Time,
}

type Answers = Vec<(CallId, Verdict)>;

pub struct Server {
    pub state: State,
    pub store: Store,
    /// The files on disk, and whether each is intact.
    pub blobs: BTreeMap<BlobName, bool>,
    pub down_until: Option<Time>,
    connected: BTreeSet<KeyId>,
    waiters: Vec<Waiter>,
    unreleased: Answers,
    committing: Option<(Changes, Answers)>,
}

impl Server {
    pub fn new(state: State) -> Self {
        let (store, blobs, connected, waiters, unreleased) = Default::default();
        Self {
            state,
            store,
            blobs,
            down_until: None,
            connected,
            waiters,
            unreleased,
            committing: None,
        }
    }

    pub fn is_settled(&self) -> bool {
        self.committing.is_none() && !self.state.has_changes()
    }

    pub fn receive(&mut self, call: Call, net: &mut Network) {
        if self.down_until.is_some() {
            return net.answer(call.id, None);
        }
        let is_heartbeat = matches!(call.request, Request::Node(_, NodeRequest::Heartbeat));
        match self.handle(call.id, call.request, net).transpose() {
            Some(Ok(response)) if is_heartbeat => net.answer(call.id, Some(Ok(response))),
            Some(verdict) => self.unreleased.push((call.id, verdict)),
            None => {}
        }
        self.wake(net.now);
    }

    pub fn disconnect(&mut self, key: KeyId, now: Time) {
        if self.connected.remove(&key) {
            self.state.connection_closed(key, Parting::HungUp, now);
        }
    }

    /// `None` while the call is held.
    fn handle(
        &mut self,
        call: CallId,
        request: Request,
        net: &mut Network,
    ) -> Result<Option<Response>, Refusal> {
        let (state, now) = (&mut self.state, net.now);
        Ok(Some(match request {
            Request::Connect(new, Some(with)) => Response::Node(state.attach(&new, with, now)?),
            Request::Connect(new, None) => {
                let id = NodeId(net.fresh());
                state.register(&NewNode { fresh_id: id, ..new.clone() }, now).unwrap();
                Response::Node(state.activate(&new, now)?)
            }
            Request::Node(key, request) => {
                if self.connected.insert(key) {
                    state.connection_opened(key);
                }
                state.touch(key, now);
                let node = state.nodes().of_key(key, None)?;
                return self.handle_node(call, node, request, net);
            }
            Request::Submit(run) => {
                if state.runs().get(run).is_none() && !self.store.runs.contains_key(&run) {
                    let mut new = new_run(run);
                    new.options.attempt = Some(Attempt::first(run));
                    state.submit(new, now).unwrap();
                }
                Response::Done
            }
            Request::Claim(run, by, token) => {
                state.runs().unfinished(run)?;
                if by == Claimant::Launcher {
                    state.unclaim(run, now);
                }
                state.claim(Some(run), by, token, now).map_or(Response::Nothing, |_| Response::Done)
            }
            Request::App(token, request) => {
                let run = state.admit_app(AppProof::Token(token), now)?;
                return self.handle_app(call, run, request, net);
            }
        }))
    }

    fn handle_node(
        &mut self,
        call: CallId,
        node: NodeId,
        request: NodeRequest,
        net: &mut Network,
    ) -> Result<Option<Response>, Refusal> {
        let (state, now) = (&mut self.state, net.now);
        match request {
            NodeRequest::Heartbeat => state.heartbeat(node, 0.0, now),
            NodeRequest::Pull => {
                let held = Held::Pull(node.into(), state.begin_pull(node, now));
                return self.hold(call, held, Topic::Inbox(node), now);
            }
            NodeRequest::AwaitOrder => {
                return self.hold(call, Held::Order(node), Topic::Orders(node), now);
            }
            NodeRequest::GetRun(run) => drop(state.run_for_node(node, run)?),
            NodeRequest::Download(run, id) => {
                return self.download(Party::Node(node), run, id, now);
            }
            NodeRequest::Confirm(run, id) => state.confirm_delivery(node, run, id, now)?,
            NodeRequest::Reply(reply) => {
                return Ok(Some(Response::Missing(state.reply(node, reply, now)?)));
            }
            NodeRequest::Upload(upload) => return self.upload(Party::Node(node), upload, net),
            NodeRequest::Unregister => state.unregister(node, "it said goodbye", Actor::Node, now),
            NodeRequest::ReportFault => state.report_fault(node, "its ClientApp died", now),
            NodeRequest::Detach => state.detach(node, "it got SIGTERM", now),
            NodeRequest::Review(review) => {
                state.review(node, &review, now);
                return self.hold(call, Held::Review(node, review), Topic::Proposals, now);
            }
            NodeRequest::Watch(known) => {
                return self.hold(call, Held::Watch(node, known), Topic::Orders(node), now);
            }
            NodeRequest::Take { process, lane, signed_at } => {
                state.require_sole_process(node, process, now)?;
                if state.is_overtaken(lane, signed_at) {
                    return Ok(Some(Response::Nothing));
                }
                let held = Held::Pull(lane, state.begin_pull(lane, now));
                return self.hold(call, held, Topic::Inbox(node), now);
            }
            NodeRequest::For(member, request) => {
                let key = state.nodes().get(node).unwrap().record.key;
                let member = state.nodes().answerer(key, Some(member))?;
                return self.handle_node(call, member, *request, net);
            }
        }
        Ok(Some(Response::Done))
    }

    fn handle_app(
        &mut self,
        call: CallId,
        run: RunId,
        request: AppRequest,
        net: &mut Network,
    ) -> Result<Option<Response>, Refusal> {
        let (state, now) = (&mut self.state, net.now);
        match request {
            AppRequest::Start => drop(state.start(run, Showing::Token, now)?),
            AppRequest::Heartbeat => drop(state.runs().unfinished(run)?),
            AppRequest::ListNodes => return Ok(Some(Response::Nodes(state.list_nodes(run, now)?))),
            AppRequest::Send(all) => {
                return Ok(Some(Response::Missing(state.send(run, all, now)?)));
            }
            AppRequest::Upload(upload) => return self.upload(Party::App, upload, net),
            AppRequest::Collect(ids) => {
                let held = Held::Collect { run, ids, asked_at: now };
                return self.hold(call, held, Topic::Run(run), now);
            }
            AppRequest::Download(id) => return self.download(Party::App, run, id, now),
            AppRequest::Confirm(id) => state.confirm_reply(run, id, now)?,
            AppRequest::Log(text) => match state.output_wanted_from(run) {
                Some(at) => state.append_output(run, at..at + text.len() as u64, text, now),
                None => state.append_log(run, text, now),
            },
            AppRequest::Report(outcome) => state.report(run, outcome, "it said so".into(), now),
            AppRequest::ExpectCheckpoints => state.expect_checkpoints(run)?,
            AppRequest::AskLosses => return Ok(Some(Response::Losses(state.losses_to_keep(run)?))),
            AppRequest::Gather(nodes) => {
                return Ok(Some(Response::Gathered(state.gather_nodes(run, &nodes, now)?)));
            }
            AppRequest::Refuse(cause) => state.refuse_to_go_on(run, &cause, now)?,
            AppRequest::Halt => state.blame(run, Blame::Interruption, "it was warned".into(), now),
            AppRequest::News(news) => state.take_news(run, news, now)?,
        }
        Ok(Some(Response::Done))
    }

    fn upload(
        &mut self,
        party: Party,
        mut upload: Upload,
        net: &mut Network,
    ) -> Result<Option<Response>, Refusal> {
        let blob = net.chance(0.6).then(|| BlobName(bytes(net.fresh())));
        upload.record.place = blob.map_or(ObjectLocation::Row, ObjectLocation::Blob);
        let need = self.state.store_object(party, upload, net.now)?;
        self.blobs.extend(blob.filter(|_| need == Need::Wanted).map(|name| (name, true)));
        Ok(Some(Response::Stored(need)))
    }

    fn download(
        &mut self,
        party: Party,
        run: RunId,
        id: ObjectId,
        now: Time,
    ) -> Result<Option<Response>, Refusal> {
        match self.state.locate(party, run, id)? {
            ObjectSource::Stored { place: place @ ObjectLocation::Blob(name), .. }
                if !self.blobs.get(&name).expect("a blob was deleted while in use") =>
            {
                self.state.object_damaged(run, id, place, "wrong hash", now);
                let source = self.state.locate(party, run, id)?;
                assert_eq!(source, ObjectSource::NotFound, "a damaged blob is still offered");
                Ok(Some(Response::Nothing))
            }
            ObjectSource::Stored { .. } | ObjectSource::ErrorReply(_) => Ok(Some(Response::Done)),
            ObjectSource::NotFound => Ok(Some(Response::Nothing)),
        }
    }

    fn hold(
        &mut self,
        call: CallId,
        held: Held,
        topic: Topic,
        now: Time,
    ) -> Result<Option<Response>, Refusal> {
        let mut waiter = Waiter { call, held, topic, until: now + secs(20) };
        let response = self.look(&mut waiter, now)?;
        self.waiters.extend(response.is_none().then_some(waiter));
        Ok(response)
    }

    fn look(&mut self, waiter: &mut Waiter, now: Time) -> Result<Option<Response>, Refusal> {
        let is_over = now >= waiter.until;
        Ok(match waiter.held {
            Held::Pull(lane, pull) => match self.state.poll_pull(lane, pull, now) {
                Pulled::Message(envelope) => {
                    check_offer(&self.state, lane, envelope.tree.root());
                    Some(Response::Message(envelope))
                }
                Pulled::Nothing if !is_over => None,
                Pulled::Nothing | Pulled::Superseded => {
                    self.state.end_pull(lane, pull, Parting::Routine, now);
                    Some(Response::Nothing)
                }
            },
            Held::Order(node) => match self.state.restart_order(node) {
                Some(_) => Some(Response::Done),
                None => is_over.then_some(Response::Nothing),
            },
            Held::Watch(group, ref known) => {
                let orders = self.state.orders(group, known);
                (is_over || orders != Orders::default()).then_some(Response::Orders(orders))
            }
            Held::Review(node, ref review) => {
                let news = self.state.proposals(node, review);
                (is_over || news != Proposals::default()).then_some(Response::Proposals(news))
            }
            Held::Collect { run, ref ids, asked_at } => {
                let asked: Vec<_> = ids.iter().copied().map(Some).collect();
                match self.state.replies(run, &asked, Patience::Unknown, asked_at, now)? {
                    Replies::Hold { topic, until } => {
                        (waiter.topic, waiter.until) = (topic, until);
                        None
                    }
                    Replies::Ready(answers) => {
                        let answers = answers.into_iter().map(|(position, answer)| {
                            let tree = self.tree_of(run, ids[position], &answer);
                            (ids[position], answer, tree)
                        });
                        Some(Response::Answers(answers.collect()))
                    }
                }
            }
        })
    }

    fn tree_of(&mut self, run: RunId, message: MessageId, answer: &Answer) -> Tree {
        if let Answer::Reply(reply) = answer {
            return reply.tree.clone();
        }
        let text = format!("{message} {answer:?}");
        let mut hasher = DefaultHasher::new();
        text.hash(&mut hasher);
        let (id, answers) =
            (object(hasher.finish()), (*answer != Answer::Unknown).then_some(message));
        self.state.keep_error_reply(ErrorReplyRecord {
            run,
            id,
            answers,
            object: Bytes::from(text),
        });
        envelope(id, &[]).tree
    }

    /// Answers the held calls that are woken or due, and checks that no other has news.
    pub fn wake(&mut self, now: Time) {
        let woken = self.state.take_wakes();
        let is_due = |waiter: &Waiter| now >= waiter.until || woken.contains(&waiter.topic);
        let (due, mut asleep): (Vec<_>, _) =
            mem::take(&mut self.waiters).into_iter().partition(is_due);
        for waiter in &mut asleep {
            let has_news = match waiter.held {
                // How long it is held also depends on the ServerApp's other calls, which wake nobody.
                Held::Collect { run, .. } => self.state.runs().running(run).is_err(),
                _ => self.look(waiter, now) != Ok(None),
            };
            assert!(!has_news, "nothing woke {:?}", waiter.held);
        }
        self.waiters = asleep;
        if !due.is_empty() {
            self.look_again(due, now);
            self.wake(now);
        }
    }

    fn look_again(&mut self, waiters: Vec<Waiter>, now: Time) {
        for mut waiter in waiters {
            match self.look(&mut waiter, now).transpose() {
                Some(verdict) => self.unreleased.push((waiter.call, verdict)),
                None => self.waiters.push(waiter),
            }
        }
    }

    pub fn begin_commit(&mut self) {
        if self.committing.is_none() {
            let had_changes = self.state.has_changes();
            let changes = self.state.take_changes();
            let unseen = changes.logs.len() + changes.messages.len() + changes.freed_blobs.len();
            assert!(had_changes || unseen == 0, "changes that nothing would have committed");
            self.committing = Some((changes, mem::take(&mut self.unreleased)));
        }
    }

    pub fn end_commit(&mut self, how: Commit, net: &mut Network) {
        let Some((changes, answers)) = self.committing.take() else { return };
        if how != Commit::Fails {
            self.store.apply(&changes);
        }
        if how == Commit::Succeeds {
            for name in changes.freed_blobs {
                assert!(self.blobs.remove(&name).is_some(), "a blob was freed twice");
            }
            return answers.into_iter().for_each(|(id, verdict)| net.answer(id, Some(verdict)));
        }
        for (id, _) in answers.into_iter().chain(mem::take(&mut self.unreleased)) {
            net.answer(id, None);
        }
        self.state.reload(self.store.load(), net.now);
        self.state.record(Incident::Started, Actor::Server, "a commit failed", net.now);
        self.sweep();
        let held = mem::take(&mut self.waiters);
        self.look_again(held, net.now);
    }

    pub fn crash(&mut self, until: Time, net: &mut Network) {
        let (changes, answers) = self.committing.take().unwrap_or_default();
        if net.chance(0.5) {
            self.store.apply(&changes);
        }
        let unanswered = answers.into_iter().chain(mem::take(&mut self.unreleased));
        let held = mem::take(&mut self.waiters).into_iter().map(|waiter| waiter.call);
        unanswered.map(|(id, _)| id).chain(held).for_each(|id| net.answer(id, None));
        self.connected.clear();
        self.down_until = Some(until);
    }

    pub fn restart(&mut self, now: Time) {
        self.state = State::restore(self.store.load(), self.state.settings().clone(), now);
        self.state.begin_serving(now);
        self.state.record(Incident::Stopping, Actor::Server, "it was killed", now);
        self.down_until = None;
        self.sweep();
    }

    fn sweep(&mut self) {
        let wanted = self.store.blobs();
        self.blobs.retain(|name, _| wanted.contains(name));
    }
}

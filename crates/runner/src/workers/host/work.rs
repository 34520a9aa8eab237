//! A host's work for one run.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};
use tokio_util::sync::CancellationToken;
use umbel_host::{breakpoints, channel::Channel};
use umbel_wire::{flower, umbel::runner::*};

use super::{
    Event, Order, Reply, Seq, Timing,
    dealer::{Dealer, Node, Workers},
    filling::{Filling, Start},
    globals::Findings,
    outbox::{self, Outgoing},
    stopwatch::Stopwatch,
    trials::TrialRecords,
};
use crate::{
    frames::{Batch, Message},
    payload::Payload,
    workers::{
        Addressee, Answer, Answerer, Forker, Line, Partition, Unanswered,
        answerer::MEMORY,
        line::{Trial, Verdict},
        worker::TrialFiles,
    },
};

const TICK: Duration = Duration::from_millis(25);
/// Of one seat. Workers that share a GPU also share its memory, so only one may sleep there.
const MOST_ASLEEP: usize = 32;
/// Beyond so many lines for each seat, a worker that is bound to a node ends after its message.
const MOST_KEPT: usize = 32;
/// Nodes whose state is in a worker that hangs wait so long for it. Then their time runs too.
const HANG_WAIT: Duration = Duration::from_mins(1);
/// How often a worker's memory is looked at.
const WEIGH_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone)]
struct Job {
    seq: Seq,
    batch: Arc<Batch>,
    place: usize,
    payload: Arc<Payload>,
    waited: Duration,
    is_repeat: bool,
}

/// What the pool has said of a message that has no reply yet.
#[derive(Default)]
struct Wish {
    withdrawn: CancellationToken,
    given_up_at: Option<Instant>,
}

struct Busy {
    seq: Seq,
    node: Node,
    message: Message,
    stopwatch: Stopwatch,
    is_stalled: bool,
    /// Of one that may have to be done again.
    job: Option<Job>,
}

/// What a host has for `--node-gpus auto`.
pub(super) struct Auto {
    /// Each line asks it for a verdict.
    filling: Arc<Mutex<Filling>>,
    records: TrialRecords,
    /// The extra workers that are being ended.
    closing: JoinSet<()>,
    /// What the run's log was told last.
    choice: Option<String>,
}

impl Auto {
    pub fn new(filling: Filling) -> std::io::Result<Self> {
        let (filling, records) = (Arc::new(filling.into()), TrialRecords::new()?);
        Ok(Self { filling, records, closing: JoinSet::new(), choice: None })
    }

    /// `None` while no worker is being ended.
    async fn closed(this: &mut Option<Self>) -> Option<()> {
        this.as_mut()?.closing.join_next().await.map(drop)
    }
}

/// A line of workers while it has no message.
struct Idle {
    line: Line,
    /// Its worker's memory after its first message, and when that was last looked at.
    weight: Option<(u64, Instant)>,
    needs_new_worker: bool,
}

/// `None` is the outcome of a message that was withdrawn.
type Done = (usize, Idle, Option<Result<Answer, Unanswered>>);

pub(super) struct Work<'a> {
    answerer: Arc<Answerer>,
    forkers: &'a [Arc<Forker>],
    plan: SimulationPlan,
    dealer: Dealer<Job>,
    findings: Findings,
    wishes: HashMap<Seq, Wish>,
    /// By the dealer's number for each line.
    idle: HashMap<usize, Idle>,
    busy: BTreeMap<usize, Busy>,
    calls: JoinSet<Done>,
    /// The most memory that a worker has had after a message.
    heaviest: Option<u64>,
    auto: Option<Auto>,
    outbox: mpsc::UnboundedSender<Outgoing>,
}

impl<'a> Work<'a> {
    /// Returns when the run has ended for this host, and its workers have.
    pub async fn serve(
        pool: &Channel,
        answerer: Answerer,
        forkers: &'a [Arc<Forker>],
        plan: SimulationPlan,
        auto: Option<Auto>,
        stop: &CancellationToken,
    ) {
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let work = Self {
            answerer: answerer.into(),
            dealer: Dealer::new(forkers.len()),
            findings: Findings::default(),
            wishes: HashMap::new(),
            idle: HashMap::new(),
            busy: BTreeMap::new(),
            calls: JoinSet::new(),
            heaviest: None,
            forkers,
            plan,
            auto,
            outbox,
        };
        tokio::join!(work.run(pool, stop), outbox::send_all(pool, outgoing));
    }

    async fn run(mut self, pool: &Channel, stop: &CancellationToken) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                () = stop.cancelled() => break self.tell(Event::Leaving),
                _ = ticks.tick(), if !self.busy.is_empty() => self.tick(Instant::now()),
                Some(done) = self.calls.join_next() => match done {
                    Ok(done) => self.finish(done, Instant::now()),
                    Err(error) => break self.tell(Event::Failed(error.to_string())),
                },
                Some(()) = Auto::closed(&mut self.auto) => {}
                order = pool.receive() => match order {
                    Ok((Order::Answer(batch, places), mut files)) => {
                        let Some(Ok(payload)) = files.pop().map(Payload::of) else { break };
                        self.add(batch, places, payload);
                    }
                    Ok((Order::GiveUp(seq), _)) => self.give_up(seq, false),
                    Ok((Order::Withdraw(seq), _)) => self.give_up(seq, true),
                    Ok((Order::Plan(_) | Order::Begin { .. } | Order::End, _)) | Err(_) => break,
                },
            }
            if !self.make_room() {
                continue;
            }
            while let Some((line, node, job)) = self.dealer.deal().or_else(|| self.deal_extra()) {
                self.begin(line, node, job);
            }
        }
        self.wishes.values().for_each(|wish| wish.withdrawn.cancel());
        while let Some(done) = self.calls.join_next().await {
            self.idle.extend(done.map(|(line, idle, _)| (line, idle)));
        }
        join_all(self.idle.drain().map(|(_, idle)| idle.line.end())).await;
        while Auto::closed(&mut self.auto).await.is_some() {}
        self.answerer.tidy();
        self.share();
    }

    /// The first ones are always open.
    fn open_seats(&self) -> usize {
        self.forkers.len() * self.auto.as_ref().map_or(1, |auto| auto.filling.lock().workers())
    }

    /// Ends the extra workers that have become too many. Returns whether they have all gone, since no
    /// message may begin before that.
    fn make_room(&mut self) -> bool {
        let seats = self.open_seats();
        let Some(auto) = &mut self.auto else { return true };
        let is_surplus = |place: &usize| self.dealer.seat_of(*place) >= seats;
        for (place, idle) in self.idle.extract_if(|place, _| is_surplus(place)) {
            auto.filling.lock().forget(place);
            auto.closing.spawn(idle.line.end());
        }
        // One that hangs must not hold up all other nodes.
        let mut awaited = self.busy.iter().filter(|(_, busy)| !busy.is_stalled);
        auto.closing.is_empty() && !awaited.any(|(place, _)| is_surplus(place))
    }

    fn deal_extra(&mut self) -> Option<(usize, Node, Job)> {
        let seats = self.open_seats();
        let filling = self.auto.as_ref()?.filling.lock();
        let may_take =
            |job: &Job| filling.may_share(&job.batch.messages[job.place].metadata.message_type);
        self.dealer.deal_extra(seats, may_take)
    }

    fn tell(&self, event: Event) {
        let _ = self.outbox.send(Outgoing::Event(event));
    }

    fn share(&self) {
        for forker in self.forkers {
            let slowdown = forker.take_slowdown().map(|text| format!("the simulation {text}"));
            slowdown.into_iter().for_each(|text| self.tell(Event::Remark(text)));
            let Some(sharing) = &forker.sharing else { continue };
            while let Some(request) = sharing.unsent(self.answerer.run.run_id, i64::MAX) {
                sharing.delivered(&request, ShareResponse::default());
                self.tell(Event::Shared(request));
            }
        }
    }

    fn add(&mut self, batch: Batch, places: Vec<(Seq, Node)>, payload: Payload) {
        let (batch, payload) = (Arc::new(batch), Arc::new(payload));
        for ((place, message), (seq, node)) in batch.messages.iter().enumerate().zip(places) {
            self.findings.expect(&message.metadata.message_type);
            self.dealer.learn(self.findings.workers(&message.metadata.message_type));
            self.wishes.insert(seq, Wish::default());
            let (batch, payload) = (batch.clone(), payload.clone());
            let (waited, is_repeat) = (Duration::ZERO, false);
            self.dealer.add(node, Job { seq, batch, place, payload, waited, is_repeat });
        }
    }

    fn give_up(&mut self, seq: Seq, is_withdrawn: bool) {
        if let Some(wish) = self.wishes.get_mut(&seq) {
            wish.given_up_at.get_or_insert_with(Instant::now);
            if is_withdrawn {
                wish.withdrawn.cancel();
            }
        }
    }

    fn addressee(&self, node: Node, message: &Message) -> Addressee {
        let partition = Some(Partition { id: node, count: self.plan.nodes });
        Addressee { id: message.metadata.dst_node_id, partition }
    }

    fn begin(&mut self, place: usize, node: Node, job: Job) {
        let seat = self.dealer.seat_of(place);
        let mut idle = self.idle.remove(&place).unwrap_or_else(|| Idle {
            line: Line::new(self.forkers[seat % self.forkers.len()].clone()),
            weight: None,
            needs_new_worker: false,
        });
        let (batch, seq) = (job.batch.only(job.place), job.seq);
        let (message, stopwatch) =
            (batch.messages[0].clone(), Stopwatch::new(idle.line.meter.clone(), job.waited));
        let (answerer, to) = (self.answerer.clone(), self.addressee(node, &message));
        idle.line.trial = self.auto.as_ref().map(|Auto { filling, records, .. }| {
            let (message_type, unanswered) =
                (message.metadata.message_type.clone(), self.wishes.len());
            let (start, filling) =
                (Start { seq, node, message_type, seat, unanswered }, filling.clone());
            filling.lock().begin(place, start, Instant::now());
            Trial {
                files: TrialFiles { records: records.folder(node, seq), is_repeat: job.is_repeat },
                judge: Box::new(move |it| filling.lock().judge(place, it, Instant::now())),
            }
        });
        let kept = self.auto.is_some().then(|| job.clone());
        let busy = Busy { seq, node, message, stopwatch, is_stalled: false, job: kept };
        self.busy.insert(place, busy);
        self.count_sharers();
        let withdrawn = self.wishes[&seq].withdrawn.clone();
        self.calls.spawn(async move {
            if std::mem::take(&mut idle.needs_new_worker) {
                idle.line.renew().await;
            }
            let answer = answerer.answer(to, (batch, job.payload), &mut idle.line);
            let outcome = withdrawn.run_until_cancelled(answer).await;
            idle.line.end_busy().await;
            (place, idle, outcome)
        });
    }

    fn count_sharers(&mut self) {
        if self.auto.is_some() {
            let gpu_of = |place: &usize| self.dealer.seat_of(*place) % self.forkers.len();
            let mut counts = vec![0; self.forkers.len()];
            let working = self.busy.iter().filter(|(_, busy)| !busy.is_stalled);
            working.for_each(|(place, _)| counts[gpu_of(place)] += 1);
            for (place, busy) in &mut self.busy {
                busy.stopwatch.sharers = counts[gpu_of(place)].max(1);
            }
        }
    }

    /// Under `--node-gpus auto`, after each try. `settled` is its message unless that is done again.
    fn note_try(&mut self, place: usize, settled: Option<(Node, Seq)>, has_worker: bool) {
        let Some(Auto { filling, records, choice, .. }) = &mut self.auto else { return };
        let (mut filling, mut events) = (filling.lock(), Vec::new());
        if let Some((node, seq)) = settled {
            filling.settle(place, seq, Instant::now());
            let failed = |error| Event::Failed(format!("cannot note what a node wrote: {error}"));
            events.extend(records.settle(node, seq).err().map(failed));
        }
        if !has_worker {
            filling.forget(place);
        }
        if let Some(bytes) = self.heaviest {
            // The rest is for the ServerApp and the replies.
            filling.limit_by_host_memory((*MEMORY / 4 * 3 / bytes.max(1)) as usize);
        }
        if let Some(new) = filling.choice().filter(|new| choice.as_ref() != Some(new)) {
            let host = umbel_host::hostname();
            events.push(Event::Remark(format!("--node-gpus auto gives {host} {new}")));
            *choice = Some(new);
        }
        drop(filling);
        events.into_iter().for_each(|event| self.tell(event));
        self.count_sharers();
    }

    fn finish(&mut self, (place, mut idle, outcome): Done, now: Instant) {
        let Some(Busy { seq, node, message, mut stopwatch, job, .. }) = self.busy.remove(&place)
        else {
            return;
        };
        match (std::mem::take(&mut idle.line.verdict), job) {
            (Verdict::Discard, Some(job)) => {
                self.tell(Event::Remark(format!(
                    "a message to virtual node {node} is done again, with fewer workers beside it"
                )));
                self.dealer.put_back(place, Job { is_repeat: true, ..job });
                self.idle.insert(place, Idle { weight: None, ..idle });
                return self.note_try(place, None, false);
            }
            (Verdict::Fail(cause), _) => self.tell(Event::Failed(cause)),
            (Verdict::Keep | Verdict::Discard, _) => {}
        }
        let has_replied = matches!(outcome, Some(Ok(_)));
        let growth = stopwatch.advance(now, true);
        self.dealer.jobs_of(node).for_each(|job| job.waited += growth);
        self.wishes.remove(&seq);
        let (mut binds, message_type) = (false, &message.metadata.message_type);
        let reply = outcome.and_then(|outcome| match outcome {
            Ok(Answer { batch, payload, globals, .. }) => {
                binds = globals.binds_worker;
                if stopwatch.timing.held.is_some() {
                    self.findings
                        .take(message_type, globals)
                        .into_iter()
                        .for_each(|it| self.tell(it));
                    self.dealer.learn(self.findings.workers(message_type));
                }
                Some((batch, payload))
            }
            Err(why) => {
                let metadata = flower::Metadata::from(message.metadata.clone());
                let (to, name) = (self.addressee(node, &message), format!("virtual node {node}"));
                let asked = (&metadata, message.note.as_ref());
                self.answerer.error_reply(to, asked, why, &name).zip(Payload::new().ok())
            }
        });
        // A new worker gives the same results, unless the app's variables hold state.
        let is_one_of_many = binds && place >= MOST_KEPT * self.forkers.len();
        let is_alike = self.findings.workers(message_type) == Workers::Alike
            && !self.findings.has_assignments();
        if self.has_outgrown(&mut idle, now) && is_alike
            || is_one_of_many && !self.findings.is_changing
        {
            (idle.needs_new_worker, idle.weight, binds) = (true, None, false);
        }
        self.note_try(place, Some((node, seq)), has_replied && !idle.needs_new_worker);
        self.idle.insert(place, idle);
        self.dealer.finish(place, binds);
        self.share();
        if let Some((mut batch, payload)) = reply {
            let notes = batch.messages.iter_mut().filter_map(|reply| reply.note.as_mut());
            for note in notes {
                self.findings.annotate(note);
                note.wants_object_ids = message.note.as_ref().is_some_and(|it| it.wants_object_ids);
            }
            let reply = Reply { seq, timing: stopwatch.timing, delay: Duration::ZERO, batch };
            let _ = self.outbox.send(Outgoing::Reply(reply, payload, now));
        }
        if self.wishes.len() <= self.busy.len() + 1 {
            let _ = self.outbox.send(Outgoing::Flush);
        }
    }

    /// Whether the worker has more than its share of memory, and far more than a new one would have.
    fn has_outgrown(&mut self, idle: &mut Idle, now: Instant) -> bool {
        let is_due = idle.weight.is_none_or(|(_, at)| now >= at + WEIGH_EVERY);
        let worker = idle.line.meter.read().filter(|_| is_due);
        let Some(load) = worker.and_then(|reading| reading.process.load()) else { return false };
        let first = idle.weight.map_or(load.memory, |(first, _)| first);
        (idle.weight, self.heaviest) = (Some((first, now)), self.heaviest.max(Some(load.memory)));
        // The ServerApp has a share too.
        load.memory > *MEMORY / (self.open_seats() as u64 + 1) && load.memory > first / 4 * 5
    }

    /// How many workers may sleep on each seat. Until a worker's size is known, those that wait for
    /// a data set might all load it in the end.
    fn room_for_sleepers(&self) -> usize {
        match self.heaviest {
            // A sleeper keeps its memory on the GPU, so a worker beside it might run out.
            _ if self.plan.gpus > 0.0 => 0,
            Some(bytes) => {
                let workers = *MEMORY / 2 / bytes.max(1) / self.forkers.len() as u64;
                (workers.saturating_sub(1) as usize).clamp(1, MOST_ASLEEP)
            }
            None => 1,
        }
    }

    fn tick(&mut self, now: Instant) {
        let (mut progress, room) = (Vec::new(), self.room_for_sleepers());
        let is_halted = breakpoints::is_at_prompt(self.answerer.run.run_id);
        for (&place, busy) in &mut self.busy {
            busy.stopwatch.is_halted = is_halted;
            let growth = busy.stopwatch.advance(now, false);
            progress.push((busy.seq, busy.stopwatch.timing));
            let given_up_at = self.wishes[&busy.seq].given_up_at;
            let hangs = given_up_at.is_some_and(|at| now > at + HANG_WAIT);
            let bound = if hangs { self.dealer.bound_to(place) } else { Vec::new() };
            for node in bound.into_iter().chain([busy.node]) {
                for job in self.dealer.jobs_of(node) {
                    job.waited += growth;
                    progress.push((job.seq, Timing { own: job.waited, ..Timing::default() }));
                }
            }
            if !busy.is_stalled
                && (given_up_at.is_some()
                    || self.dealer.holds_up_others(place)
                        && self.dealer.stalled_beside(place) < room
                        && busy.stopwatch.is_asleep(now))
            {
                busy.is_stalled = true;
                self.dealer.stall(place);
            }
        }
        self.share();
        self.tell(Event::Progress(progress));
    }
}

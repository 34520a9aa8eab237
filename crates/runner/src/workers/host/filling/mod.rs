//! `--node-gpus auto`: decides how many workers each GPU has, and which of their replies count. It has
//! no I/O and no clock.
//!
//! Each GPU has a *first* worker, as with `--node-gpus 1`. *Extra* workers join it only while no worker
//! holds state, so any worker can be ended and its message done again. A try counts only if the first
//! worker would have given the same reply alone.

mod contents;
mod pace;
mod room;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Instant,
};

use self::{
    contents::Contents,
    pace::{Pace, Stage},
    room::Room,
};
use super::{Seq, dealer::Node, globals::QUIET_MESSAGES};
use crate::workers::{
    Globals,
    line::{Observed, Verdict},
    worker::{GpuUse, SharedWrite},
};

/// A variable that one worker has changed so often is no cache.
const MOST_FILLS: u32 = 3;

/// What a line's worker has done so far.
#[derive(Default)]
struct History {
    is_extra: bool,
    message_types: HashSet<String>,
    /// How often it has changed each variable.
    fills: BTreeMap<String, u32>,
    /// It may hold state, since a variable of its own has changed in a new way.
    may_have_state: bool,
}

/// A message that a line begins.
pub(super) struct Start {
    pub seq: Seq,
    pub node: Node,
    pub message_type: String,
    pub seat: usize,
    /// The host's messages that have no reply yet.
    pub unanswered: usize,
}

struct Try {
    start: Start,
    /// The most workers that a GPU has had while it ran.
    crowd: usize,
    /// A worker's first message of a type also loads data and kernels.
    is_cold: bool,
    /// Set while it may count for the pace, with the workers then and the `clock` at its start.
    timed: Option<(usize, f64)>,
}

/// Why a message is done again with no extra worker anywhere.
enum Doubt {
    /// It has failed in a crowd of this size, perhaps by the app's own doing.
    Error { crowd: usize },
    /// It has changed a variable on an extra worker.
    Variable,
}

pub(super) struct Filling {
    gpus: usize,
    is_warm: bool,
    /// These limits are numbers of workers on each GPU.
    by_cores: usize,
    by_host_memory: usize,
    /// With its cause. It only falls.
    ceiling: Option<(usize, String)>,
    room: Room,
    pace: Pace,
    /// By the dealer's number for each line.
    workers: HashMap<usize, History>,
    tries: HashMap<usize, Try>,
    /// Seconds of work. Messages that run at once share each second.
    clock: (f64, Option<Instant>),
    /// The most that a first worker has changed each variable. An extra one may do as much.
    caches: BTreeMap<String, u32>,
    /// The type of message that has first changed each of them.
    filled_by: BTreeMap<String, String>,
    contents: Contents,
    /// By message type, how many in a row have left the first workers' variables alone.
    quiet: HashMap<String, u32>,
    /// The same of any type, since a variable last changed in a new way.
    calm: u32,
    doubts: HashMap<Seq, Doubt>,
    /// Errors that the app has also had with a GPU to itself.
    own_errors: HashSet<String>,
}

/// The variable that makes a worker irreplaceable, in words.
fn state_in(globals: &Globals) -> Option<String> {
    let changing = globals.node_state.as_ref().or(globals.shared.as_ref());
    match changing {
        Some(name) => Some(keeps_changing(name)),
        None if globals.binds_worker => Some("the ClientApp keeps its UMBEL_RUN_DIR".to_owned()),
        None => globals.seeds_once.then(|| "only a worker's first message gives a seed".to_owned()),
    }
}

fn keeps_changing(name: &str) -> String {
    format!(
        "messages may keep state in the variable {name}; if none depends on an earlier one's, set `stateless = true` in [tool.umbel]"
    )
}

impl Filling {
    pub fn new(gpus: usize, by_cores: usize, is_warm: bool) -> Self {
        Self {
            gpus,
            is_warm,
            by_cores,
            by_host_memory: usize::MAX,
            ceiling: None,
            room: Room::default(),
            pace: Pace::new(gpus),
            workers: HashMap::new(),
            tries: HashMap::new(),
            clock: (0.0, None),
            caches: BTreeMap::new(),
            filled_by: BTreeMap::new(),
            contents: Contents::default(),
            quiet: HashMap::new(),
            calm: 0,
            doubts: HashMap::new(),
            own_errors: HashSet::new(),
        }
    }

    /// How many each GPU may have now.
    pub fn workers(&self) -> usize {
        if self.calm < QUIET_MESSAGES || !self.doubts.is_empty() { 1 } else { self.pace.workers }
    }

    /// A type of message goes to extra workers once it has been seen to keep no state.
    pub fn may_share(&self, message_type: &str) -> bool {
        self.quiet.get(message_type).is_some_and(|&count| count >= QUIET_MESSAGES)
    }

    /// The line's worker has ended, or is about to.
    pub fn forget(&mut self, line: usize) {
        self.workers.remove(&line);
    }

    /// So many workers fit the host's own memory.
    pub fn limit_by_host_memory(&mut self, workers: usize) {
        self.by_host_memory = (workers / self.gpus).max(1);
    }

    fn advance(&mut self, now: Instant) {
        if let Some(last) = self.clock.1.replace(now).filter(|_| !self.tries.is_empty()) {
            self.clock.0 += (now - last.min(now)).as_secs_f64() / self.tries.len() as f64;
        }
    }

    pub fn begin(&mut self, line: usize, start: Start, now: Instant) {
        self.advance(now);
        let worker = self.workers.entry(line).or_default();
        worker.is_extra = start.seat >= self.gpus;
        let is_cold = worker.message_types.insert(start.message_type.clone()) && self.is_warm;
        let workers = self.pace.workers;
        let is_typical = self.workers() == workers
            && (workers == 1 || self.may_share(&start.message_type))
            && self.pace.has_enough_to_do(start.unanswered);
        let timed = is_typical.then_some((workers, self.clock.0));
        self.tries.insert(line, Try { start, crowd: 1, is_cold, timed });

        let extras = self.workers.values().filter(|worker| worker.is_extra).count();
        let has_cold = self.tries.values().any(|each| each.is_cold);
        for each in self.tries.values_mut() {
            each.crowd = each.crowd.max(1 + extras.div_ceil(self.gpus));
            each.timed.take_if(|_| has_cold);
        }
    }

    /// Comes before anything of the line's try is kept.
    pub fn judge(&mut self, line: usize, observed: &Observed, now: Instant) -> Verdict {
        self.advance(now);
        let Some(done) = self.tries.remove(&line) else { return Verdict::Keep };
        let (Try { start, crowd, timed, .. }, gpu) = (&done, observed.gpu);
        if let Some(memory) = gpu.memory {
            self.room.note(start.seat % self.gpus, memory, *crowd == 1);
        }
        let had_state = self.workers.get(&line).is_some_and(|worker| worker.may_have_state);
        let verdict = if self.is_spoilt_by_crowd(&done, observed) {
            Verdict::Discard
        } else if let Some(cause) = self.note_files(*crowd, gpu) {
            Verdict::Fail(cause)
        } else {
            self.note_variables(line, start, observed.globals)
        };
        if verdict == Verdict::Discard {
            self.contents.note_emptied(line);
        }
        if verdict == Verdict::Keep
            && let Some((workers, began)) = *timed
            && workers == self.pace.workers
            && gpu.allocations > 0
        {
            self.pace.note(&start.message_type, gpu.allocations, self.clock.0 - began);
        }
        self.pace.adjust(self.limit().0);
        let lasting = match &gpu.lasting_write {
            Some(file) => Some(format!("it has written to {file}, which was open before")),
            None => had_state.then(|| "its worker has state in its variables".to_owned()),
        };
        match lasting.filter(|_| verdict == Verdict::Discard) {
            Some(cause) => Verdict::Fail(format!(
                "a message to virtual node {} must be done again with fewer workers, but {cause}; give --node-gpus a number",
                start.node
            )),
            None => verdict,
        }
    }

    /// Whether the try may have gone another way than it would have alone.
    fn is_spoilt_by_crowd(&mut self, Try { start, crowd, .. }: &Try, observed: &Observed) -> bool {
        let (node, error) = (start.node, observed.error.as_ref());
        let fewer = |crowd: usize| (crowd * 3 / 4).max(1);
        // Sizes and addresses differ from one try to the next.
        let kind = error.map(|text| text.replace(|it: char| it.is_ascii_digit(), ""));
        if observed.gpu.has_run_out {
            let cause = match crowd {
                1 => format!("virtual node {node} has run out of memory even alone"),
                _ => format!("virtual node {node} has run out of memory with {crowd}"),
            };
            self.lower(fewer(*crowd), cause);
        } else if *crowd == 1 {
            if let Some(Doubt::Error { crowd }) = self.doubts.get(&start.seq)
                && error.is_none()
            {
                self.lower(fewer(*crowd), format!("virtual node {node} has failed with {crowd}"));
            }
            // A process that is killed for its memory looks like any other that is killed.
            self.own_errors.extend(kind.filter(|_| !observed.has_died));
        } else if kind.is_some_and(|kind| !self.own_errors.contains(&kind)) {
            self.doubts.insert(start.seq, Doubt::Error { crowd: *crowd });
        } else {
            return false;
        }
        *crowd > 1
    }

    /// Nodes that share a file must take turns. Returns why it is too late for that, if it is.
    fn note_files(&mut self, crowd: usize, gpu: &GpuUse) -> Option<String> {
        if let Some(path) = &gpu.lasting_write {
            self.lower(1, format!("the ClientApp keeps {path} open, and writes to it"));
        }
        let SharedWrite { path, is_appended } = gpu.shared_write.as_ref()?;
        self.lower(1, format!("several nodes write to {path}"));
        (crowd > 1 && !is_appended).then(|| format!(
            "several nodes have written to {path}, one of them beside other workers, so a change may be lost; give each node a file of its own, or give --node-gpus a number"
        ))
    }

    /// State may arise only on a first worker.
    fn note_variables(&mut self, line: usize, start: &Start, globals: &Globals) -> Verdict {
        let History { is_extra, fills, .. } = self.workers.entry(line).or_default();
        let (is_extra, mut state, mut is_new) = (*is_extra, state_in(globals), false);
        for name in globals.filled.keys() {
            let count = fills.entry(name.clone()).or_default();
            *count += 1;
            state = state.or_else(|| (*count >= MOST_FILLS).then(|| keeps_changing(name)));
            if self.caches.get(name).is_none_or(|known| known < count) {
                is_new = true;
                self.caches.extend((!is_extra).then(|| (name.clone(), *count)));
            }
        }
        let is_latecomer = self.contents.is_latecomer(line, is_extra);
        let mut due = self.filled_by.iter().filter(|(_, by)| **by == start.message_type);
        let unfilled = due.find(|(name, _)| is_latecomer && !fills.contains_key(*name));
        let unfilled = unfilled.map(|(name, _)| name.clone());
        if let Some(name) = self.contents.differing(line, is_extra, globals).or(unfilled) {
            // The worker that had the earlier values has replied with them, or is gone.
            if !is_extra {
                return Verdict::Fail(format!(
                    "two workers have had different values in the variable {name}, so the result would depend on their number; keep a node's state in context.state, or give --node-gpus a number"
                ));
            }
            state = state.or_else(|| Some(keeps_changing(&name)));
        }
        is_new |= state.is_some();
        state.into_iter().for_each(|cause| self.lower(1, cause));
        if is_new {
            self.calm = 0;
            self.quiet.clear();
        }
        if is_extra && is_new {
            self.doubts.insert(start.seq, Doubt::Variable);
            return Verdict::Discard;
        }
        self.contents.keep(line, is_extra, globals);
        if !is_extra {
            for name in globals.filled.keys() {
                self.filled_by.entry(name.clone()).or_insert_with(|| start.message_type.clone());
            }
            let quiet = self.quiet.entry(start.message_type.clone()).or_default();
            let is_quiet = !is_new && globals.filled.is_empty();
            *quiet = if is_quiet { quiet.saturating_add(1) } else { 0 };
            self.calm = self.calm.saturating_add(is_quiet.into());
            self.workers.entry(line).or_default().may_have_state |= is_new;
            if self.calm == QUIET_MESSAGES {
                self.workers.values_mut().for_each(|worker| worker.may_have_state = false);
            }
        }
        Verdict::Keep
    }

    /// The message has its reply, or will get none.
    pub fn settle(&mut self, line: usize, seq: Seq, now: Instant) {
        self.advance(now);
        self.tries.remove(&line);
        self.doubts.remove(&seq);
    }

    fn lower(&mut self, workers: usize, cause: String) {
        if self.ceiling.as_ref().is_none_or(|(most, _)| workers < *most) {
            self.ceiling = Some((workers, cause));
        }
    }

    /// The most workers that each GPU can have, and why.
    fn limit(&self) -> (usize, Limit) {
        let limits = [
            (self.ceiling.as_ref().map_or(usize::MAX, |(most, _)| *most), Limit::Ceiling),
            (self.by_cores, Limit::Cores),
            self.room.workers().map_or((1, Limit::Unmeasured), |most| (most, Limit::GpuMemory)),
            (self.by_host_memory, Limit::HostMemory),
        ];
        limits.into_iter().min_by_key(|(most, _)| *most).unwrap_or((1, Limit::Cores))
    }

    /// What has been chosen and why, for the run's log. `None` while the first messages are measured.
    pub fn choice(&self) -> Option<String> {
        let (workers, (most, limit)) = (self.pace.workers, self.limit());
        let cause = match (self.pace.stage(), limit) {
            (Stage::Trying, _) => "to see whether that is faster".to_owned(),
            (Stage::NoFasterWith(more), _) if workers < most => format!("as {more} were no faster"),
            _ if workers < most => return None,
            (_, Limit::Ceiling) => format!("as {}", self.ceiling.as_ref()?.1),
            (_, Limit::Cores) => "as there are no cores or nodes for more".to_owned(),
            (_, Limit::HostMemory) => "as the host has no memory for more".to_owned(),
            (_, Limit::GpuMemory) => {
                format!("as each takes up to {} MiB there", self.room.bytes_of_one() >> 20)
            }
            (_, Limit::Unmeasured) if self.calm < QUIET_MESSAGES => return None,
            (_, Limit::Unmeasured) => {
                "as no message so far has used it through PyTorch's own allocator".to_owned()
            }
        };
        let plural = if workers == 1 { "" } else { "s" };
        Some(format!("{workers} worker{plural} on each GPU, {cause}"))
    }
}

#[derive(Clone, Copy)]
enum Limit {
    Ceiling,
    Cores,
    GpuMemory,
    HostMemory,
    /// Only PyTorch tells when it has run out of memory and carried on in another way.
    Unmeasured,
}

#[cfg(test)]
mod tests;

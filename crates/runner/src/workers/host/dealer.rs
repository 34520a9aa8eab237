//! Decides which worker takes which message. It has no I/O and no clock.
//!
//! A seat is the cores and GPUs of one worker. Its first line of workers takes the messages of the
//! nodes that are at home there. A seat whose worker sleeps or hangs goes on with another line.
//!
//! Under `--node-gpus auto`, *extra* seats follow those. No node is at home there or stays there.

use std::collections::{HashMap, HashSet, VecDeque};

/// An extra seat looks so far down a queue for a node that it has had before.
const MOST_PASSED: usize = 256;

/// A node, by its partition.
pub(super) type Node = u32;

/// What is known of the app's global variables.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Workers {
    /// They may differ, so a node leaves its home only to get past a worker that sleeps.
    #[default]
    Unknown,
    /// Messages leave them alone, so any idle worker takes the next message.
    Alike,
    /// Messages keep changing them, so each node stays with the worker that it had last.
    Distinct,
}

#[derive(Default)]
struct Line {
    seat: usize,
    busy: Option<Node>,
    /// Its worker leaves the seat to others until its message ends.
    is_stalled: bool,
    /// The only node that its worker can serve.
    owner: Option<Node>,
    /// The nodes that wait for this very line.
    queue: VecDeque<Node>,
    /// Of an extra seat: the nodes whose data its worker may have in a cache.
    served: HashSet<Node>,
}

pub(super) struct Dealer<Job> {
    workers: Workers,
    lines: Vec<Line>,
    /// For each seat, the nodes that wait for any of its lines.
    homes: Vec<VecDeque<Node>>,
    /// Each node's messages that no worker has begun. A node that is here waits or works.
    jobs: HashMap<Node, VecDeque<Job>>,
    last_line: HashMap<Node, usize>,
}

impl<Job> Dealer<Job> {
    pub fn new(seats: usize) -> Self {
        Self {
            workers: Workers::default(),
            lines: (0..seats).map(|seat| Line { seat, ..Line::default() }).collect(),
            homes: (0..seats).map(|_| VecDeque::new()).collect(),
            jobs: HashMap::new(),
            last_line: HashMap::new(),
        }
    }

    pub fn seat_of(&self, line: usize) -> usize {
        self.lines[line].seat
    }

    pub fn add(&mut self, node: Node, job: Job) {
        if !self.jobs.contains_key(&node) {
            self.enqueue(node);
        }
        self.jobs.entry(node).or_default().push_back(job);
    }

    fn enqueue(&mut self, node: Node) {
        self.queue_of(node).push_back(node);
    }

    fn queue_of(&mut self, node: Node) -> &mut VecDeque<Node> {
        let is_bound = |&&line: &&usize| {
            self.workers == Workers::Distinct || self.lines[line].owner == Some(node)
        };
        let seats = self.homes.len();
        match self.last_line.get(&node).filter(is_bound) {
            Some(&line) => &mut self.lines[line].queue,
            None => &mut self.homes[node as usize % seats],
        }
    }

    /// The next message to begin, with its line, which may be a new one.
    pub fn deal(&mut self) -> Option<(usize, Node, Job)> {
        let (line, node) = (0..self.homes.len()).find_map(|seat| self.choose(seat))?;
        self.lines[line].busy = Some(node);
        self.last_line.insert(node, line);
        Some((line, node, self.jobs.get_mut(&node)?.pop_front()?))
    }

    /// The same for the extra seats among the first `seats`, which take only what `may_take` allows.
    pub fn deal_extra(
        &mut self,
        seats: usize,
        may_take: impl Fn(&Job) -> bool,
    ) -> Option<(usize, Node, Job)> {
        let is_busy = |seat| self.lines.iter().any(|line| line.seat == seat && line.busy.is_some());
        let seat = (self.homes.len()..seats).find(|&seat| !is_busy(seat))?;
        let place = self.lines.iter().position(|line| line.seat == seat).unwrap_or_else(|| {
            self.lines.push(Line { seat, ..Line::default() });
            self.lines.len() - 1
        });
        let mut served = std::mem::take(&mut self.lines[place].served);
        let queues = self.homes.iter_mut().chain(self.lines.iter_mut().map(|line| &mut line.queue));
        let node = queues.max_by_key(|queue| queue.len()).and_then(|queue| {
            let near = queue.iter().enumerate().take(MOST_PASSED);
            let allowed = near.filter(|(_, node)| self.jobs[node].front().is_some_and(&may_take));
            let (at, _) = allowed.min_by_key(|(_, node)| !served.contains(node))?;
            queue.remove(at)
        });
        served.extend(node);
        (self.lines[place].served, self.lines[place].busy) = (served, node);
        Some((place, node?, self.jobs.get_mut(&node?)?.pop_front()?))
    }

    /// The line's message is to be done again, before all that wait.
    pub fn put_back(&mut self, place: usize, job: Job) {
        let line = &mut self.lines[place];
        let Some(node) = line.busy.take() else { return };
        line.is_stalled = false;
        self.jobs.entry(node).or_default().push_front(job);
        self.queue_of(node).push_front(node);
    }

    fn choose(&mut self, seat: usize) -> Option<(usize, Node)> {
        let own = || self.lines.iter().enumerate().filter(|(_, line)| line.seat == seat);
        if own().any(|(_, line)| line.busy.is_some() && !line.is_stalled) {
            return None;
        }
        let idle = || own().filter(|(_, line)| line.busy.is_none());
        if let Some((place, _)) = idle().find(|(_, line)| !line.queue.is_empty()) {
            return Some((place, self.lines[place].queue.pop_front()?));
        }
        let free = idle().find(|(_, line)| line.owner.is_none()).map(|(place, _)| place);
        let node = match self.homes[seat].pop_front() {
            None if self.workers == Workers::Alike => {
                self.homes.iter_mut().max_by_key(|home| home.len())?.pop_front()?
            }
            node => node?,
        };
        let add = || {
            self.lines.push(Line { seat, ..Line::default() });
            self.lines.len() - 1
        };
        Some((free.unwrap_or_else(add), node))
    }

    /// The line's message has ended. With `binds`, its worker is that node's from now on.
    pub fn finish(&mut self, place: usize, binds: bool) {
        let line = &mut self.lines[place];
        let Some(node) = line.busy.take() else { return };
        (line.is_stalled, line.owner) = (false, binds.then_some(node));
        match self.jobs[&node].is_empty() {
            true => drop(self.jobs.remove(&node)),
            false => self.enqueue(node),
        }
    }

    pub fn stall(&mut self, line: usize) {
        self.lines[line].is_stalled = true;
    }

    pub fn learn(&mut self, workers: Workers) {
        if std::mem::replace(&mut self.workers, workers) != workers && workers == Workers::Distinct
        {
            let waiting: Vec<_> = self.homes.iter_mut().flat_map(std::mem::take).collect();
            waiting.into_iter().for_each(|node| self.enqueue(node));
        }
    }

    /// Whether a message would begin if the seat of this line were free.
    pub fn holds_up_others(&self, line: usize) -> bool {
        let seat = self.lines[line].seat;
        let is_waited_for = |line: &Line| line.busy.is_none() && !line.queue.is_empty();
        self.homes.get(seat).is_some_and(|home| !home.is_empty())
            || self.lines.iter().any(|line| line.seat == seat && is_waited_for(line))
    }

    pub fn stalled_beside(&self, line: usize) -> usize {
        let seat = self.lines[line].seat;
        self.lines.iter().filter(|line| line.seat == seat && line.is_stalled).count()
    }

    /// The nodes that no other line can serve, and that wait for this one.
    pub fn bound_to(&self, line: usize) -> Vec<Node> {
        self.lines[line].queue.iter().copied().collect()
    }

    pub fn jobs_of(&mut self, node: Node) -> impl Iterator<Item = &mut Job> {
        self.jobs.get_mut(&node).into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dealer(seats: usize, nodes: &[Node]) -> Dealer<()> {
        let mut dealer = Dealer::new(seats);
        nodes.iter().for_each(|&node| dealer.add(node, ()));
        dealer
    }

    /// Each line with its node.
    fn dealt(dealer: &mut Dealer<()>) -> Vec<(usize, Node)> {
        std::iter::from_fn(|| dealer.deal()).map(|(line, node, ())| (line, node)).collect()
    }

    #[test]
    fn a_node_leaves_its_home_only_once_workers_are_known_to_be_alike() {
        let mut dealer = dealer(2, &[0, 2, 4]);
        assert_eq!(dealt(&mut dealer), [(0, 0)]);
        dealer.learn(Workers::Alike);
        assert_eq!(dealt(&mut dealer), [(1, 2)]);
    }

    #[test]
    fn a_sleeper_holds_up_only_its_own_messages_and_the_nodes_whose_state_it_has() {
        let mut dealer = dealer(1, &[0, 1, 1, 2]);
        dealer.learn(Workers::Distinct);
        assert_eq!(dealt(&mut dealer), [(0, 0)]);
        dealer.finish(0, false);
        assert_eq!(dealt(&mut dealer), [(0, 1)]);
        dealer.add(0, ());
        dealer.stall(0);
        assert_eq!(dealt(&mut dealer), [(1, 2)]);
        dealer.finish(1, false);
        assert_eq!((dealt(&mut dealer), dealer.bound_to(0)), (vec![], vec![0]));
        dealer.finish(0, false);
        assert_eq!(dealt(&mut dealer), [(0, 0)]);
    }

    #[test]
    fn no_node_stays_with_an_extra_seat() {
        let mut dealer = dealer(1, &[0, 1, 1, 2]);
        dealer.learn(Workers::Distinct);
        assert_eq!(dealt(&mut dealer), [(0, 0)]);
        assert_eq!(dealer.deal_extra(3, |()| false), None);
        assert_eq!(dealer.deal_extra(3, |()| true), Some((1, 1, ())));
        assert_eq!(dealer.deal_extra(2, |()| true), None);
        dealer.put_back(1, ());
        let order = std::iter::from_fn(|| {
            dealer.finish(0, false);
            dealt(&mut dealer).pop()
        });
        assert_eq!(Vec::from_iter(order), [(0, 1), (0, 1), (0, 2)]);
    }

    #[test]
    fn a_worker_that_is_bound_to_a_node_serves_no_other() {
        let mut dealer = dealer(1, &[0, 1, 0]);
        let mut order = Vec::new();
        while let Some((line, node, ())) = dealer.deal() {
            order.push((line, node));
            dealer.finish(line, true);
        }
        assert_eq!(order, [(0, 0), (0, 0), (1, 1)]);
    }
}

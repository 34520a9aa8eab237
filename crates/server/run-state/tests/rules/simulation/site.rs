//! The people at a site, who decide on runs and pause their node, and the call that tells the server.

use std::collections::{BTreeMap, BTreeSet};

use umbel_run_state::*;

use super::{network::*, store::Store};

/// It outlasts the node's processes, as a site's approvals and its pause do.
#[derive(Default)]
pub struct Reviewer {
    pub reviews_runs: bool,
    /// How often it refuses a run.
    strictness: f64,
    decisions: BTreeMap<RunId, Decision>,
    pub pause: Option<String>,
    /// The runs that it has accepted at some time.
    pub accepted: BTreeSet<RunId>,
    sequence: u64,
    line: Line,
}

impl Reviewer {
    pub fn new(reviews_runs: bool, strictness: f64) -> Self {
        Self { reviews_runs, strictness, ..Self::default() }
    }

    /// A new process hears of each run again.
    pub fn restart(&mut self) {
        self.decisions.clear();
        (self.sequence, self.line) = (0, Line::default());
    }

    fn decide(&mut self, run: RunId, net: &mut Network) {
        let decision = match net.chance(self.strictness) {
            true => Decision::Refused("not here".into()),
            false => Decision::Accepted,
        };
        self.accepted.extend((decision == Decision::Accepted).then_some(run));
        self.decisions.insert(run, decision);
        self.line = Line::default();
    }

    /// In the calm, every pause ends and every run gets its decision.
    pub fn act(&mut self, is_stormy: bool, net: &mut Network) {
        for (run, decision) in self.decisions.clone() {
            let is_due = match decision {
                Decision::Undecided => !is_stormy || net.chance(0.02),
                _ => is_stormy && net.chance(self.strictness / 50.0),
            };
            if is_due {
                self.decide(run, net);
            }
        }
        let is_due = match self.pause {
            Some(_) => !is_stormy || net.chance(0.01),
            None => is_stormy && net.chance(0.002),
        };
        if is_due {
            self.pause = self.pause.take().xor(Some("an audit".into()));
            self.line = Line::default();
        }
    }

    pub fn step(&mut self, key: KeyId, cut_off_until: Time, net: &mut Network, store: &Store) {
        self.sequence += u64::from(!self.line.is_calling());
        self.line.cut_off_until = cut_off_until;
        let (decisions, pause) = (self.decisions.clone(), self.pause.clone());
        let review = Review { sequence: self.sequence, signed_at: net.now, decisions, pause };
        let request = || Request::Node(key, NodeRequest::Review(review.clone()));
        let Proposals { runs, ended_runs } = match self.line.call(net, request) {
            None => return,
            Some(Ok(Response::Proposals(news))) => news,
            Some(verdict) => panic!("a review was answered with {verdict:?}"),
        };
        for run in ended_runs {
            assert!(store.runs[&run].outcome().is_some(), "run {run} has not ended");
            self.decisions.remove(&run);
        }
        for RunRecord { id, .. } in runs {
            assert!(self.reviews_runs && store.runs.contains_key(&id), "run {id} was proposed");
            match net.chance(0.5) {
                true => _ = self.decisions.insert(id, Decision::Undecided),
                false => self.decide(id, net),
            }
        }
    }
}

//! A campaign's run tells what it uses, and that decides its fingerprint.

use super::State;
use crate::{
    CampaignId, NodeId, Outcome, RunId, RunRecord, Time, Use, Witness, campaign::PointKey,
};

impl State {
    /// A repeat adds nothing.
    pub fn note_usage(&mut self, id: RunId, witness: Witness, uses: Vec<Use>, now: Time) {
        let Some(run) = self.runs.get(id).filter(|_| !uses.is_empty()) else { return };
        // The server reads the files that a fingerprint names, which another account must not choose.
        if run.options.confined && witness != Witness::Server {
            return;
        }
        let Some(point) = self.campaigns.open_point_of(run) else { return };
        let Some((fingerprint, warnings)) =
            self.campaigns.note_usage(point, run, witness, uses, now)
        else {
            return;
        };
        self.runs.set_fingerprint(id, fingerprint);
        warnings.iter().for_each(|text| self.warn(id, text, now));
    }

    /// Returns the run's campaign, if there is room for copies of so many more bytes of its files.
    pub fn admit_copies(&mut self, run: RunId, bytes: u64) -> Option<CampaignId> {
        self.campaigns.admit_copies(self.runs.get(run)?, bytes)
    }

    /// A node that sees what its ClientApp uses tells that before it replies.
    pub(super) fn note_replier(&mut self, run: RunId, node: NodeId, now: Time) {
        let sender = self.nodes.get(node).and_then(|node| node.record.group()).unwrap_or(node);
        if self.runs.get(run).is_some() && self.runs.activity_mut(run).repliers.insert(sender) {
            self.expect_witness(run, Witness::Node(sender), now);
        }
    }

    fn expect_witness(&mut self, run: RunId, witness: Witness, now: Time) {
        let point = self.runs.get(run).and_then(|run| self.campaigns.open_point_of(run));
        if point.is_some_and(|point| !self.campaigns.usage(point).has_witness(witness)) {
            self.note_usage(run, Witness::Server, vec![Use::Unseen], now);
        }
    }

    /// Call this before a finished attempt is judged.
    pub(super) fn close_usage(&mut self, point: PointKey, id: RunId, now: Time) {
        let is_completed = |run: &&RunRecord| run.outcome() == Some(Outcome::Completed);
        let Some(run) = self.runs.get(id).filter(is_completed) else { return };
        let campaign = run.options.campaign.clone();
        // Ray's ClientApps send no replies. The server passes on what they have told it.
        if run.is_on_ray() {
            self.expect_witness(id, Witness::Server, now);
        }
        self.expect_witness(id, Witness::ServerApp, now);
        self.note_usage(id, Witness::Server, vec![Use::Completed], now);
        let Some((old, new)) = self.campaigns.close_usage(point, now) else { return };
        let renamed = self.runs.iter().filter(|run| {
            run.options.campaign == campaign && run.options.fingerprint.as_ref() == Some(&old)
        });
        for run in renamed.map(|run| run.id).collect::<Vec<_>>() {
            self.runs.set_fingerprint(run, new.clone());
        }
    }
}

//! Says what sites have decided, and which have yet to.

use super::{Explainer, abridge};
use crate::{Decision, Node, RunRecord};

impl Explainer<'_> {
    /// Follows the name of a node. The hash is what a person at the site approves.
    pub(crate) fn stance(&self, decision: Option<&Decision>, run: &RunRecord) -> String {
        let app = format!("{} {} with hash {}", run.app.name, run.app.version, run.app.fab);
        match decision {
            None => format!("has not answered yet whether it accepts {app}"),
            Some(Decision::Undecided) => format!("has yet to decide on {app}"),
            Some(Decision::Accepted) => "has accepted the run".to_owned(),
            Some(Decision::Refused(reason)) if reason.is_empty() => "refused the run".to_owned(),
            Some(Decision::Refused(reason)) => format!("refused the run: {reason}"),
        }
    }

    /// What the node's site has said of the run, unless it has accepted it.
    pub(crate) fn objection(&self, node: &Node, run: &RunRecord) -> Option<String> {
        let decision = self.nodes.decision(node, run.id);
        let is_of_note = match decision {
            Some(Decision::Accepted) => false,
            Some(Decision::Undecided | Decision::Refused(_)) => true,
            // That a node is away says more than that it is silent.
            None => node.record.takes_messages(),
        };
        is_of_note.then(|| self.stance(decision, run))
    }

    pub(crate) fn name_stances(&self, sites: &[&Node], run: &RunRecord) -> String {
        let each = |node: &&Node| {
            format!("{} {}", node.record, self.stance(self.nodes.decision(node, run.id), run))
        };
        abridge(sites.iter().map(each).collect())
    }

    /// The runs on which the site of this node is to decide, and has not.
    pub fn undecided_runs(&self, node: &Node) -> Vec<&RunRecord> {
        let is_open = |run: &&RunRecord| {
            self.objection(node, run).is_some()
                && !self.nodes.has_refused(node, run.id)
                && self.nodes.is_asked_about(self.nodes.caller(node), run)
        };
        self.runs.iter().filter(is_open).collect()
    }

    /// A sentence for each run that the node's site is asked about, and has not accepted.
    pub(super) fn objections_of(&self, node: &Node) -> Vec<String> {
        let site = self.nodes.caller(node);
        let asked = self.runs.iter().filter(|run| self.nodes.is_asked_about(site, run));
        let each = |run: &RunRecord| {
            Some(format!("for run {}, its site {}", run.id, self.objection(node, run)?))
        };
        asked.filter_map(each).collect()
    }
}

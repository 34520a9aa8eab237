//! Says in plain words what a run waits for and what is the matter with a node.

mod placement;
mod sites;

use std::collections::BTreeMap;

use crate::{
    Claimant, HumanDuration, MessageRecord, Messages, Node, NodeId, NodeState, Nodes, Outcome,
    Phase, PoolWaits, Presence, RunId, RunRecord, Runs, SIMULATED, Stage, Supervision, Time,
    context::Context,
    node::{SHARED_KEY, describe_pause, describe_skew},
};

const MOST_NAMED: usize = 5;
const MOST_MESSAGES_NAMED: usize = 3;
const ASK_THE_SITE: &str =
    "At a site that has yet to decide, `umbel site` shows the app and approves it by its hash.";
const ONLY_THE_SITE: &str =
    "Only the site can end its pause, with `umbel site resume` on its host.";
const SUPERVISE: &str =
    "Start nodes with `umbel node`, which recovers from a stuck ClientApp by itself.";

/// Every unfinished run has one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    pub since: Time,
    /// Starts with "waiting".
    pub text: String,
    pub advice: Vec<String>,
}

/// What state a node is in, why, and what to try.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeReport {
    pub summary: String,
    pub facts: Vec<String>,
    pub advice: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Explainer<'a> {
    pub(crate) runs: &'a Runs,
    pub(crate) nodes: &'a Nodes,
    pub(crate) messages: &'a Messages,
    pub(crate) cx: &'a Context,
}

impl Explainer<'_> {
    /// The reason for its state, unless its silence says more.
    pub fn reason(&self, node: &Node) -> String {
        let caller = self.nodes.caller(node);
        match self.nodes.disconnected_at(caller.record.id) {
            _ if !node.record.takes_messages() => node.record.reason.clone(),
            _ if let Some(outage) = &caller.liveness.outage => outage.to_string(),
            _ if node.record.state == NodeState::Paused => node.record.reason.clone(),
            Some(at) => format!("its connection closed at {at}"),
            None if caller.liveness.last_call.is_none() => {
                "it has not called since the server started".to_owned()
            }
            None => node.record.reason.clone(),
        }
    }

    /// What a listing shows beside an unfinished run: its wait, once that is worth telling.
    pub fn notable_wait(&self, id: RunId, now: Time) -> Option<String> {
        let wait = self.wait(id, now)?;
        let is_pending = self.runs.get(id)?.phase == Phase::Pending;
        (is_pending || now.since(wait.since) >= self.cx.settings.report_after).then_some(wait.text)
    }

    pub fn wait(&self, id: RunId, now: Time) -> Option<Wait> {
        let run = self.runs.get(id)?;
        let placement = &run.options.placement;
        let sites = self.nodes.sites_awaited(run, self.cx, now);
        let (since, what, advice): (_, _, &[&str]) = match &run.phase {
            Phase::Finished { .. } => return None,
            Phase::Pending if !sites.is_empty() => {
                let advice = &[
                    ASK_THE_SITE,
                    "No deadline ends this wait. A run with --min-nodes starts as soon as so many have accepted it.",
                ];
                let stances = self.name_stances(&sites, run);
                (run.submitted_at, format!("its sites: {stances}"), advice)
            }
            Phase::Pending
                if !run.is_simulation()
                    && let Some(shortfall) = self.describe_lack(run, now) =>
            {
                let advice = &[
                    "Start the missing nodes; `umbel why NODE` says what is the matter with one.",
                    "If one is gone for good, `umbel nodes remove NODE` lets a campaign go on without it.",
                    "Or stop the run, and submit it with another placement.",
                ];
                (run.submitted_at, format!("its nodes: {shortfall}"), advice)
            }
            Phase::Pending if self.nodes.hold_back(run, &mut None, self.cx, now) => {
                let awaited = self.nodes.in_groups(self.nodes.awaited(placement, self.cx, now));
                let mut advice =
                    vec!["`umbel nodes drain NODE` lets the run start without a node."];
                advice.extend(advise_supervision(awaited.iter().copied()));
                return Some(waiting(
                    run.submitted_at,
                    &self.name_all(&awaited, run),
                    &advice,
                    now,
                ));
            }
            Phase::Pending => {
                let advice = &[
                    "With --isolation process, start `umbel executor` or flower-superexec against this server's Runtime API.",
                ];
                (run.submitted_at, "a SuperExec or the launcher to claim it".to_owned(), advice)
            }
            Phase::Starting => {
                let advice: &[_] = match run.claimed_by(Claimant::Launcher) {
                    true => &[
                        "Python can be slow to start on a shared file system; see runs/<id>/output.log in the state directory.",
                    ],
                    false => &["Look at the output of the SuperExec that claimed it."],
                };
                (run.claim.as_ref()?.at, "its ServerApp to start and call in".to_owned(), advice)
            }
            Phase::Failing { at, .. } => (*at, "its failed ServerApp to exit".to_owned(), &[]),
            Phase::Completing { .. } => (
                self.runs.activity(id).last_progress,
                "its log and outputs to be stored".to_owned(),
                &[],
            ),
            Phase::Running => return Some(self.wait_of_running(run, now)),
        };
        Some(waiting(since, &what, advice, now))
    }

    fn wait_of_running(&self, run: &RunRecord, now: Time) -> Wait {
        let (id, messages) = (run.id, self.messages.of_run(run.id));
        let mut open: Vec<_> = messages.filter(|message| message.stage.is_open()).collect();
        open.sort_by_key(|message| message.seq);
        if let Some(oldest) = open.first().copied() {
            // Of a group's messages, those that its workers have say the most.
            let is_virtual =
                |id| self.nodes.get(id).is_some_and(|node| node.record.group().is_some());
            open.sort_by_key(|message| message.stage == Stage::Queued && is_virtual(message.node));
            let withheld = || {
                let queued = open.iter().filter(|message| message.stage == Stage::Queued);
                queued.filter_map(|message| self.nodes.get(message.node))
            };
            let is_paused = withheld().any(|node| node.record.state == NodeState::Paused);
            let is_undecided = withheld().any(|node| !self.nodes.has_accepted(node, id));
            let named = open.iter().take(MOST_MESSAGES_NAMED);
            let mut what: Vec<_> = named.map(|message| self.progress(message, now)).collect();
            if open.len() > what.len() {
                what.push(format!("and {} more", open.len() - what.len()));
            }
            let mut advice = vec![
                "A slow trainer and a stuck one look alike from here: see the node's own log.",
                "`umbel serve --answer-timeout` sets a deadline for answers.",
            ];
            if is_paused || is_undecided {
                advice = vec!["`umbel nodes drain NODE` lets the run go on short of a node."];
                advice.extend(is_paused.then_some(ONLY_THE_SITE));
                advice.extend(is_undecided.then_some(ASK_THE_SITE));
            }
            advice.extend(advise_supervision(
                open.iter().filter_map(|message| self.nodes.get(message.node)),
            ));
            return waiting(oldest.sent_at, &what.join("; "), &advice, now);
        }

        let activity = self.runs.activity(id);
        if let Some(waits) = self.waits_of_pool(id, now) {
            let named = waits.working.iter().take(MOST_MESSAGES_NAMED);
            let mut what: Vec<_> = named.map(ToString::to_string).collect();
            match (waits.open.saturating_sub(what.len() as u64), what.is_empty()) {
                (_, true) => what.push("its workers to start and import the app".to_owned()),
                (0, _) => {}
                (rest, _) => what.push(format!("and {rest} more")),
            }
            let advice = ["`umbel logs RUN --node PARTITION` shows what a node last printed."];
            return waiting(waits.since, &what.join("; "), &advice, now);
        }
        match activity.last_listing {
            // Strategies that lack nodes ask every 1 to 5 s.
            Some((at, shown)) if now.since(at).as_secs() < 10 => {
                let mut what =
                    format!("the ServerApp, which keeps asking for nodes and is shown {shown}");
                let absentees = self.nodes.absentees(run, now);
                if !absentees.is_empty() {
                    what += &format!("; not available: {}", self.name_all(&absentees, run));
                }
                let advice = [
                    "Start more SuperNodes, or lower the number of nodes that the strategy requires.",
                ];
                waiting(activity.last_progress, &what, &advice, now)
            }
            _ => {
                let last_call = ago(activity.last_call, now);
                let what = match run.is_on_ray() {
                    true => format!("the simulation to end, last call {last_call}"),
                    false => format!(
                        "the ServerApp's own work: no message is open, last call {last_call}"
                    ),
                };
                waiting(
                    activity.last_progress,
                    &what,
                    &["`umbel logs RUN` shows what it last printed."],
                    now,
                )
            }
        }
    }

    /// What a simulation has lately said that it waits for.
    fn waits_of_pool(&self, run: RunId, now: Time) -> Option<&PoolWaits> {
        let (told_at, waits) = self.runs.activity(run).pool_waits.as_ref()?;
        (now.since(*told_at).as_secs() < 3).then_some(waits)
    }

    /// What the node with this name is doing in each running simulation that has it.
    pub fn simulated_node(&self, name: &str, now: Time) -> Vec<String> {
        let partition =
            name.strip_prefix(SIMULATED).and_then(|rest| rest.strip_prefix(':')?.parse().ok());
        let describe = |run: &RunRecord| {
            let count = run.options.execution.simulation.as_ref()?.num_supernodes?;
            let id = NodeId::simulated(partition.filter(|&partition| partition < count.get())?);
            let mut working =
                self.waits_of_pool(run.id, now).into_iter().flat_map(|it| &it.working);
            Some(match working.find(|work| work.node == id) {
                Some(work) => format!("in run {}, {work}", run.id),
                None => format!("in run {}, node {name} is not known to be on a worker", run.id),
            })
        };
        self.runs.iter().filter(|run| run.is_running()).filter_map(describe).collect()
    }

    /// How far an open message has come.
    fn progress(&self, message: &MessageRecord, now: Time) -> String {
        let (kind, node) = (&message.kind, self.nodes.get(message.node));
        let taken = message.offered_at.unwrap_or(message.sent_at);
        let step = match (&message.stage, node.and_then(|node| node.record.holding.as_ref())) {
            (Stage::Uploading, _) => format!("the ServerApp is uploading its {kind} message"),
            (Stage::Queued, _)
                if let Some(paused) = node.filter(|it| it.record.state == NodeState::Paused) =>
            {
                format!("its {kind} message waits, because {}", paused.record.reason)
            }
            (Stage::Queued, _)
                if let Some((node, run)) = node.zip(self.runs.get(message.run))
                    && let Some(objection) = self.objection(node, run) =>
            {
                format!("its {kind} message waits, because its site {objection}")
            }
            (Stage::Queued, Some(hold)) => format!(
                "its {kind} message is queued behind the {} message of run {}, taken at {}",
                hold.kind, hold.run, hold.since
            ),
            (Stage::Queued, None)
                if let Some(group) = node.and_then(|node| node.record.group()) =>
            {
                format!("its {kind} message waits for a worker of {}", self.nodes.name(group))
            }
            (Stage::Queued, None) => format!("has not taken the {kind} message"),
            (Stage::Offered, _) => format!("is downloading the {kind} message since {taken}"),
            (Stage::Replying { .. }, _) => format!("is uploading its reply to the {kind} message"),
            _ => format!("took the {kind} message at {taken}"),
        };
        let liveness = node.map(|node| &self.nodes.caller(node).liveness);
        let contact = match liveness.and_then(|liveness| liveness.outage.as_ref()) {
            Some(outage) => format!("and is out of touch: {outage}"),
            None => format!("heartbeat {}", ago(liveness.and_then(|it| it.last_heartbeat), now)),
        };
        format!("{}: {step}, {contact}", self.nodes.name(message.node))
    }

    /// As in "it is 100 virtual nodes: 98 ready, 2 busy". `None` unless it is a group.
    pub fn describe_members(&self, group: NodeId) -> Option<String> {
        let mut counts = BTreeMap::new();
        let members = self.nodes.virtual_nodes(group);
        members.for_each(|node| *counts.entry(node.state).or_insert(0) += 1);
        let each: Vec<_> = counts.iter().map(|(state, count)| format!("{count} {state}")).collect();
        let all: usize = counts.values().sum();
        (all > 0).then(|| format!("it is {all} virtual nodes: {}", each.join(", ")))
    }

    pub fn node(&self, node: &Node, now: Time) -> NodeReport {
        let (record, liveness) = (&node.record, &self.nodes.caller(node).liveness);
        let age = HumanDuration(now.since(record.since));
        let summary =
            format!("{record} has been {} for {age}: {}", record.state, self.reason(node));

        let (heartbeat, pull) = (ago(liveness.last_heartbeat, now), ago(liveness.last_pull, now));
        let mut facts = vec![format!("last heartbeat {heartbeat}, last pull {pull}")];
        facts.extend(record.holding.as_ref().map(|hold| {
            format!(
                "it holds the {} message of run {}, taken at {}",
                hold.kind, hold.run, hold.since
            )
        }));
        facts.extend(record.group().map(|group| format!("it is in {}", self.nodes.name(group))));
        facts.extend(self.describe_members(record.id));
        let pause = self.nodes.site(node).pause.as_deref();
        facts.extend(pause.filter(|_| record.state != NodeState::Paused).map(describe_pause));
        facts.extend(self.objections_of(node));
        facts.extend((liveness.skew.abs() >= 2.0).then(|| describe_skew(liveness.skew)));

        facts.extend(node.shares_its_key(now).then(|| SHARED_KEY.to_owned()));

        let is_plain = record.supervision == Supervision::None;
        let advice: &[&str] = match record.state {
            _ if liveness.outage.is_some() => &[
                "If it will not come back, `umbel nodes remove NODE` ends the wait.",
                "`umbel serve --outage-grace` sets how long runs wait for it.",
            ],
            NodeState::Ready if !self.undecided_runs(node).is_empty() => &[ASK_THE_SITE],
            NodeState::Ready | NodeState::Unregistered => &[],
            NodeState::Paused => &[ONLY_THE_SITE],
            NodeState::Busy => &["If this takes longer than it should, see the node's own log."],
            NodeState::Registered => &["Start its SuperNode."],
            NodeState::Drained => &["`umbel nodes resume NODE` puts it back in service."],
            NodeState::Offline => {
                &["Check that its SuperNode is running and can reach this server."]
            }
            NodeState::Lingering if is_plain => {
                &["Wait for its ClientApp to finish, or restart the SuperNode.", SUPERVISE]
            }
            NodeState::Stalled if is_plain => {
                &["Restart the SuperNode: its ClientApp or SuperExec has probably died.", SUPERVISE]
            }
            NodeState::Stalled if record.presence == Presence::Restarting => {
                &["If it does not return, see the output of `umbel node` on its host."]
            }
            NodeState::Lingering | NodeState::Stalled => &["Its supervisor will restart it."],
        };
        NodeReport { summary, facts, advice: advice.iter().map(|&line| line.to_owned()).collect() }
    }
}

impl Outcome {
    /// What to try after a run ended this way.
    pub fn advice(self) -> Option<&'static str> {
        (self == Self::Failed).then_some("`umbel logs RUN` shows what the ServerApp printed.")
    }
}

fn advise_supervision<'a>(mut nodes: impl Iterator<Item = &'a Node>) -> Option<&'static str> {
    nodes.any(|node| node.record.supervision == Supervision::None).then_some(SUPERVISE)
}

fn waiting(since: Time, what: &str, advice: &[&str], now: Time) -> Wait {
    let text = format!("waiting {} for {what}", HumanDuration(now.since(since)));
    Wait { since, text, advice: advice.iter().map(|&line| line.to_owned()).collect() }
}

fn ago(time: Option<Time>, now: Time) -> String {
    time.map_or_else(
        || "not seen yet".to_owned(),
        |time| format!("{} ago", HumanDuration(now.since(time))),
    )
}

/// The first few, with the number of the others.
pub fn abridge(names: Vec<String>) -> String {
    abridge_to(MOST_NAMED, names)
}

pub fn abridge_to(
    most: usize,
    names: impl IntoIterator<Item = String, IntoIter: ExactSizeIterator>,
) -> String {
    let names = names.into_iter();
    let rest = (names.len() > most).then(|| format!("and {} more", names.len() - most));
    names.take(most).chain(rest).collect::<Vec<_>>().join(", ")
}

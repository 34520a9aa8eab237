//! One history: a time of faults, a calm in which the lasting ones remain, and the reckoning.

use std::{collections::BTreeSet, mem};

use umbel_run_state::*;

use super::{
    MUST_BE_LOGGED,
    app::{Habits, Life, ServerApp},
    campaign::Owner,
    checks::check,
    network::Network,
    node::{Health, SuperNode},
    server::{Commit, Server},
    site::Reviewer,
    store::lineage_of,
};
use crate::samples::*;

const STORMY_STEPS: usize = 700;
/// Longer than any chain of default deadlines that ends without the claim timeout.
const CALM_SECONDS: u64 = 3000;

pub struct World {
    pub server: Server,
    net: Network,
    nodes: Vec<SuperNode>,
    apps: Vec<ServerApp>,
    owner: Option<Owner>,
    /// Only the network and the server misbehave, so no run may lose anything.
    is_gentle: bool,
    is_stormy: bool,
    disk_full_until: Time,
    /// How many events a replay has printed.
    printed: Option<usize>,
}

impl World {
    pub fn new(seed: u64, is_replay: bool) -> Self {
        let (mut net, is_gentle) = (Network::new(seed), seed.is_multiple_of(3));
        net.loss = [0.0, 0.01, 0.02][net.below(3)];
        net.strays = if seed % 3 == 2 { 0.02 } else { 0.0 };
        net.app_errors = if is_gentle { 0.0 } else { 0.05 };
        let answer_timeout = (!is_gentle && net.chance(0.4)).then_some(secs(100));
        let settings = Settings {
            answer_timeout,
            reply_hold: std::time::Duration::from_secs(6),
            ..Settings::default()
        };
        let server = Server::new(State::restore(Snapshot::default(), settings, net.now));

        let nodes: Vec<_> = (0..1 + net.below(4))
            .map(|index| {
                let partitions = net.chance(0.4).then(|| 0..1 + net.below(3) as u32);
                let supervisor = net.chance(0.6).then(|| Attachment {
                    name: format!("gpu-{index}"),
                    labels: Default::default(),
                    supervision: match !is_gentle && net.chance(0.4) {
                        _ if partitions.is_some() => Supervision::Native,
                        true => Supervision::Recycling,
                        false => Supervision::Supervised,
                    },
                    partitions,
                    site: Site::default(),
                    signed_at: net.now,
                });
                let identity = new_node(net.fresh() << 32, &format!("10.0.0.{}", index / 2));
                let mut node = SuperNode::new(identity, supervisor);
                let reviews_runs = node.supervisor.is_some() && net.chance(0.5);
                node.reviewer = Reviewer::new(reviews_runs, if is_gentle { 0.0 } else { 0.15 });
                node
            })
            .collect();
        let limit = (!is_gentle).then_some(Timeout(Some(secs(200))));
        let owner = net.chance(0.6).then(|| Owner::new(limit, &mut net));
        let plain_runs = if owner.is_some() { 1 } else { 2 } + net.below(3);
        let (apps, disk_full_until, printed) = (Vec::new(), net.now, is_replay.then_some(0));
        let mut world = Self {
            server,
            net,
            nodes,
            apps,
            owner,
            is_gentle,
            is_stormy: true,
            disk_full_until,
            printed,
        };
        for _ in 0..plain_runs {
            let (run, submit_at) = (RunId(world.net.fresh()), world.net.within(300));
            world.add_app(run, submit_at);
        }
        world
    }

    fn add_app(&mut self, run: RunId, submit_at: Time) {
        let Self { net, is_gentle, .. } = self;
        let mut rough = |probability| !*is_gentle && net.chance(probability);
        let habits = Habits {
            claimant: if rough(0.5) { Claimant::Executor } else { Claimant::Launcher },
            outcome: if rough(0.2) { Outcome::Failed } else { Outcome::Completed },
            halts: rough(0.4),
            patience: rough(0.3).then_some(40),
            ttl: if rough(0.2) { 45 } else { TTL.as_secs() },
            rounds: 1 + net.below(4) as u32,
            least_nodes: 1 + net.below(self.nodes.len()),
            polls: net.chance(0.2),
            has_runner: net.chance(0.8),
        };
        self.apps.push(ServerApp::new(run, habits, submit_at, net));
    }

    /// Returns the kinds of event that happened, and the notable lines that were logged.
    pub fn play(&mut self) -> BTreeSet<String> {
        for _ in 0..STORMY_STEPS {
            self.strike_server();
            if !self.is_gentle {
                self.strike_clients();
            }
            self.submit_campaign();
            self.step();
        }
        (self.is_stormy, self.net.loss, self.net.strays) = (false, 0.0, 0.0);
        let end = self.net.now + secs(CALM_SECONDS);
        while self.net.now < end && !self.is_done() {
            self.submit_campaign();
            self.step();
        }
        let status = Owner::status(&self.server.state);
        assert_ne!(status, Some(CampaignStatus::Running), "the campaign does not end");
        assert!(!self.is_gentle || status.is_none_or(|end| end == CampaignStatus::Completed));
        self.apps.iter().for_each(|app| self.account_for(app));
        self.end_everything();
        let store = &self.server.store;
        let is_logged = |text: &&str| store.runs.keys().any(|&run| store.has_logged(run, text));
        let lines = MUST_BE_LOGGED.into_iter().filter(is_logged).map(String::from);
        store.events.iter().map(|event| event.kind.to_string()).chain(lines).collect()
    }

    fn is_done(&self) -> bool {
        self.all_runs_are(|run| run.outcome().is_some())
            && self.server.down_until.is_none()
            && self.server.is_settled()
            && self.server.state.runs().iter().all(|run| run.outcome().is_some())
            && Owner::status(&self.server.state) != Some(CampaignStatus::Running)
            && !self.needs_submission()
    }

    /// The campaign has not been stored yet, or its job has ended.
    fn needs_submission(&self) -> bool {
        let campaign = self.server.state.campaigns().iter().next();
        self.owner.is_some() && campaign.is_none_or(|own| own.reason.contains("job"))
    }

    fn submit_campaign(&mut self) {
        if self.server.down_until.is_none() && self.needs_submission() {
            self.owner.as_mut().unwrap().submit(&mut self.server.state, self.net.now);
        }
    }

    /// Starts the ServerApps of the attempts that the server has made, and frees spent checkpoints.
    fn launch(&mut self) {
        let Server { state, store, .. } = &self.server;
        let is_needed =
            |last: &RunRecord| last.outcome().is_none() || state.needs_checkpoints(last);
        if self.server.is_settled() {
            self.net
                .checkpoints
                .retain(|&lineage, _| store.last_of(lineage).is_some_and(is_needed));
        }
        if let Some(&run) =
            store.runs.keys().find(|&&run| self.apps.iter().all(|app| app.run != run))
        {
            self.add_app(run, self.net.now);
        }
    }

    fn all_runs_are(&self, so: impl Fn(&RunRecord) -> bool) -> bool {
        self.apps.iter().all(|app| self.server.store.runs.get(&app.run).is_some_and(&so))
    }

    fn step(&mut self) {
        let Self { server, net, .. } = self;
        net.now = net.within(if self.is_stormy { 1 } else { 2 });
        if server.down_until.is_some_and(|until| net.now >= until) {
            server.restart(net.now);
        }
        self.nodes.iter_mut().for_each(|node| node.reviewer.act(self.is_stormy, net));
        self.nodes.iter_mut().for_each(|node| node.step(net, &server.store));
        self.apps.iter_mut().for_each(|app| app.step(net, &server.store));
        for key in mem::take(&mut net.broken) {
            server.disconnect(key, net.now);
        }
        let now = net.now;
        let mut due: Vec<_> = net.in_flight.extract_if(.., |call| call.arrives <= now).collect();
        while !due.is_empty() {
            let call = due.swap_remove(net.below(due.len()));
            net.impersonated.extend(call.signer().filter(|_| call.misleads()));
            server.receive(call, net);
        }
        if server.down_until.is_some() {
            return;
        }
        // The launcher concludes a run once it has stored its results.
        let completing =
            server.state.runs().iter().find(|run| matches!(run.phase, Phase::Completing { .. }));
        if let Some(run) = completing.map(|run| run.id) {
            server.state.conclude(run, Outcome::Completed, String::new(), now);
        }
        server.state.tick(now);
        server.wake(now);
        server.begin_commit();
        let how = match net.below(if self.is_stormy { 300 } else { 1 }) {
            _ if now < self.disk_full_until => Some(Commit::Fails),
            1 => Some(Commit::Fails),
            2 => Some(Commit::SeemsToFail),
            3..60 => None,
            _ => Some(Commit::Succeeds),
        };
        how.into_iter().for_each(|how| server.end_commit(how, net));
        if let Some(printed) = &mut self.printed {
            for Event { at, run, node, kind, cause, .. } in &server.store.events[*printed..] {
                println!("{at} {run:?} {node:?} {kind}: {cause}");
            }
            *printed = server.store.events.len();
        }
        check(server, now);
        for node in self.nodes.iter().filter(|node| node.reviewer.reviews_runs) {
            let is_in = |run| node.id.is_some_and(|id| server.state.nodes().has_part_in(id, run));
            for run in server.state.runs().iter().map(|run| run.id).filter(|&run| is_in(run)) {
                assert!(node.reviewer.accepted.contains(&run), "run {run} was never accepted");
            }
        }
        self.owner.iter().for_each(|owner| owner.check(server));
        self.launch();
    }

    fn strike_server(&mut self) {
        let net = &mut self.net;
        if self.server.down_until.is_none() && net.chance(0.004) {
            let is_long = net.chance(0.2);
            let until = net.within(if is_long { 200 } else { 5 });
            self.server.crash(until, net);
            for node in self.nodes.iter_mut().filter(|_| is_long) {
                node.back_off(until + secs(net.below(120) as u64), net);
            }
        }
        if net.chance(0.001) {
            self.disk_full_until = net.within(90);
        }
    }

    fn strike_clients(&mut self) {
        let Self { server, net, .. } = self;
        let (node, app) = (net.below(self.nodes.len()), net.below(self.apps.len()));
        let (node, app) = (&mut self.nodes[node], &mut self.apps[app]);
        let is_up = server.down_until.is_none();
        let known = node.id.filter(|&id| is_up && server.state.nodes().get(id).is_some());
        match (net.below(700), known) {
            (0, _) => node.fall_ill(Health::Zombie, net),
            (1, _) if net.chance(0.5) => node.fall_ill(Health::Dead, net),
            (2, _) if node.supervisor.is_some() => node.fall_ill(Health::Broken, net),
            (2, _) => node.fall_ill(Health::Leaving, net),
            (3 | 4, _) => node.restart(net),
            (5 | 6, _) => node.back_off(net.within(150), net),
            (7, Some(id)) => server.state.drain(id, "maintenance", net.now),
            (8..12, Some(id)) => server.state.resume(id, net.now),
            (12..16, _) if is_up => drop(server.state.stop(app.run, net.now)),
            (16, _) if app.life == Life::Working => app.life = Life::Gone,
            (17, _) if app.life == Life::Working && net.chance(0.3) => app.life = Life::Stuck,
            (18..22, _) if !server.blobs.is_empty() => {
                let victim = net.below(server.blobs.len());
                *server.blobs.values_mut().nth(victim).unwrap() = false;
            }
            (22..34, _) if is_up && let Some(owner) = &mut self.owner => {
                owner.meddle(&mut server.state, net)
            }
            (34..70, _) if is_up && let Some(named) = server.store.runs.get(&app.run) => {
                let last = server.store.last_of(lineage_of(named)).unwrap();
                let course = match net.below(4) {
                    0 => Course::StartOver("it was asked to".into()),
                    1 => Course::GoOnWithOtherNodes,
                    _ => Course::GoOn,
                };
                _ = server.state.resume_run(RunId(net.fresh()), last, course, net.now);
            }
            _ => {}
        }
    }

    /// The run has ended, or its log names the lasting fault that it waits for.
    fn account_for(&self, app: &ServerApp) {
        let run = &self.server.store.runs[&app.run];
        if run.outcome() == Some(Outcome::Completed) && app.has_lost_reply {
            assert!(run.short.is_some() && !run.options.needs_all_nodes, "a hidden loss: {run:?}");
        }
        if self.is_gentle && run.blame != Some(Blame::Interruption) {
            return assert_eq!((run.outcome(), &run.short), (Some(Outcome::Completed), &None));
        }
        let Some(Wait { text, .. }) = self.server.state.explain().wait(app.run, self.net.now)
        else {
            return;
        };
        let zombies = self.nodes.iter().filter(|node| node.health == Health::Zombie);
        let mut culprits: Vec<_> = zombies
            .map(|node| &self.server.store.nodes[&node.id.unwrap()])
            .map(|node| node.name.clone().unwrap_or(node.to_string()))
            .collect();
        culprits.extend(app.lacks_nodes().then(|| "keeps asking for nodes".to_owned()));
        culprits.extend((app.life == Life::Stuck).then(|| "ServerApp".to_owned()));
        let is_told = |culprit: &String| {
            text.contains(culprit) && self.server.store.has_logged(app.run, culprit)
        };
        assert!(culprits.iter().any(is_told), "run {} hangs on {culprits:?}: {text}", app.run);
    }

    fn end_everything(&mut self) {
        let end = self.net.now + secs(600);
        self.owner = None;
        Owner::steer(&mut self.server.state, CampaignCommand::Cancel, self.net.now);
        Owner::steer(&mut self.server.state, CampaignCommand::Forget, self.net.now);
        while !(self.all_runs_are(|run| run.retired) && self.server.is_settled()) {
            assert!(self.net.now < end, "a finished run stays in memory");
            for app in self.apps.iter().filter(|_| self.server.down_until.is_none()) {
                _ = self.server.state.stop(app.run, self.net.now);
            }
            self.step();
        }
        let left = Snapshot { nodes: Vec::new(), ..self.server.store.load() };
        assert_eq!(left, Snapshot::default());
        assert!(self.server.blobs.is_empty());
        for lineage in self.net.checkpoints.keys() {
            let last = self.server.store.last_of(*lineage).unwrap();
            assert!(
                last.next_attempt().is_some() && last.options.campaign.is_none(),
                "a leak: {last:?}"
            );
        }
    }
}

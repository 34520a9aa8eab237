//! A campaign's queue.

use std::num::NonZeroU32;

use umbel_run_state::{PointStatus::*, *};

use crate::fixture::*;

const ID: CampaignId = CampaignId(5);

impl Story {
    fn plan(&mut self, plan: Plan) {
        self.act(|state, now| state.plan_campaign(ID, plan, ChangedApp::Refuse, now)).unwrap();
    }

    fn tally(&self) -> Vec<(PointStatus, usize)> {
        self.campaigns().points(ID).map(|point| (point.status, point.attempts.len())).collect()
    }

    fn standing(&self) -> (CampaignStatus, &str) {
        let campaign = self.campaigns().named("mia").unwrap();
        (campaign.status, &campaign.reason)
    }

    fn next_attempt(&mut self) -> RunId {
        self.pass(3);
        let run = self.claimable_ids()[0];
        self.expect_checkpoints(run).unwrap();
        self.launch(run, Claimant::Executor);
        run
    }

    fn end(&mut self, run: RunId, outcome: Outcome) {
        self.act(|state, now| state.report(run, outcome, String::new(), now));
        self.pass(3);
    }

    fn attempt(&mut self, outcome: Outcome) {
        let run = self.next_attempt();
        self.end(run, outcome);
    }
}

fn begun(seeds: &[i64], policy: Policy) -> Story {
    let mut s = Story::new();
    s.plan(plan(seeds, policy));
    s
}

#[test]
fn faults_are_retried_as_often_as_allowed_and_an_apps_error_is_not() {
    let mut s = begun(&[1, 2], Policy { retries: 1, ..Policy::default() });
    for _ in 0..2 {
        let run = s.next_attempt();
        s.running.remove(&run);
        s.pass(125);
    }
    s.attempt(Outcome::Failed);
    assert_eq!(s.tally(), [(Failed, 2), (Failed, 1)]);
    assert_eq!(s.standing(), (CampaignStatus::Failed, "2 of 2 runs did not complete"));
}

#[test]
fn a_run_that_lost_a_node_counts_only_where_the_policy_allows() {
    for (require_all_nodes, tally) in [(true, (Running, 2)), (false, (Completed, 1))] {
        let mut s = begun(&[1], Policy { require_all_nodes, ..Policy::default() });
        let node = s.named_node("gpu-01");
        let run = s.next_attempt();
        s.act(|state, now| state.drain(node, "repairs", now));
        s.end(run, Outcome::Completed);
        assert_eq!(s.tally(), [tally]);
        assert_says(&s.campaigns().points(ID).next().unwrap().reason, "node gpu-01 is drained");
    }
}

#[test]
fn a_client_apps_error_fails_the_run_for_good_and_its_crash_is_retried() {
    for (crashed, tally) in [(false, (Failed, 1)), (true, (Running, 2))] {
        let mut s = begun(&[1], Policy::default());
        let node = s.named_node("gpu-01");
        let run = s.next_attempt();
        let (answers, app_error) = (s.give(run, node), Some("no data".to_owned()));
        let reply = Reply { run, answers, app_error, crashed, envelope: s.model_envelope() };
        s.act(|state, now| state.reply(node, reply, now)).unwrap();
        s.pass(4);
        assert_says(s.failure(run), "node gpu-01 answered the train message of round 1 with an");
        assert_eq!(s.tally(), [tally]);
    }
}

#[test]
fn concurrency_max_failures_and_the_run_timeout_hold() {
    let mut s = begun(
        &[1, 2, 3, 4],
        Policy {
            concurrency: NonZeroU32::new(2).unwrap(),
            max_failures: NonZeroU32::new(1),
            run_timeout: Some(Timeout(Some(secs(60)))),
            retries: 0,
            ..Policy::default()
        },
    );
    assert_eq!(s.claimable_ids().len(), 2);
    let hung = s.next_attempt();
    s.pass(61);
    assert_says(s.failure(hung), "its run-timeout of 60 s, waiting");
    s.attempt(Outcome::Completed);
    let mut tally = s.tally();
    tally.sort();
    assert_eq!(tally, [(Queued, 0), (Queued, 0), (Completed, 1), (Failed, 1)]);
    assert_eq!(s.standing(), (CampaignStatus::Failed, "it has reached max-failures = 1"));
}

#[test]
fn submitting_again_keeps_what_is_done_and_adds_what_is_new() {
    let mut s = begun(&[1, 2, 3], Policy::default());
    s.attempt(Outcome::Completed);
    s.restart_after(secs(5));
    // The app's default for `epochs` is 1, so the first of these has been done.
    let mut wider = plan(&[2], Policy::default());
    wider.configs.extend([1, 2].map(|epochs| config(&[("seed", 1), ("epochs", epochs)])));
    s.plan(wider);
    s.attempt(Outcome::Completed);
    s.attempt(Outcome::Completed);
    assert_eq!(s.tally(), [(Completed, 1), (Completed, 1), (Queued, 0), (Completed, 1)]);
    assert_eq!(s.standing().0, CampaignStatus::Completed);

    let mut changed = plan(&[1], Policy::default());
    changed.app.fab = FabHash([0xee; 32]);
    changed.fingerprint.fab = changed.app.fab;
    let mut submit = |how| s.act(|state, now| state.plan_campaign(ID, changed.clone(), how, now));
    assert!(matches!(submit(ChangedApp::Refuse), Err(Refusal::AppChanged { .. })));
    submit(ChangedApp::Redo).unwrap();
    assert_eq!(s.tally(), [(Running, 2), (Completed, 1), (Queued, 0), (Completed, 1)]);
}

#[test]
fn nodes_that_never_come_suspend_the_campaign_and_cost_it_no_run() {
    let mut s = Story::new();
    let mut plan = plan(&[1, 2], Policy { retries: 1, ..Policy::default() });
    plan.placement.wait = Some(Timeout(Some(secs(10))));
    s.plan(plan);
    s.pass(40);
    assert_eq!(s.tally(), [(Queued, 2), (Queued, 0)]);
    assert_eq!(s.standing().0, CampaignStatus::Suspended);
    assert_says(s.standing().1, "0 of 1 ready");
}

#[test]
fn the_end_of_a_job_costs_no_retry_even_if_the_app_hears_of_it_first() {
    let mut s = Story::new();
    let plan = plan(&[1], Policy { retries: 0, ..Policy::default() });
    s.host(Hosting::Gathering);
    s.plan(plan.clone());
    s.pass(1);
    assert_eq!(s.tally(), [(Queued, 0)]);
    s.host(Hosting::Ready { ends_at: None });
    let run = s.next_attempt();
    s.act(|state, now| state.report(run, Outcome::Failed, "SIGTERM".into(), now));
    s.pass(1);
    s.act(|state, now| state.stop_hosting("its job got SIGTERM", now));
    assert_eq!((s.tally(), s.standing().0), (vec![(Queued, 1)], CampaignStatus::Suspended));

    s.host(Hosting::Ready { ends_at: None });
    s.plan(plan);
    let run = s.next_attempt();
    s.restart_after(secs(5));
    s.act(|state, now| state.begin_serving(now));
    assert_eq!(s.failure(run), "interrupted: its job ended");
    s.pass(5);
    assert_eq!(s.tally(), [(Queued, 2)]);
}

#[test]
fn no_run_is_started_that_cannot_finish_in_the_job() {
    let mut s = Story::new();
    s.act(|state, now| state.host(Hosting::Ready { ends_at: Some(now + secs(310)) }));
    s.plan(plan(&[1, 2, 3], Policy::default()));
    for _ in 0..2 {
        let run = s.next_attempt();
        s.pass(100);
        s.end(run, Outcome::Completed);
    }
    assert_eq!(s.tally(), [(Completed, 1), (Completed, 1), (Queued, 0)]);
    assert_says(s.standing().1, "one has taken up to 100 s");
}

#[test]
fn under_a_new_job_plain_runs_fail_and_a_campaigns_are_redone() {
    let in_job = |job: &str| Settings { job: Some(job.to_owned()), ..Settings::default() };
    let mut s = Story::with(in_job("job 1"));
    s.plan(plan(&[1], Policy { retries: 0, ..Policy::default() }));
    let plain = s.pending_run();
    for (job, is_over) in [("job 1", false), ("job 2", true)] {
        s.act(|state, now| {
            *state = State::restore(state.snapshot(), in_job(job), now);
            state.begin_serving(now);
        });
        assert_eq!(s.runs().get(plain).unwrap().outcome().is_some(), is_over);
    }
    assert_eq!(s.failure(plain), "interrupted: job 1 ended");
    s.attempt(Outcome::Completed);
    assert_eq!(s.tally(), [(Completed, 2)]);
}

#[test]
fn attempts_continue_a_lineage_until_the_app_is_to_blame() {
    let mut s = begun(&[1], Policy::default());
    let place = |s: &Story, run| {
        let attempt = s.runs().get(run).unwrap().options.attempt.clone().unwrap();
        (attempt.lineage, attempt.number)
    };
    let first = s.next_attempt();
    s.pass(10);
    s.act(|state, now| state.blame(first, Blame::Infrastructure, String::new(), now));
    let second = s.next_attempt();
    assert_eq!(place(&s, second), (first, 2));
    assert!(s.needs_checkpoints(s.runs().get(first).unwrap()));
    s.pass(5);
    s.end(second, Outcome::Failed);
    assert_eq!(s.campaigns().points(ID).next().unwrap().took.unwrap().as_secs(), 15);
    let failed = s.runs().get(second).unwrap().clone();
    assert!(s.needs_checkpoints(&failed));

    s.act(|state, now| state.steer_campaign(ID, CampaignCommand::Retry(Vec::new()), now)).unwrap();
    let third = s.next_attempt();
    assert_eq!(place(&s, third), (third, 1));
    assert!(!s.needs_checkpoints(&failed));
}

impl Story {
    /// Runs an attempt that takes a checkpoint and loses its job.
    fn interrupted_attempt(&mut self) -> RunId {
        let run = self.next_attempt();
        let news = RecoveryNews::Checkpoint { training: 1, round: 4, progress: 4 };
        self.act(|state, now| state.take_news(run, news, now)).unwrap();
        self.act(|state, now| state.blame(run, Blame::Interruption, String::new(), now));
        run
    }

    /// Starts the next attempt on the runner, whose checkpoint has these nodes.
    fn gather(&mut self, nodes: &[NodeId]) -> (RunId, Gathering) {
        let (run, wanted) = (self.next_attempt(), nodes.iter().copied().collect());
        let gathering = self.act(|state, now| state.gather_nodes(run, &wanted, now)).unwrap();
        if let Gathering::Lacking(lack) = &gathering {
            self.act(|state, now| state.refuse_to_go_on(run, lack, now)).unwrap();
        }
        (run, gathering)
    }
}

#[test]
fn a_run_that_can_never_be_resumed_starts_over_only_as_often_as_retries_allow() {
    let mut s = begun(&[1], Policy { retries: 1, ..Policy::default() });
    for refusals in 0..3 {
        let run = s.interrupted_attempt();
        let caveats = s.runs().get(run).unwrap().caveats();
        assert_eq!(caveats.contains("it started over, because"), refusals > 0, "{caveats}");
        let (run, _) = s.gather(&[]);
        s.act(|state, now| state.refuse_to_go_on(run, "it is damaged", now)).unwrap();
    }
    s.pass(3);
    assert_eq!(s.tally(), [(Failed, 6)]);
}

#[test]
fn an_attempt_waits_for_a_node_of_its_checkpoint_and_leaves_a_newcomer_out() {
    let placement = Placement { min_nodes: NonZeroU32::new(1), ..Placement::default() };
    let mut s = Story::new();
    let nodes = [s.named_node("a"), s.named_node("b")];
    s.plan(Plan { placement, ..plan(&[1], Policy { retries: 0, ..Policy::default() }) });
    s.interrupted_attempt();
    s.beating.remove(&nodes[1]);
    s.act(|state, now| state.detach(nodes[1], "it was told to stop", now));
    let (_, gathering) = s.gather(&nodes);
    assert!(matches!(&gathering, Gathering::Lacking(lack) if lack.contains("node b (offline)")));

    s.named_node("c");
    s.pass(600);
    assert_eq!(s.claimable_ids(), []);
    let waiting = *s.campaigns().points(ID).next().unwrap().attempts.last().unwrap();
    assert_says(&s.waits_for(waiting), "node b");
    s.attach_as(nodes[1], "b", false).unwrap();
    let (run, gathering) = s.gather(&nodes);
    assert_eq!(gathering, Gathering::Same);
    s.restart_after(std::time::Duration::from_secs(1));
    s.pass(3);
    assert_eq!(s.shown(run), nodes);
}

#[test]
fn a_campaign_that_may_drop_nodes_goes_on_without_one_and_says_so() {
    let mut s = Story::new();
    let node = s.named_node("a");
    s.plan(plan(&[1], Policy { require_all_nodes: false, ..Policy::default() }));
    s.interrupted_attempt();
    let (run, gathering) = s.gather(&[node, NodeId(77)]);
    assert_eq!(gathering, Gathering::Other);
    s.end(run, Outcome::Completed);
    assert_says(&s.campaigns().points(ID).next().unwrap().reason, "without node 77 (removed)");
}

#[test]
fn flowers_own_program_does_not_start_over_beside_a_checkpoint() {
    let mut s = begun(&[1], Policy::default());
    s.interrupted_attempt();
    s.pass(3);
    let run = s.claimable_ids()[0];
    assert!(s.try_claim(run, Claimant::Executor));
    assert!(s.act(|state, now| state.start(run, Showing::Token, now).is_err()));
    assert_says(s.failure(run), "Flower's own program calls its ServerApp");
}

#[test]
fn a_run_longer_than_the_rest_of_the_job_starts_only_if_runs_take_checkpoints() {
    for (has_checkpoints, second) in [(false, Queued), (true, Running)] {
        let mut s = Story::new();
        s.act(|state, now| {
            state.host(Hosting::Ready { ends_at: Some(now + std::time::Duration::from_secs(100)) })
        });
        s.plan(plan(&[1, 2], Policy::default()));
        let run = s.next_attempt();
        s.pass(60);
        if has_checkpoints {
            let news = RecoveryNews::Checkpoint { training: 1, round: 1, progress: 1 };
            s.act(|state, now| state.take_news(run, news, now)).unwrap();
        }
        s.end(run, Outcome::Completed);
        assert_eq!(s.tally()[1].0, second);
    }
}

fn read(name: &str, version: char) -> Use {
    let (name, hash) = (FileName(name.to_owned()), version.to_string().repeat(64));
    Use::Read { name, hash, is_shared: false, is_recent: false }
}

fn fingerprints(s: &Story) -> Vec<String> {
    s.campaigns().points(ID).flat_map(|point| point.fingerprint.clone()).collect()
}

#[test]
fn runs_share_a_fingerprint_while_they_agree_on_the_files_that_both_used() {
    let mut s = Story::new();
    s.plan(plan(&[1, 2, 3, 4, 5], Policy::default()));
    for uses in [
        vec![read("a.py", '1')],
        vec![read("a.py", '1'), read("b.yaml", '1')],
        vec![read("a.py", '1'), read("b.yaml", '2')],
        vec![read("a.py", '1'), read("b.yaml", '2')],
        vec![read("a.py", '1'), read("b.yaml", '2'), read("b.yaml", '1')],
    ] {
        let run = s.next_attempt();
        s.act(|state, now| {
            state.note_usage(run, Witness::ServerApp, uses.clone(), now);
            state.conclude(run, Outcome::Completed, String::new(), now);
        });
        s.pass(1);
    }
    let ids = fingerprints(&s);
    let firsts: Vec<_> = ids.iter().flat_map(|id| ids.iter().position(|it| it == id)).collect();
    assert_eq!(firsts, [0, 0, 2, 2, 4]);
}

#[test]
fn an_unused_file_of_the_app_counts_only_after_a_run_that_could_not_be_watched() {
    for (uses, is_refused) in [(vec![read("a.py", '1')], false), (vec![read("/a.py", '1')], true)] {
        let mut s = Story::new();
        s.plan(plan(&[1], Policy::default()));
        let run = s.next_attempt();
        s.act(|state, now| {
            state.note_usage(run, Witness::ServerApp, uses.clone(), now);
            state.conclude(run, Outcome::Completed, String::new(), now);
        });
        s.pass(1);
        let mut changed = plan(&[1, 2], Policy::default());
        changed.app.fab = FabHash([0xee; 32]);
        (changed.fingerprint.fab, changed.changed_files) =
            (changed.app.fab, vec!["plot.py".into()]);
        let answer =
            s.act(|state, now| state.plan_campaign(ID, changed.clone(), ChangedApp::Refuse, now));
        assert_eq!(answer.is_err(), is_refused);
        assert!(fingerprints(&s).windows(2).all(|pair| pair[0] == pair[1]));
    }
}

/// Nine trials with two seeds, whose attempts end in the order that `shuffle` gives. Returns each
/// trial's status and attempts.
fn halved(shuffle: usize, loss: impl Fn(i64, i64, u32) -> f64) -> Vec<(PointStatus, usize)> {
    let concurrency = NonZeroU32::new(4).unwrap();
    let mut plan = plan(&[], Policy { concurrency, ..Policy::default() });
    plan.configs = (0..18).map(|at| config(&[("epochs", at / 2), ("seed", at % 2)])).collect();
    let (objective, halving) = ("min:loss".parse().unwrap(), Some(Halving { first: 1, factor: 3 }));
    plan.search = Some(Search { objective, keys: vec!["epochs".into()], halving });
    let (mut s, mut turn) = (Story::new(), shuffle);
    s.plan(plan);
    while s.standing().0 == CampaignStatus::Running {
        turn = turn * 31 % 1009 + shuffle;
        let (waiting, unscored) =
            (s.claimable_ids(), s.campaigns().unscored().next().map(|it| it.0));
        if let Some(run) = unscored.filter(|_| waiting.is_empty() || turn % 2 == 0) {
            let point = s.campaigns().points(ID).find(|point| point.attempts.contains(&run));
            let at = i64::from(point.unwrap().number) - 1;
            let curve = (1..=9).map(|round| (round, loss(at / 2, at % 2, round))).collect();
            s.act(|state, now| state.score(run, "loss", &curve, now));
        } else {
            let run = waiting[turn % waiting.len()];
            s.launch(run, Claimant::Executor);
            match s.runs().get(run).unwrap().options.execution.pause_after {
                Some(round) => s.act(|state, now| state.pause(run, round, now)),
                None => s.complete(run),
            }
        }
        s.pass(3);
    }
    assert_eq!(s.standing().0, CampaignStatus::Completed);
    let tally = s.tally();
    assert!(tally.chunks(2).all(|seeds| seeds[0] == seeds[1]), "{tally:?}");
    tally.into_iter().step_by(2).collect()
}

#[test]
fn halving_promotes_by_the_mean_over_seeds_in_whatever_order_runs_end() {
    // Trial 0 diverges with one seed, and trial 1 is good only with one. Trial 4 overtakes later.
    let loss = |trial, seed, round| match (trial, seed, round) {
        (0, 1, _) => f64::NAN,
        (1, 1, _) => 100.0,
        (4, _, 3..) => 0.0,
        _ => trial as f64,
    };
    let (out, late) = ((Pruned, 1), (Pruned, 2));
    for shuffle in 1..=8 {
        let expected = [out, out, late, late, (Completed, 3), out, out, out, out];
        assert_eq!(halved(shuffle, loss), expected);
    }
}

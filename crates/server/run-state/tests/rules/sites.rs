//! A site decides which runs may use its node, pauses it, and is sometimes cut off.

use std::num::NonZeroU32;

use umbel_run_state::*;

use crate::fixture::*;

const HASH: &str = "test/app 1.0.0 with hash 0000000000000000";

fn attach(s: &mut Story, id: NodeId, name: &str, site: Site, count: Option<u32>) -> NodeId {
    let with = Attachment {
        name: name.to_owned(),
        labels: Default::default(),
        supervision: Supervision::Native,
        partitions: count.map(|count| 0..count),
        site,
        signed_at: s.now,
    };
    s.act(|state, now| state.attach(&new_node(id.0, "10.0.0.9"), with, now)).unwrap();
    s.beating.insert(id);
    id
}

fn reviewing() -> Site {
    Site { reviews_runs: true, ..Site::default() }
}

fn site(s: &mut Story, name: &str) -> NodeId {
    let id = NodeId(s.fresh());
    s.pulling.insert(id);
    attach(s, id, name, reviewing(), None)
}

fn native(s: &mut Story, name: &str) -> NodeId {
    let id = NodeId(s.fresh());
    s.attach_with(id, name, Supervision::Native).unwrap()
}

fn tell(s: &mut Story, node: NodeId, decisions: &[(RunId, Decision)], pause: Option<&str>) {
    let (decisions, pause) = (decisions.iter().cloned().collect(), pause.map(str::to_owned));
    let review = Review { sequence: s.fresh(), signed_at: s.now, decisions, pause };
    assert!(s.act(|state, now| state.review(node, &review, now)));
}

fn decide(s: &mut Story, node: NodeId, run: RunId, decision: Decision) {
    tell(s, node, &[(run, decision)], None);
}

fn refusal() -> Decision {
    Decision::Refused("not our study".into())
}

fn proposed(s: &Story, node: NodeId) -> Vec<RunId> {
    s.proposals(node, &Review::default()).runs.iter().map(|run| run.id).collect()
}

fn submit(s: &mut Story, options: RunOptions) -> RunId {
    let id = RunId(s.fresh());
    s.act(|state, now| state.submit(NewRun { options, ..new_run(id) }, now)).unwrap();
    id
}

fn placed(s: &mut Story, names: &[&str], least: u32) -> RunId {
    let nodes = (!names.is_empty()).then(|| names.iter().map(|&name| name.to_owned()).collect());
    let placement = Placement { nodes, min_nodes: NonZeroU32::new(least), ..Placement::default() };
    submit(s, RunOptions { placement, ..RunOptions::default() })
}

fn absent(s: &Story, run: RunId) -> &[String] {
    &s.runs().get(run).unwrap().absent
}

/// A running run that takes checkpoints, and that the sites `north` and `south` have accepted.
fn accepted_run() -> (Story, RunId, NodeId, NodeId) {
    let mut s = Story::new();
    let (north, south, run) = (site(&mut s, "north"), site(&mut s, "south"), s.pending_run());
    [north, south].into_iter().for_each(|node| decide(&mut s, node, run, Decision::Accepted));
    s.launch(run, Claimant::Launcher);
    s.expect_checkpoints(run).unwrap();
    (s, run, north, south)
}

#[test]
fn a_site_hears_only_of_the_runs_that_may_use_it() {
    let mut s = Story::new();
    let (north, other) = (site(&mut s, "north"), native(&mut s, "other"));
    let (own, elsewhere) = (placed(&mut s, &["north"], 0), placed(&mut s, &["other"], 0));
    let execution = Execution { simulation: Some(Simulation::usual()), ..Execution::default() };
    submit(&mut s, RunOptions { execution, ..RunOptions::default() });
    assert_eq!((proposed(&s, north), proposed(&s, other)), (vec![own], vec![]));
    assert!(s.run_for_node(north, own).is_ok());
    assert!(s.run_for_node(north, elsewhere).is_err() && s.run_for_node(other, elsewhere).is_err());

    for node in [north, other] {
        decide(&mut s, node, elsewhere, refusal());
    }
    assert_eq!((s.log(elsewhere), s.claimable_ids().contains(&elsewhere)), (String::new(), true));

    s.act(|state, now| state.stop(own, now)).unwrap();
    let decisions = [(own, refusal()), (elsewhere, refusal()), (RunId(7), refusal())].into();
    let news = s.proposals(north, &Review { decisions, ..Review::default() });
    assert_eq!(news, Proposals { runs: vec![], ended_runs: vec![RunId(7), own] });
}

#[test]
fn no_deadline_ends_the_wait_for_a_decision_and_a_restart_forgets_none() {
    let mut s = Story::new();
    let (north, south) = (site(&mut s, "north"), site(&mut s, "south"));
    let run = placed(&mut s, &["north", "south"], 0);
    decide(&mut s, north, run, Decision::Accepted);
    assert_says(&s.waits_for(run), "node south has not answered yet whether it accepts");
    decide(&mut s, south, run, Decision::Undecided);
    s.pass(4000);
    s.restart_after(secs(60));
    s.pass(4000);
    let told = format!("node south has yet to decide on {HASH}");
    assert_says(&s.waits_for(run), &told);
    assert_says(&s.log(run), &told);
    let report = s.explain().node(s.nodes().get(south).unwrap(), s.now);
    assert_says(&report.facts.join("\n"), &format!("run {run}, its site has yet to decide on"));

    // The other site happens to be away, and has the whole deadline to come back.
    s.kill(north);
    s.pass(20);
    decide(&mut s, south, run, Decision::Accepted);
    s.pass(5);
    s.restart_after(secs(5));
    s.pass(3000);
    assert_says(&s.waits_for(run), "1 of 2 ready; north offline");
    s.beating.insert(north);
    s.pass(1);
    s.launch(run, Claimant::Launcher);
    assert_eq!((s.shown(run), absent(&s, run).len()), (vec![north, south], 0));
}

#[test]
fn a_run_waits_for_an_undecided_site_that_restarts_its_node() {
    let mut s = Story::new();
    let (north, run) = (site(&mut s, "north"), s.pending_run());
    decide(&mut s, north, run, Decision::Undecided);
    s.beating.remove(&north);
    s.act(|state, now| state.detach(north, "it got SIGTERM", now));
    s.pass(590);
    assert_eq!(s.claimable_ids(), []);
    s.pass(30);
    s.launch(run, Claimant::Launcher);
    assert_eq!(absent(&s, run), ["north"]);
}

#[test]
fn a_minimum_that_is_met_starts_the_run_without_an_undecided_site_but_not_a_silent_one() {
    let mut s = Story::new();
    let (north, south) = (site(&mut s, "north"), site(&mut s, "south"));
    let run = placed(&mut s, &[], 1);
    decide(&mut s, north, run, Decision::Accepted);
    assert_eq!(s.claimable_ids(), []);
    decide(&mut s, south, run, Decision::Undecided);
    s.launch(run, Claimant::Launcher);
    assert_eq!((s.shown(run), absent(&s, run)), (vec![north], &["south".to_owned()][..]));
    assert_says(&s.log(run), "starting without node south (its site has yet to decide on");
    decide(&mut s, south, run, Decision::Accepted);
    assert_eq!(s.shown(run), [north, south]);
}

#[test]
fn a_site_that_refuses_is_left_out_with_its_reason() {
    let mut s = Story::new();
    let (north, south, run) = (site(&mut s, "north"), site(&mut s, "south"), s.pending_run());
    decide(&mut s, south, run, refusal());
    decide(&mut s, north, run, Decision::Accepted);
    s.launch(run, Claimant::Launcher);
    assert_eq!(s.shown(run), [north]);
    assert_says(&s.log(run), "node south refused the run: not our study");
    let is_told = |event: &Event| event.kind == EventKind::Incident(Incident::Refused);
    assert_eq!(s.commit().events.iter().find(|event| is_told(event)).unwrap().node, Some(south));

    let late = site(&mut s, "west");
    assert_eq!((proposed(&s, late), s.shown(run)), (vec![run], vec![north]));
    decide(&mut s, late, run, refusal());
    assert_eq!(absent(&s, run), ["south", "west"]);
    let stray = s.send_to(run, south);
    assert_eq!(s.error(run, stray), "node south refused the run: not our study");
}

#[test]
fn a_run_fails_at_once_if_a_refusal_leaves_it_too_few_nodes() {
    // Each case has the names, the minimum, whether both sites refuse, and whether the run fails.
    let cases: [(&[&str], _, _, _); _] = [
        (&["north", "south"], 0, false, true),
        (&["north", "south"], 1, false, false),
        (&["south", "not-yet-started"], 1, false, false),
        (&[], 2, false, true),
        (&[], 3, false, false),
        (&[], 3, true, true),
        (&[], 0, false, false),
        (&[], 0, true, true),
    ];
    for case @ (names, least, do_both_refuse, fails) in cases {
        let mut s = Story::new();
        let (north, south) = (site(&mut s, "north"), site(&mut s, "south"));
        let run = placed(&mut s, names, least);
        decide(&mut s, north, run, if do_both_refuse { refusal() } else { Decision::Undecided });
        decide(&mut s, south, run, refusal());
        let blame = s.runs().get(run).unwrap().blame;
        assert_eq!(blame, fails.then_some(Blame::Placement), "{case:?}");
        if fails {
            assert_says(s.failure(run), "node south refused the run: not our study");
        }
    }
}

#[test]
fn a_strategy_does_not_wait_for_ever_for_a_site_that_has_refused() {
    for is_refused_first in [true, false] {
        let mut s = Story::new();
        let (_, south, run) =
            (native(&mut s, "north"), site(&mut s, "south"), placed(&mut s, &[], 1));
        decide(&mut s, south, run, if is_refused_first { refusal() } else { Decision::Undecided });
        s.launch(run, Claimant::Launcher);
        s.expect_reports(run);
        let waits = vec![AppReport::Waits { nodes: 2 }];
        s.act(|state, now| state.take_reports(run, 0..1, waits, now));
        assert_eq!(s.runs().running(run).is_err(), is_refused_first);
        decide(&mut s, south, run, refusal());
        assert_says(s.failure(run), "node south refused the run: not our study");
    }
}

#[test]
fn a_refusal_in_mid_run_makes_it_short_and_the_last_one_ends_it() {
    let (mut s, run, north, south) = accepted_run();
    let queued = s.send_to(run, south);
    decide(&mut s, south, run, refusal());
    assert_eq!(s.short(run), Some("node south refused the run: not our study"));
    assert_says(&s.error(run, queued), "not our study");
    assert_eq!(s.shown(run), [north]);
    decide(&mut s, north, run, refusal());
    assert_says(s.failure(run), "node north refused the run");
}

#[test]
fn a_message_waits_for_a_restarted_site_to_accept_again() {
    let (mut s, run, north, south) = accepted_run();
    let message = s.give(run, north);
    attach(&mut s, north, "north", reviewing(), None);
    s.pass(1000);
    assert_eq!((s.pull(north), s.shown(run)), (None, vec![north, south]));
    assert_says(&s.waits_for(run), "north: its train message waits, because its site has not");
    decide(&mut s, north, run, Decision::Accepted);
    s.pass(1);
    assert_eq!((s.pull(north), s.short(run)), (Some(message), None));
}

#[test]
fn a_group_decides_and_pauses_for_all_its_nodes() {
    let mut s = Story::new();
    let group = attach(&mut s, NodeId(1000), "north", reviewing(), Some(2));
    let run = placed(&mut s, &["north:1"], 0);
    assert_eq!((proposed(&s, group), s.claimable_ids()), (vec![run], vec![]));
    decide(&mut s, group, run, Decision::Accepted);
    s.launch(run, Claimant::Launcher);
    let node = s.shown(run)[0];
    let message = s.send_to(run, node);
    tell(&mut s, group, &[(run, Decision::Accepted)], Some(""));
    assert_eq!((s.state_of(node), s.pull(group)), (NodeState::Paused, None));
    decide(&mut s, group, run, Decision::Undecided);
    assert_eq!(s.pull(group), None);
    decide(&mut s, group, run, Decision::Accepted);
    assert_eq!(s.pull(group), Some(message));
}

#[test]
fn a_late_call_changes_nothing_and_silences_no_later_one() {
    let mut s = Story::new();
    let (north, attached_at) = (site(&mut s, "north"), s.now);
    let mut counts = |sequence, signed_at| {
        let review = Review { sequence, signed_at, ..Review::default() };
        s.act(|state, now| state.review(north, &review, now))
    };
    assert!(!counts(57, Time(attached_at.0 - 1)), "from the previous process");
    assert!(counts(2, attached_at + secs(2)));
    assert!(!counts(1, attached_at + secs(1)), "overtaken");
    assert!(counts(3, attached_at + secs(1)), "its clock was set back");
    assert!(counts(57, attached_at + secs(3)) && counts(4, attached_at + secs(4)));
}

#[test]
fn a_campaign_spends_neither_retries_nor_its_run_timeout_on_a_site() {
    let mut s = Story::new();
    let north = site(&mut s, "north");
    let run_timeout = Some(Timeout(Some(secs(100))));
    let plan = plan(&[1], Policy { retries: 0, run_timeout, ..Policy::default() });
    s.act(|state, now| state.plan_campaign(CampaignId(5), plan, ChangedApp::Refuse, now)).unwrap();
    let run = proposed(&s, north)[0];
    decide(&mut s, north, run, Decision::Undecided);
    s.pass(4000);
    decide(&mut s, north, run, Decision::Accepted);
    s.launch(run, Claimant::Launcher);
    s.send_to(run, north);
    tell(&mut s, north, &[(run, Decision::Accepted)], Some(""));
    s.pass(500);
    decide(&mut s, north, run, Decision::Accepted);
    s.pass(99);
    assert!(s.runs().running(run).is_ok());
    s.pass(2);
    assert_says(s.failure(run), "run-timeout");
}

#[test]
fn a_run_waits_for_a_paused_site_and_a_new_run_says_that_it_lacks_it() {
    let mut s = Story::new();
    let (north, south) = (native(&mut s, "north"), native(&mut s, "south"));
    let run = s.running_run();
    let held = s.give(run, north);
    tell(&mut s, north, &[], Some("an audit"));
    s.pulling.remove(&north);
    let reply = s.reply_to(run, north, held);
    assert_eq!(s.answer(run, held), replied(reply));
    let queued = s.send_to(run, north);
    s.pass(1000);
    s.restart_after(secs(10));
    s.pass(1000);
    assert_eq!(s.state_of(north), NodeState::Paused);
    assert_says(&s.waits_for(run), "waits, because its site has paused it: an audit");

    let next = s.running_run();
    assert_eq!((s.shown(next), absent(&s, next)), (vec![south], &["north".to_owned()][..]));
    tell(&mut s, north, &[], None);
    s.pass(30);
    assert_eq!((s.pull(north), s.short(run)), (Some(queued), None));
}

#[test]
fn a_pause_and_a_drain_are_each_lifted_only_by_who_set_them() {
    let mut s = Story::new();
    let paused = Site { pause: Some("an audit".into()), ..Site::default() };
    let north = attach(&mut s, NodeId(3), "north", paused, None);
    s.act(|state, now| state.drain(north, "repairs", now));
    s.act(|state, now| state.resume(north, now));
    assert_eq!(s.state_of(north), NodeState::Paused);
    assert_eq!(s.reason_of(north), "its site has paused it: an audit");
    s.act(|state, now| state.drain(north, "repairs", now));
    tell(&mut s, north, &[], None);
    assert_eq!(s.state_of(north), NodeState::Drained);
    assert_eq!(s.commit().events.last().unwrap().cause, "its site has resumed it");
}

#[test]
fn a_native_node_may_be_silent_for_ten_minutes_and_as_long_as_it_has_worked() {
    for (worked, away, survives) in [(2, 590, true), (2, 610, false), (3000, 3590, true)] {
        let mut s = Story::new();
        let (north, run) = (native(&mut s, "north"), s.running_run());
        let message = s.give(run, north);
        s.pass(worked);
        s.kill(north);
        s.pass(away);
        if !survives {
            assert_says(&s.error(run, message), "north is offline");
            continue;
        }
        assert_says(&s.waits_for(run), "out of touch: its connection closed at");
        assert_says(&s.log(run), "node north is out of touch");
        s.act(|state, now| state.touch(key(north), now));
        let reply = s.reply_to(run, north, message);
        assert_eq!((s.answer(run, message), s.short(run)), (replied(reply), None));
    }
}

#[test]
fn a_node_that_is_cut_off_between_rounds_keeps_its_run_and_gets_no_new_one() {
    let mut s = Story::new();
    let (north, run) = (native(&mut s, "north"), s.running_run());
    s.beating.remove(&north);
    let message = s.send_to(run, north);
    s.pass(500);
    let next = s.running_run();
    assert_eq!((s.shown(next), absent(&s, next)), (vec![], &["north".to_owned()][..]));
    s.beating.insert(north);
    s.pass(2);
    assert_eq!((s.pull(north), s.short(run)), (Some(message), None));
}

#[test]
fn patience_yields_to_a_job_to_the_deadline_for_answers_and_to_the_ttl() {
    let usual = Settings::default;
    for (settings, ttl, cause) in [
        (Settings { job_nodes: Some(1), ..usual() }, TTL, "is offline"),
        (Settings { outage_grace: None, ..usual() }, TTL, "is offline"),
        (Settings { answer_timeout: Some(secs(90)), ..usual() }, TTL, "did not answer within 90 s"),
        (usual(), secs(90), "TTL of 90 s"),
    ] {
        let mut s = Story::with(settings);
        let (north, run) = (native(&mut s, "north"), s.running_run());
        let sent = Instruction { ttl, ..instruction(north, s.model_envelope()) };
        let message = s.send_all(run, vec![sent])[0];
        s.pull(north);
        s.beating.remove(&north);
        s.pass(95);
        assert_says(&s.error(run, message), cause);
    }
}

//! The server's own downtime is charged to nobody.

use std::time::Duration;

use umbel_run_state::{Claimant::*, NodeState::*, *};

use crate::fixture::*;

#[test]
fn a_round_carries_on_after_an_hour_without_a_server() {
    let mut s = Story::with(Settings { answer_timeout: Some(secs(600)), ..Settings::default() });
    let node = s.named_node("gpu-03");
    let run = s.running_run();
    let message = s.give(run, node);
    s.restart_after(Duration::from_hours(1));
    s.pass(30);
    let reply = s.reply_to(run, node, message);
    assert_eq!((s.answer(run, message), s.short(run)), (replied(reply), None));
}

#[test]
fn a_node_that_has_not_called_since_stays_in_its_run_and_joins_no_new_one() {
    let (mut s, old, node) = one_node();
    s.restart_after(secs(5));
    s.beating.clear();
    let new = s.pending_run();
    assert_says(&s.waits_for(new), "has not called since the server started");
    s.pass(30);
    s.launch(new, Launcher);
    assert_eq!((s.shown(old), s.shown(new)), (vec![node], vec![]));
    assert_says(&s.log(new), "starting without node gpu-03");
    s.pass(150);
    assert_eq!(s.state_of(node), Ready);
    s.pass(1);
    assert_eq!(s.state_of(node), Offline);
}

#[test]
fn a_node_that_finds_the_new_server_late_gets_time_to_pull() {
    let (mut s, run, node) = one_node();
    s.restart_after(secs(300));
    s.beating.clear();
    s.pulling.clear();
    s.pass(100);
    s.beating.insert(node);
    s.pass(20);
    assert_eq!((s.state_of(node), s.short(run)), (Ready, None));
}

#[test]
fn an_outside_app_that_never_calls_again_fails_as_result_lost() {
    let mut s = Story::new();
    let run = s.pending_run();
    s.launch(run, Executor);
    s.running.clear();
    s.restart_after(secs(600));
    s.pass(180);
    assert!(s.runs().running(run).is_ok());
    s.pass(1);
    assert_says(s.failure(run), "result lost");
}

#[test]
fn a_frozen_server_blames_nobody() {
    let (mut s, run, node) = one_node();
    s.now = s.now + Duration::from_hours(1);
    s.act(|state, now| state.tick(now));
    assert_eq!(s.shown(run), [node]);
}

#[test]
fn a_reload_undoes_the_uncommitted_and_remembers_who_is_alive() {
    let (mut s, run, node) = one_node();
    let message = s.send_to(run, node);
    let stored = s.snapshot();
    s.pull(node);
    s.act(|state, now| state.reload(stored, now));
    assert_eq!(s.state_of(node), Ready);
    let next = s.running_run();
    assert_eq!((s.shown(next), s.pull(node)), (vec![node], Some(message)));
}

#[test]
fn a_claim_that_was_never_launched_is_put_back() {
    let mut s = Story::new();
    let run = s.pending_run();
    s.try_claim(run, Launcher);
    s.restart_after(secs(5));
    s.act(|state, now| state.unclaim(run, now));
    assert_eq!(s.claimable_ids(), [run]);
    let stale = AppProof::Token(token(run));
    assert_eq!(s.act(|state, now| state.admit_app(stale, now)), Err(Refusal::UnknownToken));
}

/// A SuperExec's ServerApp has not called since a restart, and the last server has left its word.
fn silent_after(outage: u64, settings: Settings) -> (Story, RunId) {
    let mut s = Story::with(settings);
    let run = s.pending_run();
    s.launch(run, Executor);
    assert!(s.are_outside_apps_in_touch(s.now));
    let contact = s.now;
    s.running.clear();
    s.restart_after(secs(outage));
    s.note_last_contact(contact);
    assert!(!s.are_outside_apps_in_touch(s.now));
    (s, run)
}

#[test]
fn the_shorter_the_outage_the_sooner_a_silent_outside_app_fails() {
    let patient = Settings { app_timeout: Some(secs(600)), ..Settings::default() };
    for (outage, until_reachable, settings, limit) in [
        (2, 0, Settings::default(), 27),
        (2, 40, Settings::default(), 107),
        (60, 0, Settings::default(), 85),
        (600, 0, Settings::default(), 180),
        (2, 0, patient, 600),
    ] {
        let (mut s, run) = silent_after(outage, settings);
        s.pass(until_reachable);
        s.act(|state, now| state.note_executor(now));
        s.pass(limit - until_reachable);
        assert!(s.runs().running(run).is_ok(), "{limit}");
        s.pass(1);
        assert_says(s.failure(run), "result lost");
    }
}

#[test]
fn an_outside_app_that_is_back_has_its_usual_time_again() {
    let (mut s, run) = silent_after(2, Settings::default());
    s.act(|state, now| state.note_executor(now));
    s.pass(23);
    s.act(|state, now| state.admit_app(AppProof::Token(token(run)), now)).unwrap();
    s.pass(120);
    assert!(s.runs().running(run).is_ok());
}

fn set_clock(s: &mut Story, days: i64) {
    let step = ClockStep(days * 86_400_000_000);
    s.now.0 += step.0;
    s.follow_clock(step);
}

#[test]
fn a_clock_that_is_set_moves_no_deadline() {
    for days in [2, -2] {
        let (mut s, run, dead) = one_node();
        let busy = s.named_node("busy");
        let brief = Instruction { ttl: secs(100), ..instruction(busy, s.model_envelope()) };
        let brief = s.send_all(run, vec![brief])[0];
        let later = s.send_to(run, busy);
        s.pulling.remove(&busy);
        s.beating.remove(&dead);
        s.pass(30);
        set_clock(&mut s, days);
        assert_eq!(s.pull(busy), Some(brief));
        s.running.clear();
        s.pass(30);
        assert_eq!(s.state_of(dead), Ready);
        s.pass(1);
        assert_eq!(s.state_of(dead), Offline);
        s.pass(39);
        assert_eq!(s.answer(run, brief), None);
        s.pass(1);
        assert_says(&s.error(run, brief), "TTL of 100 s");
        assert_eq!(s.pull(busy), Some(later));
        s.pass(49);
        assert!(s.runs().running(run).is_ok());
        s.pass(1);
        assert_says(s.failure(run), "has not called for 2 min");
    }
}

#[test]
fn a_groups_new_process_gets_the_message_that_went_to_a_call_of_the_old_one() {
    let mut s = Story::new();
    let with = Attachment {
        name: "gpu-01".into(),
        labels: Default::default(),
        supervision: Supervision::Native,
        partitions: Some(0..1),
        site: Site::default(),
        signed_at: Time::default(),
    };
    let group = s.act(|state, now| state.attach(&new_node(1000, "10.0.0.9"), with, now)).unwrap();
    let run = s.running_run();
    let node = s.shown(run)[0];
    s.send_to(run, node);
    let lost = s.pull(group);
    assert!(lost.is_some() && s.nodes().get(node).unwrap().record.holding.is_some());
    s.pass(1);
    assert_eq!(s.pull(group), lost);
}

#[test]
fn the_message_of_a_drained_node_that_restarts_fails_and_is_not_queued_for_nobody() {
    let mut s = Story::new();
    let node = s.attach_with(NodeId(3), "gpu-03", Supervision::Native).unwrap();
    let run = s.running_run();
    s.expect_checkpoints(run).unwrap();
    let message = s.give(run, node);
    s.act(|state, now| state.drain(node, "repairs", now));
    s.attach_with(node, "gpu-03", Supervision::Native).unwrap();
    assert_says(&s.error(run, message), "gpu-03 restarted");
}

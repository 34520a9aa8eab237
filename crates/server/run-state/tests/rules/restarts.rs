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

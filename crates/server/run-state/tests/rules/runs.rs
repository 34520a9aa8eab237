//! A run's life, its deadlines, and what it says while it waits.

use umbel_run_state::{Claimant::*, *};

use crate::fixture::*;

#[test]
fn a_run_that_nobody_claims_says_so_and_then_fails() {
    let mut s = Story::new();
    let run = s.pending_run();
    s.pass(3600);
    assert_says(&s.log(run), "umbel: waiting 2 s for a SuperExec");
    assert_eq!(s.runs().get(run).unwrap().phase, Phase::Pending);
    s.pass(1);
    assert_eq!(s.failure(run), "no SuperExec claimed it within 60 min");
}

#[test]
fn waiting_for_nodes_does_not_count_against_the_claim_timeout() {
    let mut s = Story::with(Settings { claim_timeout: Some(secs(10)), ..Settings::default() });
    let node = s.plain_node("10.0.0.1");
    let first = s.running_run();
    s.give(first, node);
    s.act(|state, now| state.stop(first, now)).unwrap();
    let next = s.pending_run();
    s.pass(100);
    s.pull(node);
    s.pass(5);
    assert!(s.try_claim(next, Executor));
}

#[test]
fn a_run_whose_app_never_calls_in_fails() {
    let mut s = Story::new();
    let run = s.pending_run();
    s.try_claim(run, Launcher);
    s.pass(300);
    assert_says(&s.waits_for(run), "its ServerApp to start");
    s.pass(1);
    assert_says(s.failure(run), "did not call in within 5 min");
}

#[test]
fn a_run_whose_app_goes_silent_fails() {
    let (mut s, run, _) = one_node();
    s.running.clear();
    s.pass(120);
    assert!(s.runs().running(run).is_ok());
    s.pass(1);
    assert_says(s.failure(run), "has not called for 2 min");
}

#[test]
fn a_lost_claim_is_offered_again_and_the_first_app_to_call_wins() {
    let mut s = Story::new();
    let (run, second) = (s.pending_run(), TokenHash([2; 32]));
    assert!(s.try_claim(run, Executor));
    assert_eq!(s.claimable_ids(), []);
    s.pass(31);
    assert_eq!(s.act(|state, now| state.claim(None, Executor, second, now)), Some(run));
    assert_eq!(s.act(|state, now| state.admit_app(AppProof::Token(second), now)), Ok(run));
    let first = AppProof::Token(token(run));
    assert_eq!(s.act(|state, now| state.admit_app(first, now)), Err(Refusal::UnknownToken));
}

#[test]
fn naming_a_run_admits_only_an_old_app_and_a_launched_one_only_on_its_own_listener() {
    for (by, showing, admitted) in [
        (Executor, Showing::RunOnly, [true, true]),
        (Launcher, Showing::RunOnly, [false, true]),
        (Executor, Showing::Token, [false, false]),
    ] {
        let mut s = Story::new();
        let run = s.pending_run();
        s.try_claim(run, by);
        s.act(|state, now| state.start(run, showing, now).map(drop)).unwrap();
        let proofs = [AppProof::Named(run), AppProof::Private(run)];
        assert_eq!(proofs.map(|p| s.act(|state, now| state.admit_app(p, now).is_ok())), admitted);
    }
}

#[test]
fn a_reported_failure_stands_whatever_the_exit_status() {
    let (mut s, run, _) = one_node();
    s.act(|state, now| state.report(run, Outcome::Failed, "ValueError.".into(), now));
    s.act(|state, now| state.conclude(run, Outcome::Completed, "exit status 0".into(), now));
    assert_eq!(s.failure(run), "ValueError; exit status 0");
    let stopped = s.act(|state, now| state.stop(run, now));
    assert_eq!(stopped, Err(Refusal::AlreadyFinished(run, Outcome::Failed)));
}

#[test]
fn a_failed_app_that_does_not_exit_is_not_waited_for() {
    let (mut s, run, _) = one_node();
    s.act(|state, now| state.report(run, Outcome::Failed, "ValueError".into(), now));
    s.pass(11);
    assert_eq!(s.failure(run), "ValueError");
}

#[test]
fn a_wait_is_logged_each_time_that_it_has_doubled() {
    let (mut s, run, node) = one_node();
    s.give(run, node);
    s.pass(29);
    assert_eq!(s.explain().notable_wait(run, s.now), None);
    s.pass(211);
    let line = |age| {
        format!(
            "umbel: waiting {age} for node gpu-03: took the train message at 08:00:00 UTC, \
             heartbeat 0 s ago\n"
        )
    };
    assert_eq!(s.log(run), ["30 s", "60 s", "2 min", "4 min"].map(line).concat());
}

#[test]
fn an_app_that_keeps_asking_for_nodes_is_told_who_is_missing() {
    let (mut s, run, node) = one_node();
    s.act(|state, now| state.drain(node, "new disk", now));
    s.shown(run);
    assert_says(&s.waits_for(run), "is shown 0; not available: node gpu-03 (drained: new disk)");
}

#[test]
fn a_finished_run_takes_its_last_lines_and_leaves_nothing_behind() {
    let (mut s, run, node) = one_node();
    s.give(run, node);
    s.send_to(run, node);
    s.act(|state, now| state.stop(run, now)).unwrap();
    s.act(|state, now| state.append_output(run, 0..8, "goodbye\n".into(), now));
    assert_says(&s.log(run), "goodbye");
    s.pass(31);
    assert_eq!(s.pull(node), None);
    assert_eq!(Snapshot { nodes: vec![], ..s.snapshot() }, Snapshot::default());
}

#[test]
fn a_launched_run_is_running_until_its_results_are_stored_and_its_success_stands() {
    let (mut s, run, _) = one_node();
    s.act(|state, now| state.report(run, Outcome::Completed, String::new(), now));
    s.running.clear();
    s.restart_after(secs(5));
    s.pass(600);
    assert_says(&s.waits_for(run), "its log and outputs to be stored");
    s.act(|state, now| state.blame(run, Blame::Interruption, "the job ended".into(), now));
    let record = s.runs().get(run).unwrap();
    assert_eq!((record.outcome(), record.blame), (Some(Outcome::Completed), None));
}

#[test]
fn output_is_logged_once_and_up_to_the_limit() {
    let limits = Limits { log_bytes: 7, ..Settings::default().limits };
    let mut s = Story::with(Settings { limits, ..Settings::default() });
    let run = s.running_run();
    for (bytes, text) in [(0..4, "one\n"), (0..4, "one\n"), (4..9, "twé\n"), (9..15, "three\n")] {
        s.act(|state, now| state.append_log(run, text.into(), now));
        s.act(|state, now| state.append_output(run, bytes, text.into(), now));
    }
    let log = s.log(run);
    assert!(log.starts_with("one\ntw\numbel: the log has reached its limit of 7 bytes"), "{log}");
    assert_eq!((log.lines().count(), s.output_wanted_from(run)), (3, None));
}

#[test]
fn a_run_that_umbel_executor_adopts_completes_when_that_says_so_or_has_gone() {
    let mut s = Story::new();
    let launched = s.running_run();
    assert_eq!(s.adopt(launched), Err(Refusal::NotYourRun(launched)));

    let run = s.pending_run();
    s.launch(run, Executor);
    assert_eq!([s.adopt(run), s.adopt(run)], [Ok(true), Ok(false)]);
    s.act(|state, now| state.report(run, Outcome::Completed, String::new(), now));
    s.running.remove(&run);
    s.pass(600);
    assert_says(&s.waits_for(run), "its log and outputs to be stored");
    s.pass(1);
    let record = s.runs().get(run).unwrap();
    assert_eq!(record.outcome(), Some(Outcome::Completed));
    assert_says(&record.caveats(), "may be incomplete");
}

#[test]
fn nodes_are_shown_in_the_order_of_their_names_with_numbers_as_numbers() {
    let mut s = Story::new();
    let plain = s.plain_node("10.0.0.1");
    let [ten, b, nine, a] = ["n-10", "b", "n-9", "a1"].map(|name| s.named_node(name));
    let run = s.running_run();
    assert_eq!(s.shown(run), [a, b, nine, ten, plain]);
}

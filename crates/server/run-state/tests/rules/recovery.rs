//! A node of Umbel's own restarts in a run whose messages name its state.

use std::time::Duration;

use umbel_run_state::*;

use crate::fixture::*;

const NODE: NodeId = NodeId(900);

fn start_node(s: &mut Story) {
    s.attach_with(NODE, "gpu-03", Supervision::Native).unwrap();
}

fn begun() -> (Story, RunId) {
    let mut s = Story::new();
    start_node(&mut s);
    let run = s.running_run();
    s.expect_checkpoints(run).unwrap();
    (s, run)
}

#[test]
fn it_gets_its_message_again_even_in_mid_reply_and_after_the_servers_restart() {
    let (mut s, run) = begun();
    let answers = s.give(run, NODE);
    let envelope = s.model_envelope();
    let half = Reply { run, answers, app_error: None, crashed: false, envelope };
    s.act(|state, now| state.reply(NODE, half, now)).unwrap();
    s.restart_after(Duration::from_secs(1));
    start_node(&mut s);
    s.commit();

    assert_eq!(s.pull(NODE), Some(answers));
    let source = s.locate(Party::Node(NODE), run, answers);
    assert!(matches!(source, Ok(ObjectSource::Stored { .. })), "{source:?}");
    let reply = s.reply_to(run, NODE, answers);
    assert_eq!(s.answer(run, answers), replied(reply));
    assert_eq!(s.short(run), None);
}

#[test]
fn a_message_that_ends_its_node_each_time_is_given_up() {
    let (mut s, run) = begun();
    let message = s.send_to(run, NODE);
    for _ in 0..5 {
        assert_eq!(s.pull(NODE), Some(message));
        start_node(&mut s);
    }
    assert_says(&s.error(run, message), "node gpu-03 restarted");
}

#[test]
fn one_that_is_told_to_stop_is_awaited_for_a_while() {
    let (mut s, run) = begun();
    s.give(run, NODE);
    s.beating.remove(&NODE);
    s.act(|state, now| state.detach(NODE, "it was told to stop", now));
    s.pass(10);
    assert_eq!(s.short(run), None);
    s.pass(30);
    assert_says(s.short(run).unwrap(), "it was told to stop, and it has not come back");
}

#[test]
fn a_supernode_in_its_place_has_lost_the_state() {
    let (mut s, run) = begun();
    s.give(run, NODE);
    s.attach_as(NODE, "gpu-03", false).unwrap();
    assert_says(s.short(run).unwrap(), "node gpu-03 restarted");
}

#[test]
fn an_obstacle_lasts_until_another_replaces_it_or_checkpoints_are_taken() {
    let (mut s, run) = begun();
    let mut after = |news| {
        s.act(|state, now| state.take_news(run, news, now)).unwrap();
        s.runs().get(run).unwrap().recovery.obstacle.clone()
    };
    let checkpoint = RecoveryNews::Checkpoint { training: 1, round: 1, progress: 1 };
    for lifting in [RecoveryNews::EnteredLoop, checkpoint] {
        after(RecoveryNews::Obstacle("first".into()));
        assert_eq!(after(RecoveryNews::Obstacle("second".into())).as_deref(), Some("second"));
        assert_eq!(after(lifting), None);
    }
}

#[test]
fn a_run_keeps_several_long_warnings() {
    let (mut s, run) = begun();
    let warnings = ["a", "b", "c", "d", "e", "f"].map(|letter| letter.repeat(1000));
    warnings.iter().for_each(|text| s.act(|state, now| state.warn(run, text, now)));
    assert_eq!(s.runs().get(run).unwrap().caveats(), warnings.join("; "));
}

//! Liveness and progress are separate facts.

use std::time::Duration;

use umbel_run_state::{NodeState::*, *};

use crate::fixture::*;

#[test]
fn each_change_of_state_is_an_event_with_its_actor() {
    let mut s = Story::new();
    let node = s.plain_node("10.0.0.1");
    let run = s.running_run();
    s.give(run, node);
    s.act(|state, now| state.stop(run, now)).unwrap();
    s.pull(node);
    s.act(|state, now| state.drain(node, "new disk", now));
    s.act(|state, now| state.unregister(node, "it said goodbye", Actor::Node, now));

    let events = s.commit().events.iter().filter(|event| event.subject == Subject::Node);
    let told: Vec<_> = events.map(|event| format!("{} by {}", event.kind, event.actor)).collect();
    assert_eq!(
        told.join(", "),
        "registered by node, ready by node, busy by node, lingering by server, ready by node, \
         drained by operator, unregistered by node"
    );
    assert_eq!(s.nodes().of_key(key(node), None), Err(Refusal::UnknownKey));
}

#[test]
fn a_key_keeps_its_id_and_cannot_speak_for_another() {
    let mut s = Story::new();
    let (node, other) = (s.plain_node("10.0.0.1"), s.plain_node("10.0.0.2"));
    let again = NewNode { fresh_id: NodeId(999), ..new_node(node.0, "10.0.0.1") };
    assert_eq!(s.act(|state, now| state.register(&again, now)), Ok(node));
    assert_eq!(s.nodes().of_key(key(node), Some(other)), Err(Refusal::WrongNode(other)));
}

#[test]
fn a_silent_node_goes_offline_and_returns_with_any_call() {
    let (mut s, run, node) = one_node();
    let message = s.give(run, node);
    s.beating.clear();
    s.pass(60);
    assert_eq!(s.state_of(node), Busy);
    s.pass(1);
    assert_eq!(s.error(run, message), "node gpu-03 is offline: it has not called for 61 s");
    s.pull(node);
    assert_eq!(s.state_of(node), Ready);
}

#[test]
fn a_longer_heartbeat_interval_buys_a_longer_lease() {
    let mut s = Story::new();
    for (number, heartbeat_interval) in [(5, secs(300)), (6, Duration::MAX)] {
        let new = NewNode { heartbeat_interval, ..new_node(number, "10.0.0.1") };
        s.act(|state, now| state.register(&new, now)).unwrap();
        s.act(|state, now| state.activate(&new, now)).unwrap();
    }
    s.pass(600);
    assert_eq!(s.state_of(NodeId(5)), Ready);
    s.pass(1);
    assert_eq!((s.state_of(NodeId(5)), s.state_of(NodeId(6))), (Offline, Ready));
}

#[test]
fn a_closed_connection_shortens_the_lease_but_a_busy_node_gets_time_for_a_heartbeat() {
    let (mut s, run, busy) = one_node();
    let idle = s.named_node("idle");
    s.give(run, busy);
    s.kill(busy);
    s.kill(idle);
    s.pass(16);
    assert_eq!((s.state_of(idle), s.state_of(busy)), (Offline, Busy));
    assert_says(s.reason_of(idle), "its connection closed");
    s.pass(15);
    assert_eq!(s.state_of(busy), Offline);
}

#[test]
fn a_close_means_nothing_behind_a_proxy_or_while_another_connection_is_open() {
    let (mut s, _, node) = one_node();
    s.beating.clear();
    s.connection_opened(key(node));
    s.connection_opened(key(node));
    s.act(|state, now| state.connection_closed(key(node), Parting::HungUp, now));
    s.act(|state, now| state.connection_closed(key(node), Parting::Routine, now));
    s.pass(50);
    assert_eq!(s.state_of(node), Ready);
}

#[test]
fn a_node_that_beats_and_does_not_pull_is_stalled_until_it_pulls() {
    let (mut s, run, node) = one_node();
    s.pulling.clear();
    s.pass(60);
    assert_eq!(s.shown(run), [node]);
    s.pass(1);
    assert_eq!((s.state_of(node), s.shown(run)), (Stalled, vec![]));
    assert_says(&s.restart_order(node).unwrap(), "has not pulled for 60 s");
    s.pull(node);
    assert_eq!(s.shown(run), [node]);
}

#[test]
fn a_slow_trainer_is_left_alone() {
    let (mut s, run, node) = one_node();
    let message = s.give(run, node);
    s.pass(3 * 3600);
    let reply = s.reply_to(run, node, message);
    s.pulling.clear();
    s.pass(10);
    assert_eq!((s.answer(run, message), s.short(run)), (replied(reply), None));
}

#[test]
fn a_node_whose_heartbeat_is_first_through_after_a_gap_is_not_stalled() {
    let (mut s, run, node) = one_node();
    s.pulling.clear();
    s.pass(10);
    s.beating.clear();
    s.pass(55);
    s.beating.insert(node);
    s.pass(5);
    assert_eq!((s.state_of(node), s.short(run)), (Ready, None));
}

#[test]
fn nodes_that_went_quiet_together_may_come_back_one_by_one() {
    let mut s = Story::new();
    let nodes = ["a", "b", "c"].map(|name| s.named_node(name));
    let run = s.running_run();
    s.beating.clear();
    s.pass(100);
    for node in nodes {
        s.beating.insert(node);
        s.pass(10);
    }
    assert_eq!(s.short(run), None);
}

#[test]
fn nodes_that_stay_quiet_together_go_offline_after_three_leases() {
    let mut s = Story::new();
    let nodes = ["a", "b", "c"].map(|name| s.named_node(name));
    s.beating.clear();
    s.pass(180);
    assert_eq!(nodes.map(|node| s.state_of(node)), [Ready; 3]);
    s.pass(1);
    assert_eq!(nodes.map(|node| s.state_of(node)), [Offline; 3]);
}

#[test]
fn a_drained_node_finishes_its_message_and_only_an_operator_brings_it_back() {
    let (mut s, run, node) = one_node();
    let (held, queued) = (s.give(run, node), s.send_to(run, node));
    s.act(|state, now| state.drain(node, "new disk", now));
    assert_eq!(s.error(run, queued), "node gpu-03 is drained: new disk");
    let reply = s.reply_to(run, node, held);
    assert_eq!(s.answer(run, held), replied(reply));

    s.attach_as(node, "gpu-03", false).unwrap();
    s.pass(5);
    assert_eq!(s.state_of(node), Drained);
    s.act(|state, now| state.resume(node, now));
    assert_eq!(s.shown(run), [node]);
}

#[test]
fn a_name_passes_to_another_key_only_once_its_holder_is_offline() {
    let (mut s, _, old) = one_node();
    assert!(matches!(s.attach_as(NodeId(500), "gpu-03", false), Err(Refusal::NameInUse { .. })));
    s.kill(old);
    s.pass(16);
    let new = s.attach_as(NodeId(500), "gpu-03", false).unwrap();
    assert_eq!(s.nodes().find("gpu-03"), Ok(new));
    assert!(s.nodes().get(old).is_none());
}

#[test]
fn a_skewed_clock_is_reported_once_and_costs_nothing() {
    let (mut s, run, node) = one_node();
    for skew in [1.0, 420.0, 421.0] {
        s.act(|state, now| state.heartbeat(node, skew, now));
    }
    let events = s
        .commit()
        .events
        .iter()
        .filter(|event| event.kind == EventKind::Incident(Incident::ClockSkew));
    let causes: Vec<_> = events.map(|event| event.cause.clone()).collect();
    assert_eq!(causes, ["its clock is 420 s ahead of the server's"]);
    assert_eq!(s.shown(run), [node]);
}

#[test]
fn a_node_that_returns_with_the_message_of_an_ended_run_is_said_to_linger_on_it() {
    let (mut s, run, node) = one_node();
    s.give(run, node);
    s.beating.clear();
    s.pass(61);
    s.act(|state, now| state.stop(run, now)).unwrap();
    s.act(|state, now| state.touch(key(node), now));
    assert_eq!(s.state_of(node), Lingering);
    assert_says(s.reason_of(node), &format!("train message of run {run}, which has ended"));
}

#[test]
fn a_supervisor_is_advised_only_for_nodes_that_lack_one() {
    let mut story = Story::new();
    let (supervised, plain) = (story.named_node("gpu-01"), story.plain_node("10.0.0.2"));
    let run = story.running_run();
    for (node, is_advised) in [(supervised, false), (plain, true)] {
        story.give(run, node);
        let advice = story.explain().wait(run, story.now).unwrap().advice.join("\n");
        assert_eq!(advice.contains("`umbel node`"), is_advised, "{advice}");
    }
}

//! A message on its way to a node, and the reply on its way back.

use umbel_run_state::*;

use crate::fixture::*;

#[test]
fn a_message_is_offered_only_when_all_its_objects_are_stored() {
    let (mut s, run, node) = one_node();
    let envelope = s.model_envelope();
    let (id, batch) = (envelope.tree.root(), vec![instruction(node, envelope.clone())]);
    assert_eq!(s.act(|state, now| state.send(run, batch.clone(), now)), Ok(vec![id, MODEL]));
    s.store(&envelope, &[id], to_node(run, node));
    assert_eq!(s.pull(node), None);

    assert_eq!(s.act(|state, now| state.send(run, batch, now)), Ok(vec![MODEL]));
    s.store(&envelope, &[MODEL], to_node(run, node));
    assert_eq!((s.pull(node), s.runs().get(run).unwrap().messages), (Some(id), 1));
}

#[test]
fn an_unconfirmed_message_is_offered_again_on_a_pull_and_five_times_at_most() {
    let (mut s, run, node) = one_node();
    let message = s.send_to(run, node);
    for _ in 0..5 {
        assert_eq!(s.pull(node), Some(message));
        s.pass(400);
    }
    assert_eq!(s.pull(node), None);
    assert_eq!(s.error(run, message), "node gpu-03 was offered it 5 times and never confirmed it");
}

#[test]
fn a_pull_that_its_own_retry_overtook_is_told_from_a_new_one() {
    let (mut s, run, node) = one_node();
    let overtaken = |s: &mut Story, seconds| {
        s.act(|state, _| state.is_overtaken(node, Time::from_seconds(seconds)))
    };
    assert!(!overtaken(&mut s, 1000.0));
    s.give(run, node);
    assert!(overtaken(&mut s, 970.0));
    assert!(!overtaken(&mut s, 1001.0));
    // Its clock was set back.
    assert!(!overtaken(&mut s, 400.0));
}

#[test]
fn only_the_latest_pull_is_given_a_message() {
    let (mut s, run, node) = one_node();
    let [old, new] = [(); 2].map(|()| s.act(|state, now| state.begin_pull(node, now)));
    s.send_to(run, node);
    assert!(s.take_wakes().contains(&Topic::Inbox(node)));
    assert_eq!(s.act(|state, now| state.poll_pull(node, old, now)), Pulled::Superseded);
    assert!(matches!(s.act(|state, now| state.poll_pull(node, new, now)), Pulled::Message(_)));
}

#[test]
fn a_reply_counts_as_confirmation_and_only_the_first_is_accepted() {
    let (mut s, run, node) = one_node();
    let message = s.send_to(run, node);
    s.pull(node);
    let first = s.reply_to(run, node, message);
    s.reply_to(run, node, message);
    assert_eq!((s.pull(node), s.answer(run, message)), (None, replied(first)));
}

#[test]
fn a_node_cannot_answer_for_another() {
    let (mut s, run, node) = one_node();
    let (answers, other) = (s.give(run, node), s.named_node("other"));
    let reply =
        Reply { run, answers, app_error: None, crashed: false, envelope: s.model_envelope() };
    assert_eq!(s.act(|state, now| state.reply(other, reply, now)), Err(Refusal::NotYourMessage));
}

#[test]
fn a_pull_or_a_restart_after_the_confirmation_means_that_the_reply_is_lost() {
    let (mut s, run, node) = one_node();
    let first = s.give(run, node);
    let second = s.give(run, node);
    s.attach_as(node, "gpu-03", false).unwrap();
    assert_says(&s.error(run, first), "node gpu-03 went on to its next message");
    assert_eq!(s.error(run, second), "node gpu-03 restarted");
}

#[test]
fn a_complete_reply_outlasts_its_node_and_half_a_reply_does_not() {
    let (mut s, run, done) = one_node();
    let slow = s.named_node("slow");
    let (answered, answers) = (s.give(run, done), s.give(run, slow));
    let reply = s.reply_to(run, done, answered);
    let half =
        Reply { run, answers, app_error: None, crashed: false, envelope: s.model_envelope() };
    s.act(|state, now| state.reply(slow, half, now)).unwrap();
    s.beating.clear();
    s.pass(61);
    assert_eq!(s.answer(run, answered), replied(reply));
    assert_says(&s.error(run, answers), "node slow is offline");
}

#[test]
fn after_a_stop_a_node_that_has_every_object_may_confirm() {
    let (mut s, run, node) = one_node();
    let message = s.send_to(run, node);
    s.pull(node);
    s.act(|state, now| state.stop(run, now)).unwrap();
    assert_eq!(s.act(|state, now| state.confirm_delivery(node, run, message, now)), Ok(()));
}

#[test]
fn after_a_denied_download_the_confirmation_is_denied_even_by_the_next_server() {
    let (mut s, run, node) = one_node();
    let message = s.send_to(run, node);
    s.pull(node);
    s.act(|state, now| state.stop(run, now)).unwrap();
    assert_eq!(s.locate(Party::Node(node), run, MODEL), Err(Refusal::NotRunning(run)));
    s.restart_after(secs(5));
    s.pass(40);
    let confirmed = s.act(|state, now| state.confirm_delivery(node, run, message, now));
    assert_eq!(confirmed, Err(Refusal::Withdrawn));
}

#[test]
fn a_message_to_an_unknown_node_is_answered_with_an_error() {
    let (mut s, run, _) = one_node();
    let message = s.send_to(run, NodeId(404));
    assert_eq!(s.error(run, message), "node 404 is not registered");
}

#[test]
fn the_take_timeout_counts_only_while_the_node_is_free() {
    let mut s = Story::with(Settings { pull_timeout: None, ..Settings::default() });
    let node = s.named_node("gpu-03");
    let run = s.running_run();
    let (held, queued) = (s.give(run, node), s.send_to(run, node));
    s.pass(1000);
    assert_says(&s.waits_for(run), "queued behind the train message");
    s.reply_to(run, node, held);
    s.pulling.clear();
    s.pass(300);
    assert_eq!(s.answer(run, queued), None);
    s.pass(1);
    assert_eq!(s.error(run, queued), "node gpu-03 did not take it within 5 min");
}

#[test]
fn the_answer_timeout_stalls_the_node_and_its_late_reply_is_dropped() {
    let mut s = Story::with(Settings { answer_timeout: Some(secs(600)), ..Settings::default() });
    let node = s.named_node("gpu-03");
    let run = s.running_run();
    let message = s.give(run, node);
    s.pass(600);
    assert_eq!(s.answer(run, message), None);
    s.pass(1);
    s.reply_to(run, node, message);
    assert_eq!(s.state_of(node), NodeState::Stalled);
    assert_says(&s.error(run, message), "did not answer within 10 min");
}

#[test]
fn a_message_expires_with_its_ttl() {
    let (mut s, run, node) = one_node();
    let brief = Instruction { ttl: secs(20), ..instruction(node, s.model_envelope()) };
    let message = s.send_all(run, vec![brief])[0];
    s.pass(21);
    assert_eq!(s.pull(node), None);
    assert_says(&s.error(run, message), "node gpu-03 did not answer within the message's TTL");
}

#[test]
fn an_upload_that_stands_still_ends_in_an_error() {
    let (mut s, run, node) = one_node();
    let envelope = s.model_envelope();
    let message = envelope.tree.root();
    s.act(|state, now| state.send(run, vec![instruction(node, envelope)], now)).unwrap();
    s.pass(301);
    assert_says(&s.error(run, message), "upload for node gpu-03 stood still");
}

#[test]
fn the_round_is_the_group_else_the_one_in_the_config_else_the_ordinal_of_the_batch() {
    let (mut s, run, node) = one_node();
    for (kind, group, in_config) in
        [("train", "9", Some(4)), ("train", "", Some(4)), ("train", "x", None), ("query", "", None)]
    {
        let config = object(s.fresh());
        let envelope = envelope(object(s.fresh()), &[config]);
        let (kind, group) = (kind.to_owned(), group.to_owned());
        let batch = vec![Instruction { kind, group, ..instruction(node, envelope.clone()) }];
        s.act(|state, now| state.send(run, batch, now)).unwrap();
        let mut record = upload(&envelope, config, to_node(run, node));
        record.record.round = in_config;
        s.act(|state, now| state.store_object(Party::App, record, now)).unwrap();
        s.store(&envelope, &[envelope.tree.root()], to_node(run, node));
    }
    let rounds: Vec<_> = s.snapshot().messages.iter().map(|message| message.round).collect();
    assert_eq!(rounds, [9, 4, 3, 1]);
}

/// A node that has announced a reply of two objects.
fn uploading() -> (Story, RunId, NodeId, Reply) {
    let (mut s, run, node) = one_node();
    let reply = Reply {
        run,
        answers: s.give(run, node),
        app_error: None,
        crashed: false,
        envelope: s.model_envelope(),
    };
    s.act(|state, now| state.reply(node, reply.clone(), now)).unwrap();
    (s, run, node, reply)
}

fn break_uploads(s: &mut Story, run: RunId, node: NodeId, count: u32, gap: u64) {
    for _ in 0..count {
        s.pass(gap);
        s.act(|state, now| state.upload_broke_off(node, run, MODEL, now));
    }
}

#[test]
fn a_reply_whose_upload_starts_afresh_for_ever_ends_in_an_error() {
    // The first is kept by the take timeout, and the second by the number of tries.
    for (harmless, gap) in [(31, 10), (7, 600)] {
        let (mut s, run, node, reply) = uploading();
        break_uploads(&mut s, run, node, harmless, gap);
        assert_eq!(s.answer(run, reply.answers), None);
        break_uploads(&mut s, run, node, 1, gap);
        assert_says(&s.error(run, reply.answers), "gpu-03 is stalled: the upload of its reply");
    }
}

#[test]
fn broken_uploads_are_forgiven_when_an_object_arrives_and_are_only_the_uploaders() {
    let (mut s, run, node, Reply { answers, envelope, .. }) = uploading();
    let other = s.named_node("other");
    break_uploads(&mut s, run, other, 9, 60);
    break_uploads(&mut s, run, node, 7, 60);
    s.store(&envelope, &[envelope.tree.root()], to_app(run, node, answers));
    break_uploads(&mut s, run, node, 7, 60);
    s.store(&envelope, &[MODEL], to_app(run, node, answers));
    assert_eq!(s.answer(run, answers), replied(envelope));
}

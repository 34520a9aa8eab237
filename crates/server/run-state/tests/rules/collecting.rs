//! A ServerApp asks for its replies.

use bytes::Bytes;
use umbel_run_state::*;

use crate::fixture::*;

#[derive(Debug, PartialEq)]
enum Call {
    HeldUntil(Time),
    Answers(usize),
}

fn ask(s: &mut Story, run: RunId, messages: &[MessageId], asked_at: Time) -> Call {
    let ids: Vec<_> = messages.iter().copied().map(Some).collect();
    match s.act(|state, now| state.replies(run, &ids, Patience::Unknown, asked_at, now)).unwrap() {
        Replies::Hold { until, .. } => Call::HeldUntil(until),
        Replies::Ready(answers) => Call::Answers(answers.len()),
    }
}

fn holding() -> Settings {
    Settings { reply_hold: secs(6), ..Settings::default() }
}

/// Two nodes, each with a message of one batch.
fn one_round(settings: Settings) -> (Story, RunId, [NodeId; 2], Vec<MessageId>) {
    let mut s = Story::with(settings);
    let nodes = ["a", "b"].map(|name| s.named_node(name));
    let run = s.running_run();
    let batch = nodes.map(|node| instruction(node, s.model_envelope()));
    let messages = s.send_all(run, batch.to_vec());
    nodes.into_iter().for_each(|node| _ = s.pull(node));
    (s, run, nodes, messages)
}

#[test]
fn the_call_is_held_until_all_replies_are_in_but_not_long_after_the_first() {
    let (mut s, run, nodes, messages) = one_round(holding());
    assert_eq!(ask(&mut s, run, &messages, EPOCH), Call::HeldUntil(EPOCH + secs(6)));
    s.pass(1);
    s.reply_to(run, nodes[0], messages[0]);
    assert!(s.take_wakes().contains(&Topic::Batch(run, 0)));
    assert_eq!(ask(&mut s, run, &messages, EPOCH), Call::HeldUntil(EPOCH + secs(4)));
    s.reply_to(run, nodes[1], messages[1]);
    assert_eq!(ask(&mut s, run, &messages, EPOCH), Call::Answers(2));
}

#[test]
fn an_app_that_asks_again_without_the_usual_sleep_is_not_held() {
    for (sleep, expected) in [(3, Call::HeldUntil(EPOCH + secs(15))), (1, Call::Answers(0))] {
        let (mut s, run, _, messages) = one_round(holding());
        s.pass(6);
        assert_eq!(ask(&mut s, run, &messages, EPOCH), Call::Answers(0));
        s.pass(sleep);
        assert_eq!(ask(&mut s, run, &messages, EPOCH + secs(6 + sleep)), expected);
    }
}

#[test]
fn one_thread_for_each_node_is_not_taken_for_polling() {
    let (mut s, run, _, messages) = one_round(holding());
    s.pass(6);
    assert_eq!(ask(&mut s, run, &messages[..1], EPOCH), Call::Answers(0));
    let now = s.now;
    assert_eq!(ask(&mut s, run, &messages[1..], now), Call::HeldUntil(now + secs(6)));
}

#[test]
fn no_call_is_held_for_several_batches_for_nothing_or_unless_the_operator_asks() {
    let (mut s, run, nodes, messages) = one_round(holding());
    let later = s.send_to(run, nodes[0]);
    assert_eq!(ask(&mut s, run, &[messages[0], later], EPOCH), Call::Answers(0));
    assert_eq!(ask(&mut s, run, &[], EPOCH), Call::Answers(0));

    let (mut s, run, _, messages) = one_round(Settings::default());
    assert_eq!(ask(&mut s, run, &messages, EPOCH), Call::Answers(0));
}

#[test]
fn the_runners_call_is_held_until_any_reply_and_no_longer_than_it_says() {
    let (mut s, run, nodes, messages) = one_round(holding());
    let ask = |s: &mut Story, messages: &[MessageId]| {
        let ids: Vec<_> = messages.iter().copied().map(Some).collect();
        match s.act(|state, now| state.replies(run, &ids, Patience::UpTo(secs(2)), EPOCH, now)) {
            Ok(Replies::Hold { until, .. }) => Call::HeldUntil(until),
            Ok(Replies::Ready(answers)) => Call::Answers(answers.len()),
            Err(refusal) => panic!("{refusal}"),
        }
    };
    assert_eq!(ask(&mut s, &messages), Call::HeldUntil(EPOCH + secs(2)));
    s.pass(1);
    s.reply_to(run, nodes[1], messages[1]);
    assert_eq!(ask(&mut s, &messages), Call::Answers(1));
    assert_eq!(ask(&mut s, &messages[..1]), Call::HeldUntil(EPOCH + secs(2)));
    s.pass(1);
    assert_eq!(ask(&mut s, &messages[..1]), Call::Answers(0));
}

#[test]
fn a_reply_stays_until_the_app_confirms_it() {
    let (mut s, run, node) = one_node();
    let message = s.give(run, node);
    let reply = s.reply_to(run, node, message);
    for _ in 0..2 {
        assert_eq!(s.answer(run, message), replied(reply.clone()));
    }
    for _ in 0..2 {
        s.act(|state, now| state.confirm_reply(run, reply.tree.root(), now)).unwrap();
    }
    assert_eq!(
        (s.answer(run, message), s.messages().objects().count()),
        (Some(Answer::Unknown), 0)
    );
}

#[test]
fn an_error_reply_is_downloaded_and_confirmed_like_any_other() {
    let (mut s, run, _) = one_node();
    let message = s.send_to(run, NodeId(404));
    let first = s.answer(run, message);
    let (id, object) = (object(999), Bytes::from_static(b"encoded"));
    s.keep_error_reply(ErrorReplyRecord {
        run,
        id,
        answers: Some(message),
        object: object.clone(),
    });
    s.restart_after(secs(5));
    assert_eq!(s.answer(run, message), first);
    assert_eq!(s.locate(Party::App, run, id), Ok(ObjectSource::ErrorReply(object)));
    s.act(|state, now| state.confirm_reply(run, id, now)).unwrap();
    assert_eq!((s.snapshot().messages, s.snapshot().error_replies), (vec![], vec![]));
}

/// A reply that has been there from the start, a minute before its TTL.
fn nearly_expired() -> (Story, RunId, MessageId) {
    let (mut s, run, node) = one_node();
    let message = s.give(run, node);
    s.reply_to(run, node, message);
    s.pass(TTL.as_secs() - 60);
    assert!(s.messages().object_bytes() > 0);
    (s, run, message)
}

#[test]
fn a_reply_that_nobody_collects_is_freed_at_its_ttl_and_is_a_loss_only_if_asked_for() {
    let (mut s, run, message) = nearly_expired();
    s.pass(61);
    assert_eq!((s.messages().object_bytes(), s.short(run)), (0, None));
    s.restart_after(secs(1));
    assert_says(
        &s.error(run, message),
        "the reply of node gpu-03 was not collected within the TTL",
    );
    assert!(s.short(run).is_some());
}

#[test]
fn a_reply_outlasts_its_ttl_while_it_may_be_on_its_way_to_the_app() {
    let (mut s, run, message) = nearly_expired();
    assert!(matches!(s.answer(run, message), Some(Answer::Reply(_))));
    s.pass(600);
    s.restart_after(secs(1));
    s.pass(600);
    assert!(s.messages().object_bytes() > 0);
    s.pass(1300);
    assert_eq!(s.messages().object_bytes(), 0);
}

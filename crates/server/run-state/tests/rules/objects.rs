//! Who may reach an object, and how long it is kept.

use umbel_run_state::*;

use crate::fixture::*;

fn reaches(s: &mut Story, party: Party, run: RunId, id: ObjectId) -> bool {
    matches!(s.locate(party, run, id), Ok(ObjectSource::Stored { .. }))
}

#[test]
fn a_model_for_two_nodes_is_kept_until_the_second_confirms() {
    let (mut s, run, first) = one_node();
    let second = s.named_node("second");
    let message = s.send_to(run, second);
    s.give(run, first);
    s.pull(second);
    assert!(reaches(&mut s, Party::Node(second), run, MODEL));
    s.act(|state, now| state.confirm_delivery(second, run, message, now)).unwrap();
    assert_eq!(s.messages().objects().count(), 0);
}

#[test]
fn a_caller_reaches_only_the_objects_of_its_own_messages_and_run() {
    let (mut s, run, node) = one_node();
    let (other_node, other_run) = (s.named_node("other"), s.running_run());
    let (message, _) = (s.send_to(run, node), s.send_to(run, other_node));
    s.pull(node);
    s.pull(other_node);
    assert!(reaches(&mut s, Party::Node(node), run, message));
    assert!(!reaches(&mut s, Party::Node(other_node), run, message));
    assert!(!reaches(&mut s, Party::Node(node), other_run, message));
    assert!(!reaches(&mut s, Party::App, other_run, message));
    assert_eq!(s.need(Party::Node(node), run, object(999)), Ok(Need::Unannounced));
}

#[test]
fn a_node_that_was_given_up_for_offline_can_finish_its_download() {
    let (mut s, run, node) = one_node();
    let message = s.send_to(run, node);
    s.pull(node);
    s.beating.clear();
    s.pass(61);
    assert_says(&s.error(run, message), "offline");
    assert!(reaches(&mut s, Party::Node(node), run, MODEL));
    s.pull(node);
    assert_eq!(s.messages().objects().count(), 0);
}

#[test]
fn a_retried_upload_counts_as_done_even_after_the_object_has_moved_on() {
    let (mut s, run, node) = one_node();
    let message = s.give(run, node);
    assert_eq!(s.need(Party::App, run, MODEL), Ok(Need::Satisfied));
    let reply = s.reply_to(run, node, message).tree.root();
    assert_eq!(s.need(Party::Node(node), run, MODEL), Ok(Need::Satisfied));
    s.answer(run, message).unwrap();
    s.act(|state, now| state.confirm_reply(run, reply, now)).unwrap();
    assert_eq!(s.messages().objects().count(), 0);
    assert_eq!(s.need(Party::Node(node), run, MODEL), Ok(Need::Satisfied));
}

#[test]
fn a_node_that_unregisters_during_a_transfer_is_refused() {
    let (mut s, run, node) = one_node();
    s.give(run, node);
    s.act(|state, now| state.unregister(node, "it said goodbye", Actor::Node, now));
    assert_eq!(s.need(Party::Node(node), run, MODEL), Ok(Need::Unannounced));
    assert_eq!(s.locate(Party::Node(node), run, MODEL), Err(Refusal::WrongNode(node)));
}

#[test]
fn a_reply_whose_object_names_another_source_ends_in_an_error() {
    let (mut s, run, node) = one_node();
    let (answers, envelope) = (s.give(run, node), s.model_envelope());
    let forged = upload(&envelope, envelope.tree.root(), to_app(run, NodeId(404), answers));
    let reply = Reply { run, answers, app_error: None, crashed: false, envelope };
    s.act(|state, now| state.reply(node, reply, now)).unwrap();
    let stored = s.act(|state, now| state.store_object(Party::Node(node), forged, now));
    assert!(matches!(stored, Err(Refusal::Mismatch { .. })));
    assert_says(&s.error(run, answers), "differs from its envelope's");
}

#[test]
fn a_damaged_blob_ends_in_an_error_reply_and_is_freed() {
    let (mut s, run, node) = one_node();
    let (envelope, blob) = (s.model_envelope(), BlobName([1; 16]));
    let message = envelope.tree.root();
    s.act(|state, now| state.send(run, vec![instruction(node, envelope.clone())], now)).unwrap();
    s.store(&envelope, &[message], to_node(run, node));
    let mut model = upload(&envelope, MODEL, to_node(run, node));
    model.record.place = ObjectLocation::Blob(blob);
    s.act(|state, now| state.store_object(Party::App, model, now)).unwrap();

    let older_copy = ObjectLocation::Blob(BlobName([2; 16]));
    s.act(|state, now| state.object_damaged(run, MODEL, older_copy, "it is gone", now));
    assert_eq!(s.pull(node), Some(message));

    s.act(|state, now| {
        state.object_damaged(run, MODEL, ObjectLocation::Blob(blob), "wrong hash", now)
    });
    assert_says(&s.error(run, message), "node gpu-03 is damaged: wrong hash");
    assert_eq!(s.locate(Party::Node(node), run, MODEL), Err(Refusal::Withdrawn));
    assert_eq!(s.commit().freed_blobs, [blob]);
}

#[test]
fn damage_found_after_a_node_has_every_object_does_not_deny_its_confirmation() {
    let (mut s, run, node) = one_node();
    let message = s.send_to(run, node);
    s.pull(node);
    s.act(|state, now| state.object_damaged(run, MODEL, ObjectLocation::Row, "it is gone", now));
    assert_eq!(s.act(|state, now| state.confirm_delivery(node, run, message, now)), Ok(()));
}

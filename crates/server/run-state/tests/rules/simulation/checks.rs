//! What must hold after every step. The clients and the store check what passes through them.

use std::collections::{BTreeMap, BTreeSet};

use umbel_run_state::*;

use super::server::Server;

pub fn check(server: &Server, now: Time) {
    let (state, live) = (&server.state, server.state.snapshot());
    let on_disk: BTreeSet<_> = server.blobs.keys().copied().collect();
    if server.is_settled() {
        assert_eq!(server.store.load(), live, "the store differs from memory");
        assert_eq!(server.store.blobs(), on_disk, "a blob has leaked, or was freed early");
    } else {
        assert!(server.store.blobs().is_subset(&on_disk), "a blob was freed before its commit");
    }

    let mut restored = State::restore(live.clone(), state.settings().clone(), now);
    assert_eq!(restored.indexes(), state.indexes(), "restored indexes differ from live ones");
    check_messages(state, &live);
    check_objects(state, &live);
    check_reach(&mut restored, &live);
    check_reasons(state, &live, now);
}

fn hold_on<'a>(state: &'a State, message: &MessageRecord) -> Option<&'a Hold> {
    let hold = state.nodes().get(message.node)?.record.holding.as_ref();
    hold.filter(|hold| (hold.run, hold.message) == (message.run, message.id))
}

fn tree<'a>(live: &'a Snapshot, message: &MessageRecord, role: Role) -> Option<&'a Tree> {
    let key = (message.run, message.seq, role);
    let row = live.envelopes.iter().find(|row| (row.run, row.seq, row.role) == key)?;
    Some(&row.envelope.tree)
}

/// An open message always has someone who can move it on.
fn check_messages(state: &State, live: &Snapshot) {
    let is_usable = |node| {
        use NodeState::{Busy, Lingering, Ready};
        state
            .nodes()
            .get(node)
            .is_some_and(|node| matches!(node.record.state, Ready | Busy | Lingering))
    };
    for message in &live.messages {
        assert!(state.runs().running(message.run).is_ok(), "outlived its run: {message:?}");
        match message.stage {
            Stage::Queued => assert!(is_usable(message.node), "queued in vain: {message:?}"),
            Stage::Offered | Stage::Confirmed | Stage::Replying { .. } => {
                assert!(hold_on(state, message).is_some(), "nobody holds {message:?}");
                assert_eq!(
                    state.nodes().get(message.node).unwrap().record.presence,
                    Presence::Connected
                );
            }
            _ => {}
        }
    }
    for participant in &live.participants {
        assert!(
            state.runs().unfinished(participant.run).is_ok() && is_usable(participant.node),
            "{participant:?}"
        );
    }
    for error_reply in &live.error_replies {
        assert!(state.runs().running(error_reply.run).is_ok(), "outlived its run: {error_reply:?}");
    }
}

/// Exactly the objects that someone may still download are stored.
fn check_objects(state: &State, live: &Snapshot) {
    let mut must_be_stored = BTreeMap::new();
    let mut envelopes = 0;
    for message in &live.messages {
        let (sent, reply) =
            (tree(live, message, Role::Instruction), tree(live, message, Role::Reply));
        envelopes += 1 + usize::from(reply.is_some());
        let is_downloading =
            hold_on(state, message).is_some_and(|hold| hold.phase == HoldPhase::Downloading);
        let (tree, is_complete) = match message.stage {
            Stage::Uploading => (sent, false),
            Stage::Queued | Stage::Offered => (sent, true),
            Stage::Failed { .. } if is_downloading => (sent, true),
            Stage::Replying { .. } => (reply, false),
            Stage::Answered { .. } => (reply, true),
            Stage::Confirmed | Stage::Failed { .. } | Stage::Abandoned => continue,
        };
        for &id in tree.expect("a message has lost its envelope").objects() {
            *must_be_stored.entry((message.run, id)).or_default() |= is_complete;
        }
    }
    assert_eq!(live.envelopes.len(), envelopes, "a envelope has leaked");
    for object in &live.objects {
        assert!(must_be_stored.remove(&(object.run, object.id)).is_some(), "leaked: {object:?}");
    }
    assert!(!must_be_stored.values().any(|&must| must), "freed early: {must_be_stored:?}");
}

/// Every node tries every object in every run, on a copy of the state.
fn check_reach(copy: &mut State, live: &Snapshot) {
    let ids: BTreeSet<_> = live.objects.iter().map(|object| object.id).collect();
    for (node, run) in live.nodes.iter().flat_map(|n| live.runs.iter().map(|run| (n.id, run.id))) {
        for &id in &ids {
            if let Ok(ObjectSource::Stored { .. }) = copy.locate(Party::Node(node), run, id) {
                let mut own = live.messages.iter().filter(|m| (m.run, m.node) == (run, node));
                let has = |m| tree(live, m, Role::Instruction).is_some_and(|t| t.contains(&id));
                assert!(own.any(has), "node {node} reaches object {id} in run {run}");
            }
        }
    }
}

fn check_reasons(state: &State, live: &Snapshot, now: Time) {
    for run in live.runs.iter().filter(|run| run.outcome().is_none()) {
        let wait = state.explain().wait(run.id, now).expect("a run waits without a reason");
        assert!(!wait.text.ends_with("for "), "waiting for nobody: {run:?}");
        let oldest = live.messages.iter().find(|m| m.run == run.id && m.stage.is_open());
        if let Some(node) = oldest.and_then(|message| state.nodes().get(message.node))
            && run.phase == Phase::Running
        {
            assert!(wait.text.contains(&node.record.to_string()), "unnamed in: {}", wait.text);
        }
    }
    for node in live.nodes.iter().filter(|node| node.state == NodeState::Lingering) {
        let reason = &node.reason;
        assert!(
            reason.contains("has ended") || reason.contains("recycling"),
            "lingers as {reason}"
        );
    }
}

//! What must hold after every step. The clients and the store check what passes through them.

use std::collections::{BTreeMap, BTreeSet};

use umbel_run_state::*;

use super::{server::Server, store::lineage_of};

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
    check_groups(state, &live);
    check_sites(state, &live);
    check_lineages(&live);
    check_messages(state, &live);
    check_objects(state, &live, now);
    check_reach(&mut restored, &live);
    check_reasons(state, &live, now);
}

/// A virtual node is there exactly when its group is.
fn check_groups(state: &State, live: &Snapshot) {
    for (node, group) in live.nodes.iter().filter_map(|node| Some((node, node.group()?))) {
        let group = &state.nodes().get(group).expect("a node has outlived its group").record;
        let is_gone = |node: &NodeRecord| node.presence == Presence::Offline;
        assert_eq!((is_gone(node), &node.drained), (is_gone(group), &group.drained), "{node}");
    }
}

/// A site that has refused a run is not in it, and no message waits for it.
fn check_sites(state: &State, live: &Snapshot) {
    let queued = live.messages.iter().filter(|message| message.stage == Stage::Queued);
    let parts = live.participants.iter().map(|part| (part.run, part.node));
    for (run, id) in queued.map(|message| (message.run, message.node)).chain(parts) {
        let decision = state.nodes().decision(state.nodes().get(id).unwrap(), run);
        assert!(!matches!(decision, Some(Decision::Refused(_))), "run {run} keeps node {id}");
    }
    for run in live.nodes.iter().flat_map(|node| node.site.decisions.keys()) {
        assert!(state.runs().unfinished(*run).is_ok(), "a decision has outlived run {run}");
    }
}

/// The lane has just been offered the message.
pub fn check_offer(state: &State, lane: Lane, message: MessageId) {
    let mut holds = state.nodes().holders_in(lane).filter_map(|node| node.holding.as_ref());
    let run = holds.find(|hold| hold.message == message).unwrap().run;
    let site = &state.nodes().get(lane.caller).unwrap().record.site;
    let has_accepted = !site.reviews_runs || site.decisions.get(&run) == Some(&Decision::Accepted);
    assert!(has_accepted && site.pause.is_none(), "run {run} went to {site:?}");
}

/// Two attempts at once would write to the same checkpoints.
fn check_lineages(live: &Snapshot) {
    let mut at_work = BTreeSet::new();
    for run in live.runs.iter().filter(|run| run.outcome().is_none()) {
        assert!(at_work.insert(lineage_of(run)), "a second attempt at once: {run:?}");
    }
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
        use NodeState::{Busy, Lingering, Paused, Ready};
        state
            .nodes()
            .get(node)
            .is_some_and(|node| matches!(node.record.state, Ready | Busy | Lingering | Paused))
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
fn check_objects(state: &State, live: &Snapshot, now: Time) {
    let mut must_be_stored = BTreeMap::new();
    let mut envelopes = 0;
    for message in &live.messages {
        let (sent, reply) =
            (tree(live, message, Role::Instruction), tree(live, message, Role::Reply));
        envelopes += 1 + usize::from(reply.is_some());
        // With checkpoints, a node that restarts is offered its message again.
        let may_come_again = matches!(message.stage, Stage::Confirmed | Stage::Replying { .. })
            && state.runs().get(message.run).unwrap().recovery.names_states;
        for &id in sent.filter(|_| may_come_again).into_iter().flat_map(Tree::objects) {
            must_be_stored.insert((message.run, id), true);
        }
        let is_downloading =
            hold_on(state, message).is_some_and(|hold| hold.phase == HoldPhase::Downloading);
        let (tree, is_complete) = match message.stage {
            Stage::Uploading => (sent, false),
            Stage::Queued | Stage::Offered => (sent, true),
            Stage::Failed { .. } if is_downloading => (sent, true),
            Stage::Replying { .. } => (reply, false),
            // Nobody has collected it within its TTL.
            Stage::Answered { .. } if reply.is_none() && now > message.expires_at => continue,
            Stage::Answered { .. } => (reply, true),
            Stage::Confirmed | Stage::Failed { .. } | Stage::Abandoned => continue,
        };
        for &id in tree.unwrap_or_else(|| panic!("without its envelope: {message:?}")).objects() {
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
                let members: Vec<_> = copy.nodes().virtual_nodes(node).map(|own| own.id).collect();
                let is_own = |id| id == node || members.contains(&id);
                let mut own = live.messages.iter().filter(|m| m.run == run && is_own(m.node));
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
        let open = live.messages.iter().filter(|m| m.run == run.id && m.stage.is_open());
        let mut nodes = open.filter_map(|message| state.nodes().get(message.node));
        // A virtual node's message may give way to one that a worker has.
        if let Some(Node { record: oldest, .. }) = nodes.next()
            && run.phase == Phase::Running
        {
            let is_named = |node: &NodeRecord| wait.text.contains(&node.to_string());
            let is_told = is_named(oldest)
                || oldest.group().is_some() && nodes.any(|node| is_named(&node.record));
            assert!(is_told, "unnamed in: {}", wait.text);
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

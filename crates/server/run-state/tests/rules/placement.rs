//! Work goes only where it was meant to go.

use std::num::NonZeroU32;

use umbel_run_state::*;

use crate::fixture::*;

fn named(names: &[&str]) -> Placement {
    let nodes = Some(names.iter().map(|&name| name.to_owned()).collect());
    Placement { nodes, ..Placement::default() }
}

fn placed(s: &mut Story, placement: Placement) -> RunId {
    let id = RunId(s.fresh());
    let options = RunOptions { placement, ..RunOptions::default() };
    s.act(|state, now| state.submit(NewRun { options, ..new_run(id) }, now)).unwrap();
    id
}

#[test]
fn a_run_waits_for_its_nodes_by_name_and_lets_others_pass() {
    let mut s = Story::new();
    let (first, stalled, spare) =
        (s.named_node("gpu-01"), s.named_node("gpu-04"), s.named_node("spare"));
    s.pulling.remove(&stalled);
    s.pass(62);
    let run = placed(&mut s, named(&["gpu-01", "gpu-04", "gpu-05"]));
    let other = placed(&mut s, named(&["spare"]));
    assert_says(&s.waits_for(run), "its nodes: 1 of 3 ready; gpu-04 stalled, gpu-05 never seen");
    assert_eq!(s.claimable_ids(), [other]);

    s.pulling.insert(stalled);
    let late = s.named_node("gpu-05");
    s.pass(1);
    s.launch(run, Claimant::Launcher);
    assert_eq!(s.shown(run), [first, stalled, late]);
    let stray = s.send_to(run, spare);
    assert_eq!(s.error(run, stray), "node spare is outside the run's placement");
}

#[test]
fn the_deadline_outlasts_a_restart_but_nodes_get_time_to_return() {
    let mut s = Story::new();
    s.named_node("spare");
    let run = placed(&mut s, Placement { wait: Some(Timeout(Some(secs(600)))), ..named(&["a"]) });
    s.pass(590);
    s.restart_after(secs(60));
    s.pass(180);
    assert_says(&s.waits_for(run), "0 of 1 ready; a never seen");
    s.pass(1);
    assert_says(s.failure(run), "did not come within 10 min: 0 of 1 ready");
    assert_eq!(s.runs().get(run).unwrap().blame, Some(Blame::Placement));
}

#[test]
fn a_run_that_waits_without_a_deadline_is_not_failed_as_unclaimed() {
    let mut s = Story::new();
    let run = placed(&mut s, Placement { wait: Some(Timeout(None)), ..named(&["a"]) });
    s.pass(4000);
    assert_eq!(s.runs().get(run).unwrap().phase, Phase::Pending);
}

#[test]
fn a_lingering_node_is_waited_for_unless_the_minimum_is_met_without_it() {
    let (mut s, old, slow) = one_node();
    let free = s.named_node("free");
    let site = Labels::from([("site".to_owned(), "a".to_owned())]);
    for node in [slow, free] {
        s.act(|state, now| state.label(node, site.clone(), now));
    }
    s.give(old, slow);
    s.act(|state, now| state.stop(old, now)).unwrap();
    let labelled = Placement { labels: site, ..Placement::default() };
    let patient = placed(&mut s, labelled.clone());
    let content = placed(&mut s, Placement { min_nodes: NonZeroU32::new(1), ..labelled });
    assert_eq!(s.claimable_ids(), [content]);
    assert_says(&s.waits_for(patient), "lingering");
}

#[test]
fn a_federation_does_not_shrink_in_silence() {
    let mut s = Story::new();
    let (kept, gone) = (s.named_node("kept"), s.named_node("gone"));
    s.named_node("outsider");
    s.act(|state, now| {
        state.create_federation(FederationId(2), "north", String::new(), None, now).unwrap();
        [kept, gone].iter().for_each(|&node| {
            state.change_federation("north", FederationChange::Add(node), now).unwrap()
        });
        state.unregister(gone, "it left", Actor::Node, now);
    });
    let run =
        placed(&mut s, Placement { federation: Some("north".into()), ..Placement::default() });
    assert_says(&s.waits_for(run), &format!("1 of 2 ready; {gone} unregistered"));

    s.act(|state, now| state.change_federation("north", FederationChange::Remove(gone), now))
        .unwrap();
    s.launch(run, Claimant::Launcher);
    s.act(|state, now| state.change_federation("north", FederationChange::Remove(kept), now))
        .unwrap();
    assert_eq!(s.shown(run), [kept]);
    s.give(run, kept);
}

//! Seeded nodes and apps that act like the stock clients, against a server that commits, fails and
//! crashes. `UMBEL_SIM_SEEDS=N` runs N seeds, and `UMBEL_SIM_SEED=S` replays one and prints its events.

mod app;
mod campaign;
mod checks;
mod group;
mod network;
mod node;
mod server;
mod site;
mod store;
mod world;

use std::{collections::BTreeSet, env, panic};

use world::World;

const QUICK_SEEDS: u64 = 48;

/// A simulation that no longer gets this far has stopped testing much.
const MUST_HAPPEN: [&str; 22] = [
    "completed",
    "failed",
    "stopped",
    "short",
    "lingering",
    "stalled",
    "offline",
    "drained",
    "paused",
    "undecided",
    "accepted",
    "refused",
    "out-of-touch",
    "restarted",
    "unregistered",
    "campaign-completed",
    "campaign-failed",
    "campaign-paused",
    "campaign-cancelled",
    "campaign-suspended",
    // A crash, and a reload after a failed commit.
    "stopping",
    "started",
];

/// The same, for what only a run's log tells.
const MUST_BE_LOGGED: [&str; 6] = [
    "resuming after round",
    "starting over from round 1",
    "cannot go on from its checkpoint",
    "resumed with other nodes",
    "has restarted, and goes on",
    "it cannot have its nodes",
];

fn number(variable: &str) -> Option<u64> {
    let text = env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number, not `{text}`")))
}

#[test]
fn every_history_keeps_the_invariants() {
    if let Some(seed) = number("UMBEL_SIM_SEED") {
        World::new(seed, true).play();
        return;
    }
    let mut happened = BTreeSet::new();
    for seed in 0..number("UMBEL_SIM_SEEDS").unwrap_or(0).max(QUICK_SEEDS) {
        match panic::catch_unwind(|| World::new(seed, false).play()) {
            Ok(kinds) => happened.extend(kinds),
            Err(_) => panic!("replay with: UMBEL_SIM_SEED={seed} cargo test -p umbel-run-state"),
        }
    }
    for kind in MUST_HAPPEN.into_iter().chain(MUST_BE_LOGGED) {
        assert!(happened.contains(kind), "no seed led to `{kind}`");
    }
}

#[test]
fn a_seed_replays_the_same_history() {
    let history = || {
        let mut world = World::new(1, false);
        world.play();
        world.server.store.events
    };
    assert_eq!(history(), history());
}

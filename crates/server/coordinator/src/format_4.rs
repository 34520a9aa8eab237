//! The part of the upgrade from format 4 that SQL cannot do, because it has to read FABs.

use std::collections::{HashMap, hash_map::Entry};

use umbel_run_state::{Execution, FabHash, Fingerprint, RunConfig, Simulation, Snapshot};
use umbel_store::{Error, History};
use umbel_wire::flower::fab::Manifest;

use crate::submission::defaults_of;

struct Defaults<'a> {
    history: &'a History,
    known: HashMap<FabHash, RunConfig>,
}

impl Defaults<'_> {
    async fn of(&mut self, fab: FabHash) -> Result<RunConfig, Error> {
        if let Entry::Vacant(entry) = self.known.entry(fab) {
            let manifest = self.history.fab(fab).await?.and_then(|fab| Manifest::read(&fab).ok());
            entry.insert(manifest.as_ref().map(defaults_of).unwrap_or_default());
        }
        Ok(self.known[&fab].clone())
    }
}

/// A campaign that began on Ray must not go on with virtual nodes unnoticed.
fn known_of(fab: FabHash, execution: &Execution) -> Fingerprint {
    Fingerprint {
        engine: execution.simulation.as_ref().map(Simulation::engine),
        ..Fingerprint::of_app(fab)
    }
}

/// Gives each point the config that its last attempt ran with, and each campaign its fingerprints, as
/// far as they can be known. A record is stored that way when it next changes.
pub(crate) async fn complete_campaigns(
    mut snapshot: Snapshot,
    history: &History,
) -> Result<Snapshot, Error> {
    let mut defaults = Defaults { history, known: HashMap::new() };
    let mut used = HashMap::<_, Vec<Fingerprint>>::new();
    for point in snapshot.points.iter_mut().filter(|point| point.ran_with.is_none()) {
        let Some(&id) = point.attempts.last() else { continue };
        let Some(run) = history.run(id).await? else { continue };
        point.ran_with =
            Some(defaults.of(run.app.fab).await?.into_iter().chain(run.config).collect());
        let flwr = run.environment.and_then(|environment| environment.release);
        let fingerprint = Fingerprint { flwr, ..known_of(run.app.fab, &run.options.execution) };
        point.fingerprint = Some(fingerprint.id.clone());
        let known = used.entry(point.campaign).or_default();
        known.retain(|each| each.id != fingerprint.id);
        known.push(fingerprint);
    }
    for campaign in
        snapshot.campaigns.iter_mut().filter(|campaign| campaign.fingerprints.is_empty())
    {
        campaign.defaults = defaults.of(campaign.app.fab).await?;
        let (mut current, earlier): (Vec<_>, _) = used
            .remove(&campaign.id)
            .into_iter()
            .flatten()
            .partition(|each| each.fab == campaign.app.fab);
        campaign.fingerprints = earlier;
        campaign
            .fingerprints
            .push(current.pop().unwrap_or(known_of(campaign.app.fab, &campaign.execution)));
    }
    Ok(snapshot)
}

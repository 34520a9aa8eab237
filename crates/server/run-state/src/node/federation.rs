//! Federations: named sets of nodes, which a placement can refer to.

use std::collections::BTreeSet;

use crate::{
    Execution, FederationId, Incident, NodeId, Placement, Refusal, Settings, Simulation, Time,
    context::Context, table::Table,
};

const MOST_FEDERATIONS: usize = 10_000;
/// The federation of all nodes has a record only to keep its simulation settings.
const DEFAULT: FederationId = FederationId(0);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FederationRecord {
    pub id: FederationId,
    pub name: String,
    pub description: String,
    /// The account that created it, where the server has accounts.
    pub owner: Option<String>,
    /// One that is unregistered stays until it is taken out, so that the set never shrinks in silence.
    pub nodes: BTreeSet<NodeId>,
    /// It takes no new runs and no changes.
    pub archived: bool,
    /// Its runs are simulations, with these settings unless they say otherwise.
    pub simulation: Option<Simulation>,
}

impl FederationRecord {
    fn new(id: FederationId, name: &str) -> Self {
        Self { id, name: name.to_owned(), ..Self::default() }
    }
}

/// What an operator can do to a federation.
#[derive(Clone, Copy, Debug)]
pub enum FederationChange {
    Add(NodeId),
    /// Runs that have been shown the node keep it.
    Remove(NodeId),
    /// Runs that were submitted to the federation go on.
    Archive,
}

#[derive(Default)]
pub struct Federations(Table<FederationId, FederationRecord>);

impl Federations {
    pub fn iter(&self) -> impl Iterator<Item = &FederationRecord> {
        self.0.values().filter(|federation| federation.id != DEFAULT)
    }

    pub fn named(&self, name: &str) -> Result<&FederationRecord, Refusal> {
        (self.iter().find(|federation| federation.name == name))
            .ok_or_else(|| Refusal::UnknownFederation(name.to_owned()))
    }

    fn unarchived(&self, name: &str) -> Result<FederationId, Refusal> {
        match self.named(name)? {
            FederationRecord { archived: true, .. } => Err(Refusal::Archived(name.to_owned())),
            federation => Ok(federation.id),
        }
    }

    /// The simulation settings of a federation, if its runs are simulations. `None` names the
    /// default federation.
    pub fn simulation(&self, name: Option<&str>, settings: &Settings) -> Option<Simulation> {
        let own = name.and_then(|name| self.named(name).ok()?.simulation.clone());
        let default = || self.0.get(&DEFAULT).and_then(|record| record.simulation.clone());
        own.or_else(|| settings.simulation.then(|| default().unwrap_or_else(Simulation::usual)))
    }

    /// Checks that the placement's federation takes runs, and fills in the simulation settings that
    /// the submitter has left to it.
    pub(crate) fn admit(
        &self,
        placement: &Placement,
        asked: Execution,
        cx: &Context,
    ) -> Result<Execution, Refusal> {
        let name = placement.federation.as_deref();
        name.map(|name| self.unarchived(name)).transpose()?;
        let simulation = match (asked.simulation, self.simulation(name, &cx.settings)) {
            (Some(own), base) => Some(own.over(base.unwrap_or_else(Simulation::usual))),
            (None, base) => base,
        };
        let simulation = simulation.map(|settings| Simulation {
            engine: settings.engine.or(Some(cx.settings.engine)),
            ..settings
        });
        Ok(Execution { simulation, ..asked })
    }

    pub(crate) fn create(
        &mut self,
        id: FederationId,
        name: &str,
        description: String,
        simulation: Option<Simulation>,
        cx: &mut Context,
        now: Time,
    ) -> Result<(), Refusal> {
        if self.named(name).is_ok() {
            return Err(Refusal::FederationExists(name.to_owned()));
        }
        if self.0.len() >= MOST_FEDERATIONS {
            return Err(Refusal::TooMany(MOST_FEDERATIONS, "federations"));
        }
        cx.audit(Incident::FederationCreated, name, now);
        let owner = cx.acting.clone();
        self.0.insert(
            id,
            FederationRecord { description, owner, simulation, ..FederationRecord::new(id, name) },
        );
        Ok(())
    }

    pub(crate) fn configure_simulation(
        &mut self,
        name: Option<&str>,
        changes: Simulation,
        cx: &mut Context,
        now: Time,
    ) -> Result<(), Refusal> {
        let id = name.map_or(Ok(DEFAULT), |name| self.unarchived(name))?;
        let shown = name.unwrap_or("default");
        let base = self
            .simulation(name, &cx.settings)
            .ok_or_else(|| Refusal::NoSimulation(shown.to_owned()))?;
        if !self.0.contains_key(&id) {
            self.0.insert(id, FederationRecord::new(id, shown));
        }
        self.0.edit(id).simulation = Some(changes.over(base));
        cx.audit(Incident::SimulationConfigured, shown, now);
        Ok(())
    }

    /// Returns whether anything has changed.
    pub(crate) fn change(&mut self, name: &str, change: FederationChange) -> Result<bool, Refusal> {
        let id = self.unarchived(name)?;
        let record = self.0.edit(id);
        match change {
            FederationChange::Add(node) => Ok(record.nodes.insert(node)),
            FederationChange::Remove(node) if record.nodes.remove(&node) => Ok(true),
            FederationChange::Remove(node) => Err(Refusal::NotAMember(node, name.to_owned())),
            FederationChange::Archive => Ok(!std::mem::replace(&mut record.archived, true)),
        }
    }

    pub(super) fn restore(records: Vec<FederationRecord>) -> Self {
        Self(records.into_iter().map(|record| (record.id, record)).collect())
    }

    pub(super) fn records(&self) -> Vec<FederationRecord> {
        self.0.values().cloned().collect()
    }

    pub(super) fn has_changes(&self) -> bool {
        self.0.is_dirty()
    }

    pub(super) fn take_changes(&mut self, written: &mut Vec<FederationRecord>) {
        // No federation is ever removed.
        self.0.take_changes(written, &mut Vec::new());
    }
}

//! Federations: named sets of nodes, which a placement can refer to.

use std::collections::BTreeSet;

use crate::{FederationId, NodeId, Placement, Refusal, Simulation, State, Time};

const MOST_FEDERATIONS: usize = 10_000;
/// The federation of all nodes has a record only to keep its simulation settings.
const DEFAULT: FederationId = FederationId(0);

#[derive(Clone, Debug, PartialEq)]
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

impl State {
    pub fn federations(&self) -> impl Iterator<Item = &FederationRecord> {
        self.federations.values().filter(|federation| federation.id != DEFAULT)
    }

    pub fn federation(&self, name: &str) -> Result<&FederationRecord, Refusal> {
        (self.federations().find(|federation| federation.name == name))
            .ok_or_else(|| Refusal::UnknownFederation(name.to_owned()))
    }

    fn open_federation(&self, name: &str) -> Result<FederationId, Refusal> {
        match self.federation(name)? {
            FederationRecord { archived: true, .. } => Err(Refusal::Archived(name.to_owned())),
            federation => Ok(federation.id),
        }
    }

    pub(crate) fn require_open_federation(&self, placement: &Placement) -> Result<(), Refusal> {
        placement.federation.iter().try_for_each(|name| self.open_federation(name).map(drop))
    }

    pub fn create_federation(
        &mut self,
        id: FederationId,
        name: &str,
        description: String,
        simulation: Option<Simulation>,
        now: Time,
    ) -> Result<(), Refusal> {
        if self.federation(name).is_ok() {
            return Err(Refusal::FederationExists(name.to_owned()));
        }
        if self.federations.len() >= MOST_FEDERATIONS {
            return Err(Refusal::TooMany(MOST_FEDERATIONS, "federations"));
        }
        self.audit("federation-created", name, now);
        let (name, owner, nodes) = (name.to_owned(), self.acting.clone(), BTreeSet::new());
        let record =
            FederationRecord { id, name, description, owner, nodes, archived: false, simulation };
        self.federations.insert(id, record);
        Ok(())
    }

    /// The settings of a federation whose runs are simulations. `None` names the default one.
    pub fn simulation_in(&self, name: Option<&str>) -> Option<Simulation> {
        let own = name.and_then(|name| self.federation(name).ok()?.simulation.clone());
        let default =
            || self.federations.get(&DEFAULT).and_then(|record| record.simulation.clone());
        own.or_else(|| {
            self.settings.simulation.then(|| default().unwrap_or_else(Simulation::usual))
        })
    }

    pub fn configure_simulation(
        &mut self,
        name: Option<&str>,
        changes: Simulation,
        now: Time,
    ) -> Result<(), Refusal> {
        let id = name.map_or(Ok(DEFAULT), |name| self.open_federation(name))?;
        let shown = name.unwrap_or("default");
        let base =
            self.simulation_in(name).ok_or_else(|| Refusal::NoSimulation(shown.to_owned()))?;
        if !self.federations.contains_key(&id) {
            let (description, nodes) = Default::default();
            let record = FederationRecord {
                id,
                name: shown.to_owned(),
                description,
                owner: None,
                nodes,
                archived: false,
                simulation: None,
            };
            self.federations.insert(id, record);
        }
        self.federations.edit(id).simulation = Some(changes.over(base));
        self.audit("simulation-configured", shown, now);
        Ok(())
    }

    pub fn federate(&mut self, name: &str, node: NodeId, now: Time) -> Result<(), Refusal> {
        let id = self.open_federation(name)?;
        self.find_node(&node.to_string())?;
        if self.federations.edit(id).nodes.insert(node) {
            self.audit("federation-joined", &format!("{} is in {name}", self.name_node(node)), now);
        }
        Ok(())
    }

    /// Runs that have been shown the node keep it.
    pub fn defederate(&mut self, name: &str, node: NodeId, now: Time) -> Result<(), Refusal> {
        let id = self.open_federation(name)?;
        if !self.federations.edit(id).nodes.remove(&node) {
            return Err(Refusal::NotAMember(node, name.to_owned()));
        }
        self.audit("federation-left", &format!("{} is out of {name}", self.name_node(node)), now);
        Ok(())
    }

    /// Runs that were submitted to it go on.
    pub fn archive_federation(&mut self, name: &str, now: Time) -> Result<(), Refusal> {
        let id = self.open_federation(name)?;
        self.federations.edit(id).archived = true;
        self.audit("federation-archived", name, now);
        Ok(())
    }
}

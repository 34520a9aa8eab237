//! What `flwr federation` calls.

use umbel_messages::{FEDERATION, federation_id, federation_name};
use umbel_run_state::{FederationChange, FederationRecord, NodeId, Simulation, State};
use umbel_wire::{Fault, FaultKind, flower::*};

use crate::{access::Caller, flower_views::node_info};

/// Of the newest so many runs, a federation shows its own.
const RECENT_RUNS: u64 = 1000;
const LONGEST_DESCRIPTION: usize = 500;

/// `None` is the default one, which has every node.
fn outline(state: &State, record: Option<&FederationRecord>) -> Federation {
    let name = record.map(|record| record.name.as_str());
    let settings = state.nodes().federations().simulation(name, state.settings());
    Federation {
        name: federation_id(name),
        simulation: settings.is_some(),
        config: settings.map(umbel_messages::simulation_config),
        description: record.map_or("Every node", |record| &record.description).to_owned(),
        archived: record.is_some_and(|record| record.archived),
        ..Federation::default()
    }
}

pub async fn list(caller: Caller, _: Empty) -> Result<ListFederationsResponse, Fault> {
    let listed = caller.coordinator.read(|state, _| {
        let mut named: Vec<_> =
            state.nodes().federations().iter().map(|record| outline(state, Some(record))).collect();
        named.sort_by(|a, b| a.name.cmp(&b.name));
        [vec![outline(state, None)], named].concat()
    });
    Ok(ListFederationsResponse { federations: listed.await? })
}

pub async fn show(
    caller: Caller,
    request: FederationRequest,
) -> Result<ShowFederationResponse, Fault> {
    let (coordinator, name) = (&caller.coordinator, federation_name(&request.federation_name));
    let shown = coordinator.find(|state, _| {
        let record = name.map(|name| state.nodes().federations().named(name)).transpose()?;
        let members = state.nodes().listed().map(|node| &node.record);
        let members = members.filter(|node| record.is_none_or(|f| f.nodes.contains(&node.id)));
        Ok(Federation { nodes: members.map(node_info).collect(), ..outline(state, record) })
    });
    let mut federation = shown.await?;
    federation.runs = (coordinator.runs(Some(RECENT_RUNS), 0).await?.into_iter())
        .filter(|view| view.record.options.placement.federation.as_deref() == name)
        .map(|view| umbel_messages::run(&view.record, view.details))
        .collect();
    Ok(ShowFederationResponse { federation: Some(federation), now: coordinator.now().iso() })
}

pub async fn create(
    caller: Caller,
    request: CreateFederationRequest,
) -> Result<CreateFederationResponse, Fault> {
    let CreateFederationRequest { federation_name: id, description, simulation } = request;

    let name = own_name(&id)?;
    umbel_wire::check_name("federation", name)?;
    // `flwr federation list` would take brackets for markup, and fail for everybody.
    if description.len() > LONGEST_DESCRIPTION
        || description.contains(|letter: char| letter.is_control() || letter == '[')
    {
        return Err(Fault::malformed(format!(
            "a description is one line of at most {LONGEST_DESCRIPTION} bytes, without square brackets"
        )));
    }
    let (coordinator, simulation) = (&caller.coordinator, simulation.then(Simulation::usual));
    coordinator.create_federation(name, description, simulation, caller.name()).await?;
    let created = coordinator
        .find(|state, _| Ok(outline(state, Some(state.nodes().federations().named(name)?))));
    Ok(CreateFederationResponse { federation: Some(created.await?) })
}

pub async fn archive(caller: Caller, request: FederationRequest) -> Result<Empty, Fault> {
    change(&caller, &request.federation_name, FederationChange::Archive).await
}

pub async fn configure_simulation(
    caller: Caller,
    request: ConfigureSimulationRequest,
) -> Result<FederationRequest, Fault> {
    let name = federation_name(&request.federation_name);
    let changes = umbel_messages::simulation(request.config.unwrap_or_default())?;
    require_own(&caller, name).await?;
    caller.coordinator.configure_simulation(name, changes, caller.name()).await?;
    Ok(FederationRequest { federation_name: federation_id(name) })
}

pub async fn add_node(
    caller: Caller,
    FederationNodeRequest { federation_name, node_id }: FederationNodeRequest,
) -> Result<Empty, Fault> {
    change(&caller, &federation_name, FederationChange::Add(NodeId(node_id))).await
}

pub async fn remove_node(
    caller: Caller,
    FederationNodeRequest { federation_name, node_id }: FederationNodeRequest,
) -> Result<Empty, Fault> {
    change(&caller, &federation_name, FederationChange::Remove(NodeId(node_id))).await
}

fn own_name(id: &str) -> Result<&str, Fault> {
    let text = format!("{FEDERATION} always exists and has every node; give another name");
    federation_name(id).ok_or_else(|| Fault::new(FaultKind::Conflict, text))
}

/// The default federation is nobody's.
async fn require_own(caller: &Caller, name: Option<&str>) -> Result<(), Fault> {
    let owner = caller.coordinator.find(|state, _| {
        Ok(name
            .map(|name| state.nodes().federations().named(name))
            .transpose()?
            .and_then(|record| record.owner.clone()))
    });
    caller.require_own(
        owner.await?.as_deref(),
        format!("federation {}", name.unwrap_or(FEDERATION)),
        "change",
    )
}

async fn change(caller: &Caller, id: &str, change: FederationChange) -> Result<Empty, Fault> {
    let name = own_name(id)?;
    require_own(caller, Some(name)).await?;
    caller.coordinator.change_federation(name, change, caller.name()).await.map(|()| Empty {})
}

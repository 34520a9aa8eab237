//! Listings for the `flwr` commands that number their fields otherwise, and do not say who they are.

use std::sync::Arc;

use http::HeaderMap;
use umbel_net::Router;
use umbel_run_state::AccountRole;
use umbel_wire::{
    Fault,
    flower::{
        releases::{Listings, Release},
        *,
    },
};

use crate::{
    Control,
    access::{Caller, routes},
    federations, flower,
};

pub fn amend(router: Router, control: &Arc<Control>) -> Router {
    let viewers = routes(control, "flwr.proto.Control", Some(AccountRole::Viewer));
    let amended =
        match control.assumed_release.map_or(Listings::Current, |release| release.facts().listings)
        {
            Listings::Current => return router,
            Listings::EarlierNodes => viewers.unary("ListNodes", list_nodes),
            Listings::EarlierFederations => viewers
                .unary("ListFederations", list_federations)
                .unary("ShowFederation", show_federation),
        };
    router.with_if(|headers: &HeaderMap| Release::of_caller(headers).is_none(), amended)
}

async fn list_nodes(caller: Caller, request: Empty) -> Result<EarlierListNodesResponse, Fault> {
    let ListNodesResponse { nodes_info, now } = flower::list_nodes(caller, request).await?;
    let nodes = nodes_info.into_iter().map(|node| EarlierNodeInfo {
        node_id: node.node_id,
        owner_aid: node.owner_aid,
        status: node.status,
        registered_at: node.registered_at,
        last_activated_at: node.last_activated_at,
        last_deactivated_at: node.last_deactivated_at,
        heartbeat_interval: node.heartbeat_interval,
    });
    Ok(EarlierListNodesResponse { nodes_info: nodes.collect(), now })
}

fn earlier(Federation { name, nodes, runs, description, .. }: Federation) -> EarlierFederation {
    EarlierFederation { name, nodes, runs, description }
}

async fn list_federations(
    caller: Caller,
    request: Empty,
) -> Result<EarlierListFederationsResponse, Fault> {
    let listed = federations::list(caller, request).await?.federations;
    Ok(EarlierListFederationsResponse { federations: listed.into_iter().map(earlier).collect() })
}

async fn show_federation(
    caller: Caller,
    request: FederationRequest,
) -> Result<EarlierShowFederationResponse, Fault> {
    let ShowFederationResponse { federation, now } = federations::show(caller, request).await?;
    Ok(EarlierShowFederationResponse { federation: federation.map(earlier), now })
}

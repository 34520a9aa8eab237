//! Placement on the command line.

use std::num::NonZeroU32;

use umbel_run_state::{FEDERATION_PREFIX, Placement, Timeout};

use crate::labels::label;

#[derive(clap::Args)]
#[command(next_help_heading = "Placement (each overrides the app's [tool.umbel.placement])")]
pub struct PlacementFlags {
    /// Start only when this many suitable nodes are ready [default: all that are named]
    #[arg(long, value_name = "N")]
    min_nodes: Option<NonZeroU32>,
    /// Use only these nodes, by name or id
    #[arg(long, value_name = "NODE,…", value_delimiter = ',')]
    nodes: Option<Vec<String>>,
    /// Use only nodes with this label; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    labels: Vec<(String, String)>,
    /// Use only the nodes of this federation. With --simulate, it may be one in the app's
    /// pyproject.toml or Flower's config.toml, whose options then apply
    #[arg(long, value_name = "NAME")]
    pub federation: Option<String>,
    /// Fail the run if its nodes have not come by then [default: 1h]
    #[arg(long, value_name = "LIMIT")]
    wait_for_nodes: Option<Timeout>,
}

impl PlacementFlags {
    pub fn placement(&self) -> Placement {
        let federation = self.federation.as_deref();
        Placement {
            min_nodes: self.min_nodes,
            nodes: self.nodes.as_ref().map(|nodes| nodes.iter().cloned().collect()),
            federation: federation.map(|id| id.trim_start_matches(FEDERATION_PREFIX).to_owned()),
            wait: self.wait_for_nodes,
            labels: self.labels.iter().cloned().collect(),
        }
    }
}

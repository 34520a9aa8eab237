//! What the ServerApp and the nodes of a simulation both ask of the server.

use umbel_wire::{
    flower::{Empty, SERVER_NODE_ID},
    umbel::runner::{BroughtNodes, SimulationPlan},
};

use crate::{frames::Batch, link::Rpc};

pub const DESCRIBE: Rpc<Empty, SimulationPlan> =
    Rpc::new("/umbel.v1.runner.SimulationRunner/Describe");
pub const BRING_NODES: Rpc<Empty, BroughtNodes> =
    Rpc::new("/umbel.v1.runner.SimulationRunner/BringNodes");

/// Turns the server's id of a node into the app's, and the other way round.
///
/// Simulations that run at the same time need different ids on the server. Their apps must all see
/// the same ones, or an app that seeds by node id would not repeat.
#[derive(Clone, Copy, Default)]
pub struct IdMask(u64);

impl From<BroughtNodes> for IdMask {
    fn from(brought: BroughtNodes) -> Self {
        Self(brought.id_mask)
    }
}

impl IdMask {
    pub fn of_set(set: u32) -> Self {
        Self(u64::from(set) << 32)
    }

    pub fn node(self, id: u64) -> u64 {
        if id <= SERVER_NODE_ID { id } else { id ^ self.0 }
    }

    pub fn batch(self, mut batch: Batch) -> Batch {
        for message in &mut batch.messages {
            let metadata = &mut message.metadata;
            metadata.src_node_id = self.node(metadata.src_node_id);
            metadata.dst_node_id = self.node(metadata.dst_node_id);
        }
        batch
    }
}

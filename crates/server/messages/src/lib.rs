//! Translation between Flower's messages and Umbel's own types, as far as several APIs share it.
//! Everything a caller sends is validated here, before any transition sees it.

mod blob_pieces;
mod download;
mod envelopes;
mod names;
mod runs;
mod simulation;
mod summary;
mod upload;

pub use download::pull_object;
pub use envelopes::{instructions, object_id, outgoing, reply};
pub use names::{check_name, check_node_name, federation_id, federation_name};
pub use runs::{ACCOUNT_ID, ACCOUNT_NAME, FEDERATION, config, fab, iso, run};
pub use simulation::{simulation, simulation_config};
pub use upload::ObjectPush;

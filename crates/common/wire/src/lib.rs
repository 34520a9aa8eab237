//! What travels between Umbel and its clients: messages, objects, app bundles, signatures and
//! status codes. Nothing here holds state.

pub mod app_signature;
pub mod flower;
pub mod lineage_paths;
mod names;
pub mod nesting;
pub mod retry;
pub mod state_files;
mod status;
pub mod umbel;

pub use names::{NODES_FOLDER, check_name, node_folder};
pub use status::{Audience, Fault, FaultKind};

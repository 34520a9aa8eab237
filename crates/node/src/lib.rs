//! What `umbel node` runs: a [`native`] node, or a [`stock`] SuperNode under supervision. Both join
//! the server in the same way, under a name and a key that outlast the process.

mod identity;
pub mod native;
pub mod stock;
mod upstream;

pub use identity::{Identity, Name};
pub use upstream::NodeOptions;

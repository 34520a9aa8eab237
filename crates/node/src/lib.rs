//! What `umbel node` runs: a [`native`] node, or a [`stock`] SuperNode under supervision. Both join
//! the server in the same way, under a name and a key that outlast the process, and under
//! the rules of their [`site`].

mod files;
mod identity;
pub mod native;
pub mod site;
pub mod stock;
mod upstream;

pub use files::NodeFiles;
pub use identity::{Identity, Name};
pub use upstream::NodeOptions;

//! A campaign file, and the runs that it stands for.

pub mod federations;
mod file;
pub mod folders;
pub mod inputs;
mod origin;
mod overrides;
mod range;
pub mod script;
mod search;
mod sweep;
mod typing;

pub use file::CampaignFile;
pub use origin::{Mistake, Origin};
pub use sweep::Sweep;
pub use typing::conform;

//! A campaign file, the runs that it stands for, and their results, and the hosts that a job runs them on.

pub mod federations;
mod file;
pub mod fingerprint;
pub mod hosts;
mod origin;
mod overrides;
pub mod results;
mod sheet;
mod sweep;
mod typing;

pub use file::CampaignFile;
pub use origin::{Mistake, Origin};
pub use sheet::{Cell, Sheet};
pub use sweep::Sweep;
pub use typing::conform;

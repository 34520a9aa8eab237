//! A campaign file, the runs that it stands for, and their results, and the hosts that a job runs them on.

pub mod best;
pub mod curves;
pub mod federations;
mod file;
pub mod folders;
pub mod hosts;
pub mod inputs;
mod markup;
mod origin;
mod overrides;
mod range;
pub mod results;
mod sheet;
pub mod summary;
mod sweep;
mod typing;

pub use file::CampaignFile;
pub use origin::{Mistake, Origin};
pub use sheet::{Cell, NamedRow, Sheet, csv_lines};
pub use sweep::Sweep;
pub use typing::conform;

//! Translation between the wire's messages and Umbel's own types, as far as several APIs share it.
//! Everything a caller sends is validated here, before any transition sees it.

mod conversions;
mod download;
mod envelopes;
mod evidence;
mod inline;
mod names;
mod runs;
mod simulation;
mod summary;
mod upload;

pub use conversions::{FromProto, ToProto};
pub use download::pull_object;
pub use envelopes::{instructions, kept_error, object_id, outgoing, reply};
pub use evidence::{platform, uses};
pub use inline::{announce_with_objects, outgoing_with_objects};
pub use names::{FEDERATION, federation_id, federation_name};
pub use runs::{ACCOUNT_ID, ACCOUNT_NAME, config, fab, run};
pub use simulation::{simulation, simulation_config, simulation_plan};
pub use upload::ObjectPush;

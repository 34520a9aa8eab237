//! The only door to the state. It applies transitions in memory, writes the rows of many in one
//! transaction, and lets no answer out before everything that it rests on is committed.

mod apps;
mod clock;
mod commit;
mod core;
mod credentials;
mod faults;
mod metrics;
mod nodes;
mod notices;
mod objects;
mod observation;
mod runs;
mod startup;
mod submission;
mod upkeep;

pub use apps::{Claimed, Token};
pub use clock::Clock;
pub use commit::Committer;
pub use faults::{fault, files_fault, store_fault};
pub use nodes::{NodeCaller, unseen_node};
pub use objects::{BlobDraft, Content, Incoming, ObjectCaller, ROW_BYTES};
pub use runs::RunView;
pub use submission::{NewCampaign, place};
pub use umbel_store::{EventFilter, Listing};
pub use upkeep::Pruned;

pub use self::core::{Coordinator, new_federation_id};

//! The only code that changes the state. It has one method for each operation. A method applies its
//! transition in memory, and returns once everything that the answer rests on is committed. The rows
//! of many transitions are written in one database transaction.

mod access;
mod apps;
mod campaigns;
mod clock;
mod committer;
mod contact;
mod error_replies;
mod faults;
mod format_4;
mod launched;
mod logs;
mod maintenance;
mod messages;
mod metrics;
mod nodes;
mod objects;
mod observation;
mod recovery;
mod row_cache;
mod runs;
mod sharing;
mod startup;
mod submission;
#[cfg(test)]
mod tests;
mod transaction;
mod used_files;

pub use access::Token;
pub use apps::Claimed;
pub use clock::Clock;
pub use committer::Committer;
pub use faults::{fault, files_fault, store_fault};
pub use launched::Adoption;
pub use logs::{Backlog, LogExtent};
pub use maintenance::Pruned;
pub use messages::Puller;
pub use nodes::{Admission, NodeCaller, NodeCommand};
pub use objects::{BlobDraft, CheckedObject, Content, ObjectCaller, ROW_BYTES};
pub use runs::RunView;
pub use submission::{
    Checkpointing, MOST_INPUT_BYTES, NewCampaign, check_config_bytes, defaults_of, place,
};
pub use transaction::Coordinator;
pub use umbel_store::{EventFilter, FilePiece, Listing, Model};
pub use used_files::{hash_of, read_used_file};

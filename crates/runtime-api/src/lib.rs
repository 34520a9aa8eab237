//! The API that ServerApps and SuperExecs call.
//!
//! `operations` has one handler for each thing that they do. A dialect is a file beside it that
//! gives those the names and shapes of some Flower releases.

mod operations;
mod scope;
mod server_app_io;
mod tasks;

pub use scope::Scope;
use umbel_coordinator::Coordinator;
use umbel_transport::Router;

/// A batch's envelopes and trees, or the ids of its replies.
const BATCH_BYTES: usize = 256 << 20;
/// One push of log lines, or a result with its context.
const TEXT_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub struct Runtime {
    pub coordinator: Coordinator,
    pub scope: Scope,
}

impl Runtime {
    pub fn router(self) -> Router {
        Router::default()
            .with(tasks::claim_routes(self.clone()))
            .with(tasks::routes(self.clone()))
            .with(server_app_io::routes(self))
    }
}

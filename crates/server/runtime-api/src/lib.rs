//! The API that ServerApps and SuperExecs call.
//!
//! `operations` has one handler for each thing that they do. A file in `dialects`
//! gives those the names and shapes of some Flower releases.

mod checkpoints;
mod claims;
mod dialects;
mod executor;
mod operations;
mod reports;
mod runner;
mod scope;

pub use checkpoints::describe_attempt;
pub use executor::{append, describe_workplace};
pub use operations::Runtime;
pub use scope::Scope;
use umbel_net::Router;

use crate::dialects::{server_app_io, tasks, tasks_1_43};

impl Runtime {
    pub fn router(self) -> Router {
        Router::default()
            .merge(claims::router(&self))
            .with(server_app_io::routes::<false>(self.clone()))
            .with_if(server_app_io::has_token, server_app_io::routes::<true>(self.clone()))
            .with_if(server_app_io::has_token, server_app_io::get_run(self.clone()))
            .with_if(tasks::has_token, tasks::routes(tasks::under_old_name(self.clone())))
            .with(tasks::routes(tasks::under_own_name(self.clone())))
            .with(runner::routes(self.clone()))
            .with(checkpoints::routes(self.clone()))
            .with(executor::routes(self.clone()))
            .with_if(tasks_1_43::is_spoken, tasks_1_43::routes(self))
    }
}

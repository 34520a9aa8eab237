//! The APIs for people: Flower's Control API for the `flwr` command, Umbel's own for `umbel`, and
//! the dashboard.

mod access;
mod campaigns;
mod dashboard;
mod earlier;
mod evidence;
mod federations;
mod figures;
mod flower;
mod flower_logs;
mod flower_views;
mod links;
mod node_logs;
mod nodes;
mod operator;
mod runs;
mod sign_in;
mod storage;
mod views;
mod why;

use std::sync::Arc;

pub use access::{Control, SignIn};
pub use dashboard::metrics_page;
pub use figures::scoring::keep_scoring;
pub use links::LinkBase;
pub use operator::identify;
use umbel_net::Router;

impl Control {
    pub fn router(self: &Arc<Self>) -> Router {
        earlier::amend(flower::router(self), self)
            .merge(operator::router(self))
            .with_pages(dashboard::pages(self))
            .with_pages(storage::downloads(self))
            .with_pages(sign_in::login_page())
    }

    /// Only the dashboard, and only for those who have this token.
    pub fn pages_for(self: &Arc<Self>, token: &umbel_coordinator::Token) -> Router {
        Router::default()
            .with_pages(dashboard::pages_for(self, token))
            .with_pages(storage::downloads(self))
    }
}

//! Finds, submits, reads and steers campaigns.

mod calls;
mod locate;
mod request;

pub use calls::{Forecast, fetch, forecast, list, outcome};
pub use locate::{Located, read_file};
pub use request::{Prepared, prepare};

//! What the page asks of a view, and how times are given to it.

use serde::Deserialize;

/// Each view reads the parts that it knows.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ViewQuery {
    /// A run, a node or a campaign.
    pub id: String,
    pub state: Option<String>,
    pub search: String,
    /// Groups of a campaign's runs, such as `1,2 3,4`.
    pub groups: String,
    pub skip: usize,
    pub before: Option<i64>,
    pub after: i64,
}

/// As browsers count time.
pub fn millis(time: umbel_run_state::Time) -> i64 {
    time.0 / 1000
}

//! Every mistake in a campaign is told with its place.

use std::fmt;

/// Where something was written.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Origin {
    File(String),
    #[display("{_0}, line {_1}")]
    Line(String, usize),
    #[display("override `{_0:.200}`")]
    Override(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{origin}: {text}")]
pub struct Mistake {
    pub origin: Origin,
    pub text: String,
}

impl Origin {
    pub fn mistake(&self, text: impl fmt::Display) -> Mistake {
        Mistake { origin: self.clone(), text: text.to_string() }
    }
}

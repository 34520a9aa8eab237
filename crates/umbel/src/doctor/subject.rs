//! What is examined: an address, and the client to play there.

use std::time::Duration;

use http::HeaderValue;
use umbel_net::{ClientTls, ForwardProxy};

use crate::doctor::NodeKey;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, derive_more::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase")]
pub enum WantedApi {
    #[display("the Fleet API (for SuperNodes)")]
    Fleet,
    #[display("the Control API (for the CLI)")]
    Control,
    #[display("the Runtime API (for SuperExecs)")]
    Runtime,
}

impl WantedApi {
    pub const ALL: [Self; 3] = [Self::Fleet, Self::Control, Self::Runtime];

    /// As in `probe.proto`.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// How long to wait before calling it a failure.
#[derive(Clone, Copy)]
pub struct Timeouts {
    pub connect: Duration,
    pub answer: Duration,
    pub upload: Duration,
}

impl Timeouts {
    pub fn of(answer: Duration) -> Self {
        Self { connect: answer, answer, upload: answer.saturating_mul(12) }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self::of(Duration::from_secs(10))
    }
}

/// An address, and the client to play there.
pub struct Subject {
    /// `HOST:PORT`
    pub address: String,
    /// `None` for plaintext.
    pub tls: Option<ClientTls>,
    pub proxy: Option<ForwardProxy>,
    /// What the port must serve. If empty, Fleet or Control will do.
    pub apis: Vec<WantedApi>,
    /// Whether it is a problem to have no key where nodes need one.
    pub is_node: bool,
    pub key: Option<NodeKey>,
    /// An `Authorization` header.
    pub token: Option<HeaderValue>,
    pub timeouts: Timeouts,
}

impl Subject {
    pub(crate) fn host(&self) -> &str {
        self.address.rsplit_once(':').map_or(&self.address, |(host, _)| host)
    }
}

//! What a run ran with, between the wire and the state.

use umbel_run_state::{Checkout, Platform, PlatformRecord, Use};
use umbel_wire::{Fault, umbel as proto};

use crate::{FromProto, ToProto};

/// Room for several thousand packages.
const MOST_PLATFORM_BYTES: usize = 256 << 10;

/// Reads the JSON that the runner writes.
pub fn platform(json: &str) -> Result<Platform, Fault> {
    if json.len() > MOST_PLATFORM_BYTES {
        return Err(Fault::malformed(format!(
            "a platform has at most {MOST_PLATFORM_BYTES} bytes"
        )));
    }
    serde_json::from_str(json).map_err(Fault::malformed)
}

/// Reads the JSON that the runner writes. What cannot be read might have named any file.
pub fn uses(lines: &[String]) -> Vec<Use> {
    lines.iter().map(|json| serde_json::from_str(json).unwrap_or(Use::Unseen)).collect()
}

impl ToProto for PlatformRecord {
    type Proto = proto::Platform;

    fn to_proto(&self) -> proto::Platform {
        let Platform { host, job, python, gpus, cuda_visible_devices, packages } =
            self.platform.clone();
        let node = self.node.clone();
        proto::Platform { node, host, job, python, gpus, cuda_visible_devices, packages }
    }
}

impl ToProto for Checkout {
    type Proto = proto::Checkout;

    fn to_proto(&self) -> proto::Checkout {
        proto::Checkout { commit: self.commit.clone(), dirty: self.is_dirty }
    }
}

impl FromProto<proto::Checkout> for Checkout {
    fn from_proto(proto::Checkout { commit, dirty }: proto::Checkout) -> Result<Self, Fault> {
        if !matches!(commit.len(), 40 | 64) || !commit.bytes().all(|b| b.is_ascii_hexdigit()) {
            return Err(Fault::malformed("a commit is 40 or 64 hexadecimal digits"));
        }
        Ok(Self { commit, is_dirty: dirty })
    }
}

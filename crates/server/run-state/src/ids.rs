//! Identifiers.

use std::{fmt, str::FromStr};

macro_rules! number_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, derive_more::Display, derive_more::FromStr)]
        pub struct $name(pub u64);
    };
}

/// The nodes of a simulation have no records. Their ids and names follow from their partitions.
impl NodeId {
    /// Flower reserves the ids 0 and 1.
    pub fn simulated(partition: u32) -> Self {
        Self(u64::from(partition) + 2)
    }

    pub fn simulated_partition(self) -> Option<u32> {
        self.0.checked_sub(2)?.try_into().ok()
    }

    /// In format 5, simulations that ran at the same time differ in the upper half of their ids.
    pub fn simulated_name(self) -> String {
        format!("{SIMULATED}:{}", (self.0 as u32).wrapping_sub(2))
    }
}

/// Starts the name of a simulated node.
pub const SIMULATED: &str = "virtual";

macro_rules! hex_id {
    ($(#[$doc:meta])* $name:ident, $len:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; $len]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut text = [0; 2 * $len];
                hex::encode_to_slice(self.0, &mut text).map_err(|_| fmt::Error)?;
                f.write_str(str::from_utf8(&text).map_err(|_| fmt::Error)?)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = hex::FromHexError;

            fn from_str(text: &str) -> Result<Self, hex::FromHexError> {
                hex::FromHex::from_hex(text).map(Self)
            }
        }
    };
}

number_id!(NodeId);
number_id!(RunId);
number_id!(CampaignId);
number_id!(FederationId);
number_id!(
    /// Tells a node's latest pull from earlier ones that are still held.
    PullId
);

hex_id!(
    /// The SHA-256 of an object.
    ObjectId,
    32
);
hex_id!(FabHash, 32);
hex_id!(
    /// The fingerprint of a node's public key.
    KeyId,
    32
);
hex_id!(
    /// The SHA-256 of a ServerApp's token. The token itself is never stored.
    TokenHash,
    32
);
hex_id!(
    /// Unique to one upload, so that a late delete cannot remove a new copy of the same object.
    BlobName,
    16
);

/// A message is known by the id of its root object.
pub type MessageId = ObjectId;

impl ObjectId {
    pub(crate) const MIN: Self = Self([0; 32]);
    pub(crate) const MAX: Self = Self([0xff; 32]);
}

impl serde::Serialize for FabHash {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for FabHash {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

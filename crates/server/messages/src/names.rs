//! The names of federations, which Flower writes with an account in front.

use umbel_run_state::FEDERATION_PREFIX;

/// Flower's clients know the default federation by this name.
pub const FEDERATION: &str = "@none/default";

/// `None` for the default federation, which has every node.
pub fn federation_name(id: &str) -> Option<&str> {
    Some(id.strip_prefix(FEDERATION_PREFIX).unwrap_or(id))
        .filter(|name| !["", "default"].contains(name))
}

pub fn federation_id(name: Option<&str>) -> String {
    name.map_or(FEDERATION.to_owned(), |name| format!("{FEDERATION_PREFIX}{name}"))
}

//! The names that callers give to things.

use umbel_run_state::FEDERATION_PREFIX;
use umbel_wire::Fault;

use crate::FEDERATION;

pub fn check_node_name(name: &str) -> Result<(), Fault> {
    check_name("node", name)
}

/// A name of digits alone could be taken for an id, and one of dots alone for a folder.
pub fn check_name(of: &str, name: &str) -> Result<(), Fault> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let is_number = name.bytes().all(|byte| byte.is_ascii_digit());
    if is_plain && name.len() <= 64 && !is_number && ![".", ".."].contains(&name) {
        return Ok(());
    }
    Err(Fault::malformed(format!(
        "a {of}'s name is 1 to 64 of A-Z a-z 0-9 . _ - and not all digits"
    )))
}

/// `None` for the default federation, which has every node.
pub fn federation_name(id: &str) -> Option<&str> {
    Some(id.strip_prefix(FEDERATION_PREFIX).unwrap_or(id))
        .filter(|name| !["", "default"].contains(name))
}

pub fn federation_id(name: Option<&str>) -> String {
    name.map_or(FEDERATION.to_owned(), |name| format!("{FEDERATION_PREFIX}{name}"))
}

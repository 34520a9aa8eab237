//! What callers say of nodes.

use umbel_wire::Fault;

/// A name of digits alone could be taken for an id.
pub fn check_node_name(name: &str) -> Result<(), Fault> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_plain && name.len() <= 64 && !name.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok(());
    }
    Err(Fault::malformed("a node's name is 1 to 64 of A-Z a-z 0-9 . _ - and not all digits"))
}

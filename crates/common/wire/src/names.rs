//! The one rule for the names of nodes, federations and campaigns.

use crate::Fault;

/// `of` says what is being named. A name is safe as a file name, and cannot be taken for an id.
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

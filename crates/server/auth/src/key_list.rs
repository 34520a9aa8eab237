//! Files of OpenSSH public keys: one `.pub` file, or the list of `--auth-list-public-keys`.

use umbel_wire::flower::signature::PublicKey;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: `{start}` {problem}")]
pub struct KeyListError {
    pub line: usize,
    start: String,
    problem: &'static str,
}

/// Keys are separated by commas, semicolons, tabs or line ends, and may be quoted or followed by a
/// comment. Blank lines and those that start with `#` are skipped. Anything else is an error, so
/// that no node is locked out in silence.
pub fn parse_key_list(text: &str) -> Result<Vec<PublicKey>, KeyListError> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines =
        (1..).zip(text.split(['\n', '\r'])).filter(|(_, line)| !line.trim_start().starts_with('#'));
    let mut keys = Vec::new();
    for (line, text) in lines {
        let fields =
            text.split([',', ';', '\t']).map(|field| field.trim().trim_matches('"').trim());
        for field in fields.filter(|field| !field.is_empty()) {
            let error =
                |problem| KeyListError { line, start: field.chars().take(24).collect(), problem };
            keys.push(parse_key(field).map_err(error)?);
        }
    }
    Ok(keys)
}

fn parse_key(field: &str) -> Result<PublicKey, &'static str> {
    const NOT_A_KEY: &str =
        "is not an OpenSSH ECDSA public key, as `ssh-keygen -t ecdsa -b 384` writes to a .pub file";
    let words: Vec<_> = field.split_whitespace().collect();
    let (key, comment) = words.split_at_checked(2).ok_or(NOT_A_KEY)?;
    if comment.iter().any(|word| word.contains("ecdsa-sha2-")) {
        return Err("runs into the next key; put a comma or a line end between keys");
    }
    let key = ssh_key::PublicKey::from_openssh(&key.join(" ")).map_err(|_| NOT_A_KEY)?;
    let point = key.key_data().ecdsa().ok_or(NOT_A_KEY)?.as_sec1_bytes();
    PublicKey::from_bytes(point).map_err(|_| NOT_A_KEY)
}

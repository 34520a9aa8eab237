//! The arguments of a script, in which `{KEY}` stands for a value of the run's config.

/// The keys that an argument names. `{{` and `}}` stand for braces.
pub(crate) fn keys_in(argument: &str) -> Result<Vec<&str>, String> {
    let (mut keys, mut rest) = (Vec::new(), argument);
    while let Some(at) = rest.find(['{', '}']) {
        rest = &rest[at..];
        rest = match rest.split_once('}') {
            _ if rest.starts_with("{{") || rest.starts_with("}}") => &rest[2..],
            Some((key, after)) if key.len() > 1 && !key[1..].contains('{') => {
                keys.push(&key[1..]);
                after
            }
            _ => {
                return Err(format!(
                    "`{argument:.80}` has a lone brace; write {{{{ or }}}} for one"
                ));
            }
        };
    }
    Ok(keys)
}

/// An argument that names no key, whatever it holds.
pub fn literal(argument: &str) -> String {
    argument.replace('{', "{{").replace('}', "}}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_single_braces_name_keys() {
        assert_eq!(keys_in("--opt={{lr:{lr},b:{a.b}}}").unwrap(), ["lr", "a.b"]);
        assert!(keys_in(&literal("{lr}}{")).unwrap().is_empty());
        assert!(["{", "a}", "{}", "{a{b}"].iter().all(|text| keys_in(text).is_err()));
    }
}

//! A config value takes the type of the app's default for its key.

use umbel_run_state::ConfigValue;

/// `spelling` is the value as it was written, which is what a key for text gets: `1.10` stays `1.10`.
pub fn conform(
    key: &str,
    value: &ConfigValue,
    spelling: &str,
    default: &toml::Value,
) -> Result<ConfigValue, String> {
    use ConfigValue::{Bool, Float, Integer, Text};
    let wanted = match (default, value) {
        (toml::Value::String(_), Bool(_) | Integer(_) | Float(_)) => {
            return Ok(Text(spelling.to_owned()));
        }
        (toml::Value::Boolean(_), Text(text)) if let Ok(flag) = text.to_lowercase().parse() => {
            return Ok(Bool(flag));
        }
        (toml::Value::Boolean(_), Text(_) | Integer(_) | Float(_)) => "true or false",
        (toml::Value::Integer(_) | toml::Value::Float(_), Text(_) | Bool(_)) => "a number",
        _ => return Ok(value.clone()),
    };
    let given = match value {
        Text(text) => format!("the text {text:?}"),
        other => other.to_string(),
    };
    Err(format!("`{key}` is {given}, but the app's default is {default}: give {wanted}"))
}

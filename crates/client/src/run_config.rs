//! `--run-config` and `--node-config`, in the forms that Flower takes: `key=value` pairs, or a TOML file.

use std::{collections::BTreeMap, fs, ops::Range};

use regex_lite::Regex;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};
use umbel_campaign::conform;
use umbel_run_state::{ConfigValue, RunConfig};
use umbel_wire::{
    flower::fab::{Manifest, flatten},
    nesting,
};

/// Each value with its spelling.
#[derive(Debug, Default, PartialEq)]
pub struct Overrides(BTreeMap<String, (ConfigValue, String)>);

/// Is displayed as the flag's name.
#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Whose {
    #[strum(serialize = "run-config")]
    Run,
    #[strum(serialize = "node-config")]
    Node,
    Devices,
}

impl Overrides {
    /// Later values replace earlier ones.
    pub fn parse(arguments: &[String]) -> Result<Self, String> {
        Self::read(Whose::Run, arguments)
    }

    /// A node config has no defaults to give its values their types.
    pub fn of_node(arguments: &[String]) -> Result<RunConfig, String> {
        Self::read(Whose::Node, arguments).map(Self::values)
    }

    pub fn of_devices(pairs: &str) -> Result<RunConfig, String> {
        Self::read(Whose::Devices, &[pairs.to_owned()]).map(Self::values)
    }

    fn values(self) -> RunConfig {
        self.0.into_iter().map(|(key, (value, _))| (key, value)).collect()
    }

    fn read(whose: Whose, arguments: &[String]) -> Result<Self, String> {
        let pair = Regex::new(r#"^([^\s=]+)\s*=\s*('[^']*'|"(?:[^"\\]|\\.)*"|\S+)\s*"#)
            .expect("the pattern is valid");
        let mut overrides = Self::default();
        for argument in arguments {
            if argument.ends_with(".toml") && !argument.contains('=') {
                let bytes = fs::read(argument)
                    .map_err(|error| format!("cannot read {argument}: {error}"))?;
                let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else {
                    return Err(format!("{argument} is not UTF-8; save the file as UTF-8"));
                };
                nesting::check(&text).map_err(|deep| format!("{argument}: {deep}"))?;
                overrides.add(&text, |error| format!("{argument}: {error}"))?;
                continue;
            }
            let mut rest = argument.trim_start();
            while !rest.is_empty() {
                let found = pair
                    .captures(rest)
                    .ok_or_else(|| format!("--{whose}: `{rest}` is not key=value"))?;
                nesting::check(&found[0]).map_err(|deep| format!("--{whose}: {deep}"))?;
                let (key, value) = (&found[1], &found[2]);
                // Python's spelling is text to TOML, and becomes a boolean where the default is one.
                let quote = if ["True", "False"].contains(&value) && whose == Whose::Run {
                    "'"
                } else {
                    ""
                };
                overrides.add(&format!("{key} = {quote}{value}{quote}"), |_| {
                    format!("--{whose}: `{key}={value}` is not a number, true, false or quoted text, as in {key}=\"text\"")
                })?;
                rest = &rest[found[0].len()..];
            }
        }
        Ok(overrides)
    }

    fn add(
        &mut self,
        text: &str,
        explain: impl Fn(toml::de::Error) -> String,
    ) -> Result<(), String> {
        let text = text.trim_start_matches('\u{feff}');
        let mut spans = BTreeMap::new();
        find_spans("", DeTable::parse(text).map_err(&explain)?.get_ref(), &mut spans);
        for (key, value) in flatten(text.parse().map_err(&explain)?) {
            let value = value.try_into().map_err(|_| {
                format!("config key `{key}` must be a bool, an integer, a float or a string")
            })?;
            let spelling = text[spans[&key].clone()].to_owned();
            self.0.insert(key, (value, spelling));
        }
        Ok(())
    }

    /// Checks that the app has every key, and gives each value the type of the app's default.
    pub fn conform(self, app: &Manifest) -> Result<RunConfig, String> {
        let entries = self.0.into_iter().map(|(key, (value, spelling))| {
            app.check_override(&key).map_err(|error| error.to_string())?;
            let conformed =
                app.config.get(&key).map(|default| conform(&key, &value, &spelling, default));
            conformed.unwrap_or(Ok(value)).map(|value| (key, value))
        });
        entries.collect()
    }
}

/// Where each value stands, by its key with dots.
fn find_spans(prefix: &str, table: &DeTable<'_>, spans: &mut BTreeMap<String, Range<usize>>) {
    for (key, value) in table {
        match Spanned::get_ref(value) {
            DeValue::Table(inner) => find_spans(&format!("{prefix}{key}."), inner, spans),
            _ => _ = spans.insert(format!("{prefix}{key}"), value.span()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(arguments: &[&str]) -> Result<RunConfig, String> {
        let parsed =
            Overrides::parse(&arguments.iter().map(|&a| a.to_owned()).collect::<Vec<_>>())?;
        Ok(parsed.0.into_iter().map(|(key, (value, _))| (key, value)).collect())
    }

    #[test]
    fn reads_pairs_with_quotes_and_dots() {
        let got = config(&[r#"a=1 b="x y=\"z\"" opt.lr = 1e-3"#, "a=2 c='d.toml'"]).unwrap();
        assert_eq!(
            got,
            toml::from_str("a = 2\nb = 'x y=\"z\"'\n'opt.lr' = 0.001\nc = 'd.toml'").unwrap()
        );
    }

    #[test]
    fn drops_nothing_in_silence() {
        assert!(config(&["a=1 stray"]).unwrap_err().contains("`stray`"));
        assert!(config(&["name=bare"]).unwrap_err().contains("name=\"text\""));
    }

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let file = tempfile::Builder::new().suffix(".toml").tempfile().unwrap();
        fs::write(&file, "\u{feff}[opt]\r\nlr = 0.5\r\n").unwrap();
        assert_eq!(config(&[file.path().to_str().unwrap()]), config(&["opt.lr=0.5"]));
    }
}

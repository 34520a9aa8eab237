//! `--run-config`, in the forms that `flwr run` takes: `key=value` pairs, or a TOML file.

use std::fs;

use regex_lite::Regex;
use toml::Table;
use umbel_run_state::RunConfig;
use umbel_wire::{flower::fab::flatten, nesting};

/// Later values replace earlier ones.
pub fn parse(arguments: &[String]) -> Result<RunConfig, String> {
    let pair = Regex::new(r#"^([^\s=]+)\s*=\s*('[^']*'|"(?:[^"\\]|\\.)*"|\S+)\s*"#)
        .expect("the pattern is valid");
    let mut config = Table::new();
    for argument in arguments {
        if argument.ends_with(".toml") && !argument.contains('=') {
            let text = fs::read_to_string(argument)
                .map_err(|error| format!("cannot read {argument}: {error}"))?;
            nesting::check(&text).map_err(|deep| format!("{argument}: {deep}"))?;
            config.extend(flatten(text.parse().map_err(|error| format!("{argument}: {error}"))?));
            continue;
        }
        let mut rest = argument.trim_start();
        while !rest.is_empty() {
            let found = pair
                .captures(rest)
                .ok_or_else(|| format!("--run-config: `{rest}` is not key=value"))?;
            nesting::check(&found[0]).map_err(|deep| format!("--run-config: {deep}"))?;
            let (key, value) = (&found[1], &found[2]);
            config.extend(flatten(format!("{key} = {value}").parse().map_err(|_| {
                format!("--run-config: `{key}={value}` is not a number, true, false or quoted text, as in {key}=\"text\"")
            })?));
            rest = &rest[found[0].len()..];
        }
    }
    let entries = config.into_iter().map(|(key, value)| match value.try_into() {
        Ok(value) => Ok((key, value)),
        Err(_) => {
            Err(format!("run config key `{key}` must be a bool, an integer, a float or a string"))
        }
    });
    entries.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(arguments: &[&str]) -> Result<RunConfig, String> {
        parse(&arguments.iter().map(|&a| a.to_owned()).collect::<Vec<_>>())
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

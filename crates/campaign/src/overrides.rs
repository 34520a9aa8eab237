//! `lr=0.1,0.01` on the command line.

use std::collections::HashSet;

use serde::de::DeserializeOwned;
use toml::de::DeValue;
use umbel_run_state::{ConfigValue, RunConfig, call_of};

use crate::{
    Mistake, Origin, Sweep,
    file::exactly,
    range::range,
    sweep::{Axis, Setting},
};

fn as_toml<T: DeserializeOwned>(text: &str) -> Option<T> {
    exactly(&DeValue::parse(text).ok()?)
}

/// TOML values, or else bare words, which are text. The brackets of a list may be there. Each
/// comes with its spelling.
pub(crate) fn values(text: &str) -> Result<Vec<(ConfigValue, String)>, &'static str> {
    let text = call_of("choice", text).unwrap_or(text);
    let text = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let list = format!("[{text}]");
    if let Ok(parsed) = DeValue::parse(&list)
        && let (Some(values), Some(items)) =
            (exactly::<Vec<ConfigValue>>(&parsed), parsed.get_ref().as_array())
    {
        return Ok(values
            .into_iter()
            .zip(items.iter().map(|item| list[item.span()].to_owned()))
            .collect());
    }
    let words = text.split(',').map(str::trim).map(|word| match as_toml(word) {
        Some(value) => Ok(value),
        None if word.is_empty() => Err("a value is missing between two commas"),
        None if word.contains(['"', '\'']) => Err("quote either all of its text values, or none"),
        // As in `.5`, which TOML does not take for a number.
        None => Ok(match word.parse() {
            Ok(number) if word.trim_start_matches('-').starts_with('.') => {
                ConfigValue::Float(number)
            }
            _ => ConfigValue::Text(word.to_owned()),
        }),
    });
    words.zip(text.split(',')).map(|(value, word)| Ok((value?, word.trim().to_owned()))).collect()
}

impl Sweep {
    /// Replaces the key wherever the file has it. Several values sweep it.
    pub fn apply(&mut self, text: &str) -> Result<(), Mistake> {
        let origin = Origin::Override(text.to_owned());
        let (key, list) =
            text.split_once('=').ok_or_else(|| origin.mistake("give KEY=VALUE or KEY=A,B,C"))?;
        let key = key.trim();
        umbel_wire::nesting::check(text).map_err(|deep| origin.mistake(deep))?;
        let setting = |(value, spelling)| Setting {
            key: key.to_owned(),
            value,
            spelling,
            origin: origin.clone(),
        };
        let axis = match range(list) {
            Some(values) => Axis::of_range(key, values, origin.clone())?,
            None => {
                let values = values(list.trim()).map_err(|text| origin.mistake(text))?;
                Axis::new(key, values.into_iter().map(setting).collect(), origin.clone())?
            }
        };

        self.config.retain(|setting| setting.key != key);
        self.search.iter_mut().for_each(|search| search.space.retain(|it| it.key != key));
        if self.runs.iter().any(|run| run.keys().any(|own| own == key)) {
            // Runs that differed only in this key are now one.
            let mut seen = HashSet::new();
            self.runs.retain_mut(|run| {
                run.settings.retain(|setting| setting.key != key);
                run.axes.retain(|axis| axis.key != key);
                let swept = run.axes.iter().flat_map(|axis| &axis.values);
                let mut pairs: Vec<_> =
                    run.settings.iter().chain(swept).map(|s| (&s.key, &s.value)).collect();
                pairs.sort_by_key(|&(key, _)| key);
                seen.insert(format!("{pairs:?}"))
            });
        }
        match self.axes.iter_mut().find(|old| old.key == key) {
            Some(old) => *old = axis,
            None => self.axes.push(axis),
        }
        Ok(())
    }

    /// Adds configs that a program has chosen, from a JSON list of objects. Like a search's trials, each
    /// is run with every combination of the rest.
    pub fn add_trials(&mut self, json: &[u8]) -> Result<(), Mistake> {
        let origin = Origin::File("the further configs".to_owned());
        let configs: Vec<RunConfig> = serde_json::from_slice(json)
            .map_err(|_| origin.mistake("each must be a dict of numbers, booleans and texts"))?;
        let setting = |(key, value): (String, ConfigValue)| Setting::new(&key, value, &origin);
        self.further
            .extend(configs.into_iter().map(|config| config.into_iter().map(setting).collect()));
        Ok(())
    }
}

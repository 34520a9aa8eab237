//! Reads a campaign file.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
};

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use toml::{
    Spanned,
    de::{DeTable, DeValue, ValueDeserializer},
};
use umbel_run_state::{Execution, Placement, Policy, Simulation};
use umbel_wire::nesting;

use crate::{
    Mistake, Origin, Sweep,
    range::range,
    sweep::{Axis, Run, Setting},
};

const NO_LISTS: &str = "is a list, which a run config cannot hold; values to try go under [sweep], as a list of single values";
const SCALARS: &str = "must be true, false, a 64-bit integer, a float or quoted text";

#[derive(Debug)]
pub struct CampaignFile {
    pub path: PathBuf,
    pub name: String,
    /// From the working directory.
    pub app: PathBuf,
    /// Patterns of further files that the results depend on, and the folder that they start from.
    pub inputs: Vec<String>,
    pub folder: PathBuf,
    pub placement: Placement,
    pub execution: Execution,
    pub policy: Policy,
    pub sweep: Sweep,
    /// Where these keys are given.
    pub name_origin: Origin,
    pub app_origin: Origin,
    pub inputs_origin: Origin,
}

/// The last three are read with their lines, apart from this.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Outline {
    name: String,
    app: PathBuf,
    #[serde(default)]
    inputs: Vec<String>,
    #[serde(default)]
    placement: Placement,
    #[serde(default)]
    policy: Policy,
    #[serde(rename = "app-env")]
    app_env: Option<String>,
    simulation: Option<Simulation>,
    #[serde(rename = "config")]
    _config: Option<IgnoredAny>,
    #[serde(rename = "sweep")]
    _sweep: Option<IgnoredAny>,
    #[serde(rename = "runs")]
    _runs: Option<IgnoredAny>,
}

type SpannedValue<'a> = Spanned<DeValue<'a>>;

struct Source {
    file: String,
    text: String,
    /// Where each line ends.
    breaks: Vec<usize>,
}

impl CampaignFile {
    pub fn read(path: &Path) -> Result<Self, Mistake> {
        let whole = Origin::File(path.display().to_string());
        let bytes = fs::read(path).map_err(|error| whole.mistake(error))?;
        Self::parse(path, &bytes)
    }

    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Mistake> {
        let (text, _, is_garbled) = encoding_rs::UTF_8.decode(bytes);
        let text = &text.replace("\r\n", "\n");
        let breaks = text.match_indices('\n').map(|(at, _)| at).collect();
        let source = Source { file: path.display().to_string(), text: text.clone(), breaks };
        if let Some(at) = text.find(char::REPLACEMENT_CHARACTER).filter(|_| is_garbled) {
            return Err(source.at(at..at).mistake("this is not UTF-8; save the file as UTF-8"));
        }
        nesting::check(text).map_err(|deep| source.at(deep.offset..deep.offset).mistake(deep))?;
        let Outline { name, app, inputs, placement, policy, app_env, simulation, .. } =
            toml::from_str(text).map_err(|error| source.relay(&error))?;
        let root = DeTable::parse(text).map_err(|error| source.relay(&error))?.into_inner();
        let origin = |key| source.at(root.get(key).map_or(0..0, Spanned::span));
        placement.check().map_err(|text| origin("placement").mistake(text))?;

        simulation
            .iter()
            .try_for_each(Simulation::check)
            .map_err(|text| origin("simulation").mistake(text))?;
        let execution = Execution { app_env, simulation };
        let mut sweep = Sweep::default();
        if let Some(config) = root.get("config") {
            sweep.config = source.settings("[config]", config)?;
        }
        if let Some(axes) = root.get("sweep") {
            sweep.axes = source.axes(axes)?;
        }
        if let Some(runs) = root.get("runs") {
            sweep.runs = source.runs(runs)?;
        }
        let folder = path.parent().unwrap_or(path).to_owned();
        let (app, inputs_origin) = (folder.join(app), origin("inputs"));
        let (name_origin, app_origin) = (origin("name"), origin("app"));
        Ok(Self {
            path: path.to_owned(),
            name,
            app,
            inputs,
            folder,
            placement,
            execution,
            policy,
            sweep,
            name_origin,
            app_origin,
            inputs_origin,
        })
    }
}

/// By itself, serde would round an integer that is too large to a float.
pub(crate) fn exactly<T: DeserializeOwned>(value: &SpannedValue<'_>) -> Option<T> {
    toml::Value::deserialize(ValueDeserializer::from(value.clone())).ok()?;
    T::deserialize(ValueDeserializer::from(value.clone())).ok()
}

impl Source {
    fn at(&self, span: Range<usize>) -> Origin {
        Origin::Line(self.file.clone(), self.breaks.partition_point(|&at| at < span.start) + 1)
    }

    fn relay(&self, error: &toml::de::Error) -> Mistake {
        // Serde names types as Rust does.
        let text = (error.message().replace("a nonzero u32", "a whole number from 1"))
            .replace("expected u8", "expected a whole number from 0 to 255")
            .replace("struct Placement", "a table")
            .replace("struct Policy", "a table")
            .replace("struct Simulation", "a table")
            .replace("expected u32", "expected a whole number from 0")
            .replace("expected f32", "expected a number")
            .replace(" field `", " key `");
        match error.span() {
            Some(span) if !text.starts_with("missing key") => self.at(span).mistake(text),
            _ => Origin::File(self.file.clone()).mistake(text),
        }
    }

    /// In the file's order, with the keys of nested tables joined by dots as Flower does.
    fn leaves<'v>(
        &self,
        what: &str,
        table: &'v SpannedValue<'v>,
    ) -> Result<Vec<(String, &'v SpannedValue<'v>)>, Mistake> {
        let Some(entries) = table.get_ref().as_table() else {
            return Err(self.at(table.span()).mistake(format!("{what} must be a table")));
        };
        let mut leaves = Vec::new();
        for (key, value) in entries {
            if value.get_ref().is_table() {
                let inner = self.leaves(what, value)?.into_iter();
                leaves.extend(inner.map(|(rest, leaf)| (format!("{key}.{rest}"), leaf)));
            } else {
                leaves.push((key.to_string(), value));
            }
        }
        leaves.sort_by_key(|(_, value)| value.span().start);
        Ok(leaves)
    }

    fn setting(&self, key: &str, value: &SpannedValue<'_>) -> Result<Setting, Mistake> {
        let origin = self.at(value.span());
        let Some(parsed) = exactly(value) else {
            let rule = if value.get_ref().is_array() { NO_LISTS } else { SCALARS };
            return Err(origin.mistake(format!("`{key}` {rule}")));
        };
        let spelling = self.text[value.span()].to_owned();
        Ok(Setting { key: key.to_owned(), value: parsed, spelling, origin })
    }

    fn settings<'v>(
        &self,
        what: &str,
        table: &'v SpannedValue<'v>,
    ) -> Result<Vec<Setting>, Mistake> {
        self.leaves(what, table)?.iter().map(|(key, value)| self.setting(key, value)).collect()
    }

    fn axes<'v>(&self, table: &'v SpannedValue<'v>) -> Result<Vec<Axis>, Mistake> {
        let axes = self.leaves("[sweep]", table)?.into_iter().map(|(key, list)| {
            let origin = self.at(list.span());
            if let Some(values) = list.get_ref().as_str().and_then(range) {
                return Axis::of_range(&key, values, origin);
            }
            let Some(values) = list.get_ref().as_array() else {
                let text = format!("`{key}` must be a list; a single value goes under [config]");
                return Err(origin.mistake(text));
            };
            let values = values.iter().map(|value| self.setting(&key, value));
            Axis::new(&key, values.collect::<Result<_, _>>()?, origin)
        });
        let axes = axes.collect::<Result<Vec<_>, _>>()?;
        if axes.is_empty() {
            let text = "[sweep] is empty; give it lists such as `seed = [1, 2]`, or remove it";
            return Err(self.at(table.span()).mistake(text));
        }
        Ok(axes)
    }

    fn runs<'v>(&self, list: &'v SpannedValue<'v>) -> Result<Vec<Run>, Mistake> {
        let Some(runs) = list.get_ref().as_array().filter(|runs| !runs.is_empty()) else {
            let text = "`runs` must be one or more tables, each under a [[runs]] of its own";
            return Err(self.at(list.span()).mistake(text));
        };
        let runs = runs.iter().map(|run| {
            Ok(Run { settings: self.settings("each run", run)?, origin: self.at(run.span()) })
        });
        runs.collect()
    }
}

//! Reads a campaign file.

use std::{
    fs,
    num::NonZeroU32,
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
use umbel_run_state::{
    ConfigValue, Execution, Halving, MOST_POINTS, Objective, Placement, Policy, RunConfig,
    SEED_KEY, Simulation,
};
use umbel_wire::{flower::fab::Script, nesting};

use crate::{
    Mistake, Origin, Sweep,
    range::range,
    script::keys_in,
    search::{Dimension, Space},
    sweep::{Axis, Run, Setting},
};

const NO_LISTS: &str = "is a list, which a run config cannot hold; values to try go under [sweep], as a list of single values";
const SCALARS: &str = "must be true, false, a 64-bit integer, a float or quoted text";
const SEEDS: &str = "`seeds` must be a count from 1 to 10,000, or a list of whole numbers";

#[derive(Debug)]
pub struct CampaignFile {
    pub path: PathBuf,
    pub name: String,
    /// From the working directory. For a script, this is the campaign file's folder.
    pub app: PathBuf,
    /// Its path is from that folder.
    pub script: Option<Script>,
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
    pub devices_origin: Origin,
    args_origin: Origin,
}

/// The last five are read with their lines, apart from this.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Outline {
    name: String,
    app: Option<PathBuf>,
    script: Option<String>,
    module: Option<String>,
    args: Option<Vec<String>>,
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
    #[serde(rename = "seeds")]
    _seeds: Option<IgnoredAny>,
    search: Option<SearchOutline>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SearchOutline {
    trials: Option<NonZeroU32>,
    objective: Option<Objective>,
    #[serde(default)]
    seed: i64,
    halving: Option<Halving>,
    #[serde(rename = "space")]
    _space: Option<IgnoredAny>,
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
        let Outline {
            name,
            app,
            script,
            module,
            args,
            inputs,
            placement,
            policy,
            app_env,
            mut simulation,
            search,
            ..
        } = toml::from_str(text).map_err(|error| source.relay(&error))?;
        let root = DeTable::parse(text).map_err(|error| source.relay(&error))?.into_inner();
        let origin = |key| source.at(root.get(key).map_or(0..0, Spanned::span));
        placement.check().map_err(|text| origin("placement").mistake(text))?;

        let app_key = ["app", "script", "module"].into_iter().rfind(|&key| root.contains_key(key));
        let app_origin = origin(app_key.unwrap_or_default());
        let script = match (&app, script, module) {
            (None, None, None) => {
                return Err(
                    Origin::File(source.file).mistake("missing key `app`, `script` or `module`")
                );
            }
            (Some(_), None, None) if args.is_some() => {
                return Err(origin("args").mistake("`args` is for a `script` or a `module`"));
            }
            (Some(_), None, None) => None,
            (None, path @ Some(_), module @ None) | (None, path @ None, module @ Some(_)) => {
                simulation.get_or_insert_default().script = Some(true);
                Some(Script { path, module, args: args.unwrap_or_default(), folder: None })
            }
            _ => return Err(app_origin.mistake("give only one of `app`, `script` and `module`")),
        };
        if let Some(own) = simulation.as_ref().filter(|_| script.is_some()) {
            own.check_for_script().map_err(|text| origin("simulation").mistake(text))?;
        }
        simulation
            .iter()
            .try_for_each(Simulation::check)
            .map_err(|text| origin("simulation").mistake(text))?;
        let has_seeds = root.contains_key("seeds");
        let execution = Execution { app_env, simulation, has_seeds, ..Execution::default() };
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
        if let Some(seeds) = root.get("seeds") {
            let axis = source.seeds(seeds, &sweep)?;
            sweep.axes.push(axis);
        }
        if let Some((outline, table)) = search.zip(root.get("search")) {
            sweep.search = Some(source.search(outline, table)?);
        }
        let folder = path.parent().unwrap_or(path).to_owned();
        let app = folder.join(app.unwrap_or(".".into()));
        let devices = root.get("simulation").and_then(|table| table.get_ref().get("devices"));
        let devices_origin = devices.map_or(origin("sweep"), |it| source.at(it.span()));
        let (name_origin, inputs_origin, args_origin) =
            (origin("name"), origin("inputs"), origin("args"));
        Ok(Self {
            path: path.to_owned(),
            name,
            app,
            script,
            inputs,
            folder,
            placement,
            execution,
            policy,
            sweep,
            name_origin,
            app_origin,
            inputs_origin,
            devices_origin,
            args_origin,
        })
    }

    /// Refuses an argument of the script that names a key which some run lacks.
    pub fn check_arguments(&self, configs: &[RunConfig]) -> Result<(), Mistake> {
        for argument in self.script.iter().flat_map(|script| &script.args) {
            let keys = keys_in(argument).map_err(|text| self.args_origin.mistake(text))?;
            if let Some(key) =
                keys.iter().find(|&&key| configs.iter().any(|it| !it.contains_key(key)))
            {
                let text = format!(
                    "`args` names {{{key}}}, but not every run has that key; give it a value under [config]"
                );
                return Err(self.args_origin.mistake(text));
            }
        }
        Ok(())
    }

    /// The most nodes that any of its simulations can have.
    pub fn most_nodes(&self) -> Option<u32> {
        let configs = self.sweep.configs().unwrap_or_default();
        let runs =
            configs.iter().flat_map(|config| self.execution.for_run(config, &RunConfig::new()));
        let counts =
            runs.filter_map(|(own, _)| own.simulation?.num_supernodes).map(NonZeroU32::get);
        self.script.as_ref().map(|_| u32::MAX).or(counts.max())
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
            .replace("struct SearchOutline", "a table")
            .replace("struct Halving", "a table such as { first = 3, factor = 3 }")
            .replace("expected u32", "expected a whole number from 0")
            .replace("expected f32", "expected a number")
            .replace(" field `", " key `");
        match error.span() {
            Some(span) if !text.starts_with("missing key") || span.start > 0 => {
                self.at(span).mistake(text)
            }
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

    fn axis(&self, key: &str, list: &SpannedValue<'_>) -> Result<Axis, Mistake> {
        let origin = self.at(list.span());
        if let Some(values) = list.get_ref().as_str().and_then(range) {
            return Axis::of_range(key, values, origin);
        }
        let Some(values) = list.get_ref().as_array() else {
            let text = format!("`{key}` must be a list; a single value goes under [config]");
            return Err(origin.mistake(text));
        };
        let values = values.iter().map(|value| self.setting(key, value));
        Axis::new(key, values.collect::<Result<_, _>>()?, origin)
    }

    fn axes<'v>(&self, table: &'v SpannedValue<'v>) -> Result<Vec<Axis>, Mistake> {
        let axes =
            self.leaves("[sweep]", table)?.into_iter().map(|(key, list)| self.axis(&key, list));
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
            let sweep = run.get_ref().get("sweep").filter(|sweep| sweep.get_ref().is_table());
            // An app may have keys of its own under `sweep`. Those have single values.
            let is_list = |value: &SpannedValue| {
                value.get_ref().is_array() || value.get_ref().as_str().and_then(range).is_some()
            };
            let (mut settings, mut axes) = (Vec::new(), Vec::new());
            for (key, value) in self.leaves("each run", run)? {
                match key.strip_prefix("sweep.").filter(|_| sweep.is_some() && is_list(value)) {
                    Some(key) => axes.push(self.axis(key, value)?),
                    None => settings.push(self.setting(&key, value)?),
                }
            }
            Ok(Run { settings, axes, origin: self.at(run.span()) })
        });
        runs.collect()
    }

    fn seeds<'v>(&self, seeds: &'v SpannedValue<'v>, sweep: &Sweep) -> Result<Axis, Mistake> {
        let origin = self.at(seeds.span());
        let of_runs = sweep.runs.iter().flat_map(Run::keys);
        let keys = sweep.config.iter().map(|it| &it.key).chain(sweep.axes.iter().map(|it| &it.key));
        if keys.chain(of_runs).any(|key| key == SEED_KEY) {
            return Err(origin.mistake("`seeds` sets the key `seed`, which this file sets too"));
        }
        match exactly::<usize>(seeds) {
            Some(count @ 1..=MOST_POINTS) => {
                let values = (1..=count as i64).map(ConfigValue::Integer).collect();
                Axis::of_range(SEED_KEY, Ok(values), origin)
            }
            None if !seeds.get_ref().is_array() && !seeds.get_ref().is_str() => {
                Err(origin.mistake(SEEDS))
            }
            None => self.axis(SEED_KEY, seeds).map_err(|_| origin.mistake(SEEDS)),
            Some(_) => Err(origin.mistake(SEEDS)),
        }
    }

    fn search<'v>(
        &self,
        outline: SearchOutline,
        table: &'v SpannedValue<'v>,
    ) -> Result<Space, Mistake> {
        let SearchOutline { trials, objective, seed, halving, .. } = outline;
        let origin = |key| self.at(table.get_ref().get(key).unwrap_or(table).span());
        let lacks = |key| origin(key).mistake(format!("[search] needs `{key}`"));
        let trials = trials.ok_or_else(|| lacks("trials"))?.get() as usize;
        if trials > MOST_POINTS {
            return Err(origin("trials").mistake(format!("the limit is {MOST_POINTS} runs")));
        }
        let objective = objective.ok_or_else(|| lacks("objective"))?;
        let halving =
            halving.map(Halving::check).transpose().map_err(|it| origin("halving").mistake(it))?;
        let leaves =
            self.leaves("`space`", table.get_ref().get("space").ok_or_else(|| lacks("space"))?)?;
        let space = leaves.into_iter().map(|(key, value)| {
            let origin = self.at(value.span());
            match value.get_ref().as_str() {
                _ if key == SEED_KEY => Err(origin.mistake("a search must not choose the seed; give `seeds`")),
                Some(text) => Dimension::new(key, text, origin),
                None => Err(origin.mistake(format!(
                    "`{key}` must be quoted text, such as \"loguniform(1e-4, 1)\" or \"choice(16, 32)\""
                ))),
            }
        });
        let space = space.collect::<Result<Vec<_>, _>>()?;
        if space.is_empty() {
            return Err(origin("space").mistake("`space` has no keys"));
        }
        Ok(Space { trials, seed, objective, halving, space })
    }
}

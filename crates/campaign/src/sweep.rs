//! From settings and lists of values to one config for each run.

use std::collections::{HashMap, HashSet};

use umbel_run_state::{
    ConfigValue, Execution, MOST_POINT_BYTES, MOST_POINTS, RunConfig, SEED_KEY, Search,
    config_bytes,
};
use umbel_wire::flower::fab::Manifest;

use crate::{Mistake, Origin, conform, search::Space};

#[derive(Clone, Debug)]
pub(crate) struct Setting {
    pub key: String,
    pub value: ConfigValue,
    /// The value as it was written.
    pub spelling: String,
    pub origin: Origin,
}

/// One key with the values to try.
#[derive(Debug)]
pub(crate) struct Axis {
    pub key: String,
    pub values: Vec<Setting>,
    origin: Origin,
}

#[derive(Debug)]
pub(crate) struct Run {
    pub settings: Vec<Setting>,
    /// Its own sweep.
    pub axes: Vec<Axis>,
    pub origin: Origin,
}

/// Each listed run is done with every combination of the axes' values and the search's trials.
#[derive(Debug, Default)]
pub struct Sweep {
    pub(crate) config: Vec<Setting>,
    pub(crate) runs: Vec<Run>,
    pub(crate) axes: Vec<Axis>,
    pub(crate) search: Option<Space>,
    /// Trials beside those that the search draws.
    pub(crate) further: Vec<Vec<Setting>>,
}

/// Each run has one of its alternatives, and each of those sets some keys.
struct Factor<'a> {
    alternatives: Vec<Vec<&'a Setting>>,
    origin: &'a Origin,
}

impl Setting {
    pub fn new(key: &str, value: ConfigValue, origin: &Origin) -> Self {
        Self { key: key.to_owned(), spelling: value.to_string(), value, origin: origin.clone() }
    }
}

impl Axis {
    pub fn new(key: &str, values: Vec<Setting>, origin: Origin) -> Result<Self, Mistake> {
        if values.is_empty() {
            return Err(origin.mistake(format!("`{key}` has no values, so the sweep has no runs")));
        }
        Ok(Self { key: key.to_owned(), values, origin })
    }

    pub fn of_range(
        key: &str,
        values: Result<Vec<ConfigValue>, String>,
        origin: Origin,
    ) -> Result<Self, Mistake> {
        let values = values.map_err(|text| origin.mistake(text))?.into_iter();
        Self::new(key, values.map(|value| Setting::new(key, value, &origin)).collect(), origin)
    }

    fn factor(&self) -> Factor<'_> {
        Factor {
            alternatives: self.values.iter().map(|it| vec![it]).collect(),
            origin: &self.origin,
        }
    }
}

impl Run {
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.settings.iter().map(|it| &it.key).chain(self.axes.iter().map(|axis| &axis.key))
    }
}

fn config_of<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> RunConfig {
    settings.into_iter().map(|it| (it.key.clone(), it.value.clone())).collect()
}

/// With the last factor changing fastest. Later settings win over earlier ones.
fn product<'a>(
    base: &'a [Setting],
    factors: &[Factor<'a>],
) -> Result<Vec<Vec<&'a Setting>>, Mistake> {
    let sizes = || factors.iter().map(|factor| factor.alternatives.len());
    let mut size = 1;
    if let Some(place) = sizes().position(|factor| {
        size *= factor;
        size > MOST_POINTS
    }) {
        let product = Vec::from_iter(sizes().map(|size| size.to_string())).join(" × ");
        let text = format!("the campaign has {product} runs; the limit is {MOST_POINTS}");
        return Err(factors[place].origin.mistake(text));
    }
    // This counts without making the configs, which is what would take the memory.
    let of_factors = factors.iter().flat_map(|Factor { alternatives, .. }| {
        alternatives.iter().flatten().map(move |&one| (one, size / alternatives.len()))
    });
    let uses = base.iter().map(|one| (one, size)).chain(of_factors);
    let bytes = uses.map(|(one, count)| (one, count * config_bytes((&one.key, &one.value))));
    let total: usize = bytes.clone().map(|(_, bytes)| bytes).sum();
    if let Some((largest, _)) =
        bytes.max_by_key(|&(_, bytes)| bytes).filter(|_| total > MOST_POINT_BYTES)
    {
        return Err(largest.origin.mistake(format!(
            "the configs of {size} runs have {total} bytes in all, most of them in `{}`; the limit is {MOST_POINT_BYTES}, so put long text into a file",
            largest.key
        )));
    }
    Ok(factors.iter().fold(vec![Vec::from_iter(base)], |all, factor| {
        let vary = |own: &Vec<_>| {
            Vec::from_iter(factor.alternatives.iter().map(|it| [&own[..], it].concat()))
        };
        all.iter().flat_map(vary).collect()
    }))
}

impl Sweep {
    pub fn search(&self) -> Option<Search> {
        self.search.as_ref().map(Space::describe)
    }

    /// As the file has them, before they are checked against the app.
    pub fn configs(&self) -> Result<Vec<RunConfig>, Mistake> {
        self.configs_with(|setting| Ok(setting.value.clone()))
    }

    /// Checks that the app has every key that is no setting of Umbel's, and gives each value the type of
    /// the app's default.
    pub fn configs_for(
        &self,
        app: &Manifest,
        execution: &Execution,
    ) -> Result<Vec<RunConfig>, Mistake> {
        let typed = |Setting { key, value, spelling, origin }: &Setting| {
            let default = app.config.get(key);
            if execution.is_setting(key) && (default.is_none() || key == SEED_KEY) {
                let alone = RunConfig::from([(key.clone(), value.clone())]);
                execution
                    .for_run(&alone, &RunConfig::new())
                    .map_err(|text| origin.mistake(text))?;
            } else if key.starts_with("simulation.") && default.is_none() && app.script.is_none() {
                let text =
                    "of [simulation], only `num-supernodes` and `devices` can vary between runs";
                return Err(origin.mistake(text));
            } else {
                app.check_override(key).map_err(|error| origin.mistake(error))?;
            }
            let conformed = default.map(|default| conform(key, value, spelling, default));
            conformed.unwrap_or_else(|| Ok(value.clone())).map_err(|text| origin.mistake(text))
        };
        for axis in self.axes.iter().chain(self.runs.iter().flat_map(|run| &run.axes)) {
            let values =
                axis.values.iter().map(|it| Ok(Setting { value: typed(it)?, ..it.clone() }));
            refuse_repeats(&axis.key, &values.collect::<Result<Vec<_>, _>>()?)?;
        }
        self.configs_with(typed)
    }

    /// In the file's order. The search's trials change faster than any axis but that of the seeds.
    fn configs_with(
        &self,
        value_of: impl Fn(&Setting) -> Result<ConfigValue, Mistake>,
    ) -> Result<Vec<RunConfig>, Mistake> {
        let mut trials = self.search.as_ref().map(Space::draw).unwrap_or_default();
        let mut seen = HashSet::new();
        trials.extend(self.further.iter().cloned());
        trials.retain(|trial| seen.insert(format!("{:?}", config_of(trial))));
        self.refuse_overlaps(&trials)?;

        let mut factors = Vec::from_iter(self.listed()?);
        factors.extend(self.axes.iter().map(Axis::factor));
        if let Some(origin) = trials.iter().flatten().next().map(|setting| &setting.origin) {
            let has_seeds_last = self.axes.last().is_some_and(|axis| axis.key == SEED_KEY);
            let alternatives = trials.iter().map(Vec::from_iter).collect();
            factors.insert(
                factors.len() - usize::from(has_seeds_last),
                Factor { alternatives, origin },
            );
        }
        let config = |settings: Vec<&Setting>| {
            settings.into_iter().map(|it| Ok((it.key.clone(), value_of(it)?))).collect()
        };
        product(&self.config, &factors)?.into_iter().map(config).collect()
    }

    /// A key that varies must not be set where it would be replaced.
    fn refuse_overlaps(&self, trials: &[Vec<Setting>]) -> Result<(), Mistake> {
        let is_in =
            |axes: &[Axis], setting: &Setting| axes.iter().any(|axis| axis.key == setting.key);
        let is_drawn = |setting: &Setting| trials.iter().flatten().any(|it| it.key == setting.key);
        let refuse = |setting: &Setting, place: &str| {
            let text = format!("`{}` is also {place}, which would replace it", setting.key);
            Err(setting.origin.mistake(text))
        };
        if let Some(setting) = trials.iter().flatten().find(|it| is_in(&self.axes, it)) {
            return refuse(setting, "under [sweep] or `seeds`");
        }
        for run in &self.runs {
            let own = || run.settings.iter().chain(run.axes.iter().map(|axis| &axis.values[0]));
            if let Some(setting) = own().find(|it| is_in(&self.axes, it)) {
                return refuse(setting, "under [sweep]");
            } else if let Some(setting) = own().find(|it| is_drawn(it)) {
                return refuse(setting, "in the search's space");
            } else if let Some(setting) = run.settings.iter().find(|it| is_in(&run.axes, it)) {
                return refuse(setting, "in this run's sweep");
            }
        }
        Ok(())
    }

    fn listed(&self) -> Result<Option<Factor<'_>>, Mistake> {
        let (mut seen, mut alternatives) = (HashMap::new(), Vec::new());
        for Run { settings, axes, origin } in &self.runs {
            for own in product(settings, &Vec::from_iter(axes.iter().map(Axis::factor)))? {
                // What only repeats [config] makes no other run.
                let is_own = |it: &&Setting| {
                    self.config.iter().all(|base| (&base.key, &base.value) != (&it.key, &it.value))
                };
                let config = config_of(own.iter().copied().filter(is_own));
                if let Some(first) = seen.insert(format!("{config:?}"), origin) {
                    return Err(origin.mistake(format!(
                        "this run is the same as that of {first}; to repeat one, give each a seed"
                    )));
                }
                alternatives.push(own);
            }
            if alternatives.len() > MOST_POINTS && !axes.is_empty() {
                break;
            }
        }
        Ok(self.runs.last().map(|last| Factor { alternatives, origin: &last.origin }))
    }
}

fn refuse_repeats(key: &str, values: &[Setting]) -> Result<(), Mistake> {
    let mut seen = HashSet::new();
    match values.iter().find(|setting| !seen.insert(format!("{:?}", setting.value))) {
        Some(twice) => Err(twice.origin.mistake(format!("`{key}` has {} twice", twice.value))),
        None => Ok(()),
    }
}

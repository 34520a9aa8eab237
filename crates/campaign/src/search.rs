//! Draws a search's trials from its space.

use std::collections::HashSet;

use umbel_run_state::{ConfigValue, Distribution, Halving, Objective, Search, call_of};

use crate::{Mistake, Origin, overrides::values, sweep::Setting};

/// A drawn number is rounded to so many digits, which also makes it the same on every machine.
const DIGITS: usize = 4;
/// After so many draws in a row that gave nothing new, the space is taken to have no more.
const MOST_REPEATS: usize = 10_000;

/// One key of a search's space.
#[derive(Debug)]
pub(crate) struct Dimension {
    pub key: String,
    origin: Origin,
    distribution: Distribution,
    /// Of a `choice`, which draws a place among them.
    options: Vec<(ConfigValue, String)>,
}

#[derive(Debug)]
pub(crate) struct Space {
    pub trials: usize,
    pub seed: i64,
    pub objective: Objective,
    pub halving: Option<Halving>,
    pub space: Vec<Dimension>,
}

impl Dimension {
    pub fn new(key: String, text: &str, origin: Origin) -> Result<Self, Mistake> {
        let mistake = |why| origin.mistake(format!("`{key}`: {why}"));
        let (distribution, options) = match call_of("choice", text) {
            Some(_) => {
                let options = values(text.trim()).map_err(|why| mistake(why.to_owned()))?;
                let last = options
                    .len()
                    .checked_sub(1)
                    .ok_or_else(|| mistake("the choice is empty".to_owned()))?;
                (Distribution::RandInt(0.0, last as f64), options)
            }
            None => (text.parse().map_err(mistake)?, Vec::new()),
        };
        Ok(Self { key, origin, distribution, options })
    }

    fn draw(&self, name: &str) -> Setting {
        let number = self.distribution.draw(&format!("{name} {}", self.key));
        if let Some((value, spelling)) = self.options.get(number as usize).cloned() {
            return Setting { spelling, ..Setting::new(&self.key, value, &self.origin) };
        }
        let (least, most) = self.distribution.bounds();
        let value = match self.distribution {
            Distribution::RandInt(..) => ConfigValue::Integer(number as i64),
            _ => {
                // A narrow range needs more digits.
                let narrowness = (most.abs().max(least.abs()) / (most - least)).log10().max(0.0);
                let decimals = DIGITS - 1 + (narrowness as usize).min(12);
                let rounded: f64 = format!("{number:.decimals$e}").parse().unwrap_or(number);
                ConfigValue::Float(rounded.clamp(least, most))
            }
        };
        Setting::new(&self.key, value, &self.origin)
    }
}

impl Space {
    /// The same ones each time, and those first when there are more. No two are equal.
    pub fn draw(&self) -> Vec<Vec<Setting>> {
        let (mut trials, mut seen, mut repeats) = (Vec::new(), HashSet::new(), 0);
        for number in 0.. {
            if trials.len() == self.trials || repeats == MOST_REPEATS {
                break;
            }
            let name = format!("search {} {number}", self.seed);
            let trial = Vec::from_iter(self.space.iter().map(|dimension| dimension.draw(&name)));
            let is_new =
                seen.insert(format!("{:?}", Vec::from_iter(trial.iter().map(|it| &it.value))));
            repeats = if is_new { 0 } else { repeats + 1 };
            trials.extend(is_new.then_some(trial));
        }
        trials
    }

    pub fn describe(&self) -> Search {
        let keys = self.space.iter().map(|dimension| dimension.key.clone()).collect();
        Search { objective: self.objective.clone(), keys, halving: self.halving }
    }
}

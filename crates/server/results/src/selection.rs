//! Keeps, of the configs that differ only in some keys, the one with the best mean.

use std::collections::{BTreeMap, BTreeSet};

use umbel_run_state::{ConfigValue, Objective, RunConfig};
use umbel_wire::umbel::PointStatus;

use crate::{
    rows::label,
    summary::{Group, Summary},
};

fn number(value: &ConfigValue) -> Option<f64> {
    match *value {
        ConfigValue::Integer(number) => Some(number as f64),
        ConfigValue::Float(number) => Some(number),
        ConfigValue::Bool(_) | ConfigValue::Text(_) => None,
    }
}

/// "lowest" or "highest", if no rival has a value beyond the winner's.
fn edge(winner: &Group, rivals: &[Group], key: &str) -> Option<&'static str> {
    let value_of = |group: &Group| group.config.get(key).and_then(number);
    let (own, others) = (value_of(winner)?, || rivals.iter().filter_map(value_of));
    match (others().any(|other| other < own), others().any(|other| other > own)) {
        (false, true) => Some("lowest"),
        (true, false) => Some("highest"),
        _ => None,
    }
}

impl Summary<'_> {
    /// Returns warnings. A config of which a run has failed can win only if all its rivals have such
    /// a run too, since its mean leaves that run out.
    pub fn select(
        &mut self,
        objective: &Objective,
        among: &[String],
    ) -> Result<Vec<String>, String> {
        let is_known = |key: &&String| self.groups.iter().any(|it| it.config.contains_key(*key));
        if let Some(key) = among.iter().find(|key| !is_known(key)) {
            let swept = Vec::from_iter(self.keys.iter().cloned()).join(", ");
            return Err(format!(
                "there is no key `{key}` to choose among; the rows differ in: {swept}"
            ));
        }
        let (mut places, mut contests) = (BTreeMap::new(), Vec::<(RunConfig, Vec<Group>)>::new());
        for group in std::mem::take(&mut self.groups) {
            let mut rest = group.config.clone();
            rest.retain(|key, _| !among.contains(key));
            let place = *places.entry(format!("{rest:?}")).or_insert(contests.len());
            contests.extend((place == contests.len()).then(|| (rest, Vec::new())));
            contests[place].1.push(group);
        }
        let mut warnings = Vec::new();
        for (rest, mut rivals) in contests {
            let whom = Some(label(&rest, &self.keys)).filter(|text| !text.is_empty());
            let whom = whom.map(|text| format!("for {text}, ")).unwrap_or_default();
            let scores = Vec::from_iter(rivals.iter().map(|it| it.statistics(&objective.figure)));
            let has_score = |at: &usize| scores[*at].as_ref().is_some_and(|it| !it.mean.is_nan());
            let mean = |at: usize| scores[at].as_ref().map_or(f64::NAN, |it| it.mean);
            let is_partial = |at: usize| {
                let count = scores[at].as_ref().map_or(0, |it| it.count);
                count < rivals[at].runs.len() + rivals[at].others.len()
            };
            let by_mean =
                |one: &usize, other: &usize| objective.direction.rank(mean(*one), mean(*other));
            let scored = || (0..rivals.len()).filter(has_score);
            let best = scored().filter(|&at| !is_partial(at)).min_by(by_mean);
            let Some(best) = best.or_else(|| scored().min_by(by_mean)) else {
                warnings
                    .push(format!("{whom}no completed run has a number for {}", objective.figure));
                self.groups.push(Group { config: rest, ..Group::of(Vec::new()) });
                continue;
            };
            let keys = BTreeSet::from_iter(among.iter().cloned());
            if let Some(at) = scored().min_by(by_mean).filter(|at| by_mean(at, &best).is_lt()) {
                let other = label(&rivals[at].config, &keys);
                warnings.push(format!(
                    "{whom}{other} has a better mean, but is passed over since not all its runs have completed with that figure"
                ));
            }
            let winner = rivals.remove(best);
            let is_open = |it: &PointStatus| {
                matches!(it, PointStatus::Queued | PointStatus::Running | PointStatus::Paused)
            };
            if rivals.iter().flat_map(|group| &group.others).any(is_open) {
                warnings.push(format!(
                    "{whom}the winner may yet change, since some runs have not ended"
                ));
            }
            if rivals
                .iter()
                .any(|it| it.fingerprint.is_some_and(|own| Some(own) != winner.fingerprint))
            {
                warnings.push(format!(
                    "{whom}the winner was chosen among runs of different fingerprints"
                ));
            }
            for key in among {
                warnings.extend(edge(&winner, &rivals, key).map(|edge| {
                    let value = &winner.config[key];
                    format!("{whom}the best {key} is {value}, the {edge} that was tried; a better one may lie beyond")
                }));
            }
            self.groups.push(winner);
        }
        self.chosen = among.to_vec();
        Ok(warnings)
    }
}

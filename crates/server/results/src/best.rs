//! Takes a run's figures from its best round, or from a given one.

use std::collections::BTreeMap;

use umbel_run_state::Objective;
use umbel_wire::umbel::{CampaignRun, CurveList};

use crate::{
    costs::is_cost,
    curves::points,
    steps::{Joined, first_training, join},
};

/// Which round is a run's best.
#[derive(Clone, Debug)]
pub struct Best(pub Objective);

/// What a reader must know about the round that was chosen.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caveat {
    /// The run has no best round.
    NeverANumber,
    /// A better round was passed over, since it lacks a figure that was asked for.
    Narrowed,
    /// The run has these figures, but not in that round.
    Lacks(Vec<String>),
    /// The rounds are counted on through several trainings.
    Joined,
    /// A training that the last one does not continue had a better round.
    BetterEarlier,
}

/// Gives the run the figures of a round, which the app calls `shown`. Returns those that the round lacks.
fn fill(
    run: &mut CampaignRun,
    curves: &BTreeMap<&String, Joined>,
    (round, shown): (u32, u32),
    asked: &[String],
) -> Vec<String> {
    let mut lacking = Vec::new();
    for (&name, curve) in curves.iter().filter(|(name, _)| !is_cost(name) || asked.contains(name)) {
        if let Some(&value) = curve.values.get(&round) {
            run.metrics.insert(name.clone(), value);
            run.rounds.insert(name.clone(), shown);
            run.umbel_means.extend(curve.is_umbel_mean.then(|| name.clone()));
        } else if asked.is_empty() || asked.contains(name) {
            lacking.push(name.clone());
        }
    }
    lacking
}

/// Gives the run the figures of this round, and no others.
pub fn take_round(
    run: &mut CampaignRun,
    all: &CurveList,
    round: u32,
    asked: &[String],
) -> Vec<Caveat> {
    (run.metrics, run.rounds, run.umbel_means) = Default::default();
    let lacking = fill(run, &join(all), (round, round), asked);
    let lacks = (!lacking.is_empty()).then_some(Caveat::Lacks(lacking));
    lacks.into_iter().chain((all.continuations > 0).then_some(Caveat::Joined)).collect()
}

/// Adds the last round's value of each cost that is asked for.
pub fn add_costs(run: &mut CampaignRun, all: &CurveList, asked: &[String]) {
    let own = all.costs.iter().filter(|it| it.training == all.last_training);
    for curve in own.filter(|curve| asked.contains(&curve.name)) {
        if let Some((round, value)) = points(curve).last() {
            run.metrics.insert(curve.name.clone(), value);
            run.rounds.insert(curve.name.clone(), round);
        }
    }
}

impl Best {
    fn is_better(&self, new: f64, old: f64) -> bool {
        !old.is_nan() && self.0.direction.rank(new, old).is_lt()
    }

    /// Ties go to the earliest round.
    fn among(&self, points: impl Iterator<Item = (u32, f64)>) -> Option<(u32, f64)> {
        (points.filter(|(_, value)| !value.is_nan()))
            .reduce(|best, next| if self.is_better(next.1, best.1) { next } else { best })
    }

    /// Gives the run the figures of its best round, among those that have all the `asked` figures
    /// if there are any such. It looks at the last training and at those which that continues.
    pub fn apply(&self, run: &mut CampaignRun, all: &CurveList, asked: &[String]) -> Vec<Caveat> {
        let (first, curves) = (first_training(all), join(all));
        let own = curves.get(&self.0.figure).into_iter().flat_map(|curve| &curve.values);
        let candidates = own.map(|(&round, &value)| (round, value));
        let is_whole = |(round, _): &(u32, f64)| {
            let mut wanted = asked.iter().filter_map(|name| curves.get(name));
            wanted.all(|curve| curve.values.contains_key(round))
        };
        (run.metrics, run.rounds, run.umbel_means) = Default::default();
        let Some(of_all) = self.among(candidates.clone()) else {
            return vec![Caveat::NeverANumber];
        };
        let (round, value) = self.among(candidates.filter(is_whole)).unwrap_or(of_all);

        let shown = curves[&self.0.figure].app_rounds.get(&round).copied().unwrap_or(round);
        let lacking = fill(run, &curves, (round, shown), asked);
        let earlier = all.curves.iter().filter(|c| c.training < first && c.name == self.0.figure);
        let is_beaten = earlier.flat_map(points).any(|(_, other)| self.is_better(other, value));
        let caveats = [
            self.is_better(of_all.1, value).then_some(Caveat::Narrowed),
            (!lacking.is_empty()).then_some(Caveat::Lacks(lacking)),
            (all.continuations > 0).then_some(Caveat::Joined),
            is_beaten.then_some(Caveat::BetterEarlier),
        ];
        caveats.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use umbel_wire::umbel::Curve;

    use super::*;

    fn curve(training: u32, name: &str, first: u32, values: &[f64]) -> Curve {
        Curve {
            training,
            name: name.to_owned(),
            is_umbel_mean: false,
            rounds: (first..).take(values.len()).collect(),
            values: values.to_vec(),
        }
    }

    fn chosen(best: &str, all: &CurveList, asked: &[&str]) -> String {
        let mut run = CampaignRun::default();
        let asked: Vec<_> = asked.iter().map(ToString::to_string).collect();
        let caveats = Best(best.parse().unwrap()).apply(&mut run, all, &asked);
        format!("{:?} {:?} {caveats:?}", run.metrics, run.rounds.values().max())
    }

    #[test]
    fn all_figures_come_from_the_first_best_round_that_has_those_asked_for() {
        let curves = vec![
            curve(1, "a", 0, &[9.0]),
            curve(2, "a", 0, &[f64::NAN, 1.0, 5.0, 5.0, 0.5]),
            curve(2, "b", 1, &[10.0, 20.0, 30.0]),
        ];
        let all = CurveList { curves, last_training: 2, continuations: 0, costs: Vec::new() };
        assert_eq!(chosen("max:a", &all, &[]), r#"{"a": 5.0, "b": 20.0} Some(2) [BetterEarlier]"#);
        assert_eq!(chosen("min:a", &all, &[]), r#"{"a": 0.5} Some(4) [Lacks(["b"])]"#);
        assert_eq!(chosen("min:a", &all, &["b"]), r#"{"a": 1.0, "b": 10.0} Some(1) [Narrowed]"#);
        assert_eq!(chosen("min:c", &all, &[]), "{} None [NeverANumber]");
    }

    #[test]
    fn rounds_are_counted_on_through_trainings_that_continue_one_another() {
        let curves = vec![
            curve(1, "a", 0, &[0.1, 0.2]),
            curve(2, "a", 0, &[0.0, 0.5]),
            curve(3, "a", 0, &[0.5, 0.9]),
            curve(3, "b", 1, &[7.0]),
            curve(4, "a", 0, &[0.9, 0.8]),
        ];
        let all = CurveList { curves, last_training: 4, continuations: 2, costs: Vec::new() };
        assert_eq!(chosen("max:a", &all, &[]), r#"{"a": 0.9, "b": 7.0} Some(2) [Joined]"#);
    }

    #[test]
    fn a_figure_that_the_app_numbers_through_keeps_its_round_and_its_model() {
        // Each of three trainings has `length` rounds, and `train.at` counts all of those.
        let best = |length: u32, own: &[(u32, u32, &[f64])]| {
            let counted = |training| {
                let all = (1..=length).map(|round| f64::from((training - 1) * length + round));
                curve(training, "train.at", 1, &all.collect::<Vec<_>>())
            };
            let own =
                own.iter().map(|&(training, first, all)| curve(training, "server.a", first, all));
            let curves = (1..=3).map(counted).chain(own).collect();
            chosen(
                "max:server.a",
                &CurveList { curves, last_training: 3, continuations: 2, costs: Vec::new() },
                &[],
            )
        };
        let row = |at: u32, round: u32| {
            format!(r#"{{"server.a": 9.0, "train.at": {at}.0}} Some({round}) [Joined]"#)
        };
        // A line after each training, counted from 1, counted from 0, and never counted.
        assert_eq!(best(1, &[(1, 1, &[0.]), (2, 2, &[9.]), (3, 3, &[0.])]), row(2, 2));
        assert_eq!(best(1, &[(1, 0, &[0.]), (2, 1, &[9.]), (3, 2, &[0.])]), row(2, 1));
        assert_eq!(best(1, &[(1, 1, &[0.]), (2, 1, &[9.]), (3, 1, &[0.])]), row(2, 2));
        // The app counts its trainings, or counts rounds and tests in some of them.
        assert_eq!(best(5, &[(1, 1, &[0.]), (2, 2, &[9.]), (3, 3, &[0.])]), row(10, 2));
        assert_eq!(best(5, &[(2, 7, &[9.]), (3, 14, &[0.])]), row(7, 7));
        // All lines are written at the end.
        assert_eq!(best(1, &[(3, 1, &[0., 9., 0.])]), row(2, 2));
        // `evaluate_fn` gives the same figure, from round 0 in each training.
        assert_eq!(
            best(1, &[(1, 0, &[0., 1.]), (2, 0, &[1., 2., 2.]), (3, 0, &[2., 9.]), (3, 3, &[9.])]),
            row(3, 3)
        );
    }
}

//! Each figure's mean and standard deviation over runs that differ only in some keys, such as a seed.

use std::collections::{BTreeSet, HashMap};

use umbel_run_state::RunConfig;
use umbel_wire::umbel::{Campaign, CampaignRun, PointStatus};

use crate::{
    Cell, Sheet,
    costs::is_cost,
    means::{Computed, is_count},
    rows::{cells, config, config_header, figure_names, keys, round, umbel_mark, varying},
    series::Series,
};

/// Runs whose figures differ by less than this share have only added their replies in another order.
const ROUNDING: f64 = 1e-6;

/// What is to be said of one figure in one group.
#[derive(Debug, PartialEq)]
pub struct Statistics {
    pub(crate) count: usize,
    pub mean: f64,
    /// That of a sample, so one value has none.
    pub std: Option<f64>,
}

impl Statistics {
    /// A value that is not finite is not skipped: a run that diverged is a result too.
    pub(crate) fn of(values: &[f64]) -> Option<Self> {
        let (first, count) = (*values.first()?, values.len());
        // Measured from the first, equal values have exactly their own mean and no deviation.
        let origin = if first.is_finite() { first } else { 0.0 };
        let mean = origin + values.iter().map(|value| value - origin).sum::<f64>() / count as f64;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Some(Self { count, mean, std: (count > 1).then(|| (squares / (count - 1) as f64).sqrt()) })
    }

    /// Without `digits`, a mean that three decimals would hide gets an exponent.
    pub(crate) fn rounded(&self, digits: Option<usize>, remark: String) -> Cell {
        let is_plain = self.mean == 0.0 || (0.01..1e6).contains(&self.mean.abs());
        let round = |number: f64| match digits {
            Some(digits) => format!("{number:.digits$}"),
            None if is_plain => format!("{number:.3}"),
            None => format!("{number:.2e}"),
        };
        Cell::Spread { mean: round(self.mean), std: self.std.map(round), remark }
    }
}

/// Only the rounds that all the curves have, or the mean would jump where one of them ends.
pub fn mean_curve(curves: &[&Series]) -> Vec<(u32, Statistics)> {
    let in_round = |round: &u32| {
        let values: Option<Vec<_>> =
            curves.iter().map(|it| it.values.get(round).copied()).collect();
        Some((*round, Statistics::of(&values?)?))
    };
    curves.iter().take(1).flat_map(|first| first.values.keys()).filter_map(in_round).collect()
}

/// The completed runs of one experiment.
pub struct Group<'a> {
    pub(crate) config: RunConfig,
    pub(crate) fingerprint: Option<&'a String>,
    pub runs: Vec<&'a CampaignRun>,
    /// Of the listed runs of its config that have not completed.
    pub(crate) others: Vec<PointStatus>,
}

impl<'a> Group<'a> {
    /// Of runs that a reader has picked.
    pub fn of(runs: Vec<&'a CampaignRun>) -> Self {
        Self { config: RunConfig::new(), fingerprint: None, runs, others: Vec::new() }
    }

    /// What follows a mean: whose figure it is, and which rounds and runs it is from.
    pub fn remark(&self, name: &String) -> String {
        let mut remark = if self.is_umbel_mean(name) { umbel_mark(name) } else { "" }.to_owned();
        match self.rounds(name).filter(|_| self.is_from_earlier(name)) {
            Some((first, last)) if first == last => remark += &format!(" (round {first})"),
            Some((first, last)) => remark += &format!(" (rounds {first}-{last})"),
            None => {}
        }
        if !self.is_whole(name) {
            remark += &format!(" (n={})", self.count(name));
        }
        remark
    }

    fn count(&self, figure: &str) -> usize {
        self.runs.iter().filter(|run| run.metrics.contains_key(figure)).count()
    }

    /// Whether all its completed runs have the figure.
    pub(crate) fn is_whole(&self, figure: &str) -> bool {
        self.count(figure) == self.runs.len()
    }

    pub fn statistics(&self, figure: &str) -> Option<Statistics> {
        let values = self.runs.iter().filter_map(|run| run.metrics.get(figure).copied());
        Statistics::of(&values.collect::<Vec<_>>())
    }

    /// The first and the last round that the runs have the figure from.
    fn rounds(&self, figure: &str) -> Option<(u32, u32)> {
        let rounds = || self.runs.iter().filter_map(|run| run.rounds.get(figure).copied());
        rounds().min().zip(rounds().max())
    }

    /// Whether some run has other figures from a later round.
    fn is_from_earlier(&self, figure: &str) -> bool {
        self.runs
            .iter()
            .any(|run| run.rounds.get(figure).is_some_and(|&own| Some(own) != round(run)))
    }

    fn is_umbel_mean(&self, figure: &String) -> bool {
        self.runs.iter().any(|run| run.umbel_means.contains(figure))
    }
}

pub struct Summary<'a> {
    pub groups: Vec<Group<'a>>,
    /// The keys that tell the groups apart.
    pub(crate) keys: BTreeSet<String>,
    /// Those of the keys of which each group has the value that won a selection.
    pub(crate) chosen: Vec<String>,
    pub figures: Vec<String>,
}

impl<'a> Summary<'a> {
    /// `chosen` are the figures to give, in their order. Without any, it gives all.
    pub fn new(campaign: &'a Campaign, over: &[String], chosen: &[String]) -> Result<Self, String> {
        let mut configs: Vec<_> = campaign.runs.iter().map(config).collect();
        if let Some(key) = over.iter().find(|&key| !keys(&configs).contains(key)) {
            let swept = Vec::from_iter(varying(&configs)).join(", ");
            return Err(format!("the runs have no config key `{key}`; they differ in: {swept}"));
        }
        configs.iter_mut().for_each(|config| config.retain(|key, _| !over.contains(key)));

        // A config of which no run has completed keeps a row, so that it is missed by nobody.
        let (mut places, mut by_config) = (HashMap::new(), Vec::<(_, Vec<Group>, Vec<_>)>::new());
        for (run, config) in campaign.runs.iter().zip(&configs) {
            let place = *places.entry(format!("{config:?}")).or_insert_with(|| {
                by_config.push((config, Vec::new(), Vec::new()));
                by_config.len() - 1
            });
            if run.status() == PointStatus::Completed {
                let (groups, fingerprint) = (&mut by_config[place].1, run.fingerprint.as_ref());
                match groups.iter_mut().find(|group| group.fingerprint == fingerprint) {
                    Some(group) => group.runs.push(run),
                    None => groups.push(Group {
                        config: config.clone(),
                        fingerprint,
                        ..Group::of(vec![run])
                    }),
                }
            } else if run.listed {
                by_config[place].2.push(run.status());
            }
        }
        let groups = by_config.into_iter().flat_map(|(config, mut groups, others)| {
            groups.extend(
                groups
                    .is_empty()
                    .then(|| Group { config: config.clone(), ..Group::of(Vec::new()) }),
            );
            groups.into_iter().map(move |group| Group { others: others.clone(), ..group })
        });
        let groups: Vec<_> = groups.collect();
        let figures =
            figure_names(groups.iter().flat_map(|group| group.runs.iter().copied()), chosen);
        Ok(Self { groups, keys: varying(&configs), chosen: Vec::new(), figures })
    }

    /// The configs that a search has pruned have no mean, and would only fill the table.
    pub fn drop_pruned(&mut self) {
        self.groups.retain(|it| !it.runs.is_empty() || !it.others.contains(&PointStatus::Pruned));
    }

    /// How many rows have several runs with the same figures. One equal loss shows that, since a timing
    /// beside it differs all the same.
    pub fn count_of_repeats(&self) -> usize {
        let is_repeat = |group: &&Group| {
            let own = figure_names(group.runs.iter().copied(), &[]);
            let own = Vec::from_iter(own.iter().filter(|name| !is_count(name) && !is_cost(name)));
            let is_same = |name: &&String| {
                let spread = group.statistics(name).and_then(|it| Some((it.std?, it.mean.abs())));
                spread.is_some_and(|(std, size)| std <= ROUNDING * size)
            };
            let is_loss = |name: &&String| {
                name.ends_with("loss") && group.statistics(name).is_some_and(|it| it.mean != 0.0)
            };
            !own.is_empty()
                && (own.iter().all(is_same) || own.iter().any(|it| is_loss(it) && is_same(it)))
        };
        self.groups.iter().filter(is_repeat).count()
    }

    /// The figures that are not from the same round in all runs of some group.
    pub fn of_uneven_rounds(&self) -> Vec<&str> {
        let is_uneven = |name: &&String| {
            self.groups
                .iter()
                .filter_map(|group| group.rounds(name))
                .any(|(first, last)| first != last)
        };
        self.figures.iter().filter(is_uneven).map(String::as_str).collect()
    }

    /// A column for each mean and each deviation.
    pub fn for_programs(&self) -> Sheet {
        let mut columns =
            vec![("n".to_owned(), self.column(|group| Cell::count(group.runs.len())))];
        for name in &self.figures {
            let all: Vec<_> = self.groups.iter().map(|group| group.statistics(name)).collect();
            let column = |pick: fn(&Statistics) -> Option<f64>| {
                all.iter()
                    .map(|each| each.as_ref().and_then(pick).map_or(Cell::Empty, Cell::Measured))
                    .collect()
            };
            columns.push((format!("{name}.mean"), column(|each| Some(each.mean))));
            columns.push((format!("{name}.std"), column(|each| each.std)));
            let counts = all.iter().map(|each| each.as_ref().map_or(0, |each| each.count));
            if counts.clone().ne(self.groups.iter().map(|group| group.runs.len())) {
                columns.push((format!("{name}.n"), counts.map(Cell::count).collect()));
            }
            if self.groups.iter().any(|group| group.is_from_earlier(name)) {
                let first = |group: &Group| group.rounds(name).map(|(first, _)| Cell::count(first));
                let column = self.column(|group| first(group).unwrap_or(Cell::Empty));
                columns.push((format!("{name}.round"), column));
            }
        }
        let fingerprints = self.column(|group| group.fingerprint.map_or(Cell::Empty, Cell::word));
        columns.push(("fingerprint".to_owned(), fingerprints));
        for kind in Computed::ALL {
            let column = self.column(|group| {
                let computed = self.figures.iter().filter(|name| group.is_umbel_mean(name));
                Cell::Text(kind.among(computed).join(" "))
            });
            columns.push((kind.column().to_owned(), column));
        }
        self.sheet(columns)
    }

    /// A cell such as `0.912 ± 0.004` for each figure.
    pub fn for_people(&self, digits: Option<usize>) -> Sheet {
        let mut columns = Vec::new();
        let fingerprints: BTreeSet<_> = self.groups.iter().filter_map(|g| g.fingerprint).collect();
        if fingerprints.len() > 1 {
            let short = |id: &String| Cell::Word(format!("{id:.8}"));
            let column = self.column(|group| group.fingerprint.map_or(Cell::Empty, short));
            columns.push(("fingerprint".to_owned(), column));
        }
        columns.push(("n".to_owned(), self.column(|group| Cell::count(group.runs.len()))));
        for name in &self.figures {
            let cell = |group: &Group| {
                let Some(statistics) = group.statistics(name) else { return Cell::Empty };
                statistics.rounded(digits, group.remark(name))
            };
            columns.push((name.clone(), self.column(cell)));
        }
        self.sheet(columns)
    }

    fn column(&self, cell: impl Fn(&Group) -> Cell) -> Vec<Cell> {
        self.groups.iter().map(cell).collect()
    }

    fn sheet(&self, columns: Vec<(String, Vec<Cell>)>) -> Sheet {
        let own: Vec<_> = columns.iter().map(|(name, _)| name.clone()).collect();
        let rows = self.groups.iter().enumerate().map(|(at, group)| {
            let own = columns.iter().map(|(_, cells)| cells[at].clone());
            cells(&group.config, &self.keys).chain(own).collect()
        });
        Sheet { header: [config_header(&self.keys, &own), own].concat(), rows: rows.collect() }
    }
}

#[cfg(test)]
mod tests {
    use umbel_messages::ToProto;
    use umbel_run_state::ConfigValue;

    use super::*;

    fn run(
        n: i64,
        seed: i64,
        fingerprint: &str,
        status: PointStatus,
        x: Option<f64>,
    ) -> CampaignRun {
        let config = [("n", n), ("seed", seed), ("rounds", 5)];
        let config: RunConfig =
            config.map(|(key, value)| (key.to_owned(), ConfigValue::Integer(value))).into();
        CampaignRun {
            config: Some(config.to_proto()),
            status: status.into(),
            fingerprint: Some(fingerprint.to_owned()),
            metrics: x.map(|x| ("server.x".to_owned(), x)).into_iter().collect(),
            rounds: x.map(|x| ("server.x".to_owned(), x as u32)).into_iter().collect(),
            ..CampaignRun::default()
        }
    }

    #[test]
    fn only_completed_runs_of_one_fingerprint_are_pooled() {
        use PointStatus::*;
        let runs = vec![
            run(1, 1, "a", Completed, Some(1.0)),
            run(1, 2, "a", Completed, Some(3.0)),
            run(1, 3, "b", Completed, Some(7.0)),
            run(1, 4, "a", Running, Some(100.0)),
            run(1, 5, "a", Completed, Some(5.0)),
            run(1, 6, "a", Completed, None),
            run(2, 1, "a", Failed, None),
        ];
        let campaign = Campaign { runs, ..Campaign::default() };
        let summary = Summary::new(&campaign, &["seed".into()], &[]).unwrap();
        let expected = "config.n,n,server.x.mean,server.x.std,server.x.n,fingerprint,umbel_means,umbel_sums\n\
                        1,4,3.0,2.0,3,a,,\n1,1,7.0,,1,b,,\n2,0,,,0,,,\n";
        assert_eq!(String::from_utf8(summary.for_programs().csv()).unwrap(), expected);
        let shown: Vec<_> =
            summary.for_people(None).rows.iter().map(|row| row[3].for_people()).collect();
        assert_eq!(shown, ["3.000 ± 2.000 (n=3)", "7.000", "-"]);
        assert_eq!(summary.of_uneven_rounds(), ["server.x"]);
    }

    #[test]
    fn a_mean_of_figures_from_before_the_last_round_names_their_rounds() {
        let shown = |rounds: [f64; 2]| {
            let runs = (1..).zip(rounds).map(|(seed, round)| {
                let mut run = run(1, seed, "a", PointStatus::Completed, Some(round));
                run.rounds.insert("train.loss".to_owned(), 9);
                run
            });
            let campaign = Campaign { runs: runs.collect(), ..Campaign::default() };
            let summary = Summary::new(&campaign, &["seed".into()], &[]).unwrap();
            let has_column = summary.for_programs().header.contains(&"server.x.round".to_owned());
            (summary.for_people(Some(0)).rows[0][1].for_people(), has_column)
        };
        assert_eq!(shown([5.0, 5.0]), ("5 ± 0 (round 5)".to_owned(), true));
        assert_eq!(shown([5.0, 9.0]), ("7 ± 3 (rounds 5-9)".to_owned(), true));
        assert_eq!(shown([9.0, 9.0]), ("9 ± 0".to_owned(), false));
    }

    #[test]
    fn equal_values_have_no_deviation_and_a_diverged_run_shows() {
        let equal = Statistics { count: 3, mean: 0.1, std: Some(0.0) };
        assert_eq!(Statistics::of(&[0.1; 3]), Some(equal));
        assert!(Statistics::of(&[1.0, f64::NAN]).unwrap().mean.is_nan());
        assert_eq!(Statistics::of(&[f64::INFINITY, 1.0]).unwrap().mean, f64::INFINITY);
        let small = Statistics::of(&[1e-5, 3e-5]).unwrap();
        assert_eq!(small.rounded(None, String::new()).for_people(), "2.00e-5 ± 1.41e-5");
    }
}

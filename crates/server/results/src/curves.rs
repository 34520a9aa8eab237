//! A run's curves as rows in long form.

use std::collections::BTreeSet;

use umbel_wire::umbel::{Campaign, CampaignRun, Curve, CurveList};

use crate::{
    Cell, Readers, Sheet,
    means::Computed,
    rows::{cells, config, config_header, keys, varying},
};

pub(crate) fn points(curve: &Curve) -> impl Iterator<Item = (u32, f64)> {
    curve.rounds.iter().copied().zip(curve.values.iter().copied())
}

/// All of a run's curves, with those of its costs that are asked for.
pub fn with_costs(CurveList { mut curves, costs, .. }: CurveList, asked: &[String]) -> Vec<Curve> {
    curves.extend(costs.into_iter().filter(|cost| asked.contains(&cost.name)));
    curves
}

/// A row for each round of each of one run's curves.
pub fn sheet(curves: &[Curve]) -> Sheet {
    let header = LongForm::OWN[1..7].iter().map(ToString::to_string).collect();
    Sheet { header, rows: curves.iter().flat_map(own_cells).map(Vec::from).collect() }
}

fn own_cells(curve: &Curve) -> impl Iterator<Item = [Cell; 6]> {
    let computed = curve.is_umbel_mean.then(|| Computed::of(&curve.name));
    points(curve).map(move |(round, value)| {
        [
            Cell::count(curve.training),
            Cell::count(round),
            Cell::Text(curve.name.clone()),
            Cell::Measured(value),
            Cell::Flag(computed == Some(Computed::Mean)),
            Cell::Flag(computed == Some(Computed::Sum)),
        ]
    })
}

/// A row for each round of each figure of each run.
pub struct LongForm {
    keys: BTreeSet<String>,
}

impl LongForm {
    const OWN: [&str; 10] = [
        "status",
        "training",
        "round",
        "metric",
        "value",
        "umbel_mean",
        "umbel_sum",
        "run",
        "fingerprint",
        "listed",
    ];

    /// For people, it leaves out the config keys that are the same in every row.
    pub fn new(campaign: &Campaign, readers: Readers) -> Self {
        let configs: Vec<_> = campaign.runs.iter().map(config).collect();
        Self { keys: if readers == Readers::People { varying(&configs) } else { keys(&configs) } }
    }

    pub fn header(&self) -> Vec<String> {
        let (number, own) = (vec!["number".to_owned()], Self::OWN.map(String::from).to_vec());
        let of_config = config_header(&self.keys, &[&number[..], &own].concat());
        [number, of_config, own].concat()
    }

    pub fn rows(&self, run: &CampaignRun, curve: &Curve) -> Vec<Vec<Cell>> {
        let (number, status) = ([Cell::count(run.number)], [Cell::word(run.status())]);
        let front =
            Vec::from_iter(number.into_iter().chain(cells(&config(run), &self.keys)).chain(status));
        let back = [
            run.attempts.last().map_or(Cell::Empty, Cell::word),
            run.fingerprint.as_ref().map_or(Cell::Empty, Cell::word),
            Cell::Flag(run.listed),
        ];
        own_cells(curve).map(|own| [&front[..], &own, &back].concat()).collect()
    }
}

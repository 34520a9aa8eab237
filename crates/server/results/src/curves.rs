//! A run's curves as rows in long form.

use std::collections::BTreeSet;

use umbel_wire::umbel::{Campaign, CampaignRun, Curve};

use crate::{
    Cell, Readers,
    means::Computed,
    rows::{cells, config, config_header, keys, varying},
};

pub(crate) fn points(curve: &Curve) -> impl Iterator<Item = (u32, f64)> {
    curve.rounds.iter().copied().zip(curve.values.iter().copied())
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
        let front: Vec<_> =
            [Cell::count(run.number)].into_iter().chain(cells(&config(run), &self.keys)).collect();
        let computed = curve.is_umbel_mean.then(|| Computed::of(&curve.name));
        let row = |(round, value)| {
            let own = [
                Cell::word(run.status()),
                Cell::count(curve.training),
                Cell::count(round),
                Cell::Text(curve.name.clone()),
                Cell::Measured(value),
                Cell::Flag(computed == Some(Computed::Mean)),
                Cell::Flag(computed == Some(Computed::Sum)),
                run.attempts.last().map_or(Cell::Empty, Cell::word),
                run.fingerprint.as_ref().map_or(Cell::Empty, Cell::word),
                Cell::Flag(run.listed),
            ];
            [&front[..], &own].concat()
        };
        points(curve).map(row).collect()
    }
}

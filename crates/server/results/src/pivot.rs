//! Spreads one config key across a table of means.

use std::collections::BTreeSet;

use umbel_run_state::{Direction, RunConfig};

use crate::{
    Cell, Readers, Sheet,
    direction::Directions,
    rows::{cells, config_header},
    summary::{Group, Summary},
};

/// The groups that differ only in the spread key, and in the keys that a selection has chosen.
struct Row<'g> {
    config: RunConfig,
    fingerprint: Option<&'g String>,
    groups: Vec<&'g Group<'g>>,
}

impl Summary<'_> {
    /// A column for each value of `key` and each figure. For people, the best of each is in bold.
    pub fn spread(
        &self,
        key: &str,
        readers: Readers,
        digits: Option<usize>,
        known: &Directions,
    ) -> Result<Sheet, String> {
        let mut values = Vec::new();
        for value in self.groups.iter().map(|group| group.config.get(key)) {
            values.extend((!values.contains(&value)).then_some(value));
        }
        if values == [None] || self.chosen.iter().any(|chosen| chosen == key) {
            let swept =
                Vec::from_iter(self.keys.iter().filter(|it| !self.chosen.contains(it)).cloned());
            return Err(format!(
                "there is no key `{key}` to spread; the rows differ in: {}",
                swept.join(", ")
            ));
        }
        let keys = self.keys.iter().filter(|other| *other != key && !self.chosen.contains(other));
        let keys = BTreeSet::from_iter(keys.cloned());
        let rows = self.rows(&keys, key);

        let mut columns = Vec::<(String, Vec<Cell>)>::new();
        if rows.iter().any(|row| row.fingerprint.is_some()) {
            let short = |id: &String| Cell::Word(format!("{id:.8}"));
            let own = rows.iter().map(|row| row.fingerprint.map_or(Cell::Empty, short));
            columns.push(("fingerprint".to_owned(), own.collect()));
        }
        // The number of runs has one column if every cell has the same.
        let counts = BTreeSet::from_iter(self.groups.iter().map(|group| group.runs.len()));
        let has_one_count = counts.len() == 1 && readers == Readers::People;
        if let Some(&count) = counts.first().filter(|_| has_one_count) {
            columns.push(("n".to_owned(), vec![Cell::count(count); rows.len()]));
        }
        for value in values {
            let title = format!("{key}={}", value.map_or("none".to_owned(), ToString::to_string));
            let own = Vec::from_iter(rows.iter().map(|row| {
                row.groups.iter().copied().find(|group| group.config.get(key) == value)
            }));
            let column = |cell: &dyn Fn(&Group) -> Option<Cell>| {
                Vec::from_iter(own.iter().map(|group| group.and_then(cell).unwrap_or(Cell::Empty)))
            };
            let mut add = |name: &str, cells| columns.push((format!("{title} {name}"), cells));
            for name in &self.chosen {
                add(name, column(&|group| group.config.get(name).map(Cell::from)));
            }
            if !has_one_count {
                add("n", column(&|group| Some(Cell::count(group.runs.len()))));
            }
            for name in &self.figures {
                if readers == Readers::Programs {
                    let of = |group: &Group| group.statistics(name);
                    add(&format!("{name}.mean"), column(&|it| Some(Cell::Measured(of(it)?.mean))));
                    add(&format!("{name}.std"), column(&|it| of(it)?.std.map(Cell::Measured)));
                    add(&format!("{name}.n"), column(&|it| Some(Cell::count(of(it)?.count))));
                    continue;
                }
                let best = known.of(name).and_then(|direction| best_of(&own, name, direction));
                let cell = |group: &Group| {
                    let statistics = group.statistics(name)?;
                    let cell = statistics.rounded(digits, group.remark(name));
                    let is_best = best == Some(statistics.mean) && group.is_whole(name);
                    Some(if is_best { Cell::Best(cell.into()) } else { cell })
                };
                add(name, column(&cell));
            }
        }
        let own = Vec::from_iter(columns.iter().map(|(name, _)| name.clone()));
        let rows = rows.iter().enumerate().map(|(at, row)| {
            let own = columns.iter().map(|(_, cells)| cells[at].clone());
            cells(&row.config, &keys).chain(own).collect()
        });
        Ok(Sheet { header: [config_header(&keys, &own), own].concat(), rows: rows.collect() })
    }

    /// Groups of different fingerprints share a row unless they would share a cell.
    fn rows(&self, keys: &BTreeSet<String>, spread: &str) -> Vec<Row<'_>> {
        let place = |group: &Group| {
            let mut config = group.config.clone();
            config.retain(|key, _| keys.contains(key));
            config
        };
        let cell = |group: &Group| format!("{:?}", (place(group), group.config.get(spread)));
        let is_mixed = BTreeSet::from_iter(self.groups.iter().map(cell)).len() < self.groups.len();
        let mut rows = Vec::<Row>::new();
        for group in &self.groups {
            let (config, fingerprint) = (place(group), group.fingerprint.filter(|_| is_mixed));
            match rows.iter_mut().find(|it| (&it.config, it.fingerprint) == (&config, fingerprint))
            {
                Some(row) => row.groups.push(group),
                None => rows.push(Row { config, fingerprint, groups: vec![group] }),
            }
        }
        rows
    }
}

/// A mean that leaves out some of its runs, such as those that never reached a target, cannot be it.
fn best_of(column: &[Option<&Group>], figure: &str, direction: Direction) -> Option<f64> {
    let whole = column.iter().flatten().filter(|group| group.is_whole(figure));
    let means = whole.filter_map(|group| Some(group.statistics(figure)?.mean));
    means.min_by(|one, other| direction.rank(*one, *other))
}

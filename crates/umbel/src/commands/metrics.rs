//! `umbel metrics`.

use std::collections::BTreeSet;

use umbel_client::{Status, Target};
use umbel_results::{Cell, Sheet, curves};
use umbel_wire::umbel::{RoundMetrics, RunRequest};

use super::campaign::figures::require_known;
use crate::sheet::SheetOutput;

/// Stands in the place of a node for the ServerApp's own figures. No node can have this name.
pub const SERVER_APP: &str = "(ServerApp)";

#[derive(clap::Args)]
pub struct Args {
    /// The run's id, or its first digits
    run: String,
    /// Give the run's curves in the place of each node's numbers
    #[arg(long)]
    curves: bool,
    /// Give only this curve, such as server.accuracy or round.seconds; may be repeated
    #[arg(long = "metric", requires = "curves", value_name = "METRIC")]
    metrics: Vec<String>,
    #[command(flatten)]
    output: SheetOutput,
    #[command(flatten)]
    target: Target,
}

pub async fn run(Args { run, curves, metrics, output, target }: Args) -> anyhow::Result<Status> {
    let (target, run) = target.find_run(&run).await?;
    if curves {
        let all = target.read(async |api| api.list_curves(RunRequest { run }).await).await?;
        let mut all = curves::with_costs(all, &metrics);
        let known = BTreeSet::from_iter(all.iter().map(|curve| curve.name.clone()));
        require_known(&Vec::from_iter(known), metrics.iter())?;
        all.retain(|curve| metrics.is_empty() || metrics.contains(&curve.name));
        return output.print_sheet(curves::sheet(&all)).map(|()| Status::Completed);
    }
    let all = target.read(async |api| api.list_metrics(RunRequest { run }).await).await?.rows;
    if all.is_empty() {
        eprintln!("this run has no metrics, or the server has --no-record-metrics");
    }
    output.print(&all, || sheet(&all)).map(|()| Status::Completed)
}

fn sheet(all: &[RoundMetrics]) -> Sheet {
    let keys: BTreeSet<_> =
        all.iter().flat_map(|row| row.values.keys().chain(row.lists.keys())).collect();
    let rows = all.iter().map(|row| {
        let node = row.name.clone().or(row.node.clone()).unwrap_or(SERVER_APP.to_owned());
        let cells = keys.iter().map(|&key| match (row.values.get(key), row.lists.get(key)) {
            (Some(&value), _) => Cell::Measured(value),
            (None, Some(list)) => Cell::Word(format!("{:?}", list.values)),
            (None, None) => Cell::Empty,
        });
        let place = [
            Cell::count(row.round),
            Cell::Text(row.r#type.clone()),
            Cell::Text(node),
            Cell::count(row.training),
            row.collected.map_or(Cell::Empty, Cell::Flag),
        ];
        place.into_iter().chain(cells).collect()
    });
    let place = ["round", "type", "node", "training", "collected"];
    let column = |key: &&String| match place.contains(&key.as_str()) {
        true => format!("metrics.{key}"),
        false => key.to_string(),
    };
    let header = place.into_iter().map(String::from).chain(keys.iter().map(column)).collect();
    Sheet { header, rows: rows.collect() }
}

//! `umbel metrics`.

use std::collections::BTreeSet;

use umbel_client::{Status, Target};
use umbel_results::{Cell, Sheet};
use umbel_wire::umbel::{RoundMetrics, RunRequest};

use crate::sheet::SheetOutput;

/// Stands in the place of a node for the ServerApp's own figures. No node can have this name.
pub const SERVER_APP: &str = "(ServerApp)";

#[derive(clap::Args)]
pub struct Args {
    /// The run's id, or its first digits
    run: String,
    #[command(flatten)]
    output: SheetOutput,
    #[command(flatten)]
    target: Target,
}

pub async fn run(Args { run, output, target }: Args) -> anyhow::Result<Status> {
    let (target, run) = target.find_run(&run).await?;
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

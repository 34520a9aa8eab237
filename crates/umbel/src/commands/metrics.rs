//! `umbel metrics`.

use std::collections::BTreeSet;

use umbel_campaign::{Cell, Sheet};
use umbel_wire::umbel::{ReplyMetrics, RunRequest};

use crate::{client::Target, exit::Status, sheet::SheetOutput};

#[derive(clap::Args)]
pub struct Args {
    /// The run's id
    run: String,
    #[command(flatten)]
    output: SheetOutput,
    #[command(flatten)]
    target: Target,
}

pub async fn run(Args { run, output, target }: Args) -> anyhow::Result<Status> {
    let target = target.of_run(&run);
    let replies =
        target.read(async |api| api.list_metrics(RunRequest { run }).await).await?.replies;
    if replies.is_empty() {
        eprintln!("no reply of this run had metrics, or the server has --no-record-metrics");
    }
    output.print(&replies, || sheet(&replies)).map(|()| Status::Completed)
}

fn sheet(replies: &[ReplyMetrics]) -> Sheet {
    let keys: BTreeSet<_> =
        replies.iter().flat_map(|reply| reply.values.keys().chain(reply.lists.keys())).collect();
    let rows = replies.iter().map(|reply| {
        let node = reply.name.clone().unwrap_or_else(|| reply.node.clone());
        let cells = keys.iter().map(|&key| match (reply.values.get(key), reply.lists.get(key)) {
            (Some(&value), _) => Cell::Measured(value),
            (None, Some(list)) => Cell::Exact(format!("{:?}", list.values)),
            (None, None) => Cell::Empty,
        });
        let place = [Cell::exact(reply.round), Cell::Text(reply.r#type.clone()), Cell::Text(node)];
        place.into_iter().chain(cells).collect()
    });
    let place = ["round", "type", "node"];
    let column = |key: &&String| match place.contains(&key.as_str()) {
        true => format!("metrics.{key}"),
        false => key.to_string(),
    };
    let header = place.into_iter().map(String::from).chain(keys.iter().map(column)).collect();
    Sheet { header, rows: rows.collect() }
}

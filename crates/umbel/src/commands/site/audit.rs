//! `umbel site audit`.

use std::io::{self, BufWriter, Write};

use bytesize::ByteSize;
use umbel_client::Status;
use umbel_node::site::audit::{Audit, Entry, Event, Exchange};

use super::code::visible;
use crate::output::{Format, Output, local_time};

const LEGEND: &str = "* is the server's word. The node has seen or computed all else itself.";

/// An audit may be long, so each entry is printed as it is read. It fails if a line is damaged.
pub(super) fn print(audit: &Audit, run: Option<u64>, output: Output) -> anyhow::Result<Status> {
    let (mut out, run) = (BufWriter::new(io::stdout().lock()), run.map(|run| run.to_string()));
    let (mut status, mut count) = (Status::Completed, 0);
    for entry in audit.entries()? {
        let entry = match entry {
            Ok(entry) if run.is_some() && entry.event.run_id() != run.as_deref() => continue,
            Ok(entry) => entry,
            Err(error) => {
                eprintln!("error: {error:#}");
                status = Status::Failed;
                continue;
            }
        };
        match output.format {
            Format::Table => writeln!(out, "{}", lines(&entry).join("\n    "))?,
            Format::Json => {
                let before = if count == 0 { "[" } else { "," };
                write!(out, "{before}\n{}", serde_json::to_string(&entry)?)?;
            }
        }
        count += 1;
    }
    let end = match (output.format, count) {
        (Format::Table, 0) => "nothing is recorded",
        (Format::Table, _) => LEGEND,
        (Format::Json, 0) => "[]",
        (Format::Json, _) => "\n]",
    };
    writeln!(out, "{end}")?;
    out.flush()?;
    Ok(status)
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

fn lines(Entry { time, event, .. }: &Entry) -> Vec<String> {
    let mut lines = match event {
        Event::Run { submitter, app, version, hash, config, approval, .. } => vec![
            format!("begins, submitted by {submitter}*"),
            format!("app {app} {version}, hash {hash}"),
            format!("approval: {approval}"),
            format!("config: {}", serde_json::Value::from(config.clone())),
        ],
        Event::Refusal { submitter, hash, reason, .. } => {
            vec![format!("refused, submitted by {submitter}* with app {hash:.16}*"), reason.clone()]
        }
        Event::Message(message) => exchange("in ", message),
        Event::Reply(reply) => exchange("out", reply),
        Event::Text { size: bytes, hash, .. } => {
            vec![format!("out text, {}, {hash}", size(*bytes))]
        }
        Event::File { name, offset, size: bytes, hash, .. } => {
            vec![format!("out file {name}, {} from byte {offset}, {hash}", size(*bytes))]
        }
        Event::Approved { hash } => vec![format!("the site approved app {hash}")],
        Event::Refused { hash, reason } => vec![format!("the site refused app {hash}: {reason}")],
        Event::Paused { reason } if reason.is_empty() => vec!["the site paused".to_owned()],
        Event::Paused { reason } => vec![format!("the site paused: {reason}")],
        Event::Resumed => vec!["the site resumed".to_owned()],
    };
    let run = event.run_id().map(|run| format!("run {run}*  ")).unwrap_or_default();
    lines[0] = format!("{}  {run}{}", local_time(time), lines[0]);
    lines.iter().map(|line| visible(line)).collect()
}

fn exchange(way: &str, exchange: &Exchange) -> Vec<String> {
    let mut first = format!("{way} {}*", exchange.kind);
    first.extend(exchange.round.map(|round| format!(", round {round}*")));
    first.extend(exchange.partition.map(|partition| format!(", partition {partition}")));
    first.extend(exchange.size.map(|bytes| format!(", {} in all", size(bytes))));
    let records = exchange.records.iter().map(|record| {
        format!("{} ({}, {}) {}", record.name, record.kind, size(record.size), record.hash)
    });
    let error =
        exchange.error.iter().flat_map(|text| text.lines()).map(|it| format!("error: {it}"));
    [first].into_iter().chain(records).chain(error).collect()
}

//! A transaction's changes as rows, and the statements that write them.

use std::collections::HashMap;

use bytes::Bytes;
use umbel_run_state::{CampaignId, Changes, FabHash, ObjectId, ObjectRecord, RunId, Time};

use crate::db::{
    columns::{Cells, Record},
    evidence,
    sql::{Value, blob, int, text},
};

/// What one transaction writes.
#[derive(Default)]
pub struct Batch {
    pub changes: Changes,
    /// The bytes of each new object that is kept in its row.
    pub contents: HashMap<(RunId, ObjectId), Bytes>,
    pub fabs: HashMap<FabHash, Bytes>,
    /// Each with its campaign and its hash.
    pub config_files: Vec<(CampaignId, String, Bytes)>,
    /// Applied last.
    pub removals: Vec<Removal>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Write {
    Append,
    /// The first so many columns are the key.
    Replace(usize),
    KeepOld,
    Delete,
    /// A statement of its own, for a single row.
    Own(&'static str),
}

/// Rows that go to one table in the same way. There is at least one.
pub(crate) struct Step {
    pub table: &'static str,
    pub write: Write,
    pub rows: Vec<Cells>,
}

fn rows(records: &[impl Record]) -> Vec<Cells> {
    records.iter().map(Record::cells).collect()
}

impl Batch {
    pub(crate) fn steps(&self) -> Vec<Step> {
        use Write::*;
        let Self { changes, contents, fabs, config_files, removals } = self;
        let fab = |(hash, content): (_, &Bytes)| {
            vec![("hash", text(hash)), ("content", blob(content.clone()))]
        };
        let object = |object: &ObjectRecord| {
            let content = Value::Blob(contents.get(&(object.run, object.id)).cloned());
            [object.cells(), vec![("content", content)]].concat()
        };
        let by_id = |&(run, id): &(RunId, ObjectId)| vec![("run", int(run)), ("id", text(id))];
        let participants = changes
            .removed_participants
            .iter()
            .map(|&(run, node)| vec![("run", int(run)), ("node", int(node))]);
        let envelopes = (changes.removed_envelopes.iter()).map(|&(run, seq, role)| {
            vec![("run", int(run)), ("seq", int(seq)), ("role", text(role))]
        });
        let tokens = changes.removed_credentials.iter().map(|hash| vec![("hash", text(hash))]);
        let claims = changes.expired_claims.iter().map(|claim| vec![("hash", text(claim.hash))]);
        let campaigns = changes.removed_campaigns.iter().map(|&id| vec![("id", int(id))]);
        let points = (changes.removed_points.iter())
            .map(|&(campaign, number)| vec![("campaign", int(campaign)), ("number", int(number))]);
        let config_file = |(campaign, hash, content): &(CampaignId, String, Bytes)| {
            vec![
                ("campaign", int(*campaign)),
                ("hash", text(hash)),
                ("content", blob(content.clone())),
            ]
        };
        let forgotten = changes.removed_campaigns.iter().map(|&id| vec![("campaign", int(id))]);
        let tables: [(_, _, Vec<Cells>); _] = [
            ("fabs", KeepOld, fabs.iter().map(fab).collect()),
            ("nodes", Replace(1), rows(&changes.nodes)),
            ("runs", Replace(1), rows(&changes.runs)),
            ("messages", Replace(2), rows(&changes.messages)),
            ("participants", Delete, participants.collect()),
            ("participants", Replace(2), rows(&changes.participants)),
            ("envelopes", Delete, envelopes.collect()),
            ("envelopes", Replace(3), rows(&changes.envelopes)),
            ("objects", Delete, changes.removed_objects.iter().map(by_id).collect()),
            ("objects", Replace(2), changes.objects.iter().map(object).collect()),
            ("error_replies", Delete, changes.removed_error_replies.iter().map(by_id).collect()),
            ("error_replies", Replace(2), rows(&changes.error_replies)),
            ("tokens", Delete, tokens.collect()),
            ("tokens", Replace(1), rows(&changes.credentials)),
            ("used_claims", Delete, claims.collect()),
            ("used_claims", KeepOld, rows(&changes.used_claims)),
            ("federations", Replace(1), rows(&changes.federations)),
            ("config_files", KeepOld, config_files.iter().map(config_file).collect()),
            ("config_files", Delete, forgotten.collect()),
            ("campaigns", Delete, campaigns.collect()),
            ("campaigns", Replace(1), rows(&changes.campaigns)),
            ("points", Delete, points.collect()),
            ("points", Replace(2), rows(&changes.points)),
            ("metrics", KeepOld, rows(&changes.metrics)),
            ("figures", KeepOld, rows(&changes.figures)),
            ("trainings", Replace(2), rows(&changes.trainings)),
            ("platforms", Replace(3), rows(&changes.platforms)),
            (
                "package_lists",
                KeepOld,
                changes.platforms.iter().map(evidence::package_list).collect(),
            ),
            ("node_logs", KeepOld, rows(&changes.node_logs)),
            ("events", Append, rows(&changes.events)),
            ("logs", Append, rows(&changes.logs)),
        ];

        let steps = tables.into_iter().map(|(table, write, rows)| Step { table, write, rows });
        let removals = removals.iter().flat_map(|removal| removal.steps());
        steps.filter(|step| !step.rows.is_empty()).chain(removals).collect()
    }
}

impl Step {
    /// Writes `count` rows. Both databases number parameters in the order of their first use.
    pub fn statement(&self, count: usize) -> String {
        let Self { table, write, rows } = self;
        let columns: Vec<_> = rows[0].iter().map(|&(column, _)| column).collect();
        let mut number = 0;
        let mut placeholder = || {
            number += 1;
            format!("${number}")
        };
        let mut each_row = |cell: fn(&str, String) -> String, within, between| {
            let rows = (0..count).map(|_| {
                let cells: Vec<_> =
                    columns.iter().map(|column| cell(column, placeholder())).collect();
                format!("({})", cells.join(within))
            });
            rows.collect::<Vec<_>>().join(between)
        };
        let on_conflict = match *write {
            Write::Delete => {
                let keys = each_row(|column, value| format!("{column} = {value}"), " AND ", " OR ");
                return format!("DELETE FROM {table} WHERE {keys}");
            }
            Write::Own(sql) => return sql.to_owned(),
            Write::Append => String::new(),
            Write::KeepOld => "ON CONFLICT DO NOTHING".to_owned(),
            Write::Replace(keys) => {
                let (key, rest) = columns.split_at(keys);
                let set: Vec<_> = rest.iter().map(|c| format!("{c} = excluded.{c}")).collect();
                format!("ON CONFLICT ({}) DO UPDATE SET {}", key.join(", "), set.join(", "))
            }
        };
        let values = each_row(|_, value| value, ", ", ", ");
        format!("INSERT INTO {table} ({}) VALUES {values} {on_conflict}", columns.join(", "))
    }
}

/// Checks again, because a run or campaign with this FAB may have been submitted since it was found unused.
const DELETE_FAB: &str = "DELETE FROM fabs WHERE hash = $1 \
    AND hash NOT IN (SELECT fab FROM runs) AND hash NOT IN (SELECT fab FROM campaigns)";
const DELETE_RUN: [&str; 10] = [
    "DELETE FROM package_lists WHERE hash IN (SELECT packages FROM platforms WHERE run = $1) \
        AND NOT EXISTS (SELECT 1 FROM platforms WHERE packages = hash AND run <> $1)",
    "DELETE FROM platforms WHERE run = $1",
    "DELETE FROM node_logs WHERE run = $1",
    "DELETE FROM figures WHERE run = $1",
    "DELETE FROM trainings WHERE run = $1",
    "DELETE FROM metrics WHERE run = $1",
    "DELETE FROM messages WHERE run = $1",
    "DELETE FROM logs WHERE run = $1",
    "DELETE FROM events WHERE run = $1",
    "DELETE FROM runs WHERE id = $1",
];
const DELETE_EVENTS: &str = "DELETE FROM events \
    WHERE id IN (SELECT id FROM events WHERE run IS NULL AND at < $1 ORDER BY id LIMIT $2)";

#[derive(Clone, Copy, Debug)]
pub enum Removal {
    /// With its messages, metrics, log and events.
    Run(RunId),
    Fab(FabHash),
    /// The oldest so many that belong to no run.
    Events {
        before: Time,
        count: u64,
    },
}

impl Removal {
    fn steps(self) -> Vec<Step> {
        let step = |sql, row| Step { table: "", write: Write::Own(sql), rows: vec![row] };
        match self {
            Self::Run(run) => DELETE_RUN.map(|sql| step(sql, vec![("run", int(run))])).into(),
            Self::Fab(hash) => vec![step(DELETE_FAB, vec![("hash", text(hash))])],
            Self::Events { before, count } => {
                vec![step(DELETE_EVENTS, vec![("at", int(before)), ("count", int(count))])]
            }
        }
    }
}

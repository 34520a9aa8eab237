//! The rows of a run's metrics: the numbers in its replies, and its ServerApp's own figures.

use umbel_run_state::{FiguresRecord, MetricsRecord, StoredMessage, TrainingRecord};

use crate::{
    Error,
    db::{
        rows::{Cells, Record},
        sql::{Row, int, text, toml_text},
    },
};

pub(crate) fn metrics(metrics: &MetricsRecord) -> Cells {
    vec![
        ("run", int(metrics.run)),
        ("seq", int(metrics.seq)),
        ("node", int(metrics.node)),
        ("type", text(&metrics.kind)),
        ("round", int(metrics.round)),
        ("numbers", text(toml_text(&metrics.values))),
    ]
}

impl Record for MetricsRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            run: row.int("run")?,
            seq: row.int("seq")?,
            node: row.int("node")?,
            kind: row.get("type")?,
            round: row.int("round")?,
            values: row.toml("numbers")?,
        })
    }
}

impl Record for StoredMessage {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            metrics: Record::read(row)?,
            batch: row.int("batch")?,
            is_alone: row.int("is_alone")?,
            names_round: row.int("names_round")?,
            collected: row.int("collected")?,
        })
    }
}

pub(crate) fn figures(record: &FiguresRecord) -> Cells {
    vec![
        ("run", int(record.run)),
        ("position", int(record.position)),
        ("training", int(record.training)),
        ("source", text(&record.source)),
        ("round", int(record.round)),
        ("numbers", text(toml_text(&record.values))),
    ]
}

impl Record for FiguresRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            run: row.int("run")?,
            position: row.int("position")?,
            training: row.int("training")?,
            source: row.get("source")?,
            round: row.int("round")?,
            values: row.toml("numbers")?,
        })
    }
}

pub(crate) fn training(record: &TrainingRecord) -> Cells {
    vec![
        ("run", int(record.run)),
        ("number", int(record.number)),
        ("first_message", int(record.first_message)),
        ("continues", int(record.continues)),
    ]
}

impl Record for TrainingRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            run: row.int("run")?,
            number: row.int("number")?,
            first_message: row.int("first_message")?,
            continues: row.int("continues")?,
        })
    }
}

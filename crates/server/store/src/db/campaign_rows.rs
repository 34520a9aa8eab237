//! The rows of campaigns, federations and metrics.

use std::time::Duration;

use umbel_run_state::{App, CampaignRecord, FederationRecord, MetricsRecord, PointRecord};

use crate::{
    Error,
    db::{
        rows::{Cells, Record, execution},
        sql::{Row, int, maybe_int, maybe_text, spaced, text, toml_text},
    },
};

pub(crate) fn federation(federation: &FederationRecord) -> Cells {
    vec![
        ("id", int(federation.id)),
        ("name", text(&federation.name)),
        ("description", text(&federation.description)),
        ("owner", maybe_text(federation.owner.as_ref())),
        ("nodes", spaced(&federation.nodes)),
        ("archived", int(federation.archived)),
        ("simulation", maybe_text(federation.simulation.as_ref().map(toml_text))),
    ]
}

impl Record for FederationRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            id: row.int("id")?,
            name: row.get("name")?,
            description: row.get("description")?,
            owner: row.get("owner")?,
            nodes: row.spaced("nodes")?,
            archived: row.int("archived")?,
            simulation: row.maybe_toml("simulation")?,
        })
    }
}

pub(crate) fn campaign(campaign: &CampaignRecord) -> Cells {
    vec![
        ("id", int(campaign.id)),
        ("name", text(&campaign.name)),
        ("owner", maybe_text(campaign.owner.as_ref())),
        ("app", text(&campaign.app.name)),
        ("version", text(&campaign.app.version)),
        ("fab", text(campaign.app.fab)),
        ("placement", text(toml_text(&campaign.placement))),
        ("execution", execution(&campaign.execution)),
        ("policy", text(toml_text(&campaign.policy))),
        ("hosted", int(campaign.hosted)),
        ("confined", int(campaign.confined)),
        ("status", text(campaign.status)),
        ("reason", text(&campaign.reason)),
        ("created_at", int(campaign.created_at)),
        ("attempts", int(campaign.attempts)),
        ("failures", int(campaign.failures)),
        ("most_nodes", int(campaign.most_nodes)),
    ]
}

impl Record for CampaignRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            id: row.int("id")?,
            name: row.get("name")?,
            owner: row.get("owner")?,
            app: App {
                name: row.get("app")?,
                version: row.get("version")?,
                fab: row.parsed("fab")?,
            },
            placement: row.toml("placement")?,
            execution: row.maybe_toml("execution")?.unwrap_or_default(),
            policy: row.toml("policy")?,
            hosted: row.int("hosted")?,
            confined: row.int("confined")?,
            status: row.parsed("status")?,
            reason: row.get("reason")?,
            created_at: row.int("created_at")?,
            attempts: row.int("attempts")?,
            failures: row.int("failures")?,
            most_nodes: row.int("most_nodes")?,
        })
    }
}

pub(crate) fn point(point: &PointRecord) -> Cells {
    vec![
        ("campaign", int(point.campaign)),
        ("number", int(point.number)),
        ("config", text(toml_text(&point.config))),
        ("listed", int(point.listed)),
        ("status", text(point.status)),
        ("attempts", spaced(&point.attempts)),
        ("faults", int(point.faults)),
        ("fab", maybe_text(point.fab)),
        ("reason", text(&point.reason)),
        ("took_millis", maybe_int(point.took.map(|took| took.as_millis() as u64))),
        ("nodes", int(point.nodes)),
        ("changed_at", int(point.changed_at)),
    ]
}

impl Record for PointRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            campaign: row.int("campaign")?,
            number: row.int("number")?,
            config: row.toml("config")?,
            listed: row.int("listed")?,
            status: row.parsed("status")?,
            attempts: row.spaced("attempts")?,
            faults: row.int("faults")?,
            fab: row.maybe_parsed("fab")?,
            reason: row.get("reason")?,
            took: row.maybe_int("took_millis")?.map(Duration::from_millis),
            nodes: row.int("nodes")?,
            changed_at: row.int("changed_at")?,
        })
    }
}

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

//! The rows of campaigns and federations.

use std::time::Duration;

use umbel_run_state::{App, CampaignRecord, FederationRecord, PlanSource, PointRecord};

use crate::db::rows::from_json;
use crate::{
    Error,
    db::{
        rows::{Cells, Record, execution, json},
        sql::{Row, int, maybe_int, maybe_text, spaced, text, toml_text, unreadable},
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
        ("defaults", text(toml_text(&campaign.defaults))),
        ("fingerprints", json(&campaign.fingerprints)),
        ("app_folder", maybe_text(campaign.source.app_folder.as_ref())),
        ("job", maybe_text(campaign.source.job.as_ref())),
        ("checkout", json(&campaign.source.checkout)),
        ("inputs", json(&campaign.source.inputs)),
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
            defaults: row.toml("defaults")?,
            fingerprints: serde_json::from_str(&row.get::<String>("fingerprints")?)
                .map_err(unreadable("fingerprints"))?,
            source: PlanSource {
                app_folder: row.get("app_folder")?,
                job: row.get("job")?,
                checkout: from_json(row, "checkout")?,
                inputs: from_json(row, "inputs")?,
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
        ("ran_with", maybe_text(point.ran_with.as_ref().map(toml_text))),
        ("fingerprint", maybe_text(point.fingerprint.as_ref())),
        ("usage", json(&point.usage)),
        ("listed", int(point.listed)),
        ("status", text(point.status)),
        ("attempts", spaced(&point.attempts)),
        ("faults", int(point.faults)),
        ("next_attempt", json(&point.next_attempt)),
        ("progress", int(point.progress)),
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
            ran_with: row.maybe_toml("ran_with")?,
            fingerprint: row.get("fingerprint")?,
            usage: from_json(row, "usage")?,
            listed: row.int("listed")?,
            status: row.parsed("status")?,
            attempts: row.spaced("attempts")?,
            faults: row.int("faults")?,
            next_attempt: from_json(row, "next_attempt")?,
            progress: row.int("progress")?,
            fab: row.maybe_parsed("fab")?,
            reason: row.get("reason")?,
            took: row.maybe_int("took_millis")?.map(Duration::from_millis),
            nodes: row.int("nodes")?,
            changed_at: row.int("changed_at")?,
        })
    }
}

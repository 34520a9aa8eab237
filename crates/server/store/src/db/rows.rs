//! Records as rows, and rows as records.

use std::{sync::Arc, time::Duration};

use bytes::BufMut;
use umbel_run_state::*;

use crate::{
    Error,
    db::{
        columns::*,
        sql::{Row, Value, blob, int, maybe_int, maybe_text, text, unreadable},
    },
};

words!(String, FabHash, KeyId, ObjectId, TokenHash);
words!(Actor, EventKind, Subject, Role, Blame, WorkingFolder, CampaignStatus, PointStatus);
words!(NodeState, Participation, Presence, Supervision, ErrorCode);

records! {
    NodeRecord {
        id, key, kind as Flat, name, labels as Json, supervision, enrolled, address, release = "flwr",
        heartbeat_interval = "heartbeat_seconds" as Seconds, registered_at, presence, drained,
        site as Json, holding as Flat, used, state, since, reason,
    }
    ParticipantRecord { run, node, participation }
    FederationRecord {
        id, name, description, owner, nodes as Spaced, archived, simulation as TomlOrNull,
    }

    RunRecord {
        id, app as Flat, config as Toml, options as Flat, owner, phase as Flat, claim as Flat,
        environment as Flat, recovery as Json, job, submitted_at, started_at, short, client_error,
        blame, nodes, messages, batches as Json, logged_at, log_bytes, output_offset, report_offset,
        error_replies, has_usable_reply, absent as Spaced, site_wait as Json, warning, retired, exit_status,
    }
    App { name = "app", version, fab, signature }
    RunOptions {
        placement as TomlOrNull, execution as TomlOrNull, campaign, needs_all_nodes, working_folder,
        confined, awaits_known_nodes, fingerprint, attempt as Flat, checkout as Json,
    }

    MessageRecord {
        run, seq, id, node, kind = "type", group = "group_id", round, batch, stage as Flat, offers,
        sent_at, expires_at, offered_at, confirmed_at, replied_at, settled_at, collected,
        names_round, awaited, closed, given_up_at, sent_bytes, reply_bytes,
    }
    EnvelopeRecord { run, seq, role, envelope as Flat }
    ObjectRecord { run, id, size, round, place as Flat, summary as Flat }
    ErrorReplyRecord { run, id, answers, object = "content" }

    CampaignRecord {
        id, name, owner, app as Flat, defaults as Toml, fingerprints as Json, source as Flat,
        placement as Toml, execution as TomlOrNull, policy as Toml, hosted, confined, status, reason,
        created_at, attempts, failures, most_nodes, search as Json,
    }
    PlanSource { app_folder, job, checkout as Json, inputs as Json }
    PointRecord {
        campaign, number, config as Toml, ran_with as TomlOrNull, fingerprint, usage as Json, listed,
        status, attempts as Spaced, faults, next_attempt as Json, progress, fab, reason,
        took = "took_millis" as Millis, nodes, changed_at, standing as Json,
    }

    MetricsRecord { run, seq, node, kind = "type", round, values = "numbers" as Toml }
    StoredMessage { metrics as Flat, batch, is_alone, names_round, collected, trip as Flat }
    StoredTrip { sent_at, offered_at, settled_at, given_up_at, sent_bytes, reply_bytes, error_code }
    FiguresRecord { run, position, training, source, round, values = "numbers" as Toml }
    TrainingRecord { run, number, first_message, continues }

    Event { at, subject, run, node, kind, cause, actor, account, is_routine = "routine" }
    LogEntry { run, at, text }
    NodeLogRecord { run, is_traceback, node, position, text }
    UsedClaim { hash, expires_at }
    CredentialRecord { hash, name, grant as Flat, created_at, expires_at, parent }
}

struct Seconds;

impl Format<Duration> for Seconds {
    fn write(time: &Duration, column: &'static str, cells: &mut Cells) {
        cells.push((column, int(time.as_secs())));
    }

    fn read(row: &Row, column: &str) -> Result<Duration, Error> {
        row.int(column).map(Duration::from_secs)
    }
}

struct Millis;

impl Format<Option<Duration>> for Millis {
    fn write(time: &Option<Duration>, column: &'static str, cells: &mut Cells) {
        cells.push((column, maybe_int(time.map(|time| time.as_millis() as u64))));
    }

    fn read(row: &Row, column: &str) -> Result<Option<Duration>, Error> {
        Ok(row.maybe_int(column)?.map(Duration::from_millis))
    }
}

impl Record for NodeKind {
    fn cells(&self) -> Cells {
        let (group, partition) = match *self {
            Self::Virtual { group, partition } => (Some(group), Some(partition)),
            Self::Real | Self::Group => (None, None),
        };
        vec![
            ("is_group", int(*self == Self::Group)),
            ("group_id", maybe_int(group)),
            ("partition_id", maybe_int(partition)),
        ]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        Ok(match row.maybe_int("group_id")? {
            Some(group) => Self::Virtual { group, partition: row.int("partition_id")? },
            None if row.int("is_group")? => Self::Group,
            None => Self::Real,
        })
    }
}

impl Record for Option<Hold> {
    fn cells(&self) -> Cells {
        let hold = self.as_ref();
        vec![
            ("held_run", maybe_int(hold.map(|hold| hold.run))),
            ("held_message", maybe_text(hold.map(|hold| hold.message))),
            ("held_type", maybe_text(hold.map(|hold| &hold.kind))),
            ("held_since", maybe_int(hold.map(|hold| hold.since))),
            ("held_phase", maybe_text(hold.map(|hold| hold.phase))),
        ]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let Some(run) = row.maybe_int("held_run")? else { return Ok(None) };
        Ok(Some(Hold {
            run,
            message: row.parsed("held_message")?,
            kind: row.get("held_type")?,
            since: row.int("held_since")?,
            phase: row.parsed("held_phase")?,
        }))
    }
}

impl Record for Phase {
    fn cells(&self) -> Cells {
        let (status, details, ended_at) = match self {
            Self::Pending => (text("pending"), "", None),
            Self::Starting => (text("starting"), "", None),
            Self::Running => (text("running"), "", None),
            Self::Completing { details } => (text("completing"), details.as_str(), None),
            Self::Failing { details, at } => (text("failing"), details.as_str(), Some(*at)),
            Self::Finished { outcome, details, at } => (text(outcome), details.as_str(), Some(*at)),
        };
        vec![("status", status), ("details", text(details)), ("ended_at", maybe_int(ended_at))]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let details = row.get("details")?;
        Ok(match row.get::<String>("status")?.as_str() {
            "pending" => Self::Pending,
            "starting" => Self::Starting,
            "running" => Self::Running,
            "completing" => Self::Completing { details },
            "failing" => Self::Failing { details, at: row.int("ended_at")? },
            _ => {
                Self::Finished { outcome: row.parsed("status")?, details, at: row.int("ended_at")? }
            }
        })
    }
}

impl Record for Option<Claim> {
    fn cells(&self) -> Cells {
        let claim = self.as_ref();
        vec![
            ("claimed_at", maybe_int(claim.map(|claim| claim.at))),
            ("claimed_by", maybe_text(claim.map(|claim| claim.by))),
            ("token_hashes", spaced(claim.iter().flat_map(|claim| &claim.tokens))),
            ("called_in", int(claim.is_some_and(|claim| claim.called_in))),
            ("tokenless", int(claim.is_some_and(|claim| claim.tokenless))),
        ]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let Some(by) = row.maybe_parsed("claimed_by")? else { return Ok(None) };
        Ok(Some(Claim {
            by,
            at: row.int("claimed_at")?,
            tokens: Spaced::read(row, "token_hashes")?,
            called_in: row.int("called_in")?,
            tokenless: row.int("tokenless")?,
        }))
    }
}

impl Record for Option<Environment> {
    fn cells(&self) -> Cells {
        vec![
            ("app_env", maybe_text(self.as_ref().map(|used| &used.name))),
            ("flwr", maybe_text(self.as_ref().and_then(|used| used.release.as_ref()))),
        ]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let Some(name) = row.get("app_env")? else { return Ok(None) };
        Ok(Some(Environment { name, release: row.get("flwr")? }))
    }
}

/// Runs are looked up by their lineage.
impl Record for Option<Attempt> {
    fn cells(&self) -> Cells {
        let lineage = self.as_ref().map(|attempt| attempt.lineage);
        vec![("lineage", maybe_int(lineage)), ("attempt", json(self))]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        Json::read(row, "attempt")
    }
}

impl Record for Stage {
    fn cells(&self) -> Cells {
        let (stage, code, error) = match self {
            Self::Uploading => ("uploading", None, None),
            Self::Queued => ("queued", None, None),
            Self::Offered => ("offered", None, None),
            Self::Confirmed => ("confirmed", None, None),
            Self::Replying { app_error } => ("replying", None, app_error.as_ref()),
            Self::Answered { app_error } => ("answered", None, app_error.as_ref()),
            Self::Failed { code, reason } => ("failed", Some(code), Some(reason)),
            Self::Abandoned => ("abandoned", None, None),
        };
        vec![("stage", text(stage)), ("error_code", maybe_text(code)), ("error", maybe_text(error))]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        Ok(match row.get::<String>("stage")?.as_str() {
            "uploading" => Self::Uploading,
            "queued" => Self::Queued,
            "offered" => Self::Offered,
            "confirmed" => Self::Confirmed,
            "replying" => Self::Replying { app_error: row.get("error")? },
            "answered" => Self::Answered { app_error: row.get("error")? },
            "failed" => Self::Failed { code: row.parsed("error_code")?, reason: row.get("error")? },
            "abandoned" => Self::Abandoned,
            other => return Err(unreadable("stage")(other)),
        })
    }
}

impl Record for Arc<Envelope> {
    fn cells(&self) -> Cells {
        let mut tree = Vec::new();
        for (id, children) in self.tree.preorder() {
            tree.put_slice(&id.0);
            tree.put_u32(*children);
        }
        vec![("envelope", blob(self.encoded.clone())), ("tree", blob(tree))]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let bytes = row.bytes("tree")?;
        let preorder = bytes.chunks(36).map(|entry| {
            let (id, children) = entry.split_first_chunk()?;
            Some((ObjectId(*id), u32::from_be_bytes(children.try_into().ok()?)))
        });
        let tree = preorder.collect::<Option<_>>().and_then(Tree::new);
        let tree = tree.ok_or_else(|| unreadable("tree")("not a tree"))?;
        Ok(Arc::new(Envelope { encoded: row.bytes("envelope")?, tree }))
    }
}

impl Record for ObjectLocation {
    fn cells(&self) -> Cells {
        let name = match self {
            Self::Blob(name) => Some(name),
            Self::Row => None,
        };
        vec![("blob", maybe_text(name))]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        Ok(row.maybe_parsed("blob")?.map_or(Self::Row, Self::Blob))
    }
}

impl Record for Option<Arc<ObjectSummary>> {
    fn cells(&self) -> Cells {
        vec![("summary", maybe_text(self.as_deref().map(toml_text)))]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        Ok(<TomlOrNull as Format<Option<_>>>::read(row, "summary")?.map(Arc::new))
    }
}

impl Record for Grant {
    fn cells(&self) -> Cells {
        let (kind, labels, uses_left) = match self {
            Self::Account(role) => (text(role), &Labels::new(), None),
            Self::Join { labels, uses_left } => (text("join"), labels, *uses_left),
        };
        vec![("kind", kind), ("labels", json(labels)), ("uses_left", maybe_int(uses_left))]
    }

    fn read(row: &Row) -> Result<Self, Error> {
        Ok(match row.get::<String>("kind")?.as_str() {
            "join" => Self::Join {
                labels: Json::read(row, "labels")?,
                uses_left: row.maybe_int("uses_left")?,
            },
            _ => Self::Account(row.parsed("kind")?),
        })
    }
}

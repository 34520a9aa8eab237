//! Records as rows, and rows as records.

use std::{sync::Arc, time::Duration};

use bytes::{BufMut, Bytes};
use serde::de::DeserializeOwned;
use umbel_run_state::{
    App, Claim, CredentialRecord, Envelope, EnvelopeRecord, Environment, ErrorReplyRecord, Event,
    Execution, Grant, Hold, Labels, LogEntry, MessageRecord, NodeKind, NodeRecord, ObjectId,
    ObjectLocation, ObjectRecord, ParticipantRecord, Phase, RunOptions, RunRecord, Stage, Tree,
    UsedClaim,
};

use crate::{
    Error,
    db::sql::{Row, Value, blob, int, maybe_int, maybe_text, spaced, text, toml_text, unreadable},
};

/// A row's columns with their values, the key first.
pub(crate) type Cells = Vec<(&'static str, Value)>;

pub(crate) trait Record: Sized {
    fn read(row: &Row) -> Result<Self, Error>;
}

pub(crate) fn read_all<R: Record>(rows: Vec<Row>) -> Result<Vec<R>, Error> {
    rows.iter().map(R::read).collect()
}

pub(crate) fn json(value: &impl serde::Serialize) -> Value {
    text(serde_json::to_string(value).expect("a map with text keys is JSON"))
}

pub(crate) fn from_json<T: DeserializeOwned>(row: &Row, column: &'static str) -> Result<T, Error> {
    serde_json::from_str(&row.get::<String>(column)?).map_err(unreadable(column))
}

pub(crate) fn execution(execution: &Execution) -> Value {
    maybe_text(Some(execution).filter(|&asked| *asked != Execution::default()).map(toml_text))
}

pub(crate) fn node(node: &NodeRecord) -> Cells {
    let hold = node.holding.as_ref();
    vec![
        ("id", int(node.id)),
        ("key", text(node.key)),
        ("is_group", int(node.is_group())),
        ("group_id", maybe_int(node.group())),
        ("partition_id", maybe_int(node.partition())),
        ("name", maybe_text(node.name.as_ref())),
        ("labels", json(&node.labels)),
        ("supervision", text(node.supervision)),
        ("enrolled", int(node.enrolled)),
        ("address", text(&node.address)),
        ("flwr", maybe_text(node.release.as_ref())),
        ("heartbeat_seconds", int(node.heartbeat_interval.as_secs())),
        ("registered_at", int(node.registered_at)),
        ("presence", text(node.presence)),
        ("drained", maybe_text(node.drained.as_ref())),
        ("held_run", maybe_int(hold.map(|hold| hold.run))),
        ("held_message", maybe_text(hold.map(|hold| hold.message))),
        ("held_type", maybe_text(hold.map(|hold| &hold.kind))),
        ("held_since", maybe_int(hold.map(|hold| hold.since))),
        ("held_phase", maybe_text(hold.map(|hold| hold.phase))),
        ("used", int(node.used)),
        ("state", text(node.state)),
        ("since", int(node.since)),
        ("reason", text(&node.reason)),
    ]
}

impl Record for NodeRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        let holding = match row.maybe_int("held_run")? {
            Some(run) => Some(Hold {
                run,
                message: row.parsed("held_message")?,
                kind: row.get("held_type")?,
                since: row.int("held_since")?,
                phase: row.parsed("held_phase")?,
            }),
            None => None,
        };
        let kind = match row.maybe_int("group_id")? {
            Some(group) => NodeKind::Virtual { group, partition: row.int("partition_id")? },
            None if row.int("is_group")? => NodeKind::Group,
            None => NodeKind::Real,
        };
        Ok(Self {
            id: row.int("id")?,
            key: row.parsed("key")?,
            kind,
            name: row.get("name")?,
            labels: from_json(row, "labels")?,
            supervision: row.parsed("supervision")?,
            enrolled: row.int("enrolled")?,
            address: row.get("address")?,
            release: row.get("flwr")?,
            heartbeat_interval: Duration::from_secs(row.int("heartbeat_seconds")?),
            registered_at: row.int("registered_at")?,
            presence: row.parsed("presence")?,
            drained: row.get("drained")?,
            holding,
            used: row.int("used")?,
            state: row.parsed("state")?,
            since: row.int("since")?,
            reason: row.get("reason")?,
        })
    }
}

pub(crate) fn run(run: &RunRecord) -> Cells {
    let (status, details, ended_at) = match &run.phase {
        Phase::Failing { details, at } => ("failing".to_owned(), details.as_str(), Some(*at)),
        Phase::Completing { details } => ("completing".to_owned(), details.as_str(), None),
        Phase::Finished { details, at, .. } => {
            (run.status().to_string(), details.as_str(), Some(*at))
        }
        Phase::Pending | Phase::Starting | Phase::Running => (run.status().to_string(), "", None),
    };
    let claim = run.claim.as_ref();
    let placement = Some(&run.options.placement).filter(|placement| !placement.is_anywhere());
    vec![
        ("id", int(run.id)),
        ("app", text(&run.app.name)),
        ("version", text(&run.app.version)),
        ("fab", text(run.app.fab)),
        ("config", text(toml_text(&run.config))),
        ("owner", maybe_text(run.owner.as_ref())),
        ("status", text(status)),
        ("details", text(details)),
        ("short", maybe_text(run.short.as_ref())),
        ("submitted_at", int(run.submitted_at)),
        ("claimed_at", maybe_int(claim.map(|claim| claim.at))),
        ("started_at", maybe_int(run.started_at)),
        ("ended_at", maybe_int(ended_at)),
        ("claimed_by", maybe_text(claim.map(|claim| claim.by))),
        ("token_hashes", spaced(claim.iter().flat_map(|claim| &claim.tokens))),
        ("called_in", int(claim.is_some_and(|claim| claim.called_in))),
        ("tokenless", int(claim.is_some_and(|claim| claim.tokenless))),
        ("messages", int(run.messages)),
        ("batches", json(&run.batches)),
        ("logged_at", int(run.logged_at)),
        ("log_bytes", int(run.log_bytes)),
        ("retired", int(run.retired)),
        ("placement", maybe_text(placement.map(toml_text))),
        ("campaign", maybe_text(run.options.campaign.as_ref())),
        ("needs_all_nodes", int(run.options.needs_all_nodes)),
        ("working_folder", text(run.options.working_folder)),
        ("confined", int(run.options.confined)),
        ("lineage", maybe_int(run.options.attempt.as_ref().map(|attempt| attempt.lineage))),
        ("attempt", json(&run.options.attempt)),
        ("checkout", json(&run.options.checkout)),
        ("recovery", json(&run.recovery)),
        ("output_offset", maybe_int(run.output_offset)),
        ("report_offset", maybe_int(run.report_offset)),
        ("error_replies", int(run.error_replies)),
        ("has_usable_reply", int(run.has_usable_reply)),
        ("absent", spaced(&run.absent)),
        ("awaits_known_nodes", int(run.options.awaits_known_nodes)),
        ("fingerprint", maybe_text(run.options.fingerprint.as_ref())),
        ("warning", maybe_text(run.warning.as_ref())),
        ("job", maybe_text(run.job.as_ref())),
        ("client_error", maybe_text(run.client_error.as_ref())),
        ("blame", maybe_text(run.blame)),
        ("nodes", int(run.nodes)),
        ("execution", execution(&run.options.execution)),
        ("app_env", maybe_text(run.environment.as_ref().map(|used| &used.name))),
        ("flwr", maybe_text(run.environment.as_ref().and_then(|used| used.release.as_ref()))),
    ]
}

impl Record for RunRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        let details = row.get("details")?;
        let phase = match row.get::<String>("status")?.as_str() {
            "pending" => Phase::Pending,
            "starting" => Phase::Starting,
            "running" => Phase::Running,
            "completing" => Phase::Completing { details },
            "failing" => Phase::Failing { details, at: row.int("ended_at")? },
            _ => Phase::Finished {
                outcome: row.parsed("status")?,
                details,
                at: row.int("ended_at")?,
            },
        };
        let claim = match row.maybe_parsed("claimed_by")? {
            Some(by) => Some(Claim {
                by,
                at: row.int("claimed_at")?,
                tokens: row.spaced("token_hashes")?,
                called_in: row.int("called_in")?,
                tokenless: row.int("tokenless")?,
            }),
            None => None,
        };
        Ok(Self {
            id: row.int("id")?,
            app: App {
                name: row.get("app")?,
                version: row.get("version")?,
                fab: row.parsed("fab")?,
            },
            config: row.toml("config")?,
            options: RunOptions {
                placement: row.maybe_toml("placement")?.unwrap_or_default(),
                execution: row.maybe_toml("execution")?.unwrap_or_default(),
                campaign: row.get("campaign")?,
                needs_all_nodes: row.int("needs_all_nodes")?,
                working_folder: row.parsed("working_folder")?,
                confined: row.int("confined")?,
                awaits_known_nodes: row.int("awaits_known_nodes")?,
                fingerprint: row.get("fingerprint")?,
                attempt: from_json(row, "attempt")?,
                checkout: from_json(row, "checkout")?,
            },
            recovery: from_json(row, "recovery")?,
            job: row.get("job")?,
            environment: match row.get("app_env")? {
                Some(name) => Some(Environment { name, release: row.get("flwr")? }),
                None => None,
            },
            phase,
            claim,
            submitted_at: row.int("submitted_at")?,
            started_at: row.maybe_int("started_at")?,
            short: row.get("short")?,
            client_error: row.get("client_error")?,
            blame: row.maybe_parsed("blame")?,
            nodes: row.int("nodes")?,
            messages: row.int("messages")?,
            batches: from_json(row, "batches")?,
            logged_at: row.int("logged_at")?,
            log_bytes: row.int("log_bytes")?,
            output_offset: row.maybe_int("output_offset")?,
            report_offset: row.maybe_int("report_offset")?,
            error_replies: row.int("error_replies")?,
            has_usable_reply: row.int("has_usable_reply")?,
            absent: row.spaced("absent")?,
            warning: row.get("warning")?,
            owner: row.get("owner")?,
            retired: row.int("retired")?,
        })
    }
}

pub(crate) fn message(message: &MessageRecord) -> Cells {
    let (stage, code, error) = match &message.stage {
        Stage::Uploading => ("uploading", None, None),
        Stage::Queued => ("queued", None, None),
        Stage::Offered => ("offered", None, None),
        Stage::Confirmed => ("confirmed", None, None),
        Stage::Replying { app_error } => ("replying", None, app_error.as_ref()),
        Stage::Answered { app_error } => ("answered", None, app_error.as_ref()),
        Stage::Failed { code, reason } => ("failed", Some(code), Some(reason)),
        Stage::Abandoned => ("abandoned", None, None),
    };
    vec![
        ("run", int(message.run)),
        ("seq", int(message.seq)),
        ("id", text(message.id)),
        ("node", int(message.node)),
        ("type", text(&message.kind)),
        ("group_id", text(&message.group)),
        ("round", int(message.round)),
        ("batch", int(message.batch)),
        ("stage", text(stage)),
        ("error_code", maybe_text(code)),
        ("error", maybe_text(error)),
        ("offers", int(message.offers)),
        ("sent_at", int(message.sent_at)),
        ("expires_at", int(message.expires_at)),
        ("offered_at", maybe_int(message.offered_at)),
        ("confirmed_at", maybe_int(message.confirmed_at)),
        ("replied_at", maybe_int(message.replied_at)),
        ("settled_at", maybe_int(message.settled_at)),
        ("collected", int(message.collected)),
        ("names_round", int(message.names_round)),
        ("awaited", int(message.awaited)),
        ("closed", int(message.closed)),
    ]
}

impl Record for MessageRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        let stage = match row.get::<String>("stage")?.as_str() {
            "uploading" => Stage::Uploading,
            "queued" => Stage::Queued,
            "offered" => Stage::Offered,
            "confirmed" => Stage::Confirmed,
            "replying" => Stage::Replying { app_error: row.get("error")? },
            "answered" => Stage::Answered { app_error: row.get("error")? },
            "failed" => {
                Stage::Failed { code: row.parsed("error_code")?, reason: row.get("error")? }
            }
            "abandoned" => Stage::Abandoned,
            other => return Err(unreadable("stage")(other)),
        };
        Ok(Self {
            run: row.int("run")?,
            seq: row.int("seq")?,
            id: row.parsed("id")?,
            node: row.int("node")?,
            kind: row.get("type")?,
            group: row.get("group_id")?,
            round: row.int("round")?,
            batch: row.int("batch")?,
            stage,
            offers: row.int("offers")?,
            sent_at: row.int("sent_at")?,
            expires_at: row.int("expires_at")?,
            offered_at: row.maybe_int("offered_at")?,
            confirmed_at: row.maybe_int("confirmed_at")?,
            replied_at: row.maybe_int("replied_at")?,
            settled_at: row.maybe_int("settled_at")?,
            collected: row.int("collected")?,
            names_round: row.int("names_round")?,
            awaited: row.int("awaited")?,
            closed: row.int("closed")?,
        })
    }
}

pub(crate) fn participant(record: &ParticipantRecord) -> Cells {
    vec![
        ("run", int(record.run)),
        ("node", int(record.node)),
        ("participation", text(record.participation)),
    ]
}

impl Record for ParticipantRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            run: row.int("run")?,
            node: row.int("node")?,
            participation: row.parsed("participation")?,
        })
    }
}

pub(crate) fn envelope(record: &EnvelopeRecord) -> Cells {
    let mut tree = Vec::new();
    for (id, children) in record.envelope.tree.preorder() {
        tree.put_slice(&id.0);
        tree.put_u32(*children);
    }
    vec![
        ("run", int(record.run)),
        ("seq", int(record.seq)),
        ("role", text(record.role)),
        ("envelope", blob(record.envelope.encoded.clone())),
        ("tree", blob(tree)),
    ]
}

impl Record for EnvelopeRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        let bytes = row.bytes("tree")?;
        let preorder = bytes.chunks(36).map(|entry| {
            let (id, children) = entry.split_first_chunk()?;
            Some((ObjectId(*id), u32::from_be_bytes(children.try_into().ok()?)))
        });
        let tree = preorder.collect::<Option<_>>().and_then(Tree::new);
        let tree = tree.ok_or_else(|| unreadable("tree")("not a tree"))?;
        Ok(Self {
            run: row.int("run")?,
            seq: row.int("seq")?,
            role: row.parsed("role")?,
            envelope: Arc::new(Envelope { encoded: row.bytes("envelope")?, tree }),
        })
    }
}

pub(crate) fn object(object: &ObjectRecord, content: Option<Bytes>) -> Cells {
    let name = match object.place {
        ObjectLocation::Blob(name) => Some(name),
        ObjectLocation::Row => None,
    };
    vec![
        ("run", int(object.run)),
        ("id", text(object.id)),
        ("size", int(object.size)),
        ("round", maybe_int(object.round)),
        ("blob", maybe_text(name)),
        ("content", Value::Blob(content)),
        ("summary", maybe_text(object.summary.as_deref().map(toml_text))),
    ]
}

impl Record for ObjectRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            run: row.int("run")?,
            id: row.parsed("id")?,
            size: row.int("size")?,
            place: row.maybe_parsed("blob")?.map_or(ObjectLocation::Row, ObjectLocation::Blob),
            round: row.maybe_int("round")?,
            summary: row.maybe_toml("summary")?.map(Arc::new),
        })
    }
}

pub(crate) fn error_reply(record: &ErrorReplyRecord) -> Cells {
    vec![
        ("run", int(record.run)),
        ("id", text(record.id)),
        ("answers", maybe_text(record.answers)),
        ("content", blob(record.object.clone())),
    ]
}

impl Record for ErrorReplyRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            run: row.int("run")?,
            id: row.parsed("id")?,
            answers: row.maybe_parsed("answers")?,
            object: row.bytes("content")?,
        })
    }
}

pub(crate) fn event(event: &Event) -> Cells {
    vec![
        ("at", int(event.at)),
        ("subject", text(event.subject)),
        ("run", maybe_int(event.run)),
        ("node", maybe_int(event.node)),
        ("kind", text(event.kind)),
        ("cause", text(&event.cause)),
        ("actor", text(event.actor)),
        ("account", maybe_text(event.account.as_ref())),
        ("routine", int(event.is_routine)),
    ]
}

impl Record for Event {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            at: row.int("at")?,
            subject: row.parsed("subject")?,
            run: row.maybe_int("run")?,
            node: row.maybe_int("node")?,
            kind: row.parsed("kind")?,
            cause: row.get("cause")?,
            actor: row.parsed("actor")?,
            account: row.get("account")?,
            is_routine: row.int("routine")?,
        })
    }
}

pub(crate) fn log(entry: &LogEntry) -> Cells {
    vec![("run", int(entry.run)), ("at", int(entry.at)), ("text", text(&entry.text))]
}

impl Record for LogEntry {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self { run: row.int("run")?, at: row.int("at")?, text: row.get("text")? })
    }
}

pub(crate) fn used_claim(claim: &UsedClaim) -> Cells {
    vec![("hash", text(claim.hash)), ("expires_at", int(claim.expires_at))]
}

impl Record for UsedClaim {
    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self { hash: row.parsed("hash")?, expires_at: row.int("expires_at")? })
    }
}

pub(crate) fn credential(record: &CredentialRecord) -> Cells {
    let (labels, uses_left) = match &record.grant {
        Grant::Account(_) => (&Labels::new(), None),
        Grant::Join { labels, uses_left } => (labels, *uses_left),
    };
    vec![
        ("hash", text(record.hash)),
        ("name", text(&record.name)),
        ("kind", text(record.kind())),
        ("labels", json(labels)),
        ("uses_left", maybe_int(uses_left)),
        ("created_at", int(record.created_at)),
        ("expires_at", maybe_int(record.expires_at)),
        ("parent", maybe_text(record.parent)),
    ]
}

impl Record for CredentialRecord {
    fn read(row: &Row) -> Result<Self, Error> {
        let grant = match row.get::<String>("kind")?.as_str() {
            "join" => Grant::Join {
                labels: serde_json::from_str(&row.get::<String>("labels")?)
                    .map_err(unreadable("labels"))?,
                uses_left: row.maybe_int("uses_left")?,
            },
            _ => Grant::Account(row.parsed("kind")?),
        };
        Ok(Self {
            hash: row.parsed("hash")?,
            name: row.get("name")?,
            grant,
            created_at: row.int("created_at")?,
            expires_at: row.maybe_int("expires_at")?,
            parent: row.maybe_parsed("parent")?,
        })
    }
}

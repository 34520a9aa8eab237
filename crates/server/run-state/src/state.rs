//! The live state, and the journal that transitions write to.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use crate::{
    Actor, CampaignId, CampaignRecord, Changes, CredentialRecord, Event, FederationId,
    FederationRecord, Hosting, KeyId, LogEntry, MessageId, Node, NodeId, NoticeRecord, ObjectId,
    ObjectRecord, Parcel, PointRecord, Role, RunId, RunRecord, Seat, SeatRecord, Settings, Subject,
    Time, TokenHash, Topic,
    changes::{ParcelKey, parcel_record},
    liveness::Cut,
    message::{Message, MessageKey},
    objects::Objects,
    run::Run,
    table::Table,
};

#[derive(Default)]
pub struct State {
    pub(crate) settings: Settings,
    pub(crate) started_at: Time,
    /// When the server last became able to serve. No deadline counts the time before.
    pub(crate) resumed_at: Time,
    pub(crate) last_tick: Time,

    pub(crate) nodes: Table<NodeId, Node>,
    pub(crate) runs: Table<RunId, Run>,
    pub(crate) seats: Table<(NodeId, RunId), Seat>,
    pub(crate) messages: Table<MessageKey, Message>,
    pub(crate) parcels: Table<ParcelKey, Arc<Parcel>>,
    pub(crate) notices: Table<(RunId, ObjectId), NoticeRecord>,
    pub(crate) objects: Objects,
    pub(crate) credentials: Table<TokenHash, CredentialRecord>,
    pub(crate) federations: Table<FederationId, FederationRecord>,
    pub(crate) campaigns: Table<CampaignId, CampaignRecord>,
    pub(crate) points: Table<(CampaignId, u32), PointRecord>,

    // Indexes of the above.
    pub(crate) keys: BTreeMap<KeyId, NodeId>,
    pub(crate) names: BTreeMap<String, NodeId>,
    pub(crate) tokens: BTreeMap<TokenHash, RunId>,
    /// Queued messages by node, oldest first.
    pub(crate) inboxes: BTreeMap<(NodeId, Time, RunId, u64), MessageId>,
    /// From the id of a reply to the message that it answers.
    pub(crate) replies: BTreeMap<(RunId, ObjectId), MessageId>,

    /// Open connections by key.
    pub(crate) connections: BTreeMap<KeyId, u32>,
    pub(crate) cut: BTreeMap<NodeId, Cut>,
    /// When most nodes were last seen to be quiet together.
    pub(crate) crowd_quiet_at: Time,
    pub(crate) pulls: u64,
    pub(crate) hosting: Option<Hosting>,
    /// The account whose command is being carried out.
    pub(crate) acting: Option<String>,

    /// Events, logs, and the last form of records that have left memory.
    pub(crate) journal: Changes,
    pub(crate) wakes: BTreeSet<Topic>,
}

/// Every key of one run, in a map keyed by run and object.
pub(crate) fn of_run(run: RunId) -> RangeInclusive<(RunId, ObjectId)> {
    (run, ObjectId::MIN)..=(run, ObjectId::MAX)
}

impl State {
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(&id)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn run(&self, id: RunId) -> Option<&RunRecord> {
        self.runs.get(&id).map(|run| &run.record)
    }

    pub fn runs(&self) -> impl Iterator<Item = &RunRecord> {
        self.runs.values().map(|run| &run.record)
    }

    pub fn objects(&self) -> impl Iterator<Item = &ObjectRecord> {
        self.objects.stored.values()
    }

    pub fn object_bytes(&self) -> u64 {
        self.objects.bytes
    }

    pub(crate) fn is_running(&self, id: RunId) -> bool {
        self.run(id).is_some_and(RunRecord::is_running)
    }

    pub(crate) fn parcel(&self, key: MessageKey, role: Role) -> Option<&Arc<Parcel>> {
        self.parcels.get(&(key.0, self.messages.get(&key)?.record.seq, role))
    }

    /// The time that counts against a deadline: our own downtime is left out.
    pub(crate) fn charged(&self, since: Time, now: Time) -> Duration {
        now.since(since.max(self.resumed_at))
    }

    pub(crate) fn wake(&mut self, topic: Topic) {
        self.wakes.insert(topic);
    }

    /// These may be acted on before the commit, since a woken call's answer waits for it.
    pub fn take_wakes(&mut self) -> BTreeSet<Topic> {
        mem::take(&mut self.wakes)
    }

    pub fn has_changes(&self) -> bool {
        self.nodes.is_dirty()
            || self.runs.is_dirty()
            || self.seats.is_dirty()
            || self.messages.is_dirty()
            || self.parcels.is_dirty()
            || self.notices.is_dirty()
            || self.credentials.is_dirty()
            || self.federations.is_dirty()
            || self.campaigns.is_dirty()
            || self.points.is_dirty()
            || self.objects.stored.is_dirty()
            || !self.journal.events.is_empty()
    }

    pub fn take_changes(&mut self) -> Changes {
        let mut changes = mem::take(&mut self.journal);
        changes.nodes.extend(self.nodes.take_dirty().filter_map(|(_, n)| Some(n?.record.clone())));
        changes.runs.extend(self.runs.take_dirty().filter_map(|(_, r)| Some(r?.record.clone())));
        let messages = self.messages.take_dirty();
        changes.messages.extend(messages.filter_map(|(_, m)| Some(m?.record.clone())));
        for ((node, run), seat) in self.seats.take_dirty() {
            match seat {
                Some(&seat) => changes.seats.push(SeatRecord { run, node, seat }),
                None => changes.removed_seats.push((run, node)),
            }
        }
        for (key, parcel) in self.parcels.take_dirty() {
            match parcel {
                Some(parcel) => changes.parcels.push(parcel_record(key, parcel)),
                None => changes.removed_parcels.push(key),
            }
        }
        for (key, notice) in self.notices.take_dirty() {
            match notice {
                Some(notice) => changes.notices.push(notice.clone()),
                None => changes.removed_notices.push(key),
            }
        }
        for (hash, credential) in self.credentials.take_dirty() {
            match credential {
                Some(credential) => changes.credentials.push(credential.clone()),
                None => changes.removed_credentials.push(hash),
            }
        }
        changes.federations.extend(self.federations.take_dirty().filter_map(|(_, f)| f.cloned()));
        for (id, campaign) in self.campaigns.take_dirty() {
            match campaign {
                Some(campaign) => changes.campaigns.push(campaign.clone()),
                None => changes.removed_campaigns.push(id),
            }
        }
        for (key, point) in self.points.take_dirty() {
            match point {
                Some(point) => changes.points.push(point.clone()),
                None => changes.removed_points.push(key),
            }
        }
        for (key, object) in self.objects.stored.take_dirty() {
            match object {
                Some(object) => changes.objects.push(object.clone()),
                None => changes.removed_objects.push(key),
            }
        }
        changes.freed_blobs = mem::take(&mut self.objects.freed_blobs);
        changes
    }

    pub fn server_event(&mut self, kind: &str, cause: &str, now: Time) {
        self.event(Subject::Server, (None, None), kind, cause, Actor::Server, now);
    }

    pub(crate) fn run_event(
        &mut self,
        run: RunId,
        kind: &str,
        cause: &str,
        actor: Actor,
        now: Time,
    ) {
        self.event(Subject::Run, (Some(run), None), kind, cause, actor, now);
    }

    pub(crate) fn node_event(
        &mut self,
        node: NodeId,
        kind: &str,
        cause: &str,
        actor: Actor,
        now: Time,
    ) {
        let run = self.nodes[&node].record.holding.as_ref().map(|hold| hold.run);
        self.event(Subject::Node, (run, Some(node)), kind, cause, actor, now);
    }

    pub(crate) fn event(
        &mut self,
        subject: Subject,
        (run, node): (Option<RunId>, Option<NodeId>),
        kind: &str,
        cause: &str,
        actor: Actor,
        at: Time,
    ) {
        let (kind, cause) = (kind.to_owned(), cause.to_owned());
        let account = self.acting.clone().filter(|_| actor == Actor::Operator);
        self.journal.events.push(Event { at, subject, run, node, kind, cause, actor, account });
    }

    pub(crate) fn log(&mut self, run: RunId, text: String, now: Time) {
        let record = &mut self.runs.edit(run).record;
        record.logged_at = now.max(Time(record.logged_at.0 + 1));
        self.journal.logs.push(LogEntry { run, at: record.logged_at, text });
        self.wake(Topic::Log(run));
    }

    /// Writes a line of Umbel's own into a run's log.
    pub(crate) fn tell(&mut self, run: RunId, text: &str, now: Time) {
        self.log(run, format!("umbel: {text}\n"), now);
    }
}

//! A model of the database. It keeps history, and refuses a write that would change the past.

use std::collections::{BTreeMap, BTreeSet};

use umbel_run_state::*;

#[derive(Default)]
pub struct Store {
    pub nodes: BTreeMap<NodeId, NodeRecord>,
    pub runs: BTreeMap<RunId, RunRecord>,
    pub messages: BTreeMap<(RunId, u64), MessageRecord>,
    participants: BTreeMap<(RunId, NodeId), ParticipantRecord>,
    envelopes: BTreeMap<(RunId, u64, Role), EnvelopeRecord>,
    objects: BTreeMap<(RunId, ObjectId), ObjectRecord>,
    error_replies: BTreeMap<(RunId, ObjectId), ErrorReplyRecord>,
    campaigns: BTreeMap<CampaignId, CampaignRecord>,
    points: BTreeMap<(CampaignId, u32), PointRecord>,
    pub events: Vec<Event>,
    pub logs: BTreeMap<RunId, Vec<LogEntry>>,
}

fn write<K: Ord + Copy, V: Clone>(
    table: &mut BTreeMap<K, V>,
    (rows, removed): (&[V], &[K]),
    key: impl Fn(&V) -> K,
) {
    let keys: BTreeSet<_> = rows.iter().map(&key).chain(removed.iter().copied()).collect();
    assert_eq!(keys.len(), rows.len() + removed.len(), "a key appears twice in one commit");
    table.extend(rows.iter().map(|row| (key(row), row.clone())));
    removed.iter().for_each(|key| _ = table.remove(key));
}

pub fn lineage_of(run: &RunRecord) -> RunId {
    run.options.attempt.as_ref().unwrap().lineage
}

impl Store {
    pub fn apply(&mut self, new: &Changes) {
        self.check_past_stands(new);
        write(&mut self.nodes, (&new.nodes, &[]), |row| row.id);
        write(&mut self.runs, (&new.runs, &[]), |row| row.id);
        write(&mut self.messages, (&new.messages, &[]), |row| (row.run, row.seq));
        write(&mut self.participants, (&new.participants, &new.removed_participants), |row| {
            (row.run, row.node)
        });
        write(&mut self.envelopes, (&new.envelopes, &new.removed_envelopes), |r| {
            (r.run, r.seq, r.role)
        });
        write(&mut self.objects, (&new.objects, &new.removed_objects), |row| (row.run, row.id));
        write(&mut self.error_replies, (&new.error_replies, &new.removed_error_replies), |row| {
            (row.run, row.id)
        });
        write(&mut self.campaigns, (&new.campaigns, &new.removed_campaigns), |row| row.id);
        write(&mut self.points, (&new.points, &new.removed_points), |row| {
            (row.campaign, row.number)
        });
        self.events.extend_from_slice(&new.events);
        for entry in &new.logs {
            let log = self.logs.entry(entry.run).or_default();
            assert!(log.last().is_none_or(|last| last.at < entry.at), "a log cursor went back");
            log.push(entry.clone());
        }
    }

    fn check_past_stands(&self, new: &Changes) {
        for node in &new.nodes {
            let is_told =
                |e: &Event| e.node == Some(node.id) && e.kind == EventKind::Node(node.state);
            let old = self.nodes.get(&node.id).map(|old| old.state);
            assert_ne!(old, Some(NodeState::Unregistered), "{node} came back");
            // A group's events stand for its virtual nodes.
            assert!(
                old == Some(node.state) || node.group().is_some() || new.events.iter().any(is_told),
                "no event: {node}"
            );
        }
        for run in &new.runs {
            let Some(old) = self.runs.get(&run.id) else { continue };
            let is_told =
                |e: &Event| e.run == Some(run.id) && e.kind == EventKind::Run(run.status());
            assert!(old.status() == run.status() || new.events.iter().any(is_told), "{run:?}");
            assert!(old.outcome().is_none() || old.phase == run.phase, "a verdict changed");
            // A checkpoint may bring an earlier loss.
            let is_replaced = run.short.is_some()
                && old.recovery.resumed.is_none()
                && run.recovery.resumed.is_some();
            assert!(
                old.short.is_none() || old.short == run.short || is_replaced,
                "a loss was forgotten"
            );
        }
        for message in &new.messages {
            let Some(old) = self.messages.get(&(message.run, message.seq)) else { continue };
            let is_gone = matches!(&message.stage, Stage::Failed { reason, .. } if reason.contains("damaged") || reason.contains("not collected"));
            assert!(!old.closed, "a closed message was written again: {message:?}");
            assert!(
                old.stage.is_open() || old.stage == message.stage || is_gone,
                "a second answer: {old:?} became {message:?}"
            );
        }
        for &(run, node) in
            new.removed_participants.iter().filter(|key| self.participants.contains_key(key))
        {
            let is_told = |event: &Event| match event.kind {
                EventKind::Incident(Incident::Short) => {
                    [Some(node), self.nodes[&node].group()].contains(&event.node)
                }
                EventKind::Run(status) => status.is_final() || status == RunStatus::Pending,
                _ => false,
            };
            let mut events = new.events.iter().filter(|event| event.run == Some(run));
            let is_left_out =
                new.runs.iter().any(|own| own.id == run && own.recovery.left_out.contains(&node));
            assert!(is_left_out || events.any(is_told), "run {run} lost node {node} in silence");
        }
    }

    pub fn load(&self) -> Snapshot {
        let is_known = |node: &&NodeRecord| node.state != NodeState::Unregistered;
        Snapshot {
            nodes: self.nodes.values().filter(is_known).cloned().collect(),
            runs: self.runs.values().filter(|run| !run.retired).cloned().collect(),
            messages: self.messages.values().filter(|message| !message.closed).cloned().collect(),
            participants: self.participants.values().copied().collect(),
            envelopes: self.envelopes.values().cloned().collect(),
            objects: self.objects.values().cloned().collect(),
            error_replies: self.error_replies.values().cloned().collect(),
            campaigns: self.campaigns.values().cloned().collect(),
            points: self.points.values().cloned().collect(),
            ..Snapshot::default()
        }
    }

    pub fn blobs(&self) -> BTreeSet<BlobName> {
        let name = |object: &ObjectRecord| match object.place {
            ObjectLocation::Blob(name) => Some(name),
            ObjectLocation::Row => None,
        };
        self.objects.values().filter_map(name).collect()
    }

    pub fn last_of(&self, lineage: RunId) -> Option<&RunRecord> {
        let attempts = self.runs.values().filter(|run| lineage_of(run) == lineage);
        attempts.max_by_key(|run| run.options.attempt.as_ref().map(|own| own.number))
    }

    /// Every message that was ever sent under this id.
    pub fn sendings(&self, run: RunId, id: MessageId) -> impl Iterator<Item = &MessageRecord> {
        let of_run = self.messages.range((run, 0)..=(run, u64::MAX));
        of_run.map(|(_, message)| message).filter(move |message| message.id == id)
    }

    pub fn has_logged(&self, run: RunId, text: &str) -> bool {
        self.logs.get(&run).into_iter().flatten().any(|entry| entry.text.contains(text))
    }
}

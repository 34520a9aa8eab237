//! From stored records to live state, and back.

use std::mem;

use crate::{
    Node, Pulse, Role, SeatRecord, Settings, Snapshot, Stage, State, Time,
    changes::parcel_record,
    message::Message,
    run::{Run, RunPulse},
};

impl State {
    /// The state of a server that starts now.
    pub fn restore(snapshot: Snapshot, settings: Settings, now: Time) -> Self {
        let mut state =
            Self { settings, started_at: now, resumed_at: now, last_tick: now, ..Self::default() };
        for record in snapshot.nodes {
            state.keys.insert(record.key, record.id);
            state.names.extend(record.name.clone().map(|name| (name, record.id)));
            state.nodes.restore(record.id, Node { record, pulse: Pulse::default() });
        }
        for record in snapshot.runs {
            let tokens = record.claim.iter().flat_map(|claim| &claim.tokens);
            state.tokens.extend(tokens.map(|&token| (token, record.id)));
            let report_at = now + state.settings.report_after;
            let pulse = RunPulse { last_progress: now, report_at, ..RunPulse::default() };
            state.runs.restore(record.id, Run { record, pulse });
        }
        for row in snapshot.seats {
            state.seats.restore((row.node, row.run), row.seat);
        }
        for row in snapshot.parcels {
            state.parcels.restore((row.run, row.seq, row.role), row.parcel);
        }
        for row in snapshot.objects {
            state.objects.bytes += row.size;
            state.objects.stored.restore((row.run, row.id), row);
        }
        for row in snapshot.credentials {
            state.credentials.restore(row.hash, row);
        }
        for row in snapshot.federations {
            state.federations.restore(row.id, row);
        }
        for row in snapshot.campaigns {
            state.campaigns.restore(row.id, row);
        }
        for row in snapshot.points {
            state.points.restore((row.campaign, row.number), row);
        }
        for row in snapshot.notices {
            state.notices.restore((row.run, row.id), row);
        }
        for record in snapshot.messages {
            let key = (record.run, record.id);
            if record.stage == Stage::Queued {
                state.inboxes.insert(record.inbox_key(), record.id);
            }
            state.messages.restore(key, Message::new(record));
            if state.needs_instruction(key) {
                state.pin(key, Role::Instruction);
            }
            if state.parcel(key, Role::Reply).is_some() {
                state.pin(key, Role::Reply);
            }
        }
        state
    }

    /// Replaces the records after a failed commit, and keeps what is known about who is alive.
    pub fn reload(&mut self, snapshot: Snapshot, now: Time) {
        let mut old = mem::replace(self, Self::restore(snapshot, self.settings.clone(), now));
        self.started_at = old.started_at;
        self.pulls = old.pulls;
        self.hosting = old.hosting;
        self.crowd_quiet_at = old.crowd_quiet_at;
        self.connections = mem::take(&mut old.connections);
        self.cut = mem::take(&mut old.cut);
        self.cut.retain(|id, _| self.nodes.contains_key(id));
        for (&id, node) in old.nodes.iter() {
            if self.nodes.contains_key(&id) {
                self.nodes.volatile(id).pulse = node.pulse.clone();
            }
        }
        for (&id, run) in old.runs.iter() {
            if self.runs.contains_key(&id) {
                self.runs.volatile(id).pulse = run.pulse.clone();
            }
        }
    }

    /// What [`Self::restore`] would be given if all changes were committed.
    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot {
            nodes: self.nodes().map(|node| node.record.clone()).collect(),
            runs: self.runs().cloned().collect(),
            messages: self.messages.values().map(|message| message.record.clone()).collect(),
            seats: (self.seats.iter())
                .map(|(&(node, run), &seat)| SeatRecord { run, node, seat })
                .collect(),
            parcels: self.parcels.iter().map(|(&key, parcel)| parcel_record(key, parcel)).collect(),
            objects: self.objects().cloned().collect(),
            notices: self.notices.values().cloned().collect(),
            credentials: self.credentials.values().cloned().collect(),
            federations: self.federations.values().cloned().collect(),
            campaigns: self.campaigns().cloned().collect(),
            points: self.points.values().cloned().collect(),
        };
        snapshot.sort();
        snapshot
    }
}

impl Snapshot {
    /// Puts each list in the order of its key, so that snapshots can be compared.
    pub fn sort(&mut self) {
        self.nodes.sort_by_key(|row| row.id);
        self.runs.sort_by_key(|row| row.id);
        self.messages.sort_by_key(|row| (row.run, row.seq));
        self.seats.sort_by_key(|row| (row.run, row.node));
        self.parcels.sort_by_key(|row| (row.run, row.seq, row.role));
        self.objects.sort_by_key(|row| (row.run, row.id));
        self.notices.sort_by_key(|row| (row.run, row.id));
        self.credentials.sort_by_key(|row| row.hash);
        self.federations.sort_by_key(|row| row.id);
        self.campaigns.sort_by_key(|row| row.id);
        self.points.sort_by_key(|row| (row.campaign, row.number));
    }
}

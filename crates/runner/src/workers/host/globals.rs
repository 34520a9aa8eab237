//! Draws the consequences of what messages do to the app's global variables.

use std::collections::{BTreeMap, HashMap};

use umbel_wire::umbel::runner::StateNote;

use super::{Event, dealer::Workers};
use crate::workers::Globals;

/// So many messages of a type must leave the variables alone before nodes move between workers.
pub(super) const QUIET_MESSAGES: u32 = 3;

#[derive(Default)]
pub(super) struct Findings {
    /// By message type, how many in a row have changed nothing.
    quiet: HashMap<String, u32>,
    /// The checksum of each variable, as the first worker has filled it.
    filled: BTreeMap<String, u32>,
    /// The variables that are no caches, each with the type of message that has first changed it.
    assigned: BTreeMap<String, String>,
    pub is_changing: bool,
    /// A variable that holds the nodes' state.
    node_state: Option<String>,
    has_warned: bool,
    has_bound_workers: bool,
}

impl Findings {
    /// A type of message that no worker has answered may yet change the variables.
    pub fn expect(&mut self, message_type: &str) {
        if !self.quiet.contains_key(message_type) {
            self.quiet.insert(message_type.to_owned(), 0);
        }
    }

    pub fn workers(&self, message_type: &str) -> Workers {
        match self.quiet.get(message_type) {
            _ if self.is_changing => Workers::Distinct,
            Some(QUIET_MESSAGES..) => Workers::Alike,
            _ => Workers::Unknown,
        }
    }

    /// Whether a new worker would lack what messages have assigned.
    pub fn has_assignments(&self) -> bool {
        !self.assigned.is_empty()
    }

    /// Tells the run's checkpoints what they cannot hold.
    pub fn annotate(&self, note: &mut StateNote) {
        note.is_warm = self.is_changing;
        if let Some(name) = &self.node_state {
            note.has_state_in_globals = true;
            note.trouble = Some(format!(
                "keeps its state in the global variable {name}, which no checkpoint holds; keep it in context.state, or set `stateless = true` in [tool.umbel] if no message depends on it"
            ));
        }
    }

    /// Returns what the run is to be told.
    pub fn take(&mut self, message_type: &str, globals: Globals) -> Vec<Event> {
        let Globals {
            filled,
            assigned,
            personal,
            node_state,
            shared,
            binds_worker,
            seeds_once,
            ..
        } = globals;
        for name in assigned.keys() {
            self.assigned.entry(name.clone()).or_insert_with(|| message_type.to_owned());
        }
        self.node_state = self.node_state.take().or(node_state);
        let mut events = Vec::new();
        if let Some(quiet) = self.quiet.get_mut(message_type) {
            *quiet = if filled.is_empty() { quiet.saturating_add(1) } else { 0 };
        }
        if binds_worker && !std::mem::replace(&mut self.has_bound_workers, true) {
            let text =
                "the ClientApp keeps its UMBEL_RUN_DIR, so each node has a worker of its own";
            events.push(Event::Remark(text.to_owned()));
        }
        if let Some(name) = personal.as_ref().or(shared.as_ref())
            && !std::mem::replace(&mut self.is_changing, true)
        {
            events.push(Event::Remark(format!(
                "messages keep changing the ClientApp's variable {name}, so each node stays with one worker"
            )));
        }
        let differs = |(name, checksum): &(String, u32)| {
            *checksum != 0 && *self.filled.entry(name.clone()).or_insert(*checksum) != *checksum
        };
        let differing = filled.into_iter().filter(differs).last();
        let cause = (shared
            .map(|name| format!("the nodes of a worker share {name}, and keep changing it")))
        .or(differing.map(|(name, _)| format!("workers have filled {name} with different values")));
        let once =
            seeds_once.then(|| "only the first message of each worker gives a seed".to_owned());
        let mut expected = self.assigned.iter().filter(|(_, by)| *by == message_type);
        let lacking = expected.find(|(name, _)| !assigned.contains_key(*name));
        let lacking = lacking.map(|(name, _)| format!("only some workers have changed {name}"));
        if let Some(cause) = cause.or(once).or(lacking).filter(|_| !binds_worker)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            events.push(Event::Warning(format!(
                "its result may depend on the number of workers, because {cause}. Seed at import or in each message, and keep a node's state in context.state. Or set `stateless = true` in [tool.umbel] if no message depends on an earlier one's"
            )));
        }
        events
    }
}

//! What nodes and their supervisors ask for.

use std::{sync::Arc, time::Duration};

use umbel_run_state::{
    KeyId, NewNode, NodeId, Parcel, PullId, Pulled, Refusal, State, Time, Topic,
};
use umbel_wire::Fault;

use crate::{Coordinator, core::random_id};

/// A node that has proved its key.
#[derive(Clone, Copy, Debug)]
pub struct NodeCaller {
    pub key: KeyId,
    /// The id that its request names, which must be the key's.
    pub named: Option<NodeId>,
    /// Seconds that its clock is ahead.
    pub skew: f64,
    /// By its own clock.
    pub signed_at: Time,
}

impl NodeCaller {
    pub fn id(&self, state: &State) -> Result<NodeId, Refusal> {
        state.node_of(self.key, self.named)
    }

    pub fn introduce(&self, address: String, heartbeat_interval: Duration) -> NewNode {
        NewNode { address, heartbeat_interval, ..unseen_node(self.key) }
    }
}

/// A node that is known only by its key.
pub fn unseen_node(key: KeyId) -> NewNode {
    let heartbeat_interval = Duration::from_secs(30);
    NewNode {
        key,
        fresh_id: NodeId(random_id()),
        address: "-".to_owned(),
        release: None,
        heartbeat_interval,
    }
}

/// Ends the pull when its call ends. A call that is dropped means that the node hung up.
struct HeldPull<'a> {
    coordinator: &'a Coordinator,
    node: NodeId,
    pull: PullId,
    broken: bool,
}

impl Drop for HeldPull<'_> {
    fn drop(&mut self) {
        self.coordinator
            .note(|live, now| live.state.end_pull(self.node, self.pull, self.broken, now));
    }
}

impl Coordinator {
    /// Any signed call counts as life.
    pub fn touch(&self, key: KeyId) {
        self.note(|live, now| live.state.touch(key, now));
    }

    pub fn connection_opened(&self, key: KeyId) {
        self.note(|live, _| live.state.connection_opened(key));
    }

    pub fn connection_closed(&self, key: KeyId, telling: bool) {
        self.note(|live, now| live.state.connection_closed(key, telling, now));
    }

    pub async fn as_node<T>(
        &self,
        caller: NodeCaller,
        transition: impl FnOnce(&mut State, NodeId, Time) -> Result<T, Refusal>,
    ) -> Result<T, Fault> {
        self.transact(|state, now| transition(state, caller.id(state)?, now)).await
    }

    pub async fn heartbeat(&self, caller: NodeCaller) -> Result<(), Fault> {
        let beat = |state: &mut State, id, now| {
            state.heartbeat(id, caller.skew, now);
            Ok(())
        };
        match self
            .note(|live, now| caller.id(&live.state).and_then(|id| beat(&mut live.state, id, now)))
        {
            Ok(()) => Ok(()),
            // A refusal ends the node, so it must rest on committed state.
            Err(_) => self.as_node(caller, beat).await,
        }
    }

    /// The node's next message, waited for up to `hold`.
    pub async fn pull(
        &self,
        caller: NodeCaller,
        hold: Duration,
    ) -> Result<Option<Arc<Parcel>>, Fault> {
        let begun = self.apply(|live, now| {
            let id = caller.id(&live.state)?;
            live.state.note_skew(id, caller.skew, now);
            let is_new = !live.state.is_overtaken(id, caller.signed_at);
            Ok(is_new.then(|| (id, live.state.begin_pull(id, now))))
        });
        let Ok(Some((node, pull))) = begun.result else {
            return begun.committed().await.map(|_| None);
        };

        let mut held = HeldPull { coordinator: self, node, pull, broken: true };
        let outcome = self.hold(Topic::Inbox(node), self.now() + hold, |state, now| {
            Ok(match state.poll_pull(node, pull, now) {
                Pulled::Message(parcel) => Some(Some(parcel)),
                Pulled::Superseded => Some(None),
                Pulled::Nothing => None,
            })
        });
        let outcome = outcome.await;
        held.broken = false;
        outcome.map(Option::flatten)
    }

    /// Why the node should be restarted, waited for up to `hold`.
    pub async fn restart_order(
        &self,
        caller: NodeCaller,
        hold: Duration,
    ) -> Result<Option<String>, Fault> {
        let id = self.as_node(caller, |_, id, _| Ok(id)).await?;
        self.hold(Topic::Orders(id), self.now() + hold, |state, _| Ok(state.restart_order(id)))
            .await
    }
}

//! Nodes join and leave, and operators arrange them.

use std::time::Duration;

use umbel_run_state::{
    Actor, Attachment, FederationChange, FederationId, KeyId, Labels, NewNode, NodeId, Orders,
    Parting, Proposals, Refusal, Review, RunId, Simulation, State, Time, TokenHash, Topic,
};
use umbel_wire::Fault;

use crate::{Coordinator, transaction::random_id};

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
        state.nodes().of_key(self.key, self.named)
    }

    /// In a call about a message, a group names the virtual node that has it.
    pub fn answerer(&self, state: &State) -> Result<NodeId, Refusal> {
        state.nodes().answerer(self.key, self.named)
    }

    pub fn introduce(&self, address: String, heartbeat_interval: Duration) -> NewNode {
        NewNode { address, heartbeat_interval, ..unseen_node(self.key) }
    }
}

/// A node that is known only by its key.
fn unseen_node(key: KeyId) -> NewNode {
    NewNode::unseen(key, NodeId(random_id()))
}

/// What may let in a key that is not enrolled.
pub struct Admission {
    pub join_token: Option<TokenHash>,
    /// The server takes any key, or has this one on its list.
    pub is_listed: bool,
}

/// What an operator can do to a node.
pub enum NodeCommand {
    /// It finishes the message that it holds, and is given no other. The text is the reason.
    Drain(String),
    Resume,
    /// Sets some labels and keeps the rest.
    Label(Labels),
    Remove,
}

/// What nodes and their supervisors do.
impl Coordinator {
    /// Any signed call counts as life.
    pub fn touch(&self, key: KeyId) {
        self.note(|live, now| live.state.touch(key, now));
    }

    pub fn connection_opened(&self, key: KeyId) {
        self.note(|live, _| live.state.connection_opened(key));
    }

    pub fn connection_closed(&self, key: KeyId, how: Parting) {
        self.note(|live, now| live.state.connection_closed(key, how, now));
    }

    pub(crate) async fn as_node<T>(
        &self,
        caller: NodeCaller,
        transition: impl FnOnce(&mut State, NodeId, Time) -> Result<T, Refusal>,
    ) -> Result<T, Fault> {
        self.transact(|state, now| transition(state, caller.id(state)?, now)).await
    }

    pub async fn register_node(&self, new: &NewNode) -> Result<NodeId, Fault> {
        self.transact(|state, now| state.register(new, now)).await
    }

    /// A SuperNode process has started under a key that is registered already.
    pub async fn activate_node(&self, new: &NewNode) -> Result<NodeId, Fault> {
        self.transact(|state, now| state.activate(new, now)).await
    }

    /// Registers and activates in one step.
    pub async fn create_node(&self, new: &NewNode) -> Result<NodeId, Fault> {
        self.transact(|state, now| state.register(new, now).and_then(|_| state.activate(new, now)))
            .await
    }

    /// A supervisor has started a SuperNode process.
    pub async fn attach_node(
        &self,
        new: &NewNode,
        attachment: Attachment,
        Admission { join_token, is_listed }: Admission,
    ) -> Result<NodeId, Fault> {
        self.transact(|state, now| {
            if let Some(token) = join_token {
                state.join(new, &attachment.name, token, now)?;
            }
            if !is_listed && !state.nodes().is_enrolled(new.key) {
                return Err(Refusal::NotAdmitted);
            }
            state.attach(new, attachment, now)
        })
        .await
    }

    /// Takes a node that can do no work out of service. One that an operator has enrolled keeps its id.
    pub async fn turn_away_node(&self, caller: NodeCaller, cause: &str) -> Result<(), Fault> {
        self.as_node(caller, |state, id, now| {
            match state.nodes().is_enrolled(caller.key) {
                true => state.drain(id, cause, now),
                false => state.unregister(id, cause, Actor::Server, now),
            }
            Ok(())
        })
        .await
    }

    /// The supervisor found its SuperNode broken, and is restarting it.
    pub async fn report_node_fault(&self, caller: NodeCaller, cause: &str) -> Result<(), Fault> {
        self.as_node(caller, |state, id, now| {
            state.report_fault(id, cause, now);
            Ok(())
        })
        .await
    }

    /// The node goes offline and keeps its id.
    pub async fn deactivate_node(
        &self,
        caller: NodeCaller,
        cause: &str,
        actor: Actor,
    ) -> Result<(), Fault> {
        self.as_node(caller, |state, id, now| {
            state.deactivate(id, cause, actor, now);
            Ok(())
        })
        .await
    }

    /// `umbel node` has got a signal. It leaves, and keeps its id.
    pub async fn detach_node(&self, caller: NodeCaller, cause: &str) -> Result<(), Fault> {
        self.as_node(caller, |state, id, now| {
            state.detach(id, cause, now);
            Ok(())
        })
        .await
    }

    /// The node gives up its id. If an operator has vouched for its key, it only goes offline.
    pub async fn unregister_node(&self, caller: NodeCaller, cause: &str) -> Result<(), Fault> {
        self.transact(|state, now| {
            let is_vouched_for =
                state.settings().node_auth || state.nodes().is_enrolled(caller.key);
            match caller.id(state) {
                Ok(id) if is_vouched_for => state.deactivate(id, cause, Actor::Node, now),
                Ok(id) => state.unregister(id, cause, Actor::Node, now),
                // A retry finds its node gone.
                Err(Refusal::UnknownKey)
                    if caller.named.is_some_and(|id| state.nodes().get(id).is_none()) => {}
                Err(refusal) => return Err(refusal),
            }
            Ok(())
        })
        .await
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

    /// If there are none, they are waited for up to `hold`.
    pub async fn orders(
        &self,
        caller: NodeCaller,
        runs: &[RunId],
        hold: Duration,
    ) -> Result<Orders, Fault> {
        let id = self.as_node(caller, |_, id, _| Ok(id)).await?;
        let orders = self.hold(Topic::Orders(id), self.now() + hold, |state, _| {
            let orders = state.orders(id, runs);
            Ok((orders != Orders::default()).then_some(orders))
        });
        Ok(orders.await?.unwrap_or_default())
    }

    /// Stores what the node's site has decided, and waits up to `hold` for something to tell it.
    pub async fn review(
        &self,
        caller: NodeCaller,
        review: &Review,
        hold: Duration,
    ) -> Result<Proposals, Fault> {
        let stored = self.as_node(caller, |state, id, now| Ok((id, state.review(id, review, now))));
        let (id, has_counted) = stored.await?;
        let news = self.hold(Topic::Proposals, self.now() + hold, |state, _| {
            let news = state.proposals(id, review);
            // A supervisor that has attached again meanwhile has to repeat its decisions.
            let is_outdated = has_counted && !state.nodes().has_reviewed(id);
            Ok((is_outdated || news != Proposals::default()).then_some(news))
        });
        Ok(news.await?.unwrap_or_default())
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

/// What operators do.
impl Coordinator {
    /// Vouches for a key.
    pub async fn enrol_node(
        &self,
        key: KeyId,
        name: Option<String>,
        labels: Labels,
        account: Option<&str>,
    ) -> Result<NodeId, Fault> {
        self.as_operator(account, |state, now| state.enrol(&unseen_node(key), name, labels, now))
            .await
    }

    pub async fn command_node(
        &self,
        id_or_name: &str,
        command: NodeCommand,
        account: Option<&str>,
    ) -> Result<NodeId, Fault> {
        self.as_operator(account, |state, now| {
            let id = state.nodes().find(id_or_name)?;
            let record = state.nodes().get(id).map(|node| &node.record);
            let is_virtual = record.is_some_and(|record| record.group().is_some());
            match command {
                NodeCommand::Label(_) | NodeCommand::Remove if is_virtual => {
                    return Err(Refusal::PartOfGroup(state.nodes().name(id)));
                }
                NodeCommand::Drain(reason) => state.drain(id, &reason, now),
                NodeCommand::Resume => state.resume(id, now),
                NodeCommand::Label(changes) => state.label(id, changes, now),
                NodeCommand::Remove => state.remove_node(id, now),
            }
            Ok(id)
        })
        .await
    }

    pub async fn create_federation(
        &self,
        name: &str,
        description: String,
        simulation: Option<Simulation>,
        account: Option<&str>,
    ) -> Result<(), Fault> {
        let id = FederationId(random_id());
        self.as_operator(account, |state, now| {
            state.create_federation(id, name, description, simulation, now)
        })
        .await
    }

    pub async fn change_federation(
        &self,
        name: &str,
        change: FederationChange,
        account: Option<&str>,
    ) -> Result<(), Fault> {
        self.as_operator(account, |state, now| state.change_federation(name, change, now)).await
    }

    /// `None` names the default federation.
    pub async fn configure_simulation(
        &self,
        name: Option<&str>,
        changes: Simulation,
        account: Option<&str>,
    ) -> Result<(), Fault> {
        self.as_operator(account, |state, now| state.configure_simulation(name, changes, now)).await
    }
}

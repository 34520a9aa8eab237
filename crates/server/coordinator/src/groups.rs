//! What a group asks for its virtual nodes.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use umbel_run_state::{
    Envelope, GroupOrders, Lane, MessageId, NodeId, ObjectId, Reply, RunId, Topic,
};
use umbel_wire::Fault;

use crate::{Coordinator, NodeCaller};

impl Coordinator {
    /// If there are none, they are waited for up to `hold`.
    pub async fn group_orders(
        &self,
        (caller, process): (NodeCaller, u64),
        known: &[RunId],
        hold: Duration,
    ) -> Result<GroupOrders, Fault> {
        let group = self
            .as_node(caller, |state, id, now| {
                state.require_sole_process(id, process, now).map(|()| id)
            })
            .await?;
        let orders = self.hold(Topic::Orders(group), self.now() + hold, |state, _| {
            let orders = state.group_orders(caller.id(state)?, known);
            Ok((orders != GroupOrders::default()).then_some(orders))
        });
        Ok(orders.await?.unwrap_or_default())
    }

    /// Settles what the lane holds, and then waits up to `hold` for at most `most` messages. The
    /// remarks go into the run's log.
    pub async fn take_for_lane(
        &self,
        (caller, process): (NodeCaller, u64),
        (lane, begun): (Lane, &BTreeSet<MessageId>),
        remarks: &[String],
        (most, hold): (usize, Duration),
    ) -> Result<Vec<(u32, Arc<Envelope>)>, Fault> {
        let settled = self.apply(|live, now| {
            let (group, state) = (caller.id(&live.state)?, &mut live.state);
            state.require_sole_process(group, process, now)?;
            state.settle_lane(group, lane, begun, caller.signed_at, now)?;
            state.take_group_remarks(group, lane.run, remarks, now);
            Ok(group)
        });
        // The wait for an offer's commit covers this one.
        let (Ok(group), 1..) = (&settled.result, most) else {
            return settled.committed().await.map(|_| Vec::new());
        };
        let group = *group;
        let offered = self.hold(Topic::Inbox(group), self.now() + hold, |state, now| {
            let offered = state.offer_to_lane(group, lane, most, caller.signed_at, now)?;
            Ok((!offered.is_empty()).then_some(offered))
        });
        Ok(offered.await?.unwrap_or_default())
    }

    /// Returns the objects to upload.
    pub async fn reply_for_group(
        &self,
        caller: NodeCaller,
        replies: Vec<(NodeId, Reply)>,
    ) -> Result<Vec<ObjectId>, Fault> {
        self.as_node(caller, |state, group, now| state.reply_for_group(group, replies, now)).await
    }
}

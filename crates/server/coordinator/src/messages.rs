//! A message's way, in the order of its steps. Its objects travel through `objects.rs`.

use std::{sync::Arc, time::Duration};

use umbel_run_state::{
    Answer, AppProof, Envelope, Instruction, Lane, MessageId, NodeId, ObjectId, Parting, Patience,
    PullId, Pulled, Refusal, Replies, Reply, RunId, Topic,
};
use umbel_wire::Fault;

use crate::{Coordinator, NodeCaller, error_replies, objects::blobs_in};

/// Which of a node's workers pulls.
#[derive(Clone, Copy)]
pub struct Puller {
    pub lane: u32,
    pub lanes: u32,
    /// A number that the node's process has drawn.
    pub process: u64,
}

impl Puller {
    pub const SUPERNODE: Self = Self { lane: 0, lanes: 1, process: 0 };

    pub fn lane_of(self, caller: NodeId) -> Lane {
        Lane { caller, number: self.lane, of: self.lanes }
    }
}

/// Ends the pull when its call ends. A call that is dropped means that the node hung up.
struct HeldPull<'a> {
    coordinator: &'a Coordinator,
    lane: Lane,
    pull: PullId,
    parting: Parting,
}

impl Drop for HeldPull<'_> {
    fn drop(&mut self) {
        self.coordinator
            .note(|live, now| live.state.end_pull(self.lane, self.pull, self.parting, now));
    }
}

impl Coordinator {
    /// The ServerApp announces a batch, whose envelopes name the run `named`. Returns the objects to upload.
    pub async fn send(
        &self,
        proof: AppProof,
        named: Option<RunId>,
        batch: Vec<Instruction>,
    ) -> Result<Vec<ObjectId>, Fault> {
        self.as_app(proof, |state, run, now| match named {
            Some(named) if named != run => Err(Refusal::NotYourRun(named)),
            _ => state.send(run, batch, now),
        })
        .await
    }

    /// The lane's next message, waited for up to `hold`.
    pub async fn pull(
        &self,
        caller: NodeCaller,
        puller: Puller,
        hold: Duration,
    ) -> Result<Option<Arc<Envelope>>, Fault> {
        let begun = self.apply(|live, now| {
            let lane = puller.lane_of(caller.id(&live.state)?);
            live.state.require_sole_process(lane.caller, puller.process, now)?;
            live.state.note_skew(lane.caller, caller.skew, now);
            let is_new = !live.state.is_overtaken(lane, caller.signed_at);
            Ok(is_new.then(|| (lane, live.state.begin_pull(lane, now))))
        });
        let Ok(Some((lane, pull))) = begun.result else {
            return begun.committed().await.map(|_| None);
        };

        let mut held = HeldPull { coordinator: self, lane, pull, parting: Parting::HungUp };
        let outcome = self.hold(Topic::Inbox(lane.caller), self.now() + hold, |state, now| {
            Ok(match state.poll_pull(lane, pull, now) {
                Pulled::Message(envelope) => Some(Some(envelope)),
                Pulled::Superseded => Some(None),
                Pulled::Nothing => None,
            })
        });
        let outcome = outcome.await;
        held.parting = Parting::Routine;
        outcome.map(Option::flatten)
    }

    /// The node has downloaded the whole message. Its remarks go into the run's log.
    pub async fn confirm_delivery(
        &self,
        caller: NodeCaller,
        run: RunId,
        message: MessageId,
        remarks: &[String],
    ) -> Result<(), Fault> {
        self.transact(|state, now| {
            let node = caller.answerer(state)?;
            state.take_remarks(node, run, message, remarks, now);
            state.confirm_delivery(node, run, message, now)
        })
        .await
    }

    /// The node announces its reply. Returns the objects to upload.
    pub async fn reply(&self, caller: NodeCaller, reply: Reply) -> Result<Vec<ObjectId>, Fault> {
        self.transact(|state, now| state.reply(caller.answerer(state)?, reply, now)).await
    }

    /// The messages whose answer the ServerApp has not collected yet.
    pub async fn answered(&self, proof: AppProof) -> Result<Vec<MessageId>, Fault> {
        self.as_app(proof, |state, run, _| Ok(state.messages().answered(run))).await
    }

    /// The answers to the messages with these ids, after holding the call if that helps the caller.
    pub async fn replies(
        &self,
        proof: AppProof,
        asked: &[String],
        patience: Patience,
    ) -> Result<Vec<Arc<Envelope>>, Fault> {
        let ids: Vec<_> = asked.iter().map(|id| id.parse().ok()).collect();
        // Each reply wakes the call, and each look goes through all ids.
        let pause = Duration::from_micros(10) * ids.len() as u32;
        let arrival = self.clock.moment(self.now());
        loop {
            let (mut held, mut blobs) = (None, Vec::new());
            let tentative = self.apply(|live, now| {
                let run = live.state.admit_app(proof, now)?;
                let asked_at = self.clock.time_of(arrival);
                let answers = match live.state.replies(run, &ids, patience, asked_at, now)? {
                    Replies::Ready(answers) => answers,
                    Replies::Hold { topic, until } => {
                        held = Some((live.watch(topic), self.clock.moment(until)));
                        Vec::new()
                    }
                };
                let envelopes = answers.into_iter().map(|(position, answer)| {
                    let (error, answers) = match answer {
                        Answer::Reply(envelope) => {
                            blobs.extend(blobs_in(&mut live.state, run, &envelope));
                            return envelope;
                        }
                        Answer::Error(error) => (error, ids[position]),
                        Answer::Unknown => (error_replies::unknown_message(now), None),
                    };
                    let (envelope, record) =
                        error_replies::encode(run, &asked[position], answers, error);
                    live.state.keep_error_reply(record);
                    Arc::new(envelope)
                });
                Ok(envelopes.collect())
            });
            let Some((wakeup, until)) = held else {
                let envelopes = tentative.committed().await?;
                match self.are_intact(blobs).await? {
                    true => return Ok(envelopes),
                    false => continue,
                }
            };
            if pause >= Duration::from_millis(1) {
                tokio::time::sleep(pause).await;
            }
            self.sleep(wakeup, self.clock.time_of(until)).await;
        }
    }

    /// The ServerApp has downloaded the whole of these replies.
    pub async fn confirm_replies(
        &self,
        proof: AppProof,
        replies: &[ObjectId],
    ) -> Result<(), Fault> {
        self.as_app(proof, |state, run, now| {
            replies.iter().try_for_each(|&reply| state.confirm_reply(run, reply, now))
        })
        .await
    }
}

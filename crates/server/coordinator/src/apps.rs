//! What ServerApps, and those who start them, ask for.

use std::{sync::Arc, time::Duration};

use umbel_run_state::{
    Answer, AppProof, Claimant, Parcel, Refusal, Replies, RunId, RunRecord, State, Time, TokenHash,
    Topic,
};
use umbel_wire::{Fault, flower::object::digest};

use crate::{Coordinator, notices, objects::blobs_in};

/// A secret. It has no `Debug` or `Display`, so that it cannot slip into a log.
pub struct Token(pub String);

impl Token {
    fn generate() -> Self {
        Self(hex::encode(rand::random::<[u8; 32]>()))
    }

    /// Older ServerApps take their token as an argument, which every user of the host can read. So
    /// the token of a launched one hashes differently, and only its private listener knows it.
    pub fn hash_for(by: Claimant, text: &[u8]) -> TokenHash {
        Self::hash(&[by.word().as_bytes(), b" ", text].concat())
    }

    pub fn hash(text: &[u8]) -> TokenHash {
        TokenHash(digest(text))
    }
}

pub struct Claimed {
    pub run: RunRecord,
    pub token: Token,
}

impl Coordinator {
    /// The runs that can be claimed, waited for up to `hold`.
    pub async fn claimable(&self, hold: Duration) -> Result<Vec<RunId>, Fault> {
        let runs = self.hold(Topic::Queue, self.now() + hold, |state, now| {
            Ok(Some(state.claimable(now)).filter(|runs| !runs.is_empty()))
        });
        Ok(runs.await?.unwrap_or_default())
    }

    /// Claims the wanted run, or else the oldest, waiting up to `hold` for one.
    pub async fn claim(
        &self,
        wanted: Option<RunId>,
        by: Claimant,
        hold: Duration,
    ) -> Result<Option<Claimed>, Fault> {
        let token = Token::generate();
        let hash = Token::hash_for(by, token.0.as_bytes());
        let run = self.hold(Topic::Queue, self.now() + hold, |state, now| {
            Ok(state.claim(wanted, by, hash, now).and_then(|id| state.run(id).cloned()))
        });
        Ok(run.await?.map(|run| Claimed { run, token }))
    }

    pub async fn as_app<T>(
        &self,
        proof: AppProof,
        transition: impl FnOnce(&mut State, RunId, Time) -> Result<T, Refusal>,
    ) -> Result<T, Fault> {
        self.transact(|state, now| {
            let run = state.admit_app(proof, now)?;
            transition(state, run, now)
        })
        .await
    }

    /// The answers to the messages with these ids, after holding the call if that helps the caller.
    pub async fn replies(
        &self,
        proof: AppProof,
        asked: &[String],
    ) -> Result<Vec<Arc<Parcel>>, Fault> {
        let ids: Vec<_> = asked.iter().map(|id| id.parse().ok()).collect();
        // Each reply wakes the call, and each look goes through all ids.
        let breather = Duration::from_micros(10) * ids.len() as u32;
        let asked_at = self.now();
        loop {
            let (mut held, mut blobs) = (None, Vec::new());
            let tentative = self.apply(|live, now| {
                let run = live.state.admit_app(proof, now)?;
                let answers = match live.state.replies(run, &ids, asked_at, now)? {
                    Replies::Ready(answers) => answers,
                    Replies::Hold { topic, until } => {
                        held = Some((live.watch(topic), until));
                        Vec::new()
                    }
                };
                let parcels = answers.into_iter().map(|(position, answer)| {
                    let (error, answers) = match answer {
                        Answer::Reply(parcel) => {
                            blobs.extend(blobs_in(&mut live.state, run, &parcel));
                            return parcel;
                        }
                        Answer::Error(error) => (error, ids[position]),
                        Answer::Unknown => (notices::unknown_message(now), None),
                    };
                    let (parcel, notice) = notices::encode(run, &asked[position], answers, error);
                    live.state.keep_notice(notice);
                    Arc::new(parcel)
                });
                Ok(parcels.collect())
            });
            let Some((wakeup, until)) = held else {
                let parcels = tentative.committed().await?;
                match self.are_intact(blobs).await? {
                    true => return Ok(parcels),
                    false => continue,
                }
            };
            if breather >= Duration::from_millis(1) {
                tokio::time::sleep(breather).await;
            }
            self.sleep(wakeup, until).await;
        }
    }
}

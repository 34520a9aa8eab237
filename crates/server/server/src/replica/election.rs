//! The task that watches the lease, claims it when it is free, and renews it while it is ours.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use umbel_store::{Error, Holder, Lease, Register, Standing};

use crate::replica::{Mandate, Owner, Readiness, Replica, contact::Contact, uplink::Remote};

const LOOK_PAUSE: Duration = Duration::from_millis(150);
const RENEWALS_PER_LEASE: u32 = 10;

/// The owner counts from before it sent a renewal, and the others from after they saw it. The rest
/// of the lease is room for clocks that run at different speeds.
fn trusted_part(lease: Duration) -> Duration {
    lease * 9 / 10
}

/// Times how long the row has stood still before our eyes.
#[derive(Default)]
struct Vigil {
    seen: Option<(Standing, Instant)>,
}

impl Vigil {
    /// Whether the lease is free, as read at `now`.
    fn is_free(&mut self, standing: &Standing, now: Instant) -> bool {
        self.seen.take_if(|(seen, _)| seen != standing);
        let (_, since) = self.seen.get_or_insert_with(|| (standing.clone(), now));
        standing.holder.as_ref().is_none_or(|holder| now - *since >= holder.lease)
    }
}

pub(crate) struct Election {
    replica: Replica,
    register: Register,
    candidacies: mpsc::UnboundedReceiver<oneshot::Sender<Mandate>>,
    /// The last other owner, whose calls are cut short once there is a newer one.
    remote: Option<Arc<Remote>>,
    /// So that lasting trouble is logged once.
    is_cut_off: bool,
}

impl Election {
    pub fn new(
        replica: Replica,
        register: Register,
        candidacies: mpsc::UnboundedReceiver<oneshot::Sender<Mandate>>,
    ) -> Self {
        Self { replica, register, candidacies, remote: None, is_cut_off: false }
    }

    pub async fn run(mut self) {
        loop {
            let (candidacy, mandate) = self.follow().await;
            let Mandate { generation, ref lease, ref resigned, ref ended, .. } = mandate;
            let (lease, resigned, ended) = (lease.clone(), resigned.clone(), ended.clone());
            // A server that has stopped waiting thereby resigns.
            drop(candidacy.send(mandate));
            if resigned.run_until_cancelled(self.renew(generation, &lease)).await.is_some() {
                tracing::warn!("another server has taken over from this replica");
                lease.lose();
            } else if let Err(error) = self.register.release(generation).await {
                tracing::warn!("cannot release the lease, which will have to run out: {error}");
            }
            ended.cancel();
            self.show_nobody("the state is changing hands".to_owned());
        }
    }

    /// Returns once the lease is ours.
    async fn follow(&mut self) -> (oneshot::Sender<Mandate>, Mandate) {
        let (mut vigil, mut candidacy) = (Vigil::default(), None);
        loop {
            let read = self.register.read().await;
            let Some(standing) = self.heard(read) else {
                // The owner may have been as cut off as we were, and gets a whole lease to return.
                vigil = Vigil::default();
                sleep(LOOK_PAUSE).await;
                continue;
            };
            self.show(&standing);
            while let Ok(newer) = self.candidacies.try_recv() {
                candidacy = Some(newer);
            }
            if vigil.is_free(&standing, Instant::now())
                && let Some(waiting) = candidacy.take().filter(|waiting| !waiting.is_closed())
            {
                match self.claim(standing).await {
                    Some(mandate) => return (waiting, mandate),
                    None => candidacy = Some(waiting),
                }
            }
            sleep(LOOK_PAUSE).await;
        }
    }

    async fn claim(&mut self, standing: Standing) -> Option<Mandate> {
        let end = Instant::now() + trusted_part(self.replica.0.options.lease);
        let claimed = self.register.claim(&standing).await;
        let generation = self.heard(claimed)??;
        self.show_nobody(taking_over(&self.replica.0.options.name));
        Some(Mandate {
            generation,
            predecessor: standing.holder.map(|holder| holder.name),
            replica: self.replica.clone(),
            lease: Lease::until(end),
            resigned: CancellationToken::new(),
            ended: CancellationToken::new(),
        })
    }

    /// Returns once the generation is no longer ours.
    async fn renew(&mut self, generation: i64, lease: &Lease) {
        let period = self.replica.0.options.lease;
        let contact = serde_json::to_string(&self.replica.0.contact).expect("it holds only text");
        let mut owner = self.replica.0.owner.subscribe();
        loop {
            let serves = matches!(*owner.borrow_and_update(), Owner::Here(_));
            if serves {
                self.supersede(None);
            }
            let end = Instant::now() + trusted_part(period);
            let renewed = self.register.renew(generation, serves.then_some(&contact)).await;
            match self.heard(renewed) {
                Some(true) => lease.extend(end),
                Some(false) => return,
                None => {}
            }
            let _ = timeout(period / RENEWALS_PER_LEASE, owner.changed()).await;
        }
    }

    /// Keeps readiness in step with whether the database answers.
    fn heard<T>(&mut self, outcome: Result<T, Error>) -> Option<T> {
        match (&outcome, self.is_cut_off) {
            (Err(error), false) => {
                tracing::error!("cannot reach the lease in the database: {error}")
            }
            (Ok(_), true) => tracing::info!("the lease in the database can be reached again"),
            _ => {}
        }
        self.is_cut_off = outcome.is_err();
        let answer = outcome.ok()?;
        let shared = &self.replica.0;
        let has_owner = !matches!(*shared.owner.borrow(), Owner::Nobody(_));
        let mut readiness = shared.readiness.lock();
        if let (Readiness::Until(_), _) | (Readiness::Joining, true) = (*readiness, has_owner) {
            *readiness = Readiness::Until(Instant::now() + trusted_part(shared.options.lease));
        }
        Some(answer)
    }

    fn show(&mut self, Standing { generation, holder }: &Standing) {
        let Some(Holder { name, contact, .. }) = holder else {
            let reason = "no replica has taken the lease: the database may be in use by a single \
                server, or have been upgraded by a newer Umbel";
            return self.show_nobody(reason.to_owned());
        };
        let Some(contact) = contact else { return self.show_nobody(taking_over(name)) };
        let shared = self.replica.0.clone();
        if matches!(&*shared.owner.borrow(), Owner::There(known) if known.generation == *generation)
        {
            return;
        }
        // Our own is still there if we could not release it.
        let contact =
            serde_json::from_str::<Contact>(contact).ok().filter(|c| *c != shared.contact);
        let Some(remote) = contact.and_then(|contact| Remote::new(*generation, name, contact))
        else {
            return self.show_nobody(format!("the lease of replica {name} has yet to run out"));
        };
        tracing::info!("following replica {name}, the owner of generation {generation}");
        if remote.contact.fingerprint != shared.options.fingerprint {
            tracing::warn!(
                "replica {name} has other accounts, secrets, node keys or another --blob-store than this one; a takeover will change who is let in, or lose messages"
            );
        }
        let remote = Arc::new(remote);
        shared.owner.send_replace(Owner::There(remote.clone()));
        self.supersede(Some(remote));
    }

    fn supersede(&mut self, next: Option<Arc<Remote>>) {
        if let Some(old) = std::mem::replace(&mut self.remote, next) {
            old.retire();
        }
    }

    fn show_nobody(&self, reason: String) {
        self.replica.0.owner.send_if_modified(|owner| {
            let is_news = !matches!(owner, Owner::Nobody(shown) if *shown == reason);
            *owner = Owner::Nobody(reason);
            is_news
        });
    }
}

fn taking_over(name: &str) -> String {
    format!("replica {name} is taking or handing over")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_free_once_it_has_been_seen_to_stand_still_for_its_holders_own_period() {
        let lease = Duration::from_secs(7);
        let held = |renewals| Standing {
            generation: 1,
            holder: Some(Holder { name: "a".into(), lease, renewals, contact: None }),
        };
        let (mut vigil, start) = (Vigil::default(), Instant::now());
        let mut free_at =
            |standing, seconds| vigil.is_free(&standing, start + Duration::from_secs(seconds));
        assert!(!free_at(held(1), 100));
        assert!(!free_at(held(1), 106));
        assert!(!free_at(held(2), 107));
        assert!(!free_at(held(2), 113));
        assert!(free_at(held(2), 114));
        assert!(free_at(Standing::default(), 114));
    }
}

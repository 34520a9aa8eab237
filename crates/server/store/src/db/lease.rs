//! How long a replica may act as the owner, by its own monotonic clock.

use std::{future::pending, sync::Arc};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

#[derive(Clone, Copy)]
enum Term {
    Until(Instant),
    /// Given up while it was valid.
    Resigned,
    Lost,
}

/// A cheap handle. The default is that of a single server, which never lapses.
#[derive(Clone, Default)]
pub struct Lease(Option<Arc<Mutex<Term>>>);

impl Lease {
    pub fn until(end: Instant) -> Self {
        Self(Some(Arc::new(Mutex::new(Term::Until(end)))))
    }

    fn term(&self) -> Option<Term> {
        self.0.as_ref().map(|term| *term.lock())
    }

    fn change(&self, next: impl FnOnce(Instant) -> Term) {
        if let Some(mut term) = self.0.as_ref().map(|term| term.lock())
            && let Term::Until(end) = *term
        {
            *term = next(end);
        }
    }

    /// This revives a lapsed lease: a renewal proves that nobody has taken over meanwhile.
    pub fn extend(&self, end: Instant) {
        self.change(|_| Term::Until(end));
    }

    pub fn resign(&self) {
        self.change(|end| if Instant::now() < end { Term::Resigned } else { Term::Lost });
    }

    pub fn lose(&self) {
        self.change(|_| Term::Lost);
    }

    /// Whether no other replica can have taken over by now.
    pub fn is_valid(&self) -> bool {
        self.term().is_none_or(|term| matches!(term, Term::Until(end) if Instant::now() < end))
    }

    /// Whether all that was decided under it so far was decided by the one owner.
    pub fn vouches(&self) -> bool {
        self.is_valid() || matches!(self.term(), Some(Term::Resigned))
    }

    pub async fn lapsed(&self) {
        loop {
            match self.term() {
                None => pending().await,
                Some(Term::Until(end)) if Instant::now() < end => sleep_until(end).await,
                Some(_) => return,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_a_lease_that_has_not_ended_is_revived() {
        let (past, future) = (Instant::now(), Instant::now() + Duration::from_hours(1));
        let after = |end, step: fn(&Lease)| {
            let lease = Lease::until(end);
            step(&lease);
            let vouched = lease.vouches();
            lease.extend(future);
            (vouched, lease.is_valid())
        };
        assert_eq!(after(past, |_| {}), (false, true));
        assert_eq!(after(future, Lease::resign), (true, false));
        assert_eq!(after(past, Lease::resign), (false, false));
        assert_eq!(after(future, Lease::lose), (false, false));
    }
}

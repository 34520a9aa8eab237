//! The lease: how long a replica may act as the owner by its own clock, and the row that the
//! other replicas watch.

use std::{future::pending, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::{Error, db::sql::Row};

#[derive(Clone, Copy)]
enum Validity {
    Until(Instant),
    /// Given up while it was valid.
    Resigned,
    Lost,
}

/// A cheap handle. The default is that of a single server, which never lapses.
#[derive(Clone, Default)]
pub struct Lease(Option<Arc<Mutex<Validity>>>);

impl Lease {
    pub fn until(end: Instant) -> Self {
        Self(Some(Arc::new(Mutex::new(Validity::Until(end)))))
    }

    fn validity(&self) -> Option<Validity> {
        self.0.as_ref().map(|validity| *validity.lock())
    }

    fn change(&self, next: impl FnOnce(Instant) -> Validity) {
        if let Some(mut validity) = self.0.as_ref().map(|validity| validity.lock())
            && let Validity::Until(end) = *validity
        {
            *validity = next(end);
        }
    }

    /// This revives a lapsed lease: a renewal proves that nobody has taken over meanwhile.
    pub fn extend(&self, end: Instant) {
        self.change(|_| Validity::Until(end));
    }

    pub fn resign(&self) {
        self.change(|end| if Instant::now() < end { Validity::Resigned } else { Validity::Lost });
    }

    pub fn lose(&self) {
        self.change(|_| Validity::Lost);
    }

    /// Whether no other replica can have taken over by now.
    pub fn is_valid(&self) -> bool {
        self.validity()
            .is_none_or(|validity| matches!(validity, Validity::Until(end) if Instant::now() < end))
    }

    /// Whether all that was decided under it so far was decided by the one owner.
    pub fn vouches(&self) -> bool {
        self.is_valid() || matches!(self.validity(), Some(Validity::Resigned))
    }

    pub async fn lapsed(&self) {
        loop {
            match self.validity() {
                None => pending().await,
                Some(Validity::Until(end)) if Instant::now() < end => sleep_until(end).await,
                Some(_) => return,
            }
        }
    }
}

pub(crate) const LEASE_ROW: &str =
    "SELECT generation, holder, lease_millis, renewals, contact FROM umbel";

/// What the database says about the lease at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LeaseRow {
    pub generation: i64,
    pub holder: Option<Holder>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub name: String,
    pub lease: Duration,
    pub renewals: i64,
    /// How to reach it, once it serves.
    pub contact: Option<String>,
}

impl LeaseRow {
    pub(crate) fn read(row: &Row) -> Result<Self, Error> {
        let holder = |name| {
            let lease = Duration::from_millis(row.int("lease_millis")?);
            let (renewals, contact) = (row.int("renewals")?, row.get("contact")?);
            Ok::<_, Error>(Holder { name, lease, renewals, contact })
        };
        let holder = row.get::<Option<String>>("holder")?.map(holder).transpose()?;
        Ok(Self { generation: row.int("generation")?, holder })
    }

    pub(crate) fn renewals(&self) -> Option<i64> {
        self.holder.as_ref().map(|holder| holder.renewals)
    }
}

#[cfg(test)]
mod tests {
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

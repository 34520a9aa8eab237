//! The signed claims that executors have used, so that none is accepted twice.
//!
//! They are stored, because a timestamp cannot tell a restarted server whether a claim is new. An
//! executor's clock may be minutes ahead or behind.

use crate::{Changes, Refusal, Time, TokenHash, table::Table};

/// Ordered by expiry first, so that the expired ones are found without a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UsedClaim {
    /// From this time on the wall clock, the claim is refused for its timestamp alone.
    pub expires_at: Time,
    pub hash: TokenHash,
}

#[derive(Default)]
pub(crate) struct UsedClaims(Table<UsedClaim, UsedClaim>);

impl UsedClaims {
    pub fn add(&mut self, claim: UsedClaim, wall: Time) -> Result<(), Refusal> {
        // The claim may have expired, and been forgotten, since its signature was checked.
        if self.0.contains_key(&claim) || claim.expires_at <= wall {
            return Err(Refusal::ReplayedClaim);
        }
        while let Some(&old) = self.0.keys().next().filter(|old| old.expires_at <= wall) {
            self.0.remove(old);
        }
        self.0.insert(claim, claim);
        Ok(())
    }

    pub fn restore(claims: Vec<UsedClaim>) -> Self {
        Self(claims.into_iter().map(|claim| (claim, claim)).collect())
    }

    pub fn records(&self) -> Vec<UsedClaim> {
        self.0.keys().copied().collect()
    }

    pub fn has_changes(&self) -> bool {
        self.0.is_dirty()
    }

    pub fn take_changes(&mut self, changes: &mut Changes) {
        self.0.take_changes(&mut changes.used_claims, &mut changes.expired_claims);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_accepted_once_and_kept_until_it_expires() {
        let claim = |end, byte| UsedClaim { expires_at: Time(end), hash: TokenHash([byte; 32]) };
        let (early, late, latest) = (claim(10, 2), claim(20, 1), claim(30, 3));
        let mut claims = UsedClaims::default();
        assert_eq!(claims.add(late, Time(0)), Ok(()));
        assert_eq!(claims.add(early, Time(0)), Ok(()));

        let mut claims = UsedClaims::restore(claims.records());
        assert_eq!(claims.add(early, Time(9)), Err(Refusal::ReplayedClaim));
        assert!(!claims.has_changes());

        assert_eq!(claims.add(latest, Time(10)), Ok(()));
        let mut changes = Changes::default();
        claims.take_changes(&mut changes);
        assert_eq!((changes.used_claims, changes.expired_claims), (vec![latest], vec![early]));
        assert_eq!(claims.add(early, Time(10)), Err(Refusal::ReplayedClaim));
    }
}

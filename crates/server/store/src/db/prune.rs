//! Finds history that may be removed.

use umbel_run_state::{FabHash, RunId, Time};

use crate::{Error, History, db::sql::int};

/// The runs that ended before `$1`, and that no campaign has. A retired run has left memory, and no
/// commit touches its rows again.
const OLD_RUNS: &str = "SELECT id FROM runs WHERE retired = 1 AND ended_at < $1 \
    AND (campaign IS NULL OR campaign NOT IN (SELECT name FROM campaigns))";
pub struct OldRun {
    pub id: RunId,
    pub messages: u64,
    pub log_bytes: u64,
}

/// What is older than some time, and not needed.
pub struct Expired {
    /// Oldest first.
    pub runs: Vec<OldRun>,
    /// Those that no other run and no campaign uses, with their sizes.
    pub fabs: Vec<(FabHash, u64)>,
    /// How many events that belong to no run.
    pub events: u64,
}

impl History {
    pub async fn expired(&self, before: Time) -> Result<Expired, Error> {
        let runs = format!(
            "SELECT id, messages, log_bytes FROM runs WHERE id IN ({OLD_RUNS}) ORDER BY ended_at"
        );
        let fabs = format!(
            "SELECT hash, CAST(length(content) AS BIGINT) AS size FROM fabs \
            WHERE hash NOT IN (SELECT fab FROM runs WHERE id NOT IN ({OLD_RUNS})) \
            AND hash NOT IN (SELECT fab FROM campaigns)"
        );
        let events = "SELECT count(*) AS count FROM events WHERE run IS NULL AND at < $1";
        let before = [int(before)];
        let runs = self.pool.run(&runs, &before).await?.into_iter().map(|row| {
            let (messages, log_bytes) = (row.int("messages")?, row.int("log_bytes")?);
            Ok(OldRun { id: row.int("id")?, messages, log_bytes })
        });
        let runs = runs.collect::<Result<_, Error>>()?;
        let fabs = self.pool.run(&fabs, &before).await?.into_iter();
        let fabs = fabs.map(|row| Ok((row.parsed("hash")?, row.int("size")?)));
        let fabs = fabs.collect::<Result<_, Error>>()?;
        let events = self.pool.run(events, &before).await?[0].int("count")?;
        Ok(Expired { runs, fabs, events })
    }
}

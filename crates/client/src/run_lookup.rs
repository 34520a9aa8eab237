//! Finds a run by its id or the first digits of that, on the server or in any job of this folder.

use std::collections::BTreeMap;

use umbel_wire::umbel::FindRunsRequest;

use crate::{Target, hosted_dirs::runs_in, usage};

/// With fewer, a slip of the hand could stop another run.
const LEAST_DIGITS: usize = 4;
/// Nearly all ids have at least so many.
const USUAL_DIGITS: usize = 19;

impl Target {
    /// The server that has the run, and its whole id. What is no run's id is handed back as it is,
    /// for the server to refuse or to take for a node.
    pub async fn find_run(self, asked: &str) -> anyhow::Result<(Self, String)> {
        // The dashboard shortens ids in this way.
        let prefix = asked.trim_end_matches('…');
        if prefix.parse::<u64>().is_err() {
            return Ok((self.or_latest_job(), asked.to_owned()));
        }
        let mut found = BTreeMap::new();
        for dir in self.hosted_dirs() {
            let ids = runs_in(&dir).into_iter().filter(|id| id.starts_with(prefix));
            found.extend(ids.map(|id| (id, self.at(dir.clone()))));
        }
        let campaigns = self.hosted_campaigns();
        // Asking can mean copying a database. A run that has never started has no folder.
        let is_settled = found.contains_key(prefix)
            || (prefix.len() >= USUAL_DIGITS && campaigns.is_empty())
            || prefix.len() < LEAST_DIGITS;
        for target in campaigns.iter().chain([&self]).filter(|_| !is_settled) {
            let request = FindRunsRequest { prefix: prefix.to_owned() };
            let ids = target
                .read_quietly(async |api| api.find_runs(request).await)
                .await
                .unwrap_or_default()
                .ids;
            found.extend(ids.into_iter().map(|id| (id, target.clone())));
        }

        if let Some(target) = found.remove(prefix) {
            return Ok((target, prefix.to_owned()));
        }
        found.retain(|_, _| prefix.len() >= LEAST_DIGITS);
        if found.len() > 1 {
            let ids: Vec<_> = found.into_keys().take(5).collect();
            let text = format!("several runs begin with {prefix}, such as {}", ids.join(", "));
            return Err(usage(text));
        }
        Ok(match found.pop_first() {
            Some((id, target)) => (target, id),
            None => (self.or_latest_job(), prefix.to_owned()),
        })
    }
}

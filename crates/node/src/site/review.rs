//! Hears of runs before they start, and tells the server what the site has decided.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use tokio::time::sleep;
use umbel_runner::{link::Rpc, workers::Unanswered};
use umbel_wire::{
    flower::{self, Run},
    umbel::runner::{Proposal, ReviewRequest, ReviewResponse, Verdict, verdict::Decision},
};

use super::{
    Judgement, Site,
    audit::{self, Event},
    desk::Waiting,
    policy::Approval,
};
use crate::{native::apps::fetch_to, upstream::Upstream};

const REVIEW: Rpc<ReviewRequest, ReviewResponse> = Rpc::new("/umbel.v1.runner.NodeRunner/Review");
/// How often the node looks at what `umbel site` has written.
pub(crate) const LOOK: Duration = Duration::from_millis(250);
const REFUSED_PAUSE: Duration = Duration::from_secs(5);

struct Proposed {
    run: Run,
    since: String,
    /// Why the site cannot look at the app.
    trouble: Option<String>,
    /// What the log and the audit last said of it.
    noted: Option<Judgement>,
}

struct Review<'a> {
    site: &'a Site,
    runs: BTreeMap<u64, Proposed>,
    pause: Option<String>,
    waiting: Option<Vec<Waiting>>,
}

/// To be started after each Attach, which has given the node this `id`.
pub(crate) async fn keep_up(upstream: &Upstream, id: u64) -> Infallible {
    let Some(site) = &upstream.site else { return std::future::pending().await };
    let mut review = Review { site, runs: BTreeMap::new(), pause: None, waiting: None };
    let mut sequence = 0;
    loop {
        sequence += 1;
        let told = review.look();
        let changed = async {
            while review.look() == told {
                sleep(LOOK).await;
            }
        };
        let answer = tokio::select! {
            answer = upstream.link.call(&REVIEW, ReviewRequest { sequence, ..told.clone() }) => answer,
            () = changed => continue,
        };
        // A server that is too old to listen finds the policy enforced all the same.
        let Ok(ReviewResponse { proposals, ended_runs }) = answer else {
            sleep(REFUSED_PAUSE).await;
            continue;
        };
        if proposals.is_empty() && ended_runs.is_empty() {
            sleep(LOOK).await;
        }
        review.runs.retain(|run, _| !ended_runs.contains(run));
        for Proposal { run, signature } in proposals {
            let Some(run) = run else { continue };
            let trouble = match take_in(site, &run, signature, upstream, id).await {
                Ok(()) => None,
                Err(Unanswered::Error(_, cause)) => Some(cause),
                // The server proposes it again, unless it has ended.
                Err(Unanswered::Refused(_)) => {
                    sleep(LOOK).await;
                    continue;
                }
            };
            review
                .runs
                .insert(run.run_id, Proposed { run, since: audit::now(), trouble, noted: None });
        }
    }
}

/// Stores the app for a person to look at, or for its signature to be checked.
async fn take_in(
    site: &Site,
    run: &Run,
    signature: Option<String>,
    upstream: &Upstream,
    node_id: u64,
) -> Result<(), Unanswered> {
    let needs_app = site.policy.as_ref().is_some_and(|policy| policy.approval != Approval::None);
    if needs_app && site.refuse_submitter(run).is_none() {
        let app = fetch_to(&site.apps, run, &upstream.link, Some(flower::Node { node_id })).await?;
        let noted = signature.map(|signature| site.note_signature(app, &signature));
        noted.transpose().map_err(anyhow::Error::from)?;
    }
    Ok(())
}

impl Review<'_> {
    /// All that the site has decided by now. What is new also goes to the log, the audit and the desk.
    fn look(&mut self) -> ReviewRequest {
        let (site, mut verdicts, mut waiting) = (self.site, Vec::new(), Vec::new());
        for (&run_id, Proposed { run, since, trouble, noted }) in &mut self.runs {
            let judgement = trouble.clone().map_or_else(|| site.judge(run), Judgement::Refused);
            if noted.replace(judgement.clone()).as_ref() != Some(&judgement) {
                note(site, run, &judgement);
            }
            let (decision, reason) = match judgement {
                Judgement::Accepted(_) => (Decision::Accepted, String::new()),
                Judgement::Refused(reason) => (Decision::Refused, reason),
                Judgement::Undecided => {
                    waiting.extend(run.fab_hash.parse().map(|hash| Waiting {
                        hash,
                        run: run_id.to_string(),
                        submitter: run.account_name.clone(),
                        since: since.clone(),
                        overrides: audit::overrides(run),
                    }));
                    (Decision::Undecided, String::new())
                }
            };
            verdicts.push(Verdict { run_id, decision: decision.into(), reason });
        }
        if site.reviews_runs() && self.waiting.as_ref() != Some(&waiting) {
            let _ = site.desk.set_waiting(&waiting).inspect_err(|error| tracing::warn!("{error}"));
            self.waiting = Some(waiting);
        }
        let pause = site.desk.pause();
        match (std::mem::replace(&mut self.pause, pause.clone()), &pause) {
            (None, Some(_)) => tracing::info!("paused by its site, until `umbel site resume`"),
            (Some(_), None) => tracing::info!("resumed by its site"),
            _ => {}
        }
        ReviewRequest { sequence: 0, verdicts, pause }
    }
}

fn note(site: &Site, run: &Run, judgement: &Judgement) {
    let Run { run_id, account_name: submitter, fab_hash: hash, .. } = run;
    match judgement {
        Judgement::Accepted(_) => {}
        Judgement::Undecided => tracing::warn!(
            "run {run_id} of {submitter:.80?} waits for this site; see `umbel site show {hash:.16}`"
        ),
        Judgement::Refused(reason) => {
            tracing::warn!("run {run_id} of {submitter:.80?} is refused: {reason}");
            site.audit.note(Event::refusal(run, reason));
        }
    }
}

//! A node tells what its site has decided, and hears of the runs that it is to decide on.

use umbel_run_state::{Decision, Review, RunId};
use umbel_wire::{
    Fault,
    umbel::runner::{Proposal, ReviewRequest, ReviewResponse, Verdict, verdict},
};

use crate::{
    admission::SignedCaller,
    supervision::{WATCH_HOLD, one_line},
};

/// A decision that this server does not know is read as none having been made.
fn decision(verdict: &Verdict) -> (RunId, Decision) {
    let decision = match verdict.decision() {
        verdict::Decision::Undecided => Decision::Undecided,
        verdict::Decision::Accepted => Decision::Accepted,
        verdict::Decision::Refused => Decision::Refused(one_line(&verdict.reason)),
    };
    (RunId(verdict.run_id), decision)
}

pub async fn review(caller: SignedCaller, request: ReviewRequest) -> Result<ReviewResponse, Fault> {
    let node = caller.by_key();
    let review = Review {
        sequence: request.sequence,
        signed_at: node.signed_at,
        decisions: request.verdicts.iter().map(decision).collect(),
        pause: request.pause.as_deref().map(one_line),
    };
    let news = caller.coordinator.review(node, &review, WATCH_HOLD).await?;
    let proposals = news.runs.into_iter().map(|run| Proposal {
        run: Some(umbel_messages::run(&run, String::new())),
        signature: run.app.signature,
    });
    Ok(ReviewResponse {
        proposals: proposals.collect(),
        ended_runs: news.ended_runs.iter().map(|run| run.0).collect(),
    })
}

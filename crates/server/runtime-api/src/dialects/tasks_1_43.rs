//! What 1.43 changes, as far as its nightly builds show: a pull's ids move to another field, and
//! without them it asks for every reply.

use http::HeaderMap;
use umbel_net::{Routes, Rpc};
use umbel_wire::flower::{PullAppMessagesRequest, releases::Release};

use crate::{
    Runtime,
    dialects::tasks::{self, Tasks},
    operations::{App, BATCH_BYTES},
};

pub fn is_spoken(headers: &HeaderMap) -> bool {
    Release::of_caller(headers).is_some_and(|release| release.facts().pulls_by_list)
}

pub fn routes(runtime: Runtime) -> Routes<Tasks> {
    tasks::under_own_name(runtime).unary(
        Rpc::limited("PullMessages", BATCH_BYTES),
        async |app: App, request: PullAppMessagesRequest| {
            let ids = match request.wanted {
                Some(list) => list.vals,
                None if request.message_ids.is_empty() => app.answered().await?,
                None => request.message_ids,
            };
            app.replies(ids).await
        },
    )
}

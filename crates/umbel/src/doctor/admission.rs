//! Umbel answers: would it take this client's calls?

use std::time::Duration;

use chrono::{DateTime, Utc};
use http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use tonic::Code;
use umbel_net::Protocol;
use umbel_wire::{
    flower::{
        ListRunsRequest,
        signature::{GRPC_HEADERS, HTTP_HEADERS, SignatureError},
    },
    umbel::{CheckKeyRequest, CheckKeyResponse, Description},
};

use crate::doctor::{
    Finding, Step, Subject, Verdict, WantedApi,
    exchange::{CallPaths, FailedCall, Transport},
    finding::quote,
    greeting::{ServerInfo, intercepted},
};

const CHECK_KEY: CallPaths =
    CallPaths { grpc: "/umbel.v1.Probe/CheckKey", http: "/v1/probe/check-key" };
const GET_RUN: CallPaths =
    CallPaths { grpc: "/flwr.proto.Fleet/GetRun", http: "/v1/fleet/get-run" };
const LIST_RUNS: CallPaths =
    CallPaths { grpc: "/flwr.proto.Control/ListRuns", http: "/v1/control/list-runs" };
const NOTABLE_SKEW_SECONDS: u64 = 60;

/// Also returns the APIs to go on with.
pub(crate) fn check_port(target: &Subject, server: &Description) -> (Finding, Vec<WantedApi>) {
    let wanted = if target.apis.is_empty() {
        &[WantedApi::Fleet, WantedApi::Control]
    } else {
        &target.apis[..]
    };
    let (served, missing): (Vec<WantedApi>, Vec<WantedApi>) =
        wanted.iter().partition(|api| server.apis.iter().any(|name| name == api.name()));
    let list = |apis: &[WantedApi], word| {
        apis.iter().map(WantedApi::to_string).collect::<Vec<_>>().join(word)
    };
    let whereabouts = missing.iter().map(|api| match server.ports.get(api.name()) {
        Some(port) => format!("The server has {api} on port {port}."),
        None => format!("The server has no port for {api}."),
    });
    let advice = whereabouts.collect::<Vec<_>>().join(" ");
    let finding = if missing.is_empty() {
        Step::Api.ok(format!("this port serves {}", list(&served, " and ")))
    } else if target.apis.is_empty() && !served.is_empty() {
        Step::Api.note(format!("this port serves only {}", list(&served, " and ")), advice)
    } else {
        let text =
            format!("wrong port: {} does not serve {}", target.address, list(&missing, " or "));
        Step::Api.problem(Verdict::WrongPort, text, advice)
    };
    (finding, served)
}

pub(crate) fn check_clock(greeting: &ServerInfo) -> Finding {
    let ServerInfo { server, between: [asked, answered] } = greeting;
    let Ok(theirs) = server.time.parse::<DateTime<Utc>>() else {
        let text = format!("the server gives its time as {}", quote(&server.time));
        return Step::Clock.problem(Verdict::Intercepted, text, "Check that this is Umbel's port.");
    };
    // The least skew that explains the answer, so that a slow call is not taken for one.
    let ahead = (theirs.max(*asked).min(*answered) - theirs).num_seconds();
    let span = |seconds| humantime::format_duration(Duration::from_secs(seconds));
    let (skew, limit) = (ahead.unsigned_abs(), server.max_clock_skew_seconds);
    let side = if ahead > 0 { "ahead of" } else { "behind" };
    let text =
        format!("this clock is {} {side} the server's, which allows {}", span(skew), span(limit));
    let advice = "Set both clocks by NTP. The server refuses nodes beyond its --max-clock-skew.";
    match skew {
        _ if skew > limit => Step::Clock.problem(Verdict::ClockSkew, text, advice),
        NOTABLE_SKEW_SECONDS.. => Step::Clock.note(text, advice),
        _ => Step::Clock.ok("this clock agrees with the server's"),
    }
}

fn unauthenticated(miss: &FailedCall) -> Option<String> {
    miss.refusal(Code::Unauthenticated, StatusCode::UNAUTHORIZED)
}

/// A proxy's rules go by path, so Flower's own paths are tried too. Unsigned, the call does nothing.
pub(crate) async fn check_fleet_path(line: Transport<'_>) -> Result<(), Finding> {
    let answer = line.call::<()>(GET_RUN, HeaderMap::new(), &(), line.target.timeouts.answer).await;
    let unsigned = SignatureError::Missing(HTTP_HEADERS[0]).to_string();
    match answer {
        Err(miss) if unauthenticated(&miss) == Some(unsigned) => Ok(()),
        Err(miss) => Err(intercepted(Step::Api, line, GET_RUN, &miss)),
        Ok(()) => Err(Step::Api.problem(
            Verdict::Intercepted,
            format!("{} took an unsigned call, which Umbel never does", line.path(GET_RUN)),
            "A proxy sends Flower's paths to another server. Have it pass them on to Umbel.",
        )),
    }
}

/// Signs with the server's time: a wrong clock has a finding of its own.
pub(crate) async fn check_key(
    line: Transport<'_>,
    server: &Description,
) -> Result<Finding, Finding> {
    let Some(key) = &line.target.key else {
        let text = "the server admits only registered nodes, and no key was given";
        let advice = "Give the node's private key with --key-file.";
        return match (server.node_authentication, line.target.is_node) {
            (false, _) => Ok(Step::Key.ok("the server admits any node")),
            (true, false) => Ok(Step::Key.note(text, advice)),
            (true, true) => Err(Step::Key.problem(Verdict::KeyMissing, text, advice)),
        };
    };
    let names = if line.protocol == Protocol::Grpc { GRPC_HEADERS } else { HTTP_HEADERS };
    let headers = key.headers(names, server.time.parse().unwrap_or_else(|_| Utc::now()));
    match line.call(CHECK_KEY, headers, &CheckKeyRequest {}, line.target.timeouts.answer).await {
        Ok(CheckKeyResponse { admitted: true }) => Ok(Step::Key.ok("the server admits this key")),
        Ok(CheckKeyResponse { admitted: false }) => Err(Step::Key.problem(
            Verdict::KeyNotRegistered,
            "this key is not registered with the server",
            "Have an admin register its public half with `umbel nodes add` or `flwr supernode \
             register`, or start `umbel node` with --join-token-file.",
        )),
        Err(miss) if unauthenticated(&miss).is_some() => Err(Step::Key.problem(
            Verdict::Intercepted,
            format!("a signed call did not arrive as it was sent: it {miss}"),
            "Have the proxy pass on every header that starts with flwr-.",
        )),
        Err(miss) => Err(intercepted(Step::Key, line, CHECK_KEY, &miss)),
    }
}

/// Asks for a run that cannot exist, as the CLI would ask for one that does.
pub(crate) async fn check_account(
    line: Transport<'_>,
    server: &Description,
) -> Result<Finding, Finding> {
    let token = line.target.token.clone().filter(|_| server.accounts);
    let has_token = token.is_some();
    let headers = token.into_iter().map(|token| (AUTHORIZATION, token)).collect();
    let request = ListRunsRequest { run_id: Some(0), ..Default::default() };
    let miss =
        match line.call::<()>(LIST_RUNS, headers, &request, line.target.timeouts.answer).await {
            Err(miss) if miss.refusal(Code::NotFound, StatusCode::NOT_FOUND).is_none() => miss,
            _ if has_token => return Ok(Step::Account.ok("the server accepts this token")),
            _ => return Ok(Step::Account.ok("the server asks for no login")),
        };
    match unauthenticated(&miss).filter(|_| server.accounts) {
        Some(cause) if has_token => Err(Step::Account.problem(
            Verdict::TokenRefused,
            format!("the token was refused: {}", quote(&cause)),
            "Have an admin make a new one with `umbel token create`. A proxy must pass on the \
             Authorization header.",
        )),
        Some(_) => Ok(Step::Account.note(
            "the server has accounts, and no token was given",
            "Log in with `flwr login`. To check a token, give --token-file.",
        )),
        None => Err(intercepted(Step::Account, line, LIST_RUNS, &miss)),
    }
}

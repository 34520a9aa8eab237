//! The order of the checks of one address. Each runs only if those that it rests on passed.

use std::time::Duration;

use chrono::Utc;
use futures_util::future::join_all;
use umbel_net::Protocol;

use crate::doctor::{
    Finding, Step, Subject, WantedApi, admission,
    dial::{self, Peer},
    endurance,
    exchange::Transport,
    forward_proxy,
    greeting::{self, ServerInfo},
};

/// What the quick checks found.
pub struct Examination<'a> {
    pub findings: Vec<Finding>,
    /// The protocols in which Umbel answered.
    lines: Vec<Transport<'a>>,
}

impl Subject {
    /// Makes every check that takes only a small call.
    pub async fn examine(&self) -> Examination<'_> {
        let mut examination = Examination { findings: Vec::new(), lines: Vec::new() };
        match examination.reach(self).await {
            Ok(greeting) => examination.ask_admission(self, &greeting).await,
            Err(finding) => examination.findings.push(finding),
        }
        examination
    }
}

impl<'a> Examination<'a> {
    async fn find_way(&mut self, target: &Subject) -> Result<Peer, Finding> {
        if target.proxy.is_some() {
            let (finding, tunnel) = forward_proxy::check(target).await?;
            self.findings.push(finding);
            // Only the proxy need know the server's name.
            if let Some(tunnel) = tunnel {
                return Ok(tunnel);
            }
        }
        let found = dial::resolve(target).await?;
        let shown: Vec<_> = found.iter().map(|peer| peer.ip().to_string()).collect();
        if shown != [target.host().trim_matches(['[', ']'])] {
            self.findings.push(Step::Name.ok(format!("{} is {}", target.host(), shown.join(", "))));
        }
        let peer = dial::connect(target, &found).await?;
        self.findings.push(Step::Connect.ok(format!("{peer} accepts connections")));
        Ok(Peer::Direct(peer))
    }

    async fn reach(&mut self, target: &'a Subject) -> Result<ServerInfo, Finding> {
        let peer = self.find_way(target).await?;
        if let Some(tls) = &target.tls {
            let expiries = dial::check_tls(target, tls, peer).await?;
            let text = format!("the certificate is trusted, and valid for {}", target.host());
            self.findings.push(Step::Tls.ok(text));
            self.findings.extend(expiries.iter().map(|it| dial::check_expiry(it, Utc::now())));
        }

        let [http, grpc] =
            [Protocol::Http, Protocol::Grpc].map(|protocol| Transport { target, peer, protocol });
        let (over_http, over_grpc) = tokio::join!(greeting::greet(http), greeting::greet(grpc));
        let findings =
            [greeting::judge_one(http, &over_http), greeting::judge_one(grpc, &over_grpc)];
        self.lines.extend(over_http.is_ok().then_some(http));
        self.lines.extend(over_grpc.is_ok().then_some(grpc));
        match (over_http, over_grpc) {
            (Ok(greeting), _) | (_, Ok(greeting)) => {
                self.findings.extend(findings);
                Ok(greeting)
            }
            (Err(first), Err(second)) => {
                let unanswered = |line, miss| greeting::Unanswered { line, miss };
                Err(greeting::judge_both(unanswered(http, first), unanswered(grpc, second)).await)
            }
        }
    }

    async fn ask_admission(&mut self, target: &Subject, greeting: &ServerInfo) {
        let server = &greeting.server;
        self.findings.extend(server.trouble.as_deref().map(greeting::unwell));
        let (port, apis) = admission::check_port(target, server);
        self.findings.extend([port, admission::check_clock(greeting)]);
        if apis.contains(&WantedApi::Fleet) {
            let checks = self.lines.iter().map(|&line| async move {
                admission::check_fleet_path(line).await?;
                admission::check_key(line, server).await
            });
            self.findings.extend(worst(join_all(checks).await));
        }
        if apis.contains(&WantedApi::Control) {
            let checks = self.lines.iter().map(|&line| admission::check_account(line, server));
            self.findings.extend(worst(join_all(checks).await));
        }
    }

    pub fn has_reached_umbel(&self) -> bool {
        !self.lines.is_empty()
    }

    /// Has a call held for `hold`, and sends a large one, in each protocol that works.
    pub async fn endure(&self, hold: Duration) -> Vec<Finding> {
        let holds = join_all(self.lines.iter().map(|&line| endurance::check_hold(line, hold)));
        let uploads = join_all(self.lines.iter().map(|&line| endurance::check_upload(line)));
        let (holds, uploads) = tokio::join!(holds, uploads);
        [holds, uploads].concat()
    }
}

/// One finding for a check that was made in each protocol.
fn worst(outcomes: Vec<Result<Finding, Finding>>) -> Option<Finding> {
    outcomes.into_iter().min_by_key(Result::is_ok).map(|(Ok(finding) | Err(finding))| finding)
}

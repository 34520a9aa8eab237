//! The order of the checks of one address. Each runs only if those that it rests on passed.

use std::{fmt, time::Duration};

use futures_util::future::join_all;
use http::HeaderValue;
use umbel_net::{ClientTls, Protocol};

use crate::doctor::{
    Finding, NodeKey, Step, admission, dial, endurance,
    exchange::Line,
    greeting::{
        Greeting, {self},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Fleet,
    Control,
    Runtime,
}

impl Api {
    pub const ALL: [Self; 3] = [Self::Fleet, Self::Control, Self::Runtime];

    /// As in `probe.proto`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fleet => "fleet",
            Self::Control => "control",
            Self::Runtime => "runtime",
        }
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fleet => "the Fleet API (for SuperNodes)",
            Self::Control => "the Control API (for the CLI)",
            Self::Runtime => "the Runtime API (for SuperExecs)",
        })
    }
}

/// How long to wait before calling it a failure.
#[derive(Clone, Copy)]
pub struct Patience {
    pub connect: Duration,
    pub answer: Duration,
    pub upload: Duration,
}

impl Patience {
    pub fn of(answer: Duration) -> Self {
        Self { connect: answer, answer, upload: answer.saturating_mul(12) }
    }
}

impl Default for Patience {
    fn default() -> Self {
        Self::of(Duration::from_secs(10))
    }
}

/// An address, and the client to play there.
pub struct Target {
    /// `HOST:PORT`
    pub address: String,
    /// `None` for plaintext.
    pub tls: Option<ClientTls>,
    /// What the port must serve. If empty, Fleet or Control will do.
    pub apis: Vec<Api>,
    /// Whether it is a problem to have no key where nodes need one.
    pub is_node: bool,
    pub key: Option<NodeKey>,
    /// An `Authorization` header.
    pub token: Option<HeaderValue>,
    pub patience: Patience,
}

/// What the quick checks found.
pub struct Visit<'a> {
    pub findings: Vec<Finding>,
    /// The protocols in which Umbel answered.
    lines: Vec<Line<'a>>,
}

impl Target {
    pub(crate) fn host(&self) -> &str {
        self.address.rsplit_once(':').map_or(&self.address, |(host, _)| host)
    }

    /// Makes every check that takes only a small call.
    pub async fn visit(&self) -> Visit<'_> {
        let mut visit = Visit { findings: Vec::new(), lines: Vec::new() };
        match visit.reach(self).await {
            Ok(greeting) => visit.ask_admission(self, &greeting).await,
            Err(finding) => visit.findings.push(finding),
        }
        visit
    }
}

impl<'a> Visit<'a> {
    async fn reach(&mut self, target: &'a Target) -> Result<Greeting, Finding> {
        let found = dial::resolve(target).await?;
        let shown: Vec<_> = found.iter().map(|peer| peer.ip().to_string()).collect();
        if shown != [target.host().trim_matches(['[', ']'])] {
            self.findings.push(Step::Name.ok(format!("{} is {}", target.host(), shown.join(", "))));
        }
        let peer = dial::connect(target, &found).await?;
        self.findings.push(Step::Connect.ok(format!("{peer} accepts connections")));
        if let Some(tls) = &target.tls {
            dial::check_tls(target, tls, peer).await?;
            let text = format!("the certificate is trusted, and valid for {}", target.host());
            self.findings.push(Step::Tls.ok(text));
        }

        let [http, grpc] =
            [Protocol::Http, Protocol::Grpc].map(|protocol| Line { target, peer, protocol });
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
                Err(greeting::judge_both((http, first), (grpc, second)).await)
            }
        }
    }

    async fn ask_admission(&mut self, target: &Target, greeting: &Greeting) {
        let server = &greeting.server;
        self.findings.extend(server.trouble.as_deref().map(greeting::unwell));
        let (port, apis) = admission::check_port(target, server);
        self.findings.extend([port, admission::check_clock(greeting)]);
        if apis.contains(&Api::Fleet) {
            let checks = self.lines.iter().map(|&line| async move {
                admission::check_fleet_path(line).await?;
                admission::check_key(line, server).await
            });
            self.findings.extend(worst(join_all(checks).await));
        }
        if apis.contains(&Api::Control) {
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

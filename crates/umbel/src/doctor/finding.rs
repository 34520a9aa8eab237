//! What a check found.

use serde::Serialize;

const QUOTE_LETTERS: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Step {
    Flwr,
    Directory,
    Proxy,
    Name,
    Connect,
    Tls,
    Http,
    Grpc,
    Server,
    Api,
    Clock,
    Key,
    Account,
    Hold,
    Upload,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    Ok,
    /// Worth knowing, and not known to stop anything.
    Note,
    Problem,
}

/// The kinds of problem. Scripts rely on their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    FlwrMissing,
    FlwrBroken,
    FlwrUnsupported,
    DirectoryReadOnly,
    DirectoryFull,
    DirectoryUnusable,
    NoServer,
    ProxyMalformed,
    ProxyUnreachable,
    ProxyCredentials,
    ProxyRefused,
    NameNotResolved,
    Refused,
    Dropped,
    Unreachable,
    ServerIsPlaintext,
    ServerNeedsTls,
    UnknownCa,
    WrongName,
    CertificateExpired,
    CertificateNotYetValid,
    TlsFailed,
    NoAnswer,
    Intercepted,
    GrpcBroken,
    HttpBroken,
    ServerUnwell,
    WrongPort,
    ClockSkew,
    KeyMissing,
    KeyNotRegistered,
    TokenRefused,
    HeldCallCut,
    BodyLimited,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub step: Step,
    pub level: Level,
    /// Set exactly for a problem.
    pub verdict: Option<Verdict>,
    pub text: String,
    pub advice: Option<String>,
}

impl Step {
    pub fn ok(self, text: impl Into<String>) -> Finding {
        Finding { step: self, level: Level::Ok, verdict: None, text: text.into(), advice: None }
    }

    pub fn note(self, text: impl Into<String>, advice: impl Into<String>) -> Finding {
        Finding { level: Level::Note, advice: Some(advice.into()), ..self.ok(text) }
    }

    pub fn problem(
        self,
        verdict: Verdict,
        text: impl Into<String>,
        advice: impl Into<String>,
    ) -> Finding {
        Finding { level: Level::Problem, verdict: Some(verdict), ..self.note(text, advice) }
    }
}

/// A stranger's words, made short and unable to steer a terminal or forge a line of a log.
pub(crate) fn quote(text: &str) -> String {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut letters = words.chars().map(|c| if c.is_control() { '\u{fffd}' } else { c });
    let start: String = letters.by_ref().take(QUOTE_LETTERS).collect();
    format!("\"{start}{}\"", if letters.next().is_some() { "…" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quote_is_one_short_inert_line() {
        assert_eq!(quote(" a\r\n\x1b[2J b\n"), "\"a \u{fffd}[2J b\"");
        assert_eq!(quote(&"é".repeat(999)), format!("\"{}…\"", "é".repeat(QUOTE_LETTERS)));
    }
}

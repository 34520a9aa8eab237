//! When a server's certificate and its CA's end, and the warnings that come before.

use std::fmt;

use chrono::{DateTime, TimeDelta, Utc};
use rustls::pki_types::CertificateDer;
use x509_parser::{certificate::X509Certificate, extensions::ParsedExtension};

const WARNING_PERIOD: TimeDelta = TimeDelta::days(30);
const REMIND_EVERY: TimeDelta = TimeDelta::days(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CertificateRole {
    Server,
    Ca,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expiry {
    pub role: CertificateRole,
    pub at: DateTime<Utc>,
}

fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    x509_parser::parse_x509_certificate(certificate).ok().map(|(_, parsed)| parsed)
}

fn end(certificate: &X509Certificate<'_>) -> Option<DateTime<Utc>> {
    DateTime::from_timestamp(certificate.validity().not_after.timestamp(), 0)
}

/// Goes by names and key identifiers, and checks no signature.
pub fn is_issued_by(certificate: &X509Certificate<'_>, ca: &X509Certificate<'_>) -> bool {
    let wanted = certificate.extensions().iter().find_map(|it| match it.parsed_extension() {
        ParsedExtension::AuthorityKeyIdentifier(authority) => authority.key_identifier.as_ref(),
        _ => None,
    });
    let own = ca.extensions().iter().find_map(|it| match it.parsed_extension() {
        ParsedExtension::SubjectKeyIdentifier(identifier) => Some(identifier),
        _ => None,
    });
    certificate.issuer().as_raw() == ca.subject().as_raw()
        && wanted.zip(own).is_none_or(|(wanted, own)| wanted.0 == own.0)
}

impl Expiry {
    /// For the chain that a server presents. Of `roots`, only one that the chain leads to counts, so
    /// an old CA that is still listed causes no warning. Of several CAs in a row, the first to end counts.
    pub fn of_chain(chain: &[CertificateDer<'_>], roots: &[CertificateDer<'_>]) -> Vec<Self> {
        let chain: Vec<_> = chain.iter().filter_map(parse).collect();
        let roots: Vec<_> = roots.iter().filter_map(parse).collect();
        let mut ends = Vec::new();
        for certificate in &chain {
            ends.extend(end(certificate));
            let issuers = roots.iter().filter(|root| is_issued_by(certificate, root));
            if let Some(root) = issuers.filter_map(end).max() {
                ends.push(root);
                break;
            }
        }
        let server = ends.first().map(|&at| Self { role: CertificateRole::Server, at });
        let ca = ends.iter().skip(1).min().map(|&at| Self { role: CertificateRole::Ca, at });
        server.into_iter().chain(ca).collect()
    }

    pub fn is_near(&self, now: DateTime<Utc>) -> bool {
        self.at - now <= WARNING_PERIOD
    }

    pub fn describe(&self, now: DateTime<Utc>) -> String {
        let (role, date) = (self.role, self.at.format("%Y-%m-%d %H:%M UTC"));
        match (self.at - now).num_days() {
            _ if self.at < now => format!("{role} expired on {date}"),
            0 => format!("{role} expires on {date}, in less than a day"),
            1 => format!("{role} expires on {date}, in 1 day"),
            days => format!("{role} expires on {date}, in {days} days"),
        }
    }
}

impl CertificateRole {
    /// Its label in the metrics.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Ca => "ca",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Server => {
                "Renew it on the server, with `umbel certificate renew` if `umbel init` made it."
            }
            Self::Ca => {
                "Replace the CA on the server, starting with `umbel certificate new-ca` if `umbel \
                 init` made it."
            }
        }
    }
}

impl fmt::Display for CertificateRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Server => "the server's certificate",
            Self::Ca => "the CA's certificate",
        })
    }
}

/// Gives each warning once a day.
#[derive(Default)]
pub struct ExpiryWarnings(Vec<(Expiry, DateTime<Utc>)>);

impl ExpiryWarnings {
    pub fn due(&mut self, expiries: &[Expiry], now: DateTime<Utc>) -> Vec<String> {
        self.0.retain(|(_, warned_at)| now - *warned_at < REMIND_EVERY);
        let mut due = Vec::new();
        for expiry in expiries.iter().filter(|expiry| expiry.is_near(now)) {
            if self.0.iter().all(|(warned, _)| warned != expiry) {
                self.0.push((*expiry, now));
                due.push(format!("{}. {}", expiry.describe(now), expiry.role.remedy()));
            }
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_runs_for_years_warns_daily_in_the_last_month() {
        let start = DateTime::UNIX_EPOCH;
        let expiry = Expiry { role: CertificateRole::Server, at: start + TimeDelta::days(1000) };
        let mut warnings = ExpiryWarnings::default();
        let hours = (0..1002 * 24).map(|hour| start + TimeDelta::hours(hour));
        let said: Vec<_> = hours.flat_map(|now| warnings.due(&[expiry], now)).collect();
        assert_eq!(said.len(), 32);
        assert!(said[0].contains("expires on 1972-09-27 00:00 UTC, in 30 days"), "{}", said[0]);
        assert!(said[31].contains("expired on 1972-09-27"), "{}", said[31]);
    }
}

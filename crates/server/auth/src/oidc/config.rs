//! The file behind `--oidc-config`.

use std::{
    fmt::Display,
    fs,
    ops::Range,
    path::{Path, PathBuf},
};

use reqwest::Certificate;
use serde::Deserialize;
use toml::Spanned;
use url::{Host, Url};

use crate::oidc::access::{Access, Rule};

#[derive(Debug, thiserror::Error)]
#[error("{}{}: {cause}", path.display(), line.map(|n| format!(", line {n}")).unwrap_or_default())]
pub struct ConfigError {
    path: PathBuf,
    line: Option<usize>,
    cause: String,
}

impl ConfigError {
    pub(crate) fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.to_owned(), line: None, cause: cause.to_string() }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct File {
    issuer: Spanned<String>,
    client_id: String,
    client_secret_file: Option<Spanned<PathBuf>>,
    root_certificates: Option<Spanned<PathBuf>>,
    #[serde(default)]
    scopes: Vec<String>,
    name_claim: Option<String>,
    #[serde(default)]
    allow: Vec<Rule>,
}

pub(crate) struct OidcConfig {
    /// As written: OpenID Connect compares issuers letter by letter.
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<String>,
    /// Absent to trust the system's.
    pub roots: Option<Vec<Certificate>>,
    pub scope: String,
    pub access: Access,
}

impl OidcConfig {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let text = fs::read_to_string(path).map_err(|error| ConfigError::new(path, error))?;
        let source = ConfigSource { path, text: &text };
        let file: File =
            toml::from_str(&text).map_err(|error| source.mistake(error.span(), error.message()))?;
        check_url(file.issuer.get_ref())
            .map_err(|cause| source.mistake(Some(file.issuer.span()), cause))?;
        if file.allow.is_empty() {
            return Err(source.mistake(None, "nobody could log in: add an [[allow]] rule"));
        }
        let mut scopes = vec!["openid".to_owned()];
        scopes.extend(file.scopes.into_iter().filter(|scope| scope != "openid"));
        Ok(Self {
            issuer: file.issuer.into_inner(),
            client_id: file.client_id,
            client_secret: source.follow(file.client_secret_file, secret)?,
            roots: source.follow(file.root_certificates, certificates)?,
            scope: scopes.join(" "),
            access: Access {
                name_claim: file.name_claim.unwrap_or_else(|| "sub".to_owned()),
                rules: file.allow,
            },
        })
    }
}

struct ConfigSource<'a> {
    path: &'a Path,
    text: &'a str,
}

impl ConfigSource<'_> {
    fn mistake(&self, span: Option<Range<usize>>, cause: impl Display) -> ConfigError {
        let line = |start| 1 + self.text.bytes().take(start).filter(|&b| b == b'\n').count();
        ConfigError { line: span.map(|s| line(s.start)), ..ConfigError::new(self.path, cause) }
    }

    /// Reads a file that this one names, relative to this one.
    fn follow<T>(
        &self,
        name: Option<Spanned<PathBuf>>,
        parse: fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, ConfigError> {
        let Some(name) = name else { return Ok(None) };
        let path = self.path.with_file_name(name.get_ref());
        fs::read_to_string(&path)
            .map_err(|error| error.to_string())
            .and_then(|text| parse(text.trim_start_matches('\u{feff}').trim()))
            .map(Some)
            .map_err(|cause| {
                self.mistake(Some(name.span()), format!("{}: {cause}", path.display()))
            })
    }
}

fn secret(text: &str) -> Result<String, String> {
    match text.lines().count() {
        1 => Ok(text.to_owned()),
        _ => Err("it must hold the secret alone, on one line".to_owned()),
    }
}

fn certificates(text: &str) -> Result<Vec<Certificate>, String> {
    let all = Certificate::from_pem_bundle(text.as_bytes()).ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| "it is not a file of PEM certificates".to_owned())
}

/// The client secret and the signing keys must not cross a network in the clear.
pub(crate) fn check_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).map_err(|error| format!("{text:.200?} is not a URL: {error}"))?;
    let is_loopback = url.host().is_some_and(|host| match host {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    });
    match url.scheme() {
        "https" => Ok(url),
        "http" if is_loopback => Ok(url),
        _ => Err(format!("{text:.200?} must start with https://, unless it is on loopback")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = r#"issuer = "https://id.example.org"
client-id = "umbel"
client-secret-file = "secret"
scopes = ["groups", "openid"]

[[allow]]
claim = "groups"
value = "lab"
role = "viewer"
"#;

    fn load(text: &str, secret: &str) -> Result<OidcConfig, ConfigError> {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("oidc.toml"), text).unwrap();
        fs::write(dir.path().join("secret"), secret).unwrap();
        OidcConfig::load(&dir.path().join("oidc.toml"))
    }

    fn on_windows(text: &str) -> String {
        format!("\u{feff}{}", text.replace('\n', "\r\n"))
    }

    #[test]
    fn files_saved_on_windows_read_the_same() {
        let plain = load(GOOD, "s3").unwrap();
        let windows = load(&on_windows(GOOD), &on_windows("s3\n")).unwrap();
        assert_eq!(plain.access, windows.access);
        for config in [plain, windows] {
            assert_eq!(config.issuer, "https://id.example.org");
            assert_eq!(config.client_secret.as_deref(), Some("s3"));
            assert_eq!(config.scope, "openid groups");
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        for (right, wrong, line, cause) in [
            ("https:", "http:", 1, "must start with https://"),
            ("https://", "", 1, "is not a URL"),
            ("\"umbel\"", "umbel", 2, "quoted"),
            ("client-secret-file", "client-secret", 3, "unknown field `client-secret`"),
            ("\"secret\"", "\"absent\"", 3, "absent: No such file"),
            ("client-secret-file", "root-certificates", 3, "not a file of PEM certificates"),
            ("value = \"lab\"", "", 6, "missing field `value`"),
            ("viewer", "root", 9, "submitter"),
        ] {
            let text = GOOD.replace(right, wrong);
            for text in [on_windows(&text), text] {
                let error = load(&text, "s3").err().unwrap().to_string();
                let place = format!("oidc.toml, line {line}: ");
                assert!(error.contains(&place) && error.contains(cause), "{error}");
            }
        }
    }

    #[test]
    fn settings_that_cannot_work_are_refused() {
        let no_rules = GOOD.split("[[allow]]").next().unwrap();
        assert!(load(no_rules, "s3").err().unwrap().cause.contains("[[allow]]"));
        assert!(load(GOOD, "\n").err().unwrap().cause.contains("on one line"));
    }
}

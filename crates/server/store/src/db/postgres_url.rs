//! Reads a Postgres URL, and the variables that complete it, with libpq's rules for security.
//!
//! Left to itself, sqlx skips the settings that it does not know and checks no certificate under
//! `sslmode=require`. A URL that is safe with psql would then be unsafe here.
//!
//! One rule is stricter than libpq's: a password needs TLS, unless `sslmode=disable` waives that.
//! Whoever answers in the place of Postgres could otherwise decline TLS and ask for the password as
//! plain text, and sqlx cannot be told to insist on SCRAM.

use std::{collections::HashMap, env, fs, path::PathBuf};

use sqlx::{
    ConnectOptions,
    postgres::{PgConnectOptions, PgSslMode},
};
use url::Url;

use crate::{Error, system_roots::system_roots};

/// Those that sqlx applies, and those of libpq that protect nothing.
const ORDINARY: &str = "application_name client_encoding connect_timeout dbname \
    fallback_application_name gssdelegation gsslib host hostaddr keepalives keepalives_count \
    keepalives_idle keepalives_interval krbsrvname load_balance_hosts options passfile password \
    port sslcert sslcompression sslkey sslmode sslnegotiation sslpassword sslrootcert sslsni \
    ssl_max_protocol_version statement-cache-capacity target_session_attrs tcp_user_timeout user";

/// Protections that sqlx lacks: the parameter, its variable, and the values that demand nothing.
const UNSUPPORTED: [(&str, &str, &[&str]); 9] = [
    ("channel_binding", "PGCHANNELBINDING", &["disable", "prefer"]),
    ("gssencmode", "PGGSSENCMODE", &["disable", "prefer"]),
    ("require_auth", "PGREQUIREAUTH", &[]),
    ("requirepeer", "PGREQUIREPEER", &[]),
    ("service", "PGSERVICE", &[]),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", &["TLSv1", "TLSv1.1", "TLSv1.2"]),
    ("sslcertmode", "PGSSLCERTMODE", &["allow"]),
    ("sslcrl", "PGSSLCRL", &[]),
    ("sslcrldir", "PGSSLCRLDIR", &[]),
];

enum Authorities {
    Unchecked,
    System,
    File(PathBuf),
}

struct Parameters(HashMap<String, String>);

impl Parameters {
    /// Takes the security settings out of `url`, and leaves the rest for sqlx.
    fn take_from(url: &mut Url) -> Result<Self, String> {
        let (mut own, mut rest) = (HashMap::new(), Vec::new());
        for (name, value) in url.query_pairs() {
            let (name, value) = match (&*name, &*value) {
                ("ssl", "true") | ("requiressl", "1") => ("sslmode", "require"),
                ("requiressl", "0") => ("sslmode", "prefer"),
                ("ssl-mode", value) => ("sslmode", value),
                ("ssl-root-cert" | "ssl-ca", value) => ("sslrootcert", value),
                ("ssl-cert", value) => ("sslcert", value),
                ("ssl-key", value) => ("sslkey", value),
                pair => pair,
            };
            if ["sslmode", "sslrootcert"].contains(&name) || UNSUPPORTED.iter().any(|u| u.0 == name)
            {
                own.insert(name.to_owned(), value.to_owned());
            } else if ORDINARY.split(' ').any(|known| known == name) || name.starts_with("options[")
            {
                rest.push((name.to_owned(), value.to_owned()));
            } else {
                return Err(format!("its URL has the unknown parameter `{name}`"));
            }
        }
        url.query_pairs_mut().clear().extend_pairs(rest);
        Ok(Self(own))
    }

    fn get(&self, name: &str, variable: &str) -> Option<String> {
        self.0.get(name).cloned().or_else(|| env::var(variable).ok()).filter(|v| !v.is_empty())
    }

    fn refuse_unsupported(&self) -> Result<(), String> {
        for (name, variable, harmless) in UNSUPPORTED {
            if let Some(value) = self.get(name, variable).filter(|v| !harmless.contains(&&**v)) {
                return Err(format!(
                    "Umbel cannot enforce {name}={value}; take it out of the URL or {variable}, and use sslmode=verify-full"
                ));
            }
        }
        Ok(())
    }

    fn mode(&self) -> Result<Option<PgSslMode>, String> {
        let Some(word) = self.get("sslmode", "PGSSLMODE") else {
            let is_required = env::var("PGREQUIRESSL").is_ok_and(|value| value.starts_with('1'));
            return Ok(is_required.then_some(PgSslMode::Require));
        };
        word.parse().map(Some).map_err(|_| {
            format!(
                "`{word}` is not an sslmode: disable, allow, prefer, require, verify-ca or verify-full"
            )
        })
    }

    fn verification(&self, has_password: bool) -> Result<(PgSslMode, Authorities), String> {
        use PgSslMode::*;
        let named = self.get("sslrootcert", "PGSSLROOTCERT");
        if named.as_deref() == Some("system") {
            return match self.mode()? {
                None | Some(VerifyFull) => Ok((VerifyFull, Authorities::System)),
                Some(_) => Err("sslrootcert=system needs sslmode=verify-full".to_owned()),
            };
        }
        let mode = self.mode()?.unwrap_or(Prefer);
        // libpq falls back on plain text in the lax modes, so its default file secures nothing there.
        let by_default = || home_file("root.crt").filter(|_| !matches!(mode, Allow | Prefer));
        Ok(match (mode, named.map(PathBuf::from).or_else(by_default)) {
            (Allow | Prefer, None) if has_password => (Require, Authorities::Unchecked),
            (Disable, _) | (Allow | Prefer | Require, None) => (mode, Authorities::Unchecked),
            (Allow | Prefer | Require | VerifyCa, Some(file)) => {
                (VerifyCa, Authorities::File(file))
            }
            (VerifyFull, Some(file)) => (VerifyFull, Authorities::File(file)),
            (VerifyFull, None) => (VerifyFull, Authorities::System),
            (VerifyCa, None) => {
                return Err("sslmode=verify-ca needs sslrootcert, because anyone can get a certificate from a public authority".to_owned());
            }
        })
    }
}

fn home_file(name: &str) -> Option<PathBuf> {
    Some(env::home_dir()?.join(".postgresql").join(name)).filter(|path| path.exists())
}

impl Authorities {
    fn pem(&self) -> Result<Vec<u8>, String> {
        match self {
            Self::Unchecked => Ok(Vec::new()),
            Self::System => {
                let encode = |der: &[u8]| pem::encode(&pem::Pem::new("CERTIFICATE", der));
                Ok(system_roots().iter().map(|root| encode(root)).collect::<String>().into())
            }
            Self::File(path) => {
                if let Some(list) = home_file("root.crl") {
                    return Err(format!(
                        "Umbel cannot enforce the revocations in {}",
                        list.display()
                    ));
                }
                let unusable = |cause: String| format!("sslrootcert {}: {cause}", path.display());
                let bytes = fs::read(path).map_err(|error| unusable(error.to_string()))?;
                let blocks = pem::parse_many(&bytes).unwrap_or_default();
                match blocks.iter().any(|block| block.tag() == "CERTIFICATE") {
                    true => Ok(bytes),
                    false => Err(unusable("it is not a file of PEM certificates".to_owned())),
                }
            }
        }
    }
}

fn split(url: &str) -> Result<(PgConnectOptions, Parameters), Error> {
    let mut url = Url::parse(url).map_err(|_| Error::NoUrl)?;
    let parameters = Parameters::take_from(&mut url).map_err(Error::Settings)?;
    Ok((PgConnectOptions::from_url(&url)?, parameters))
}

/// From the URL, `PGPASSWORD` or `~/.pgpass`. sqlx shows a password only as part of a URL, and
/// panics if the user's or the host's name does not fit into one.
fn has_password(options: &PgConnectOptions) -> bool {
    options.clone().username("user").host("host").to_url_lossy().password().is_some()
}

pub(crate) fn port(url: &str) -> Option<u16> {
    split(url).ok().map(|(options, _)| options.get_port())
}

pub(crate) fn options(url: &str) -> Result<PgConnectOptions, Error> {
    let (options, parameters) = split(url)?;
    parameters.refuse_unsupported().map_err(Error::Settings)?;
    // Postgres offers no TLS on a Unix socket, so libpq asks for none.
    let (mode, authorities) =
        match options.get_socket().is_some() || options.get_host().starts_with('/') {
            true => (PgSslMode::Disable, Authorities::Unchecked),
            false => parameters.verification(has_password(&options)).map_err(Error::Settings)?,
        };
    Ok(options
        .ssl_mode(mode)
        .ssl_root_cert_from_pem(authorities.pem().map_err(Error::Settings)?)
        // PgBouncer refuses a client that sends this, and it only affects floats as text.
        .extra_float_digits(None)
        .disable_statement_logging()
        .statement_cache_capacity(200))
}

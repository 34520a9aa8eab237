//! `umbel init`: a CA, a server certificate and an admin token, which `umbel serve` then finds.

use std::{
    fs,
    io::{
        Write, {self},
    },
    path::{
        Path, PathBuf, {self},
    },
};

use anyhow::Context;
use chrono::{Datelike, Days, Utc};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use umbel_host::hostname;
use umbel_server::state_dir::{
    secrets::{Secrets, write_private},
    storage,
};

use crate::exit::Status;

const CA_DAYS: u64 = 20 * 365;
const SERVER_DAYS: u64 = 5 * 365;

#[derive(clap::Args)]
pub struct Args {
    /// A name or IP address by which nodes reach the server; may be repeated. This host's name and
    /// loopback are always included
    #[arg(long = "host", value_name = "NAME", num_args = 1.., value_parser = host)]
    hosts: Vec<String>,
    /// The state directory
    #[arg(long, env = "UMBEL_DIR", default_value = ".umbel")]
    dir: PathBuf,
}

fn host(text: &str) -> Result<String, &'static str> {
    let is_name =
        !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_*".contains(&b));
    if is_name || text.parse::<std::net::IpAddr>().is_ok() {
        return Ok(text.to_owned());
    }
    Err("give a host name or an IP address, without a scheme or a port")
}

fn parameters(name: &str, hosts: Vec<String>, days: u64) -> anyhow::Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = rcgen::DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    let date = |day: chrono::DateTime<Utc>| {
        rcgen::date_time_ymd(day.year(), day.month() as u8, day.day() as u8)
    };
    // From yesterday, for clocks that are behind.
    parameters.not_before = date(Utc::now() - Days::new(1));
    parameters.not_after = date(Utc::now() + Days::new(days));
    Ok(parameters)
}

/// The directory's CA, made if there is none: nodes that trust it go on doing so.
fn authority(secrets: &Secrets) -> anyhow::Result<Issuer<'static, KeyPair>> {
    let mut parameters = parameters("Umbel CA", Vec::new(), CA_DAYS)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let (certificate, key_file) = (secrets.tls("ca.pem"), secrets.tls("ca.key"));
    let key = if certificate.exists() {
        let read = || anyhow::Ok(KeyPair::from_pem(&fs::read_to_string(&key_file)?)?);
        read().with_context(|| format!("cannot read the CA's key in {}", key_file.display()))?
    } else {
        let key = KeyPair::generate()?;
        write_private(&key_file, &key.serialize_pem())?;
        fs::write(certificate, parameters.self_signed(&key)?.pem())?;
        key
    };
    Ok(Issuer::new(parameters, key))
}

/// A server certificate for `hosts`, this host and loopback, from the directory's CA.
pub fn issue_certificate(dir: &Path, mut hosts: Vec<String>) -> anyhow::Result<()> {
    storage::create_dir(dir)?;
    let secrets = Secrets(dir);
    fs::create_dir_all(secrets.tls(""))?;
    let issuer = authority(&secrets)?;

    hosts.extend([hostname(), "localhost".into(), "127.0.0.1".into(), "::1".into()]);

    let mut parameters = parameters("Umbel server", hosts, SERVER_DAYS)?;
    parameters.is_ca = IsCa::ExplicitNoCa;
    parameters.use_authority_key_identifier_extension = true;
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::generate()?;
    write_private(&secrets.tls("server.key"), &key.serialize_pem())?;
    Ok(fs::write(secrets.tls("server.pem"), parameters.signed_by(&key, &issuer)?.pem())?)
}

pub fn run(Args { hosts, dir }: Args) -> anyhow::Result<Status> {
    let first = hosts.first().cloned().unwrap_or_else(hostname);
    let first = if first.contains(':') { format!("[{first}]") } else { first };
    issue_certificate(&dir, hosts)?;
    let dir = path::absolute(dir)?;
    let secrets = Secrets(&dir);
    secrets.ensure_tokens()?;
    secrets.require_accounts()?;

    let (ca, token) = (secrets.tls("ca.pem"), secrets.admin_token());
    let (quoted_ca, ca, token) =
        (toml::Value::from(&*ca.to_string_lossy()), ca.display(), token.display());
    let (dir, address) = (dir.to_string_lossy(), format!("{first}:8000"));
    let (dir, server) = (shlex::try_quote(&dir)?, shlex::try_quote(&address)?);
    writeln!(
        io::stdout(),
        r#"Start the server. It admits only nodes that have a join token or a registered key:
  umbel serve --dir {dir} --host 0.0.0.0

While it runs, make a join token:
  (umask 077; umbel token create nodes --join --dir {dir} > join.token)

Copy join.token and {ca} to each node, and start it:
  umbel node --server {server} --root-certificates ca.pem --join-token-file join.token

A stock SuperNode needs ca.pem and a key. Make the key, register it here, and start the node:
  ssh-keygen -t ecdsa -b 384 -N '' -f node.key
  umbel nodes add node.key.pub --dir {dir}
  flower-supernode --superlink {server} --root-certificates ca.pem --auth-supernode-private-key node.key
(before flwr 1.23, also --auth-supernode-public-key node.key.pub)

For the flwr command, add this to ~/.flwr/config.toml and run `flwr login umbel`:
  [superlink.umbel]
  address = "{address}"
  root-certificates = {quoted_ca}
(flwr 1.22: the same under [tool.flwr.federations.umbel] in pyproject.toml, with enable-user-auth = true)

The umbel command finds the admin token in {token}"#
    )?;
    Ok(Status::Completed)
}

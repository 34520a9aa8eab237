//! `umbel init`: a CA, a server certificate and an admin token, which `umbel serve` then finds.

use std::{
    io::{self, Write},
    path::{self, PathBuf},
};

use umbel_client::Status;
use umbel_host::hostname;
use umbel_server::state_dir::{
    certificates::{Certificates, issue_certificate},
    secrets::Secrets,
};

#[derive(clap::Args)]
pub struct Args {
    /// A name or IP address by which nodes reach the server; may be repeated. This host's name and
    /// loopback are always included [default: the names of the present certificate]
    #[arg(long = "host", value_name = "NAME", num_args = 1.., value_parser = host)]
    hosts: Vec<String>,
    /// The state directory
    #[arg(long, env = "UMBEL_DIR", default_value = ".umbel")]
    dir: PathBuf,
}

pub(super) fn host(text: &str) -> Result<String, &'static str> {
    let is_name =
        !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_*".contains(&b));
    if is_name || text.parse::<std::net::IpAddr>().is_ok() {
        return Ok(text.to_owned());
    }
    Err("give a host name or an IP address, without a scheme or a port")
}

pub fn run(Args { mut hosts, dir }: Args) -> anyhow::Result<Status> {
    if hosts.is_empty() {
        hosts = Certificates::open(&dir).and_then(|present| present.names()).unwrap_or_default();
    }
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

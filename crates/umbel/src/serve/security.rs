//! TLS, accounts and authentication: their flags, and what those load.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    path::{
        Path, PathBuf, {self},
    },
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use umbel_auth::{
    Accounts, ExecutorSecret, Logins, ProviderLogins, oidc::Provider, parse_key_list,
};
use umbel_control_api::SignIn;
use umbel_coordinator::Token;
use umbel_fleet_api::SignatureChecks;
use umbel_net::ServerTls;
use umbel_run_state::KeyId;

use crate::{
    durations::duration,
    secrets::{Secrets, read_token, write_private},
};

#[derive(clap::Args)]
pub struct SecurityFlags {
    /// Serve without TLS
    #[arg(long, conflicts_with_all = ["ssl_certfile", "ssl_keyfile", "ssl_ca_certfile"])]
    insecure: bool,
    /// The server's certificate chain, reloaded when it changes [default: that of `umbel init`]
    #[arg(long, value_name = "FILE", requires = "ssl_keyfile")]
    ssl_certfile: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_keyfile: Option<PathBuf>,
    /// The CA that signed it, for commands that find the server through --dir
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_ca_certfile: Option<PathBuf>,
    /// A certificate for --serverappio-api-address, which is otherwise without TLS
    #[arg(long, value_name = "FILE", requires = "appio_ssl_keyfile")]
    appio_ssl_certfile: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "appio_ssl_certfile")]
    appio_ssl_keyfile: Option<PathBuf>,
    #[arg(long, hide = true, requires = "appio_ssl_certfile")]
    appio_ssl_ca_certfile: Option<PathBuf>,
    /// Require accounts from now on, as `umbel init` does. The first admin's token is DIR/admin.token
    #[arg(long)]
    auth: bool,
    /// Stop requiring the accounts that this state has had so far
    #[arg(long, conflicts_with_all = ["auth", "admin_token_file", "oidc_config"])]
    pub no_auth: bool,
    /// Require accounts, and copy this file to DIR/admin.token, so that replicas share the token
    #[arg(long, env = "UMBEL_ADMIN_TOKEN_FILE", value_name = "FILE")]
    admin_token_file: Option<PathBuf>,
    /// Require accounts, and send `flwr login` to the identity provider that this file describes
    #[arg(long, value_name = "FILE")]
    oidc_config: Option<PathBuf>,
    /// How long the token of a `flwr login` lasts
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = duration)]
    login_lifetime: Duration,
    /// Admit only nodes whose keys are registered, or that have a join token [default with accounts]
    #[arg(long)]
    enable_supernode_auth: bool,
    /// The same, and also admit the OpenSSH public keys in this file
    #[arg(long, value_name = "FILE")]
    auth_list_public_keys: Option<PathBuf>,
    /// Despite accounts, give models to any node that reaches the server, and trust its replies
    #[arg(long, conflicts_with_all = ["enable_supernode_auth", "auth_list_public_keys"])]
    allow_any_node: bool,
    /// A SuperExec must sign its claims with this [default with accounts: DIR/superexec.secret]
    #[arg(long, value_name = "FILE")]
    superexec_auth_secret_file: Option<PathBuf>,
    /// Ask no credential on --serverappio-api-address, for a SuperExec before flwr 1.29
    #[arg(long, requires = "serverappio_api_address")]
    trust_serverappio_api: bool,
    /// How often a node's signature is verified [default: per-connection under plain --insecure]
    #[arg(long, value_enum)]
    check_signatures: Option<Signatures>,
    /// Refuse a node whose clock is off by more than this
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
    pub max_clock_skew: Duration,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Signatures {
    PerConnection,
    EveryCall,
}

pub struct Security {
    pub tls: Option<ServerTls>,
    pub root_certificates: Option<PathBuf>,
    pub appio_tls: Option<ServerTls>,
    pub trusts_appio: bool,
    pub sign_in: Option<Arc<SignIn>>,
    /// Present with node authentication.
    pub listed_keys: Option<Arc<HashSet<KeyId>>>,
    pub executor_secret: Option<Arc<ExecutorSecret>>,
    pub signature_checks: SignatureChecks,
}

impl Security {
    /// Equal for servers that let the same callers in.
    pub fn terms(&self) -> String {
        let accounts =
            self.sign_in.as_ref().map(|s| (s.accounts.admin_token, s.provider.is_some()));
        let keys = self.listed_keys.as_ref().map(|keys| keys.iter().collect::<BTreeSet<_>>());
        let secret = self.executor_secret.as_ref().map(|secret| secret.fingerprint());
        format!("{accounts:?} {keys:?} {secret:?} {}", self.trusts_appio)
    }
}

impl SecurityFlags {
    /// The certificate, its key and its CA.
    fn certificate(
        &self,
        secrets: &Secrets,
    ) -> anyhow::Result<Option<(PathBuf, PathBuf, Option<PathBuf>)>> {
        Ok(match self.ssl_certfile.clone().zip(self.ssl_keyfile.clone()) {
            _ if self.insecure => None,
            Some((certificate, key)) => Some((certificate, key, self.ssl_ca_certfile.clone())),
            None if secrets.tls("server.pem").exists() => Some((
                secrets.tls("server.pem"),
                secrets.tls("server.key"),
                Some(secrets.tls("ca.pem")),
            )),
            None => bail!(
                "there is no certificate: run `umbel init`, give --ssl-certfile and --ssl-keyfile, or serve without TLS with --insecure"
            ),
        })
    }

    /// The files that these flags name and that hold secrets.
    pub fn secret_files(&self) -> impl Iterator<Item = &PathBuf> {
        let files = [
            &self.ssl_keyfile,
            &self.appio_ssl_keyfile,
            &self.admin_token_file,
            &self.oidc_config,
            &self.superexec_auth_secret_file,
        ];
        files.into_iter().flatten()
    }

    pub fn load(&self, dir: &Path) -> anyhow::Result<Security> {
        let secrets = Secrets(dir);
        let (tls, root_certificates) = match self.certificate(&secrets)? {
            Some((certificate, key, ca)) => {
                (Some(ServerTls::watch(certificate, key)?), ca.map(path::absolute).transpose()?)
            }
            None => (None, None),
        };
        let appio = self.appio_ssl_certfile.clone().zip(self.appio_ssl_keyfile.clone());
        let appio_tls =
            appio.map(|(certificate, key)| ServerTls::watch(certificate, key)).transpose()?;

        let provider = self.oidc_config.as_deref().map(Provider::load).transpose()?;
        let mut sign_in = None;
        let mut secret_file = self.superexec_auth_secret_file.clone();
        let admin_token = self.admin_token_file.as_deref().map(read_token).transpose()?;
        if self.auth
            || admin_token.is_some()
            || provider.is_some()
            || (secrets.accounts_marker().exists() && !self.no_auth)
        {
            super::storage::create_dir(dir)?;
            if let Some(token) = admin_token
                .filter(|token| read_token(&secrets.admin_token()).ok().as_ref() != Some(token))
            {
                write_private(&secrets.admin_token(), &format!("{token}\n"))?;
            }
            secrets.ensure_tokens()?;
            let accounts = Accounts {
                admin_token: Token::hash(read_token(&secrets.admin_token())?.as_bytes()),
            };
            sign_in = Some(Arc::new(SignIn {
                accounts,
                logins: Logins::default(),
                provider: provider.map(ProviderLogins::new),
                login_lifetime: self.login_lifetime,
            }));
            secret_file.get_or_insert(secrets.executor_secret());
        }
        let listed_keys = match &self.auth_list_public_keys {
            Some(file) => {
                Some(read_keys(file).with_context(|| format!("cannot use {}", file.display()))?)
            }
            None if sign_in.is_some() && !self.allow_any_node => Some(HashSet::new()),
            None => self.enable_supernode_auth.then(HashSet::new),
        };

        let is_open = tls.is_none() && sign_in.is_none() && listed_keys.is_none();
        let signature_checks = match (self.check_signatures, is_open) {
            (Some(Signatures::PerConnection), _) | (None, true) => SignatureChecks::PerConnection,
            (Some(Signatures::EveryCall), _) | (None, false) => SignatureChecks::EveryCall,
        };
        Ok(Security {
            tls,
            root_certificates,
            appio_tls,
            trusts_appio: self.trust_serverappio_api,
            sign_in,
            listed_keys: listed_keys.map(Arc::new),
            executor_secret: secret_file.as_deref().map(read_secret).transpose()?.map(Arc::new),
            signature_checks,
        })
    }
}

fn read_keys(file: &Path) -> anyhow::Result<HashSet<KeyId>> {
    let keys = parse_key_list(&fs::read_to_string(file)?)?;
    ensure!(!keys.is_empty(), "it holds no key");
    Ok(keys.iter().map(|key| KeyId(key.fingerprint())).collect())
}

fn read_secret(file: &Path) -> anyhow::Result<ExecutorSecret> {
    let secret = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(!secret.trim_ascii().is_empty(), "{} is empty", file.display());
    Ok(ExecutorSecret::new(&secret))
}

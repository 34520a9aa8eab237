//! TLS, accounts and authentication: what the server loads for them.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    path::{self, Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use umbel_auth::{Accounts, ExecutorSecret, ProviderLogins, oidc::Provider, parse_key_list};
use umbel_control_api::SignIn;
use umbel_coordinator::Token;
use umbel_fleet_api::SignatureChecks;
use umbel_net::ServerTls;
use umbel_run_state::KeyId;

use crate::{
    config::{AccountPolicy, Certificate, NodePolicy, SecurityConfig, Tls},
    state_dir::{
        secrets::{Secrets, read_token, write_private},
        storage,
    },
};

/// Failed authentications are slowed on each connection, but a caller can open many. So a secret
/// must be beyond guessing at any rate: this many hex digits are 96 bits.
const SHORTEST_SECRET: usize = 24;

pub struct Security {
    pub tls: Option<ServerTls>,
    pub root_certificates: Option<PathBuf>,
    pub runtime_tls: Option<ServerTls>,
    pub trusts_runtime_listener: bool,
    pub sign_in: Option<Arc<SignIn>>,
    /// Present with node authentication.
    pub listed_keys: Option<Arc<HashSet<KeyId>>>,
    pub executor_secret: Option<Arc<ExecutorSecret>>,
    pub signature_checks: SignatureChecks,
}

impl Security {
    /// Equal for servers that let the same callers in.
    pub fn fingerprint(&self) -> String {
        let accounts =
            self.sign_in.as_ref().map(|s| (s.accounts.admin_token, s.provider.is_some()));
        let keys = self.listed_keys.as_ref().map(|keys| keys.iter().collect::<BTreeSet<_>>());
        let secret = self.executor_secret.as_ref().map(|secret| secret.fingerprint());
        format!("{accounts:?} {keys:?} {secret:?} {}", self.trusts_runtime_listener)
    }
}

impl SecurityConfig {
    fn certificate(&self, secrets: &Secrets) -> anyhow::Result<Option<Certificate>> {
        Ok(match &self.tls {
            Tls::Off => None,
            Tls::With(certificate) => Some(certificate.clone()),
            Tls::FromStateDir if secrets.tls("server.pem").exists() => Some(Certificate {
                chain: secrets.tls("server.pem"),
                key: secrets.tls("server.key"),
                ca: Some(secrets.tls("ca.pem")),
            }),
            Tls::FromStateDir => bail!(
                "there is no certificate: run `umbel init`, give --ssl-certfile and --ssl-keyfile, or serve without TLS with --insecure"
            ),
        })
    }

    /// The files that it names and that hold secrets.
    pub(crate) fn secret_files(&self) -> impl Iterator<Item = &PathBuf> {
        let own = if let Tls::With(certificate) = &self.tls { Some(certificate) } else { None };
        let keys = own.into_iter().chain(&self.runtime_tls).map(|certificate| &certificate.key);
        keys.chain(&self.admin_token_file)
            .chain(&self.oidc_config)
            .chain(&self.executor_secret_file)
    }

    pub(crate) fn load(&self, dir: &Path) -> anyhow::Result<Security> {
        let secrets = Secrets(dir);
        let certificate = self.certificate(&secrets)?;
        let root_certificates =
            certificate.iter().find_map(|own| own.ca.as_ref()).map(path::absolute).transpose()?;
        let watch = |Certificate { chain, key, ca }| ServerTls::watch(chain, key, ca);
        let tls = certificate.map(watch).transpose()?;
        let runtime_tls = self.runtime_tls.clone().map(watch).transpose()?;

        let provider = self.oidc_config.as_deref().map(Provider::load).transpose()?;
        let mut sign_in = None;
        let mut secret_file = self.executor_secret_file.clone();
        let admin_token = self.admin_token_file.as_deref().map(read_admin_token).transpose()?;
        if self.accounts == AccountPolicy::Require
            || admin_token.is_some()
            || provider.is_some()
            || (secrets.accounts_marker().exists() && self.accounts != AccountPolicy::Drop)
        {
            storage::create_dir(dir)?;
            if let Some(token) = admin_token
                .filter(|token| read_token(&secrets.admin_token()).ok().as_ref() != Some(token))
            {
                write_private(&secrets.admin_token(), &format!("{token}\n"))?;
            }
            secrets.ensure_tokens()?;
            let accounts = Accounts {
                admin_token: Token::hash(read_admin_token(&secrets.admin_token())?.as_bytes()),
            };
            let provider = provider.map(ProviderLogins::new);
            sign_in = Some(Arc::new(SignIn::new(accounts, provider, self.login_lifetime)));
            secret_file.get_or_insert(secrets.executor_secret());
        }
        let listed_keys = match &self.nodes {
            NodePolicy::Authenticate(Some(file)) => {
                Some(read_keys(file).with_context(|| format!("cannot use {}", file.display()))?)
            }
            NodePolicy::Authenticate(None) => Some(HashSet::new()),
            NodePolicy::LikeAccounts => sign_in.is_some().then(HashSet::new),
            NodePolicy::AllowAny => None,
        };

        let is_open = tls.is_none() && sign_in.is_none() && listed_keys.is_none();
        let usual =
            if is_open { SignatureChecks::PerConnection } else { SignatureChecks::EveryCall };
        let signature_checks = self.signature_checks.unwrap_or(usual);
        Ok(Security {
            tls,
            root_certificates,
            runtime_tls,
            trusts_runtime_listener: self.trusts_runtime_listener,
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
    require_long(secret.trim_ascii(), file)?;
    Ok(ExecutorSecret::new(&secret))
}

fn read_admin_token(file: &Path) -> anyhow::Result<String> {
    let token = read_token(file)?;
    require_long(token.as_bytes(), file)?;
    Ok(token)
}

fn require_long(secret: &[u8], file: &Path) -> anyhow::Result<()> {
    ensure!(
        secret.len() >= SHORTEST_SECRET,
        "the secret in {} is short enough to guess; give it at least {SHORTEST_SECRET} random characters, such as those of `openssl rand -hex 32`",
        file.display()
    );
    Ok(())
}

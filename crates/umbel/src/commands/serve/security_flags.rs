//! The flags of `umbel serve` for TLS, accounts and authentication.

use std::{path::PathBuf, time::Duration};

use umbel_server::config::{
    AccountPolicy, Certificate, NodePolicy, SecurityConfig, SignatureChecks, Tls,
};

use crate::durations::duration;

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
    #[arg(long, requires = "runtime")]
    trust_serverappio_api: bool,
    /// How often a node's signature is verified [default: per-connection under plain --insecure]
    #[arg(long, value_enum)]
    check_signatures: Option<Signatures>,
    /// Refuse a node whose clock is off by more than this
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
    max_clock_skew: Duration,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Signatures {
    PerConnection,
    EveryCall,
}

impl From<SecurityFlags> for SecurityConfig {
    fn from(flags: SecurityFlags) -> Self {
        let certificate = |chain: Option<_>, key: Option<_>, ca| {
            Some(Certificate { chain: chain?, key: key?, ca })
        };
        Self {
            tls: match certificate(flags.ssl_certfile, flags.ssl_keyfile, flags.ssl_ca_certfile) {
                Some(certificate) => Tls::With(certificate),
                None if flags.insecure => Tls::Off,
                None => Tls::FromStateDir,
            },
            runtime_tls: certificate(flags.appio_ssl_certfile, flags.appio_ssl_keyfile, None),
            trusts_runtime_listener: flags.trust_serverappio_api,
            accounts: match (flags.auth, flags.no_auth) {
                (true, _) => AccountPolicy::Require,
                (false, true) => AccountPolicy::Drop,
                (false, false) => AccountPolicy::AsBefore,
            },
            admin_token_file: flags.admin_token_file,
            oidc_config: flags.oidc_config,
            login_lifetime: flags.login_lifetime,
            nodes: match flags.auth_list_public_keys {
                None if flags.allow_any_node => NodePolicy::AllowAny,
                None if !flags.enable_supernode_auth => NodePolicy::LikeAccounts,
                file => NodePolicy::Authenticate(file),
            },
            executor_secret_file: flags.superexec_auth_secret_file,
            signature_checks: flags.check_signatures.map(|checks| match checks {
                Signatures::PerConnection => SignatureChecks::PerConnection,
                Signatures::EveryCall => SignatureChecks::EveryCall,
            }),
            max_clock_skew: flags.max_clock_skew,
        }
    }
}

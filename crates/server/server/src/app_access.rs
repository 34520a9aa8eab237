//! What the ServerApps that a server starts must not have of it.

use std::{
    env,
    ffi::OsString,
    path::{self, PathBuf},
};

use umbel_host::confine::Boundary;
use umbel_store::Database;

use crate::{
    config::Isolation,
    instance::Instance,
    state_dir::{
        secrets::{Secrets, read_token},
        stores::{SECRET_VARIABLE, SESSION_TOKEN_VARIABLE},
    },
};

pub const SECRET_VARIABLES: [&str; 9] = [
    "UMBEL_ADMIN_TOKEN_FILE",
    "UMBEL_DATABASE",
    "UMBEL_DATABASE_PASSWORD_FILE",
    "UMBEL_S3_ACCESS_KEY_ID",
    SECRET_VARIABLE,
    "UMBEL_S3_SECRET_KEY_FILE",
    SESSION_TOKEN_VARIABLE,
    "UMBEL_S3_SESSION_TOKEN_FILE",
    "UMBEL_TOKEN",
];
/// These name files from which the clients of Postgres and S3 take credentials.
const FILE_VARIABLES: [&str; 4] = [
    "PGPASSFILE",
    "PGSSLKEY",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
];
/// Where the service's settings are, which may include a password.
pub const SETTINGS: [&str; 2] = ["/etc/default/umbel", "/etc/umbel"];
/// A cloud's metadata service gives the host's role to whoever asks there.
const METADATA_PORT: u16 = 80;

impl Instance<'_> {
    /// The variables with a secret that the server uses, under its usual name or any other.
    pub fn withheld_variables(&self) -> Vec<OsString> {
        let database = &self.storage.database;
        let mut secrets = database.passwords();
        secrets.extend(read_token(&Secrets(&self.config.dir).admin_token()));
        secrets.extend([SECRET_VARIABLE, SESSION_TOKEN_VARIABLE].into_iter().flat_map(env::var));
        let is_postgres = matches!(database, Database::Postgres(_));
        let uses_role = self.config.stores.s3_instance_credentials;
        let withheld = env::vars_os().filter(|(name, value)| {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            SECRET_VARIABLES.contains(&&*name)
                || (is_postgres
                    && (name.starts_with("PG") || self.config.database.as_deref() == Some(&*value)))
                || (uses_role && name.starts_with("AWS_"))
                || secrets.iter().any(|secret| !secret.is_empty() && *secret == value)
        });
        withheld.map(|(name, _)| name).collect()
    }

    /// For the ServerApps of accounts that are not admins.
    pub fn boundary(&self) -> Boundary {
        let Self { config, storage, stores, .. } = self;
        let mut protected = vec![storage.dir.clone(), stores.blob_dir.clone()];
        if let Database::Sqlite(file) = &storage.database {
            let with = |suffix| PathBuf::from(OsString::from_iter([file.as_os_str(), suffix]));
            protected
                .extend(["", "-wal", "-journal", ".owner"].map(|suffix| with(suffix.as_ref())));
        }
        let named = config.security.secret_files().chain(&config.stores.s3_secret_key_file);
        let named = named.chain(&config.stores.s3_session_token_file);
        protected
            .extend(named.chain(&config.database_password_file).chain(&config.log_file).cloned());
        protected.extend(FILE_VARIABLES.iter().filter_map(env::var_os).map(PathBuf::from));
        protected.extend(SETTINGS.map(PathBuf::from));
        let metadata = config.stores.s3_instance_credentials.then_some(METADATA_PORT);
        Boundary {
            readable: config.apps.readable.clone(),
            writable: config.apps.writable.clone(),
            protected: protected.iter().flat_map(path::absolute).collect(),
            closed_ports: storage.database.port().into_iter().chain(metadata).collect(),
            ..Boundary::default()
        }
    }

    /// Why the server takes no code from accounts that are not admins, if it does not.
    pub fn cannot_confine(&self) -> Option<String> {
        if self.config.apps.isolation == Isolation::Process {
            return None;
        }
        let named = self.config.database.as_deref();
        let has_password = named
            .and_then(|url| Database::parse(url).ok())
            .is_some_and(|url| !url.passwords().is_empty());
        // Any process can read another's arguments.
        let is_argument = |url| env::args_os().any(|word| word.to_string_lossy().ends_with(url));
        let remedy = match self.boundary().missing_support() {
            Some(missing) => format!("That needs {missing}"),
            None if has_password && named.is_some_and(is_argument) => {
                "That needs the database's password out of the server's arguments, and in UMBEL_DATABASE or --database-password-file".to_owned()
            }
            None => return None,
        };
        Some(format!(
            "only an admin may submit code here, because the server cannot keep a ServerApp away from its secrets. {remedy}; or else --isolation process, with a SuperExec that runs as another user"
        ))
    }
}

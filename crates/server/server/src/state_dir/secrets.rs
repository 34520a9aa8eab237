//! The credentials in a state directory. None has a name that `flwr build` would pack.

use std::{
    fmt::Display,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use umbel_host::usage_error;
use umbel_store::Database;

pub struct Secrets<'a>(pub &'a Path);

impl Secrets<'_> {
    pub fn tls(&self, file: &str) -> PathBuf {
        self.0.join("tls").join(file)
    }

    pub fn admin_token(&self) -> PathBuf {
        self.0.join("admin.token")
    }

    pub fn executor_secret(&self) -> PathBuf {
        self.0.join("superexec.secret")
    }

    /// Its presence turns accounts on.
    pub fn accounts_marker(&self) -> PathBuf {
        self.0.join("accounts")
    }

    pub fn require_accounts(&self) -> anyhow::Result<()> {
        write_private(
            &self.accounts_marker(),
            "While this file is here, the server has accounts.\n",
        )
    }

    /// Creates the admin token and the SuperExec secret, unless they exist.
    pub fn ensure_tokens(&self) -> anyhow::Result<()> {
        for path in
            [self.admin_token(), self.executor_secret()].iter().filter(|path| !path.exists())
        {
            write_private(path, &format!("{}\n", umbel_auth::new_token().0))?;
        }
        Ok(())
    }
}

/// Gives a Postgres URL the password in a file. SQLite has no use for one, but the file may be named
/// for other commands, so that is no error.
pub fn with_password(database: Database, file: Option<&Path>) -> anyhow::Result<Database> {
    let (Some(path), Database::Postgres(_)) = (file, &database) else {
        return Ok(database);
    };
    let unusable = |cause: &dyn Display| {
        usage_error(format!("cannot use the password in {}: {cause}", path.display()))
    };
    let text = fs::read_to_string(path).map_err(|error| unusable(&error))?;
    match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        "" => Err(unusable(&"the file is empty")),
        password => database.with_password(password).map_err(|error| unusable(&error)),
    }
}

/// Owner-only from its first byte, and replaced in one step.
pub fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        anyhow::Ok(draft.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn read_token(path: &Path) -> anyhow::Result<String> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    token_in(&text, path.display())
}

pub fn token_in(text: &str, source: impl Display) -> anyhow::Result<String> {
    let token = text.trim_start_matches('\u{feff}').trim();
    let is_token = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(is_token, "{source} must hold one token and nothing else");
    Ok(token.to_owned())
}

//! `umbel token install`: puts a token where the stock `flwr` command looks for one.

use std::{
    fs,
    io::{self, IsTerminal},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_norway::Mapping;
use umbel_client::{Status, usage};
use umbel_server::state_dir::secrets::{read_token, token_in, write_private};

/// The one kind of login whose tokens `flwr` sends.
const LOGIN_KIND: &str = "oidc";
/// `flwr` sends no token unless it has a refresh token too.
const NO_REFRESH_TOKEN: &str = "none";
const CREDENTIALS_DIR: &str = ".credentials";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// For flwr 1.26 and later: the connection's address, exactly as in Flower's config.toml
    #[arg(long, value_name = "HOST:PORT", required_unless_present = "app", conflicts_with = "app")]
    address: Option<String>,
    /// For flwr before 1.26: the app whose pyproject.toml names the server
    #[arg(long, value_name = "DIR")]
    app: Option<PathBuf>,
    /// Which of the app's federations, if not its default
    #[arg(long, value_name = "NAME", conflicts_with = "address")]
    federation: Option<String>,
}

pub fn run(args: &Args, token_file: Option<&Path>) -> anyhow::Result<Status> {
    let token = token_file.map_or_else(token_from_stdin, read_token);
    let token = token.map_err(usage)?;
    let path = match (&args.address, &args.app) {
        (Some(address), _) => install_by_address(&token, address)?,
        (None, Some(app)) => install_in_app(&token, app, args.federation.as_deref())?,
        (None, None) => return Err(usage("give --address or --app")),
    };
    eprintln!("Wrote the token to {}", path.display());
    Ok(Status::Completed)
}

fn token_from_stdin() -> anyhow::Result<String> {
    if io::stdin().is_terminal() {
        eprintln!("Paste the token, then press Enter and Ctrl-D.");
    }
    token_in(&io::read_to_string(io::stdin()).context("cannot read stdin")?, "stdin")
}

fn install_by_address(token: &str, address: &str) -> anyhow::Result<PathBuf> {
    let path = umbel_host::python::flwr::home(None)?.join("credentials.yaml");

    let entries: Option<Mapping> = serde_norway::from_str(&read_if_present(&path)?)
        .with_context(|| format!("{} is damaged; repair or remove it", path.display()))?;
    let mut entries = entries.unwrap_or_default();
    for (field, value) in [
        ("authn-type", LOGIN_KIND),
        ("oidc-access-token", token),
        ("oidc-refresh-token", NO_REFRESH_TOKEN),
    ] {
        let key = format!("flower.account-auth.{address}.{field}");
        entries.insert(key.into(), BASE64_STANDARD.encode(value).into());
    }
    save(&path, &serde_norway::to_string(&entries)?)?;
    Ok(path)
}

fn install_in_app(token: &str, app: &Path, federation: Option<&str>) -> anyhow::Result<PathBuf> {
    let federation = choose_federation(&app.join("pyproject.toml"), federation)?;
    let flwr_dir = app.join(".flwr");
    keep_out_of_git(&flwr_dir)?;
    let credentials = serde_json::json!({
        // The first in 1.22, the second after it.
        "auth-type": LOGIN_KIND,
        "authn-type": LOGIN_KIND,
        "flwr-oidc-access-token": token,
        "flwr-oidc-refresh-token": NO_REFRESH_TOKEN,
    });
    let path = flwr_dir.join(CREDENTIALS_DIR).join(format!("{federation}.json"));
    save(&path, &format!("{credentials:#}\n"))?;
    Ok(path)
}

fn choose_federation(pyproject: &Path, wanted: Option<&str>) -> anyhow::Result<String> {
    let text = fs::read_to_string(pyproject).with_context(|| cannot("read", pyproject))?;
    let project: toml::Value = toml::from_str(&text).with_context(|| cannot("read", pyproject))?;
    let entry = |name: &str| project.get("tool")?.get("flwr")?.get("federations")?.get(name);
    let mistake = |what: &str| usage(format!("{} {what}", pyproject.display()));

    let name = wanted.or_else(|| entry("default")?.as_str());
    let name = name.ok_or_else(|| mistake("has no default federation; give --federation"))?;
    let settings = entry(name).and_then(toml::Value::as_table);
    let settings = settings.ok_or_else(|| mistake(&format!("has no federation `{name}`")))?;
    if name.contains('/') {
        return Err(mistake(&format!("has a federation `{name}`, which cannot name a file")));
    }
    if !["enable-user-auth", "enable-account-auth"]
        .iter()
        .any(|key| settings.get(*key) == Some(&true.into()))
    {
        umbel_client::warning!(
            "flwr 1.22 sends the token only once federation `{name}` has `enable-user-auth = true`"
        );
    }
    Ok(name.to_owned())
}

fn keep_out_of_git(flwr_dir: &Path) -> anyhow::Result<()> {
    let path = flwr_dir.join(".gitignore");
    let rules = read_if_present(&path)?;
    if rules.lines().any(|rule| rule == CREDENTIALS_DIR) {
        return Ok(());
    }
    fs::create_dir_all(flwr_dir)
        .and_then(|()| fs::write(&path, format!("{CREDENTIALS_DIR}\n{rules}")))
        .with_context(|| cannot("write", &path))
}

fn read_if_present(path: &Path) -> anyhow::Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        outcome => outcome.with_context(|| cannot("read", path)),
    }
}

fn save(path: &Path, text: &str) -> anyhow::Result<()> {
    if let Some(dir) = path.parent() {
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
        made.with_context(|| cannot("create", dir))?;
    }
    write_private(path, text)
}

fn cannot(verb: &str, path: &Path) -> String {
    format!("cannot {verb} {}", path.display())
}

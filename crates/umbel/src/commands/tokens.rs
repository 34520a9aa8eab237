//! `umbel token` and `umbel login`.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use umbel_client::{Status, Target, answer};
use umbel_wire::umbel::{
    ApproveLoginRequest, CreateTokenRequest, ListTokensRequest, RevokeTokenRequest, Role, TokenInfo,
};

use super::token_install;
use crate::{
    durations::duration,
    labels::label,
    output::{Output, local_time, table},
};

fn account_role() -> impl TypedValueParser<Value = Role> {
    PossibleValuesParser::new(["viewer", "submitter", "admin"]).try_map(|word| word.parse::<Role>())
}

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print a new token; it cannot be shown again
    Create {
        /// The account, or what a join token is for
        name: String,
        /// What the token may do
        #[arg(long, default_value = "submitter", value_parser = account_role())]
        role: Role,
        /// How long it lasts [default: until revoked]
        #[arg(long, value_name = "TIME", value_parser = duration)]
        expires: Option<Duration>,
        /// A token with which `umbel node` enrols, and which can do nothing else
        #[arg(long, conflicts_with = "role")]
        join: bool,
        /// A label for the nodes that join; may be repeated
        #[arg(long = "label", value_name = "KEY=VALUE", requires = "join", value_parser = label)]
        labels: Vec<(String, String)>,
        /// How many nodes may join [default: any number]
        #[arg(long, requires = "join", value_parser = clap::value_parser!(u32).range(1..))]
        uses: Option<u32>,
    },
    /// List the tokens that are valid
    List,
    /// End a token at once
    Revoke {
        /// As `umbel token list` shows it
        id: String,
    },
    /// Save a token, from stdin or --token-file, where the stock `flwr` command looks for one
    Install(token_install::Args),
}

pub async fn run(Args { action, output, target }: Args) -> anyhow::Result<Status> {
    match action {
        Action::Create { name, role, expires, join, labels, uses } => {
            let request = CreateTokenRequest {
                name,
                role: if join { Role::Join } else { role }.into(),
                lifetime_millis: expires.map(|lifetime| lifetime.as_millis() as u64),
                labels: labels.into_iter().collect(),
                uses,
            };
            let created = answer(target.connect().await?.api.create_token(request).await)?;
            output.print(&created, |created| created.token.clone())?;
        }
        Action::Install(args) => return token_install::run(&args, target.token_file.as_deref()),
        Action::List => {
            let list = target.read(async |api| api.list_tokens(ListTokensRequest {}).await).await?;
            output.print(&list.tokens, |tokens| render(tokens))?;
        }
        Action::Revoke { id } => {
            let revoked =
                answer(target.connect().await?.api.revoke_token(RevokeTokenRequest { id }).await)?;
            output.print(&revoked, |token| {
                format!("revoked the {} token {} of {}", token.role(), token.id, token.name)
            })?;
        }
    }
    Ok(Status::Completed)
}

fn render(tokens: &[TokenInfo]) -> String {
    let rows = tokens.iter().map(|token| {
        let expires = token.expires_at.as_deref().map_or("never".to_owned(), local_time);
        let uses = token.uses_left.map_or("-".to_owned(), |uses| uses.to_string());
        [
            token.id.clone(),
            token.name.clone(),
            token.role().to_string(),
            local_time(&token.created_at),
            expires,
            uses,
        ]
    });
    table(["ID", "NAME", "ROLE", "CREATED", "EXPIRES", "USES LEFT"], rows)
}

#[derive(clap::Args)]
pub struct LoginArgs {
    #[command(subcommand)]
    action: LoginAction,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Subcommand)]
enum LoginAction {
    /// Let a waiting `flwr login` in
    Approve {
        /// The last part of the address that `flwr login` printed
        code: String,
        /// Whose login it is; only an admin may name another [default: your own]
        #[arg(long)]
        account: Option<String>,
        /// What it may do [default: your own role, or submitter with --account]
        #[arg(long, value_parser = account_role())]
        role: Option<Role>,
    },
}

pub async fn login(LoginArgs { action, output, target }: LoginArgs) -> anyhow::Result<Status> {
    let LoginAction::Approve { code, account, role } = action;
    let request = ApproveLoginRequest { code, account, role: role.map(Into::into) };
    let account = answer(target.connect().await?.api.approve_login(request).await)?;
    output.print(&account, |account| {
        format!("approved as {}, with the role {}", account.name, account.role())
    })?;
    Ok(Status::Completed)
}

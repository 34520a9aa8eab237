//! `umbel dashboard`.

use std::{
    io::{
        Write, {self},
    },
    path::PathBuf,
    time::Duration,
};

use tonic::Code;
use umbel_wire::umbel::CreateTokenRequest;

use crate::{
    client::{Location, Target, answer},
    commands::campaign::locate::Located,
    durations::duration,
    exit::Status,
};

#[derive(clap::Args)]
pub struct Args {
    /// A campaign's file or name, for its page and its own server if it has one
    campaign: Option<PathBuf>,

    /// For how long the viewer's token in the link is good, where the server has accounts
    #[arg(long, value_name = "TIME", default_value = "12h", value_parser = duration)]
    expires: Duration,

    #[command(flatten)]
    target: Target,
}

pub async fn run(Args { campaign, expires, target }: Args) -> anyhow::Result<Status> {
    let (page, target) =
        match campaign.map(|campaign| Located::by_file_or_name(&campaign, &target)).transpose()? {
            Some(Located { name, target, .. }) => (format!("campaigns/{name}"), target),
            None => (String::new(), target),
        };
    let mut api = target.connect().await?.api;
    let request = CreateTokenRequest {
        name: "dashboard".to_owned(),
        role: umbel_wire::umbel::Role::Viewer.into(),
        lifetime_millis: Some(expires.as_millis() as u64),
        ..CreateTokenRequest::default()
    };
    // The part after `#` stays in the browser, so no proxy logs the token.
    let token = match api.create_token(request).await {
        Ok(made) => format!("?token={}", made.into_inner().token),
        Err(status) if status.code() == Code::PermissionDenied => {
            eprintln!("the page will ask for your token");
            String::new()
        }
        // It has no accounts.
        Err(status) if status.code() == Code::FailedPrecondition => String::new(),
        refused => return answer(refused).map(|_| Status::Failed),
    };
    let Location { address, tls, .. } = target.locate()?;
    let scheme = if tls.is_some() { "https" } else { "http" };
    writeln!(io::stdout(), "{scheme}://{address}/#/{page}{token}")?;
    let port = address.rsplit(':').next().unwrap_or_default();
    eprintln!(
        "from elsewhere, run `ssh -L {port}:{address} THIS-HOST` and open it at localhost:{port}"
    );
    Ok(Status::Completed)
}

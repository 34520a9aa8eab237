//! `umbel dashboard`.

use std::{
    io::{self, Write},
    net::Ipv4Addr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use tonic::Code;
use umbel_client::{Location, Session, Status, Target, answer, campaign::Located};
use umbel_control_api::Control;
use umbel_coordinator::Coordinator;
use umbel_host::signals;
use umbel_server::config::StoreConfig;
use umbel_wire::umbel::CreateTokenRequest;

use crate::durations::duration;

#[derive(clap::Args)]
pub struct Args {
    /// A campaign's file or name, for its page and its own server if it has one
    campaign: Option<PathBuf>,

    /// For how long the viewer's token in the link is good, where the server has accounts
    #[arg(long, value_name = "TIME", default_value = "12h", value_parser = duration)]
    expires: Duration,

    /// The port to listen on, if no server is running [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,

    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    stores: StoreConfig,
}

pub async fn run(Args { campaign, expires, port, target, stores }: Args) -> anyhow::Result<Status> {
    let (page, target) =
        match campaign.map(|campaign| Located::by_file_or_name(&campaign, &target)).transpose()? {
            Some(Located { name, target, .. }) => (format!("campaigns/{name}"), target),
            None => latest(target),
        };
    let mut api = match target.connect_or_read().await? {
        Session { api, stored: None } => api,
        Session { stored: Some(coordinator), .. } => {
            coordinator.read_outputs_from(stores.visit(&target.dir, &target.dir)?.outputs());
            return serve_stored(coordinator, port, &page).await;
        }
    };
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
    print_link(scheme, &address, &format!("{page}{token}")).map(|()| Status::Completed)
}

/// The first page and the server to show, where none was named.
fn latest(own: Target) -> (String, Target) {
    let (campaigns, others) = (own.campaign_dirs(), own.hosted_campaigns().len());
    let target = own.or_latest_job();
    let name = target.dir.strip_prefix(campaigns).ok().map(|name| name.display().to_string());
    if others > usize::from(name.is_some()) {
        let dir = target.dir.display();
        eprintln!("this shows {dir}; `umbel dashboard CAMPAIGN` shows the job of another campaign");
    }
    (name.map(|name| format!("campaigns/{name}")).unwrap_or_default(), target)
}

fn print_link(scheme: &str, address: &str, page: &str) -> anyhow::Result<()> {
    writeln!(io::stdout(), "{scheme}://{address}/#/{page}")?;
    let port = address.rsplit(':').next().unwrap_or_default();
    eprintln!(
        "from elsewhere, run `ssh -L {port}:{address} THIS-HOST` and open it at localhost:{port}"
    );
    Ok(())
}

/// Other users of a login node can reach its loopback too, so this always needs the link's token.
async fn serve_stored(coordinator: Coordinator, port: u16, page: &str) -> anyhow::Result<Status> {
    let (termination, token) = (signals::termination()?, umbel_auth::new_token());
    let listener = umbel_net::bind((Ipv4Addr::LOCALHOST, port).into())
        .with_context(|| format!("cannot listen on port {port}"))?;
    let pages = Arc::new(Control::read_only(coordinator.clone())).pages_for(&token);
    print_link("http", &listener.local_addr()?.to_string(), &format!("{page}?token={}", token.0))?;
    eprintln!("no server is running, so this shows what it last stored, until Ctrl-C");
    tokio::select! {
        () = umbel_net::serve(listener, pages, CancellationToken::new()) => {}
        _ = termination => {}
    }
    coordinator.history().close().await;
    Ok(Status::Completed)
}

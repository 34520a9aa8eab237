//! `umbel health`: the server's `GET /health`, for images that hold no other program.

use std::io::{self, Write};

use anyhow::bail;
use http_body_util::{BodyExt, Limited};
use tonic::body::Body;
use tower::ServiceExt;
use umbel_client::{Location, Status, Target, root_cause};
use umbel_server::state_dir::server_file::ServerFile;

const MAX_ANSWER_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

/// Health has a plaintext listener, if any, since a certificate need not be valid for loopback.
fn own_listener(target: &Target) -> Option<Location> {
    let file = ServerFile::read(&target.dir).ok().filter(|_| target.server.is_none())?;
    let address = file.reach(file.addresses.health.as_ref()?);
    Some(Location { address, tls: None, instance: None })
}

pub async fn run(Args { target }: Args) -> anyhow::Result<Status> {
    let location = own_listener(&target).map_or_else(|| target.locate(), Ok)?;
    let (status, body) = target
        .ask(&location, async |channel| {
            let mut request = http::Request::new(Body::empty());
            *request.uri_mut() = http::Uri::from_static("/health");
            let response = channel.oneshot(request).await.map_err(|error| root_cause(&*error))?;
            let status = response.status();
            let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
            Ok((status, body.map_err(|error| root_cause(&*error))?.to_bytes()))
        })
        .await?;
    if !status.is_success() {
        let refusal: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let cause = refusal["detail"].as_str().map_or_else(|| status.to_string(), str::to_owned);
        bail!("the server at {} is not healthy: {cause}", location.address);
    }
    writeln!(io::stdout(), "healthy")?;
    Ok(Status::Completed)
}

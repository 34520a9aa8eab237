//! `umbel node`: reads the command line and hands over to the supervisor.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use tokio_util::sync::CancellationToken;
use umbel_supervisor::{Identity, Locate, Name, NodeCommand, Options, supervise};

use crate::{
    exit::Status,
    server_file::{ServerFile, this_host},
    signals,
};

#[derive(clap::Args)]
pub struct Args {
    /// The node's name, which keeps its id across restarts [default: the host name]
    #[arg(long)]
    name: Option<Name>,
    /// A label to show with the node; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    labels: Vec<(String, String)>,
    /// Restart the SuperNode after each run that it worked for, to free what it leaked
    #[arg(long)]
    recycle: bool,
    /// The server's directory: where to find its address, and to keep the node's key
    #[arg(long, env = "UMBEL_DIR", default_value = ".umbel")]
    dir: PathBuf,
    /// The server's Fleet API, in place of the address in --dir
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<String>,
    /// Connect to --server without TLS
    #[arg(long)]
    insecure: bool,
    /// Where to keep the node's key [default: DIR/nodes/NAME.key]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// End when this process, which started the supervisor, is gone
    #[arg(long, hide = true, value_name = "PID")]
    parent: Option<u32>,
    /// flower-supernode and its arguments; it needs no address or port
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<String>,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("a label is KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let checked = NodeCommand::parse(args.command.clone())
        .and_then(|command| Ok((args.name()?, args.locate(&command)?, command)));
    let (name, locate, command) = match checked {
        Ok(checked) => checked,
        Err(error) => {
            eprintln!("error: {error:#}");
            return Ok(Status::Usage);
        }
    };
    let key_file = args.key_file.unwrap_or_else(|| args.dir.join(format!("nodes/{name}.key")));
    let options = Options {
        identity: Identity::open(name, &key_file)?,
        labels: args.labels.into_iter().collect(),
        recycle: args.recycle,
        locate,
        command,
    };
    supervise(options, stop_signal(args.parent)?).await?;
    Ok(Status::Completed)
}

impl Args {
    fn name(&self) -> anyhow::Result<Name> {
        let host = this_host();
        let from_host =
            || host.parse::<Name>().with_context(|| format!("give host {host} a --name"));
        self.name.clone().map_or_else(from_host, Ok)
    }

    fn locate(&self, command: &NodeCommand) -> anyhow::Result<Locate> {
        let address = match (&self.server, &command.superlink) {
            (Some(server), Some(superlink)) if server != superlink => {
                bail!("--server {server} and --superlink {superlink} disagree; give only one")
            }
            (Some(address), _) | (None, Some(address)) => address.clone(),
            (None, None) => {
                let dir = self.dir.clone();
                return Ok(Arc::new(move || published_address(&dir)));
            }
        };
        let has_port =
            address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        ensure!(has_port && !address.contains('/'), "{address} is not a HOST:PORT address");
        ensure!(
            self.insecure || command.insecure,
            "`umbel node` cannot use TLS yet; add --insecure to reach {address} without it"
        );
        Ok(Arc::new(move || Ok(address.clone())))
    }
}

fn published_address(dir: &std::path::Path) -> io::Result<String> {
    let file = ServerFile::read(dir).map_err(|error| {
        io::Error::new(error.kind(), format!("{}: {error}", dir.join("server.json").display()))
    })?;
    if file.tls {
        return Err(io::Error::other("the server uses TLS, and `umbel node` cannot yet"));
    }
    Ok(file.reach(&file.addresses.fleet))
}

fn stop_signal(parent: Option<u32>) -> io::Result<CancellationToken> {
    let termination = signals::termination()?;
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    let orphaned = async move {
        while parent == Some(std::os::unix::process::parent_id()) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::spawn(async move {
        tokio::select! {
            _ = termination => {}
            () = orphaned, if parent.is_some() => {}
        }
        drop(guard);
    });
    Ok(stop)
}

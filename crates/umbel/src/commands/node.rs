//! `umbel node`: reads the command line and hands over to the supervisor.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use umbel_host::{hostname, signals};
use umbel_net::ClientTls;
use umbel_node::{
    Identity, Locate, Name, NodeOptions, ServerLocation, SuperNodeCommand, supervise,
};
use umbel_server::state_dir::{secrets::read_token, server_file::ServerFile};

use super::doctor;
use crate::{exit::Status, labels::label};

#[derive(clap::Args)]
pub struct Args {
    /// Write the supervisor's log as text, or as one JSON object on each line
    #[arg(long, env = "UMBEL_LOG_FORMAT", value_enum, default_value_t = crate::logging::LogFormat::Text)]
    pub log_format: crate::logging::LogFormat,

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
    /// The CA to trust [default: that of --dir, or the system's]
    #[arg(long, value_name = "FILE", conflicts_with = "insecure")]
    root_certificates: Option<PathBuf>,
    /// A file with a join token, for a server with node authentication that does not know this node
    #[arg(long, value_name = "FILE")]
    join_token_file: Option<PathBuf>,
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

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let checked = SuperNodeCommand::parse(args.command.clone())
        .and_then(|command| Ok((args.name()?, args.locate(&command)?, command)));
    let (name, locate, command) = match checked {
        Ok(checked) => checked,
        Err(error) => {
            eprintln!("error: {error:#}");
            return Ok(Status::Usage);
        }
    };
    let key_file = args.key_file.unwrap_or_else(|| args.dir.join(format!("nodes/{name}.key")));
    let (in_touch, outages) = watch::channel(true);
    let options = NodeOptions {
        identity: Identity::open(name, &key_file)?,
        labels: args.labels.into_iter().collect(),
        recycle: args.recycle,
        join_token: args.join_token_file.as_deref().map(read_token).transpose()?,
        locate: locate.clone(),
        in_touch,
        command,
    };
    let (stop, ended) = (stop_signal(args.parent)?, CancellationToken::new());
    // A node that may yet enrol is right to have a key that is not registered.
    let key_file = args.join_token_file.is_none().then_some(key_file.as_path());
    let explaining = doctor::explain_outages(outages, locate, key_file, &ended);
    let supervising = async {
        let _ended = ended.drop_guard_ref();
        supervise(options, stop.clone()).await
    };
    tokio::join!(supervising, stop.run_until_cancelled(explaining)).0?;
    Ok(Status::Completed)
}

impl Args {
    fn name(&self) -> anyhow::Result<Name> {
        let host = hostname();
        let from_host =
            || host.parse::<Name>().with_context(|| format!("give host {host} a --name"));
        self.name.clone().map_or_else(from_host, Ok)
    }

    fn locate(&self, command: &SuperNodeCommand) -> anyhow::Result<Locate> {
        let address = match (&self.server, &command.superlink) {
            (Some(server), Some(superlink)) if server != superlink => {
                bail!("--server {server} and --superlink {superlink} disagree; give only one")
            }
            (Some(address), _) | (None, Some(address)) => address.clone(),
            (None, None) => {
                let (dir, roots) = (self.dir.clone(), self.root_certificates.clone());
                return Ok(Arc::new(move || published(&dir, roots.as_deref())));
            }
        };
        let has_port =
            address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        ensure!(has_port && !address.contains('/'), "{address} is not a HOST:PORT address");
        let roots = self.root_certificates.as_deref();
        ensure!(
            roots.is_none() || !command.insecure,
            "--root-certificates and --insecure disagree; give only one"
        );
        let tls = (!self.insecure && !command.insecure)
            .then(|| ClientTls::trusting(roots))
            .transpose()?;
        let server = ServerLocation { address, tls };
        Ok(Arc::new(move || Ok(server.clone())))
    }
}

fn published(dir: &std::path::Path, roots: Option<&std::path::Path>) -> io::Result<ServerLocation> {
    let file = ServerFile::read(dir).map_err(|error| {
        io::Error::new(error.kind(), format!("{}: {error}", dir.join("server.json").display()))
    })?;
    Ok(ServerLocation {
        address: file.reach(&file.addresses.fleet),
        tls: file.client_tls(roots).map_err(io::Error::other)?,
    })
}

fn stop_signal(parent: Option<u32>) -> io::Result<CancellationToken> {
    let termination = signals::termination_or_warning()?;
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

//! `umbel doctor`, and the same checks for `umbel node`.

use std::{
    env,
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use http::uri::Authority;
use serde::Serialize;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use umbel_client::{Status, usage};
use umbel_net::{ClientTls, ForwardProxy};
use umbel_runner::link::{Locate, ServerLocation};
use umbel_server::{probe::MAX_HOLD, state_dir::server_file::ServerFile};

use crate::{
    doctor::{
        Finding, Level, NodeKey, Step, Subject, Timeouts, Verdict, WantedApi, local, unused_proxy,
    },
    durations::duration,
    output::{Format, Output},
};

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 all is well, 1 a problem was found, 2 usage.")]
pub struct Args {
    /// The address that a node or the CLI is given [default: those of the server in --dir]
    #[arg(value_name = "HOST:PORT", value_parser = address)]
    address: Option<String>,
    /// The state directory [default: .umbel, or none with an address]
    #[arg(long, env = "UMBEL_DIR")]
    dir: Option<PathBuf>,
    /// Connect to the address without TLS
    #[arg(long, requires = "address")]
    insecure: bool,
    /// The CA to trust [default: that of --dir, or with an address the system's]
    #[arg(long, value_name = "FILE", conflicts_with = "insecure")]
    root_certificates: Option<PathBuf>,
    /// What the port must serve; may be repeated [default: fleet or control]
    #[arg(long = "api", value_name = "API", value_parser = api())]
    apis: Vec<WantedApi>,
    /// A node's private key: an OpenSSH file, or that of `umbel node`
    #[arg(long, value_name = "FILE", alias = "auth-supernode-private-key")]
    key_file: Option<PathBuf>,
    /// A file with your token [default: the variable UMBEL_TOKEN, or the admin token in --dir]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// How long to have a call held, to see whether a proxy cuts it
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = hold)]
    hold: Duration,
    /// How long to wait for each step
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

fn address(text: &str) -> Result<String, &'static str> {
    let is_address = |it: Authority| it.port_u16().is_some() && !it.host().is_empty();
    let is_valid = text.parse().is_ok_and(is_address) && !text.contains('@');
    is_valid.then(|| text.to_owned()).ok_or("give a host and a port, such as head:9092")
}

fn api() -> impl TypedValueParser<Value = WantedApi> {
    PossibleValuesParser::new(WantedApi::ALL.map(WantedApi::name)).try_map(|name| name.parse())
}

fn hold(text: &str) -> Result<Duration, String> {
    let too_long = || format!("the server holds a call for at most {MAX_HOLD:?}");
    Some(duration(text)?).filter(|&time| time <= MAX_HOLD).ok_or_else(too_long)
}

impl Args {
    fn dir(&self) -> &Path {
        self.dir.as_deref().unwrap_or(Path::new(".umbel"))
    }

    fn target(
        &self,
        address: String,
        tls: Option<ClientTls>,
        apis: Vec<WantedApi>,
    ) -> anyhow::Result<Subject> {
        let cli = umbel_client::Target {
            is_hosted: false,
            dir: self.dir().to_owned(),
            server: self.address.clone(),
            insecure: self.insecure,
            root_certificates: self.root_certificates.clone(),
            token_file: self.token_file.clone(),
            database: None,
            password: Default::default(),
        };
        Ok(Subject {
            proxy: self.address.as_deref().and_then(ForwardProxy::for_address),
            address,
            tls,
            apis,
            is_node: self.apis.contains(&WantedApi::Fleet),
            key: self.key_file.as_deref().map(NodeKey::read).transpose()?,
            token: cli.token()?,
            timeouts: Timeouts::of(self.timeout),
        })
    }

    fn named(&self, address: &str) -> anyhow::Result<Subject> {
        let tls = (!self.insecure).then(|| ClientTls::trusting(self.root_certificates.as_deref()));
        let is_wanted = |api: &WantedApi| match api {
            WantedApi::Fleet if self.key_file.is_some() => true,
            WantedApi::Control if self.token_file.is_some() => true,
            _ => self.apis.contains(api),
        };
        let apis = WantedApi::ALL.into_iter().filter(is_wanted).collect();
        self.target(address.to_owned(), tls.transpose()?, apis)
    }

    fn published(&self, file: &ServerFile) -> anyhow::Result<Vec<Subject>> {
        anyhow::ensure!(!self.apis.contains(&WantedApi::Runtime), "--api runtime needs an address");
        let tls = file.client_tls(self.root_certificates.as_deref())?;
        let mut ports = vec![(&file.addresses.fleet, vec![WantedApi::Fleet])];
        match file.addresses.control == file.addresses.fleet {
            true => ports[0].1.push(WantedApi::Control),
            false => ports.push((&file.addresses.control, vec![WantedApi::Control])),
        }
        let target =
            |(address, apis): (&String, _)| self.target(file.reach(address), tls.clone(), apis);
        ports.into_iter().map(target).collect()
    }
}

#[derive(Serialize)]
struct Diagnosis {
    ok: bool,
    findings: Vec<Finding>,
    #[serde(skip)]
    format: Format,
}

impl Diagnosis {
    /// People see each finding as it comes, since some steps take long.
    fn add(&mut self, findings: impl IntoIterator<Item = Finding>) -> io::Result<()> {
        for finding in findings {
            if self.format == Format::Table {
                let Finding { step, level, text, advice, .. } = &finding;
                let level = match level {
                    Level::Ok => "ok",
                    Level::Note => "note",
                    Level::Problem => "PROBLEM",
                };
                writeln!(io::stdout(), "{level:8} {step:10} {text}")?;
                advice
                    .iter()
                    .try_for_each(|advice| writeln!(io::stdout(), "{:19} {advice}", ""))?;
            }
            self.ok &= finding.level != Level::Problem;
            self.findings.push(finding);
        }
        Ok(())
    }
}

pub async fn run(args: Args) -> anyhow::Result<Status> {
    let targets = match (&args.address, ServerFile::read(args.dir())) {
        (Some(address), _) => Ok(vec![args.named(address).map_err(usage)?]),
        (None, Ok(file)) => Ok(args.published(&file).map_err(usage)?),
        (None, Err(error)) => Err(Step::Server.problem(
            Verdict::NoServer,
            format!("no server is running here ({error})"),
            "Start `umbel serve`, name its directory with --dir, or give its HOST:PORT.",
        )),
    };

    let mut report = Diagnosis { ok: true, findings: Vec::new(), format: args.output.format };
    report.add([local::check_flwr(&env::var_os("PATH").unwrap_or_default()).await])?;
    if args.dir.is_some() || args.address.is_none() {
        report.add([local::check_directory(args.dir())])?;
    }
    report.add(targets.as_ref().err().cloned())?;
    for target in targets.iter().flatten() {
        report.add(unused_proxy(target))?;
        let examination = target.examine().await;
        report.add(examination.findings.clone())?;
        if examination.has_reached_umbel() && report.format == Format::Table {
            eprintln!("{:19} (having a call held for {:?})", "", args.hold);
        }
        report.add(examination.endure(args.hold).await)?;
    }

    args.output.print(&report, |report| {
        match report.findings.iter().filter(|finding| finding.level == Level::Problem).count() {
            0 => "All is well.".to_owned(),
            1 => "Found 1 problem.".to_owned(),
            count => format!("Found {count} problems."),
        }
    })?;
    Ok(if report.ok { Status::Completed } else { Status::Failed })
}

/// Logs why a supervised node cannot get through, once per outage. An outage that made the
/// supervisor give up is still explained after `ended`.
pub async fn explain_outages(
    mut in_touch: watch::Receiver<bool>,
    locate: Locate,
    key_file: Option<&Path>,
    ended: &CancellationToken,
) {
    loop {
        tokio::select! {
            biased;
            Ok(()) = in_touch.changed() => {}
            () = ended.cancelled() => return,
        }
        if *in_touch.borrow_and_update() {
            continue;
        }
        let locate = locate.clone();
        // The supervisor itself says so if the server cannot be located.
        if let Ok(Ok(server)) = tokio::task::spawn_blocking(move || locate()).await {
            explain_outage(server, key_file).await;
        }
    }
}

/// The held call and the upload are left out: a whole fleet runs this when its server restarts.
async fn explain_outage(server: ServerLocation, key_file: Option<&Path>) {
    let target = Subject {
        proxy: ForwardProxy::for_address(&server.address),
        address: server.address,
        tls: server.tls,
        apis: vec![WantedApi::Fleet],
        is_node: false,
        key: key_file.and_then(|file| NodeKey::read(file).ok()),
        token: None,
        timeouts: Timeouts::default(),
    };
    // A supervisor speaks only HTTP/2, so it does not mind if HTTP/1.1 is broken.
    let mut findings = target.examine().await.findings;
    findings.retain(|found| found.verdict.is_some_and(|verdict| verdict != Verdict::HttpBroken));
    if findings.is_empty() {
        tracing::info!("doctor: the way to {} is clear for short calls", target.address);
    }
    for Finding { text, advice, .. } in findings {
        tracing::warn!("doctor: {text}. {}", advice.unwrap_or_default());
    }
}

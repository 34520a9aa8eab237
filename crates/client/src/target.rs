//! Finds the server, or reads what it left behind.

use std::{env, error::Error, path::PathBuf, time::Duration};

use anyhow::Context;
use http::{HeaderValue, header::AUTHORIZATION};
use tonic::{Code, body::Body};
use tower::{ServiceExt, util::BoxCloneSyncService};
use umbel_control_api::Control;
use umbel_coordinator::Coordinator;
use umbel_net::{ClientTls, Connector, ForwardProxy, Ping};
use umbel_server::state_dir::{
    secrets::{Secrets, read_token, with_password},
    server_file::ServerFile,
    storage::database_of,
};
use umbel_store::Database;
use umbel_wire::umbel::{GetServerRequest, REVISION, operator_client::OperatorClient};

use crate::{Status, usage};

const PING: Ping = Ping { every: Duration::from_secs(20), timeout: Duration::from_secs(20) };
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Which server")]
pub struct Target {
    /// The server's state directory
    #[arg(long, global = true, env = "UMBEL_DIR", default_value = ".umbel")]
    pub dir: PathBuf,
    /// The server's Control API, in place of the address in --dir
    #[arg(long, global = true, value_name = "HOST:PORT")]
    pub server: Option<String>,
    /// Connect to --server without TLS
    #[arg(long, global = true)]
    pub insecure: bool,
    /// The CA to trust [default: that of --dir, or the system's]
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "insecure")]
    pub root_certificates: Option<PathBuf>,
    /// A file with your token [default: the variable UMBEL_TOKEN, or the admin token in --dir]
    #[arg(long, global = true, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// The database to read when no server is running, if --dir does not lead to it (Postgres)
    #[arg(long, global = true, env = "UMBEL_DATABASE", hide_env_values = true)]
    pub database: Option<String>,
    #[command(flatten)]
    pub password: DatabasePassword,
    /// Its server lasts only as long as a job, so it is no news that none is running.
    #[arg(skip)]
    pub is_hosted: bool,
}

#[derive(Clone, Default, clap::Args)]
pub struct DatabasePassword {
    /// A file with the password for a postgres:// URL
    #[arg(long, global = true, env = "UMBEL_DATABASE_PASSWORD_FILE", value_name = "FILE")]
    pub database_password_file: Option<PathBuf>,
}

impl DatabasePassword {
    pub fn apply(&self, database: Database) -> anyhow::Result<Database> {
        with_password(database, self.database_password_file.as_deref())
    }
}

pub struct Location {
    pub address: String,
    pub tls: Option<ClientTls>,
    /// The server that is expected there, if a state directory names one.
    pub instance: Option<String>,
}

type ApiTransport = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, tonic::Status>;
pub type ApiClient = OperatorClient<ApiTransport>;

pub struct Session {
    pub api: ApiClient,
    /// Set when no server is running, and the calls are answered from its database.
    pub stored: Option<Coordinator>,
}

fn over(transport: ApiTransport) -> ApiClient {
    OperatorClient::new(transport).max_decoding_message_size(usize::MAX)
}

fn api(channel: umbel_net::Client, token: Option<HeaderValue>) -> ApiClient {
    let signed = channel.map_request(move |mut request: http::Request<Body>| {
        request.headers_mut().extend(token.clone().map(|token| (AUTHORIZATION, token)));
        request
    });
    let answered = signed.map_response(|response| response.map(Body::new));
    over(ApiTransport::new(
        answered.map_err(|error| tonic::Status::unavailable(root_cause(&*error))),
    ))
}

pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

impl Target {
    /// The server that `--local` or `--slurm` starts in `dir`. A token or a database that was
    /// given is meant for another.
    pub fn at(&self, dir: PathBuf) -> Self {
        let token_file = Some(Secrets(&dir).admin_token());
        let database = self.database.clone().filter(|_| database_of(&dir).is_none());
        Self { dir, token_file, database, is_hosted: true, ..self.clone() }
    }

    /// The admin token of a state directory goes only to that directory's server.
    pub fn token(&self) -> anyhow::Result<Option<HeaderValue>> {
        let admin = Secrets(&self.dir).admin_token();
        let token = match (&self.token_file, env::var("UMBEL_TOKEN")) {
            (Some(file), _) => read_token(file)?,
            (None, Ok(token)) => token.trim().to_owned(),
            (None, Err(_)) if self.server.is_none() && admin.exists() => read_token(&admin)?,
            (None, Err(_)) => return Ok(None),
        };
        let mut value = HeaderValue::try_from(format!("Bearer {token}"))
            .context("UMBEL_TOKEN is not a token")?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    pub fn locate(&self) -> anyhow::Result<Location> {
        let roots = self.root_certificates.as_deref();
        let (address, tls, instance) = match &self.server {
            Some(address) => (
                address.clone(),
                (!self.insecure).then(|| ClientTls::trusting(roots)).transpose(),
                None,
            ),
            None => {
                let absent = |error| {
                    Status::Unreachable.because(format!("no server is running here ({error})"))
                };
                let file = ServerFile::read(&self.dir).map_err(absent)?;
                (file.reach(&file.addresses.control), file.client_tls(roots), Some(file.instance))
            }
        };
        let tls = tls.map_err(usage)?;
        Ok(Location { address, tls, instance })
    }

    /// Connects and puts a first question. If that fails or takes long, the server is unreachable.
    pub async fn ask<T>(
        &self,
        Location { address, tls, .. }: &Location,
        question: impl AsyncFnOnce(umbel_net::Client) -> Result<T, String>,
    ) -> anyhow::Result<T> {
        let hint = if tls.is_some() && self.server.is_some() {
            " (for a server without TLS, add --insecure)"
        } else {
            ""
        };
        if address.parse::<http::uri::Authority>().is_err() {
            return Err(usage(format!("`{address}` is not a HOST:PORT address")));
        }
        let connector = Connector {
            address: address.clone(),
            tls: tls.clone(),
            // A server whose state directory is at hand is on this host or this cluster.
            proxy: self.server.as_deref().and_then(ForwardProxy::for_address),
            ping: Some(PING),
            ..Connector::default()
        };
        let unreachable = |rest| {
            Status::Unreachable.because(format!("cannot reach the server at {address}{rest}"))
        };
        let (stream, way) =
            connector.dial().await.map_err(|error| unreachable(format!(": {error}")))?;
        let asking = async {
            question(connector.handshake(stream).await.map_err(|error| root_cause(&error))?).await
        };
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, asking).await;
        let answer = answer.unwrap_or_else(|_| Err("it does not answer".to_owned()));
        answer.map_err(|cause| unreachable(format!("{way}: {cause}{hint}")))
    }

    pub async fn connect(&self) -> anyhow::Result<Session> {
        let location = self.locate()?;
        let token = self.token().map_err(usage)?;
        self.ask(&location, async |channel| {
            let server = api(channel.clone(), None)
                .get_server(GetServerRequest { revision: REVISION })
                .await;
            let server = server.map_err(|status| status.message().to_owned())?;
            match &location.instance {
                _ if server.get_ref().revision != REVISION => Err(format!(
                    "it is another release of Umbel ({}); use the umbel command that came with it",
                    server.get_ref().version
                )),
                Some(instance) if *instance != server.get_ref().instance => {
                    Err(format!("the server there is not the one of {}", self.dir.display()))
                }
                _ => Ok(Session { api: api(channel, token), stored: None }),
            }
        })
        .await
    }

    /// Whether this error of [`Self::connect`] leaves the state directory as a way to read.
    pub fn may_read_instead(&self, error: &anyhow::Error) -> bool {
        Status::of(error) == Status::Unreachable && self.server.is_none()
    }

    pub fn stored_database(&self) -> anyhow::Result<Option<Database>> {
        let named = self.database.as_deref().map(Database::parse).transpose()?;
        let named = named.map(|database| self.password.apply(database)).transpose()?;
        Ok(named.or_else(|| database_of(&self.dir)))
    }

    /// For commands that only read: with no server running, they use its database.
    pub async fn connect_or_read(&self) -> anyhow::Result<Session> {
        let absent = match self.connect().await {
            Err(error) if self.may_read_instead(&error) => error,
            other => return other,
        };
        let Some(database) = self.stored_database()? else { return Err(absent) };
        let coordinator = Coordinator::open_read_only(&database).await.map_err(|error| {
            Status::Unreachable
                .because(format!("{absent}, and its database cannot be read: {error}"))
        })?;
        let router = std::sync::Arc::new(Control::read_only(coordinator.clone())).router();
        let transport =
            ApiTransport::new(tower::service_fn(move |request: http::Request<Body>| {
                let answer = router.clone().oneshot(request);
                async { answer.await.map(|r| r.map(Body::new)).map_err(|never| match never {}) }
            }));
        Ok(Session { api: over(transport), stored: Some(coordinator) })
    }

    /// Makes one call that only reads.
    pub async fn read<T>(
        &self,
        call: impl AsyncFnOnce(&mut ApiClient) -> Result<tonic::Response<T>, tonic::Status>,
    ) -> anyhow::Result<T> {
        self.read_with(async |api| answer(call(api).await)).await
    }

    /// Makes any number of calls that only read.
    pub async fn read_with<T>(
        &self,
        calls: impl AsyncFnOnce(&mut ApiClient) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.with_session(async |session| {
            if session.stored.is_some() {
                self.tell_of_absence();
            }
            calls(&mut session.api).await
        })
        .await
    }

    /// Like [`Self::read`], but gives no notice if no server is running.
    pub async fn read_quietly<T>(
        &self,
        call: impl AsyncFnOnce(&mut ApiClient) -> Result<tonic::Response<T>, tonic::Status>,
    ) -> anyhow::Result<T> {
        self.with_session(async |session| answer(call(&mut session.api).await)).await
    }

    pub async fn with_session<T>(
        &self,
        calls: impl AsyncFnOnce(&mut Session) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut session = self.connect_or_read().await?;
        let result = calls(&mut session).await;
        session.close().await;
        result
    }

    pub fn tell_of_absence(&self) {
        if !self.is_hosted {
            eprintln!("no server is running; this is what it last stored");
        }
    }
}

impl Session {
    pub async fn close(self) {
        if let Some(coordinator) = self.stored {
            coordinator.history().close().await;
        }
    }
}

pub fn answer<T>(result: Result<tonic::Response<T>, tonic::Status>) -> anyhow::Result<T> {
    result.map(tonic::Response::into_inner).map_err(refusal)
}

pub fn refusal(status: tonic::Status) -> anyhow::Error {
    let exit = match status.code() {
        // A broken connection shows as any of these.
        Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal => Status::Unreachable,
        Code::NotFound
        | Code::InvalidArgument
        | Code::FailedPrecondition
        | Code::ResourceExhausted => Status::Usage,
        _ => Status::Failed,
    };
    exit.because(status.message())
}

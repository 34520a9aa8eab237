//! Maps paths to handlers, and admits each caller before its body is read.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Instant,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri, header::HOST};
use http_body_util::BodyExt;
use prost::Message;
use tower::BoxError;
use umbel_wire::{Audience, Fault, FaultKind, flower::releases};

use crate::{
    Body, Call, Connection, Incoming, Protocol, Reply,
    metrics::METRICS,
    outgoing::{full, typed},
    refusal,
};

/// A group of calls with one kind of caller.
pub trait Api: Send + Sync + 'static {
    type Caller: Send + 'static;
    const AUDIENCE: Audience;

    fn admit(&self, call: &Call) -> Result<Self::Caller, Fault>;

    /// For a caller whose right to be here can end while its call is open.
    fn expulsion(&self, _: &Self::Caller) -> Option<Expulsion> {
        None
    }
}

/// Completes when a call must end, with the refusal that ends it.
pub type Expulsion = BoxFuture<'static, Fault>;

/// A call's name and the size limit of its request.
#[derive(Clone, Copy)]
pub struct Rpc {
    name: &'static str,
    limit: usize,
}

impl Rpc {
    pub fn limited(name: &'static str, limit: usize) -> Self {
        Self { name, limit }
    }
}

impl From<&'static str> for Rpc {
    fn from(name: &'static str) -> Self {
        Self::limited(name, 64 << 10)
    }
}

type Handler = Arc<dyn Fn(Call, Body) -> BoxFuture<'static, Response<Body>> + Send + Sync>;
type Getter = Arc<dyn Fn(&Call, &Uri) -> BoxFuture<'static, Response<Body>> + Send + Sync>;
type HealthCheck = Arc<dyn Fn() -> Result<(), Fault> + Send + Sync>;

/// Builds the routes of one service.
pub struct Routes<A> {
    api: Arc<A>,
    grpc_service: &'static str,
    http_prefix: Option<&'static str>,
    handlers: HashMap<String, Handler>,
}

impl<A: Api> Routes<A> {
    pub fn new(api: Arc<A>, grpc_service: &'static str) -> Self {
        Self { api, grpc_service, http_prefix: None, handlers: HashMap::new() }
    }

    /// Also serves the calls that follow at `<prefix>/<name in kebab case>`.
    pub fn over_http(mut self, prefix: &'static str) -> Self {
        self.http_prefix = Some(prefix);
        self
    }

    pub fn unary<Req, Res, F>(
        self,
        rpc: impl Into<Rpc>,
        handler: impl Fn(Arc<A>, A::Caller, Req) -> F + Copy + Send + Sync + 'static,
    ) -> Self
    where
        Req: Message + Default,
        Res: Message,
        F: Future<Output = Result<Res, Fault>> + Send,
    {
        self.replying(rpc, move |api, caller, request| {
            handler(api, caller, request).map(|result| result.map(|res| Reply::message(&res)))
        })
    }

    /// A handler that shapes its own reply, such as a stream.
    pub fn replying<Req, F>(
        self,
        rpc: impl Into<Rpc>,
        handler: impl Fn(Arc<A>, A::Caller, Req) -> F + Copy + Send + Sync + 'static,
    ) -> Self
    where
        Req: Message + Default,
        F: Future<Output = Result<Reply, Fault>> + Send,
    {
        let Rpc { name, limit } = rpc.into();
        self.raw(name, move |api, caller, incoming: Incoming| async move {
            let request = incoming.decode(limit).await?;
            handler(api, caller, request).await
        })
    }

    /// A handler that reads its request piece by piece.
    pub fn raw<F>(
        mut self,
        name: &'static str,
        handler: impl Fn(Arc<A>, A::Caller, Incoming) -> F + Copy + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Reply, Fault>> + Send,
    {
        let api = self.api.clone();
        let service = self.grpc_service.rsplit('.').next().unwrap_or_default();
        // Only a call that is made gets a series.
        let timer = Arc::new(OnceLock::new());
        let handler: Handler = Arc::new(move |call, body| {
            let (began, timer) = (Instant::now(), timer.clone());
            let caller = api.admit(&call);
            let Call { protocol, connection, .. } = call;
            let peer = connection.peer;
            let api = api.clone();
            Box::pin(async move {
                let answer = async {
                    let caller = match caller {
                        Ok(caller) => caller,
                        Err(fault) => {
                            Incoming::discard(connection, body);
                            return Err(fault);
                        }
                    };
                    let expulsion = api.expulsion(&caller);
                    let reply = async {
                        let incoming = Incoming::open(protocol, connection, body).await?;
                        handler(api, caller, incoming).await
                    };
                    let Some(mut expulsion) = expulsion else { return reply.await };
                    tokio::select! {
                        // A call that revokes its own token still gets its answer.
                        biased;
                        reply = reply => Ok(reply?.until(expulsion)),
                        fault = &mut expulsion => Err(fault),
                    }
                };
                let answer = answer.await;
                let timer =
                    timer.get_or_init(|| METRICS.call_seconds.with_label_values(&[service, name]));
                timer.observe(began.elapsed().as_secs_f64());
                match answer {
                    Ok(reply) => reply.into_response(protocol, A::AUDIENCE),
                    Err(fault) => {
                        log_refusal(name, peer, &fault);
                        refusal(&fault, protocol, A::AUDIENCE)
                    }
                }
            })
        });
        if let Some(prefix) = self.http_prefix {
            self.handlers.insert(format!("{prefix}/{}", kebab(name)), handler.clone());
        }
        self.handlers.insert(format!("/{}/{name}", self.grpc_service), handler);
        self
    }
}

/// Clients often exit without showing why they were refused, so the server's log must.
fn log_refusal(call: &str, peer: SocketAddr, fault: &Fault) {
    use FaultKind::*;
    METRICS.refusals.with_label_values(&[kebab(&format!("{:?}", fault.kind))]).inc();
    match fault.kind {
        RunOver | UnknownRun | UnknownNode | UnknownFederation | UnknownCampaign
        | AlreadyFinished | Unavailable => {
            tracing::debug!("refused {call} from {peer}: {fault}");
        }
        Malformed | TooLarge | NoSpace | Unauthenticated | Forbidden | BadApp | Conflict
        | Unsupported => {
            tracing::warn!("refused {call} from {peer}: {fault}");
        }
    }
}

fn kebab(name: &str) -> String {
    let mut path = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && !path.is_empty() {
            path.push('-');
        }
        path.push(letter.to_ascii_lowercase());
    }
    path
}

/// All that one listener serves.
#[derive(Clone, Default)]
pub struct Router {
    handlers: Arc<HashMap<String, Handler>>,
    health: Option<HealthCheck>,
    /// Fixed texts, by the prefix of their paths.
    pages: Arc<Vec<(&'static str, &'static str)>>,
    /// Handlers of GET requests.
    getters: Arc<Vec<(&'static str, Getter)>>,
}

impl Router {
    pub fn with<A>(mut self, routes: Routes<A>) -> Self {
        Arc::make_mut(&mut self.handlers).extend(routes.handlers);
        self
    }

    /// For a dialect that gives known paths another meaning, and is told by its headers.
    pub fn with_if<A>(mut self, applies: fn(&HeaderMap) -> bool, routes: Routes<A>) -> Self {
        let handlers = Arc::make_mut(&mut self.handlers);
        for (path, special) in routes.handlers {
            let usual = handlers.remove(&path).unwrap_or_else(|| special.clone());
            let choose = move |call: Call, body| match applies(&call.headers) {
                true => special(call, body),
                false => usual(call, body),
            };
            handlers.insert(path, Arc::new(choose));
        }
        self
    }

    pub fn merge(mut self, other: &Router) -> Self {
        let handlers = other.handlers.iter().map(|(path, handler)| (path.clone(), handler.clone()));
        Arc::make_mut(&mut self.handlers).extend(handlers);
        self.health = self.health.or_else(|| other.health.clone());
        Arc::make_mut(&mut self.pages).extend(&*other.pages);
        Arc::make_mut(&mut self.getters).extend_from_slice(&other.getters);
        self
    }

    pub fn with_page(mut self, prefix: &'static str, text: &'static str) -> Self {
        Arc::make_mut(&mut self.pages).push((prefix, text));
        self
    }

    /// Serves GET on a path, or on all below a folder such as `/outputs/`. The handler admits its caller itself.
    pub fn with_get(
        mut self,
        path: &'static str,
        handler: impl Fn(&Call, &Uri) -> BoxFuture<'static, Response<Body>> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.getters).push((path, Arc::new(handler)));
        self
    }

    /// The paths of all calls.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.handlers.keys().map(String::as_str)
    }

    /// Serves `GET /health`.
    pub fn with_health(
        mut self,
        check: impl Fn() -> Result<(), Fault> + Send + Sync + 'static,
    ) -> Self {
        self.health = Some(Arc::new(check));
        self
    }

    fn unrouted(&self, method: &Method, path: &str, call: &Call) -> Response<Body> {
        let fault = match &self.health {
            Some(check) if path == "/health" => match check() {
                Ok(()) => return Response::new(Body::default()),
                Err(fault) => fault,
            },
            _ if method != Method::POST => {
                if let Some((_, text)) =
                    self.pages.iter().find(|(prefix, _)| path.starts_with(prefix))
                {
                    return typed("text/plain", full(*text));
                }
                let mut response = Response::new(full("Umbel has no page here.\n"));
                *response.status_mut() = StatusCode::NOT_FOUND;
                return response;
            }
            _ => {
                let fault = releases::unserved(path);
                log_refusal("a call", call.connection.peer, &fault);
                fault
            }
        };
        refusal(&fault, call.protocol, Audience::Operator)
    }
}

impl<B> tower::Service<Request<B>> for Router
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut parts, body) = request.into_parts();
        // A call made inside the process has no connection.
        let connection = (parts.extensions.remove())
            .unwrap_or_else(|| Connection::new((Ipv4Addr::LOCALHOST, 0).into()));
        let host = || parts.headers.get(HOST)?.as_bytes().try_into().ok();
        let authority = parts.uri.authority().cloned().or_else(host);
        let call = Call {
            authority,
            protocol: Protocol::of(&parts.headers),
            headers: parts.headers,
            connection,
        };
        let body = body.map_err(Into::into).boxed_unsync();
        match self.handlers.get(parts.uri.path()).filter(|_| parts.method == Method::POST) {
            Some(handler) => handler(call, body).map(Ok).boxed(),
            None => {
                Incoming::discard(call.connection.clone(), body);
                let path = parts.uri.path();
                let covers = |served: &str| {
                    path == served
                        || (served != "/" && served.ends_with('/') && path.starts_with(served))
                };
                if let Some((_, get)) = self.getters.iter().find(|(served, _)| covers(served))
                    && parts.method == Method::GET
                {
                    return get(&call, &parts.uri).map(Ok).boxed();
                }
                std::future::ready(Ok(self.unrouted(&parts.method, path, &call))).boxed()
            }
        }
    }
}

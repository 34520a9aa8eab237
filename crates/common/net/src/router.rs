//! Maps paths to handlers.

use std::{
    collections::HashMap,
    convert::Infallible,
    error::Error as _,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use prost::Message;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneSyncService};
use umbel_wire::{Audience, Fault, flower::releases};

use crate::{
    Api, Body, Call, Incoming, Protocol, Reply,
    layers::{Admit, Observe, Operation},
    outgoing::prefix,
    refusal,
    refusals::{log_refusal, penalise},
};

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

type Endpoint = BoxCloneSyncService<(Call, Body), Response<Body>, Infallible>;

/// Builds the routes of one service.
pub struct Routes<A> {
    api: Arc<A>,
    grpc_service: &'static str,
    http_prefix: Option<&'static str>,
    handlers: HashMap<String, Endpoint>,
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
        handler: impl Fn(A::Caller, Req) -> F + Copy + Send + Sync + 'static,
    ) -> Self
    where
        Req: Message + Default + 'static,
        Res: Message + 'static,
        F: Future<Output = Result<Res, Fault>> + Send + 'static,
    {
        self.replying(rpc, move |caller, request| {
            handler(caller, request).map(|result| result.map(|res| Reply::message(&res)))
        })
    }

    /// A handler that shapes its own reply, such as a stream.
    pub fn replying<Req, F>(
        self,
        rpc: impl Into<Rpc>,
        handler: impl Fn(A::Caller, Req) -> F + Copy + Send + Sync + 'static,
    ) -> Self
    where
        Req: Message + Default + 'static,
        F: Future<Output = Result<Reply, Fault>> + Send + 'static,
    {
        let Rpc { name, limit } = rpc.into();
        self.raw(name, move |caller, incoming: Incoming| async move {
            let request = incoming.decode(limit).await?;
            handler(caller, request).await
        })
    }

    /// A handler that reads its request piece by piece.
    pub fn raw<F>(
        self,
        name: &'static str,
        handler: impl Fn(A::Caller, Incoming) -> F + Copy + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Reply, Fault>> + Send + 'static,
    {
        self.add(
            name,
            Operation::new(service_fn(move |(caller, protocol, incoming)| {
                handler(caller, incoming)
                    .map(move |reply| Ok(reply?.into_response(protocol, A::AUDIENCE)))
            })),
        )
    }

    /// Serves these calls of a server that tonic has generated. Its methods get their caller with [`admitted`].
    pub fn generated<S>(self, server: S, calls: impl IntoIterator<Item: Into<Rpc>>) -> Self
    where
        S: Service<
                Request<Full<Bytes>>,
                Response = Response<tonic::body::Body>,
                Error = Infallible,
                Future: Send,
            > + Clone
            + Send
            + Sync
            + 'static,
    {
        calls.into_iter().map(Into::into).fold(self, |routes, Rpc { name, limit }| {
            let (server, path) = (server.clone(), format!("/{}/{name}", routes.grpc_service));
            routes.add(
                name,
                Operation::new(service_fn(
                    move |(caller, _, incoming): (A::Caller, Protocol, Incoming)| {
                        let (server, request) =
                            (server.clone(), Request::post(&path).extension(Arc::new(caller)));
                        async move {
                            // It is read here, so that it is held to the same limits as any other request.
                            let message = incoming.rest(limit).await?;
                            let framed = [&prefix(message.len() as u32)[..], &message].concat();
                            let request = request.body(framed.into()).map_err(Fault::malformed)?;
                            let Ok(response) = server.oneshot(request).await;
                            let Some(status) = response.extensions().get::<tonic::Status>() else {
                                return Ok(
                                    response.map(|body| body.map_err(Into::into).boxed_unsync())
                                );
                            };
                            let fault =
                                status.source().and_then(|source| source.downcast_ref().cloned());
                            // Any other status is tonic's own, about a request that it cannot decode.
                            Err(fault.unwrap_or_else(|| Fault::malformed(status.message())))
                        }
                    },
                )),
            )
        })
    }

    fn add(mut self, name: &'static str, operation: Operation<A::Caller>) -> Self {
        let service = self.grpc_service.rsplit('.').next().unwrap_or_default();
        let layered = ServiceBuilder::new()
            .layer_fn(|inner| Observe {
                service,
                name,
                audience: A::AUDIENCE,
                timer: Arc::default(),
                inner,
            })
            .layer_fn(|inner| Admit { api: self.api.clone(), inner })
            .service(operation);
        let endpoint = Endpoint::new(layered);
        if let Some(prefix) = self.http_prefix {
            self.handlers.insert(format!("{prefix}/{}", kebab(name)), endpoint.clone());
        }
        self.handlers.insert(format!("/{}/{name}", self.grpc_service), endpoint);
        self
    }
}

/// The caller and the message of a request that came through [`Routes::generated`].
pub fn admitted<Caller: Send + Sync + 'static, M>(mut request: tonic::Request<M>) -> (Caller, M) {
    let caller = request.extensions_mut().remove::<Arc<Caller>>().and_then(Arc::into_inner);
    (caller.expect("the route has admitted a caller of this type"), request.into_inner())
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
    handlers: Arc<HashMap<String, Endpoint>>,
    /// For requests other than POST. A page's handler admits its caller itself.
    pages: axum::Router,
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
            let both =
                Arc::new([handlers.remove(&path).unwrap_or_else(|| special.clone()), special]);
            let choose = move |(call, body): (Call, Body)| {
                both[usize::from(applies(&call.headers))].clone().call((call, body))
            };
            handlers.insert(path, Endpoint::new(service_fn(choose)));
        }
        self
    }

    pub fn with_pages(self, pages: axum::Router) -> Self {
        Self { pages: self.pages.merge(pages), ..self }
    }

    pub fn merge(mut self, other: Router) -> Self {
        Arc::make_mut(&mut self.handlers).extend(Arc::unwrap_or_clone(other.handlers));
        self.with_pages(other.pages)
    }

    /// The paths of all calls.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.handlers.keys().map(String::as_str)
    }
}

impl<B> Service<Request<B>> for Router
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
        let body = body.map_err(Into::into).boxed_unsync();
        if parts.method != Method::POST {
            let connection = Call::take(&mut parts.clone()).connection;
            let peer = connection.peer;
            Incoming::discard(connection, body);
            let page = self.pages.call(Request::from_parts(parts, Body::default()));
            return Box::pin(async move {
                let Ok(response) = page.await;
                if response.status() == StatusCode::UNAUTHORIZED {
                    penalise(peer).await;
                }
                Ok(page_or_explanation(response))
            });
        }
        let (call, path) = (Call::take(&mut parts), parts.uri.path());
        if let Some(endpoint) = self.handlers.get(path) {
            return endpoint.clone().call((call, body));
        }
        let fault = releases::unserved(path);
        log_refusal("a call", call.connection.peer, &fault);
        Incoming::discard(call.connection, body);
        std::future::ready(Ok(refusal(&fault, call.protocol, Audience::Operator))).boxed()
    }
}

/// axum's own answer to an unknown path is empty, which would not tell who is listening.
fn page_or_explanation(response: axum::response::Response) -> Response<Body> {
    if response.status() == StatusCode::NOT_FOUND && http_body::Body::is_end_stream(response.body())
    {
        let mut response = Response::new(crate::full("Umbel has no page here.\n"));
        *response.status_mut() = StatusCode::NOT_FOUND;
        return response;
    }
    response.map(|body| body.map_err(Into::into).boxed_unsync())
}

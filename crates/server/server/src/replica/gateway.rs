//! Takes each call to the owner, wherever that is, and holds it while there is none.

use std::{collections::HashSet, convert::Infallible, sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response, StatusCode, Version, header::CONNECTION};
use http_body::Body as _;
use http_body_util::{BodyExt, Full};
use tokio::time::{Instant, sleep, timeout};
use tower::{Service, service_fn};
use umbel_net::{Body, Connection, Handler, Incoming, Protocol, Router, add_delay, refusal};
use umbel_wire::{Audience, Fault};

use crate::replica::{
    contact::CallOrigin,
    uplink::{RETRY_PAUSE, Uplink},
    view::{KnownOwner, Local, Replica},
};

/// Flower's HTTP clients give up on a call after 30 s.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// A ServerApp reports its result once and exits, whatever the answer. So the retries are made here.
const RESULT_PATH: &str = "/v1/runtime/push-task-output";
const RESULT_BYTES: usize = 256 << 10;

/// How the calls of one connection reach the owner. Kept in its memo, and so dropped with it.
#[derive(Clone)]
enum Route {
    /// What the APIs remember about a connection holds for one generation.
    Here(Arc<Local>, Arc<Connection>),
    There(Uplink),
}

/// A call on its way to the owner.
struct ForwardedCall {
    replica: Replica,
    connection: Arc<Connection>,
    origin: CallOrigin,
    protocol: Protocol,
}

impl Replica {
    /// What a listener of this name serves. `own` answers its calls and `/health` on this replica.
    pub fn gateway(&self, listener: String, own: Router) -> impl Handler + use<> {
        let own_paths: Arc<HashSet<_>> = Arc::new(own.paths().map(str::to_owned).collect());
        let replica = self.clone();
        service_fn(move |request: Request<hyper::body::Incoming>| {
            let path = request.uri().path();
            let own =
                (path.starts_with("/health") || own_paths.contains(path)).then(|| own.clone());
            let (replica, listener) = (replica.clone(), listener.clone());
            async move {
                if request.uri().path() == "/health/owner" {
                    return Ok(replica.ownership());
                }
                if let Some(mut own) = own {
                    return own.call(request).await;
                }
                let origin = CallOrigin { caller: connection_of(&request).peer, listener };
                let is_http1 = request.version() < Version::HTTP_2;
                let mut response = replica.answer(request, Ok(origin)).await;
                // The client's next call must not meet a connection that is about to be closed.
                let is_refused = response.status() == StatusCode::SERVICE_UNAVAILABLE;
                if is_http1 && (is_refused || replica.is_leaving()) {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok(response)
            }
        })
    }

    /// What the replica port serves. An owner that has just handed over passes calls on in its turn,
    /// and only ever to a later generation, so none goes in a circle.
    pub fn port(&self) -> impl Handler + use<> {
        let replica = self.clone();
        service_fn(move |request: Request<hyper::body::Incoming>| {
            let (replica, origin) = (replica.clone(), replica.0.contact.admit(request.headers()));
            async move { Ok::<_, Infallible>(replica.answer(request, origin).await) }
        })
    }

    fn ownership(&self) -> Response<Body> {
        match &*self.0.owner.borrow() {
            KnownOwner::Here(local) if local.lease.is_valid() => Response::default(),
            _ => refusal(
                &Fault::unavailable("this replica is not the owner"),
                Protocol::Http,
                Audience::Operator,
            ),
        }
    }

    async fn answer(
        &self,
        request: Request<hyper::body::Incoming>,
        origin: Result<CallOrigin, Fault>,
    ) -> Response<Body> {
        let (connection, protocol) = (connection_of(&request), Protocol::of(request.headers()));
        let request = request.map(|body| body.map_err(Into::into).boxed_unsync());
        let outcome = async {
            let call =
                ForwardedCall { replica: self.clone(), connection, origin: origin?, protocol };
            match is_result(&request) {
                true => call.insist(request).await,
                false => call.deliver(request).await,
            }
        };
        outcome.await.unwrap_or_else(|fault| refusal(&fault, protocol, Audience::Operator))
    }
}

fn connection_of<B>(request: &Request<B>) -> Arc<Connection> {
    request.extensions().get::<Arc<Connection>>().expect("the listener adds it").clone()
}

/// It is read before its caller is admitted, so only where a connection carries one call at a time.
fn is_result(request: &Request<Body>) -> bool {
    request.uri().path() == RESULT_PATH
        && request.version() == Version::HTTP_11
        && request.body().size_hint().exact().is_some_and(|len| len <= RESULT_BYTES as u64)
}

impl ForwardedCall {
    /// One attempt, made as soon as there is an owner.
    async fn deliver(&self, mut request: Request<Body>) -> Result<Response<Body>, Fault> {
        let began = Instant::now();
        match self.await_route().await {
            Ok(route) => {
                add_delay(request.headers_mut(), began.elapsed());
                self.send(route, request).await
            }
            Err(fault) => {
                Incoming::discard(self.connection.clone(), request.into_body());
                // Another replica may be better off, and a client stays with the one that it has.
                self.connection.hang_up();
                Err(fault)
            }
        }
    }

    async fn insist(&self, request: Request<Body>) -> Result<Response<Body>, Fault> {
        let (head, body) = request.into_parts();
        let incoming = Incoming::open(self.protocol, self.connection.clone(), body).await?;
        let bytes = incoming.rest(RESULT_BYTES).await?;
        let until = Instant::now() + LONGEST_WAIT;
        loop {
            let body = Full::new(bytes.clone()).map_err(|never| match never {}).boxed_unsync();
            let request = Request::from_parts(head.clone(), body);
            let outcome = async { self.send(self.await_route().await?, request).await }.await;
            let is_final =
                outcome.as_ref().is_ok_and(|r| r.status() != StatusCode::SERVICE_UNAVAILABLE);
            if is_final || Instant::now() > until {
                return outcome;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn send(
        &self,
        route: Route,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Fault> {
        let (local, connection) = match route {
            Route::Here(local, connection) => (local, connection),
            Route::There(uplink) => return uplink.send(request, &self.origin).await,
        };
        let listener = &self.origin.listener;
        let Some(router) = local.routers.get(listener) else {
            Incoming::discard(connection, request.into_body());
            return Err(Fault::unavailable(format!(
                "the owner has no listener for {listener}; give all replicas the same address flags"
            )));
        };
        request.extensions_mut().insert(connection);
        let Ok(response) = router.clone().call(request).await;
        // Checked last, since the process may have been frozen at any point before.
        if !local.lease.vouches() {
            return Err(lapsed());
        }
        Ok(response)
    }

    /// Waits long enough for a takeover. The command line does not retry, so it must not be refused.
    async fn await_route(&self) -> Result<Route, Fault> {
        let until = Instant::now() + LONGEST_WAIT.min(self.replica.0.options.lease * 2);
        let mut view = self.replica.0.owner.subscribe();
        loop {
            let owner = view.borrow_and_update().clone();
            let found = tokio::select! {
                biased;
                found = self.route_to(owner) => found,
                _ = view.changed() => continue,
            };
            // A replica that is cut off would not hear of the takeover.
            if found.is_ok() || Instant::now() > until || self.replica.is_cut_off() {
                return found;
            }
            let _ = timeout(RETRY_PAUSE, view.changed()).await;
        }
    }

    async fn route_to(&self, owner: KnownOwner) -> Result<Route, Fault> {
        let known = || self.connection.memo.lock().get::<Route>().cloned();
        let leads_there = |route: &Route| match (route, &owner) {
            (Route::Here(known, _), KnownOwner::Here(local)) => Arc::ptr_eq(known, local),
            (Route::There(uplink), KnownOwner::There(remote)) => uplink.leads_to(remote),
            _ => false,
        };
        let route = match (&owner, known().filter(leads_there)) {
            (KnownOwner::Nobody(reason), _) => return Err(Fault::unavailable(reason)),
            (KnownOwner::Here(local), _) if !local.lease.is_valid() => return Err(lapsed()),
            (_, Some(route)) => return Ok(route),
            (KnownOwner::Here(local), None) => {
                Route::Here(local.clone(), self.connection.on_behalf_of(self.origin.caller))
            }
            // Boxed, so that every held call does not carry the buffers of a handshake.
            (KnownOwner::There(remote), None) => Route::There(Box::pin(remote.connect()).await?),
        };
        // Another call of this connection may have been quicker.
        let mut memo = self.connection.memo.lock();
        let route = memo.remove::<Route>().filter(leads_there).unwrap_or(route);
        memo.insert(route.clone());
        Ok(route)
    }
}

fn lapsed() -> Fault {
    Fault::unavailable(umbel_store::Error::Lapsed)
}

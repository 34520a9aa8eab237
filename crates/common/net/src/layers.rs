//! The two layers around every handler. [`Observe`] times and logs a call, and [`Admit`] lets its
//! caller in.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Instant,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use http::Response;
use http_body::Body as _;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use prometheus::Histogram;
use tower::{Service, ServiceExt, util::BoxCloneSyncService};
use tracing::Instrument;
use umbel_wire::{Audience, Fault, FaultKind};

use crate::{
    Body, Call, Incoming, Protocol,
    metrics::METRICS,
    outgoing::ending_in_status,
    refusal,
    refusals::{log_refusal, penalise},
};

/// A group of calls with one kind of caller.
pub trait Api: Send + Sync + 'static {
    type Caller: Send + Sync + 'static;
    const AUDIENCE: Audience;

    /// A handler gets only the caller and the request, so the caller holds what the handler needs.
    fn admit(self: &Arc<Self>, call: &Call) -> Result<Self::Caller, Fault>;

    /// For a caller whose credential can end while its call is open.
    fn revocation(&self, _: &Self::Caller) -> Option<Revocation> {
        None
    }
}

/// Calls that anyone may make. Their handlers get a copy of the value.
pub struct Public<T>(pub T);

impl<T: Clone + Send + Sync + 'static> Api for Public<T> {
    type Caller = T;
    const AUDIENCE: Audience = Audience::Operator;

    fn admit(self: &Arc<Self>, _: &Call) -> Result<T, Fault> {
        Ok(self.0.clone())
    }
}

/// Completes when a caller's credential has ended, with the refusal that ends its call.
pub type Revocation = BoxFuture<'static, Fault>;

/// What an admitted call goes to.
pub(crate) type Operation<Caller> =
    BoxCloneSyncService<(Caller, Protocol, Incoming), Response<Body>, Fault>;

pub(crate) struct Admit<A: Api> {
    pub api: Arc<A>,
    pub inner: Operation<A::Caller>,
}

impl<A: Api> Clone for Admit<A> {
    fn clone(&self) -> Self {
        Self { api: self.api.clone(), inner: self.inner.clone() }
    }
}

impl<A: Api> Service<(Call, Body)> for Admit<A> {
    type Response = Response<Body>;
    type Error = Fault;
    type Future = BoxFuture<'static, Result<Response<Body>, Fault>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (call, body): (Call, Body)) -> Self::Future {
        let admitted = self.api.admit(&call);
        let Call { protocol, connection, .. } = call;
        let caller = match admitted {
            Ok(caller) => caller,
            Err(fault) => {
                Incoming::discard(connection, body);
                return std::future::ready(Err(fault)).boxed();
            }
        };
        let (revocation, inner) = (self.api.revocation(&caller), self.inner.clone());
        let answer = async move {
            let incoming = Incoming::open(protocol, connection, body).await?;
            inner.oneshot((caller, protocol, incoming)).await
        };
        let Some(mut revocation) = revocation else { return answer.boxed() };
        Box::pin(async move {
            let response = tokio::select! {
                // A call that revokes its own token still gets its answer.
                biased;
                response = answer => response?,
                fault = &mut revocation => return Err(fault),
            };
            Ok(response.map(|body| {
                let explain = |error: tower::BoxError| {
                    error.downcast().map_or_else(Fault::unavailable, |fault| *fault)
                };
                ending_in_status(until_revoked(body, revocation), protocol, A::AUDIENCE, explain)
            }))
        })
    }
}

/// Breaks a streamed body off at the revocation. A first piece that is ready still goes out, since
/// that is all of an answer that is not a stream.
pub fn until_revoked(body: Body, revocation: Revocation) -> Body {
    if body.size_hint().exact().is_some() {
        return body;
    }
    let start = Some((BodyStream::new(body), revocation, true));
    let frames = stream::unfold(start, async |open| {
        let (mut frames, mut revocation, is_first) = open?;
        let frame = tokio::select! {
            biased;
            frame = frames.next() => frame?,
            fault = &mut revocation => return Some((Err(fault.into()), None)),
        };
        if !is_first
            && frame.as_ref().is_ok_and(|frame| frame.is_data())
            && let Some(fault) = (&mut revocation).now_or_never()
        {
            return Some((Err(fault.into()), None));
        }
        Some((frame, Some((frames, revocation, false))))
    });
    StreamBody::new(frames).boxed_unsync()
}

/// Gives a call its span and its timing, and turns a fault into the refusal that its caller understands.
#[derive(Clone)]
pub(crate) struct Observe<S> {
    pub service: &'static str,
    pub name: &'static str,
    pub audience: Audience,
    /// Only a call that is made gets a series.
    pub timer: Arc<OnceLock<Histogram>>,
    pub inner: S,
}

impl<S> Service<(Call, Body)> for Observe<S>
where
    S: Service<(Call, Body), Response = Response<Body>, Error = Fault, Future: Send + 'static>,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (call, body): (Call, Body)) -> Self::Future {
        let Self { service, name, audience, .. } = *self;
        let (protocol, peer, timer) = (call.protocol, call.connection.peer, self.timer.clone());
        let (began, span) =
            (Instant::now(), tracing::debug_span!("call", service, call = name, %peer));
        let answer = span.in_scope(|| self.inner.call((call, body)));
        let observed = answer.then(move |answer| async move {
            let took = began.elapsed();
            let timer =
                timer.get_or_init(|| METRICS.call_seconds.with_label_values(&[service, name]));
            timer.observe(took.as_secs_f64());
            tracing::trace!("answered after {took:?}");
            let fault = match answer {
                Ok(response) => return Ok(response),
                Err(fault) => fault,
            };
            log_refusal(name, peer, &fault);
            if fault.kind == FaultKind::Unauthenticated {
                penalise(peer).await;
            }
            Ok(refusal(&fault, protocol, audience))
        });
        observed.instrument(span).boxed()
    }
}

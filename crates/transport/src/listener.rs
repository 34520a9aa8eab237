//! Accepts connections and speaks HTTP/1.1 or HTTP/2 on each, as the client chooses.

use std::{convert::Infallible, io, net::SocketAddr, time::Duration};

use http::{Request, Response};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::CancellationToken;
use tower::{Service, ServiceExt};

use crate::{Body, Connection};

/// Binds with room for a whole fleet to reconnect at once.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(16_384)
}

fn http() -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    // This also ends idle connections, so it must outlast the gap between heartbeats.
    builder.http1().timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(300));
    builder
        .http2()
        .timer(TokioTimer::new())
        .adaptive_window(true)
        .max_frame_size(1 << 20)
        // The older strategy API makes one call per node at a time, on one connection.
        .max_concurrent_streams(16_384);
    builder
}

/// Serves until `stop` is cancelled, which also closes the open connections.
pub async fn serve<S>(listener: TcpListener, service: S, stop: CancellationToken)
where
    S: Service<Request<hyper::body::Incoming>, Response = Response<Body>, Error = Infallible>,
    S: Clone + Send + 'static,
    S::Future: Send,
{
    let http = std::sync::Arc::new(http());
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        let (stream, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(500)).await;
                continue;
            }
        };
        // These fail only on a socket that is already closed, which the first read finds out.
        let _ = stream.set_nodelay(true);
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(120));
        let _ = SockRef::from(&stream).set_tcp_keepalive(&keepalive);

        let connection = Connection::new(SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        let service = service.clone();
        let service = hyper::service::service_fn(move |mut request: Request<_>| {
            request.extensions_mut().insert(connection.clone());
            service.clone().oneshot(request)
        });
        let (http, stop) = (http.clone(), stop.child_token());
        tokio::spawn(async move {
            let serving = http.serve_connection(TokioIo::new(stream), service);
            if let Some(Err(error)) = stop.run_until_cancelled(serving).await {
                tracing::debug!("the connection from {peer} ended: {error}");
            }
        });
    }
}

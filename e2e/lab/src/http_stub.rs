//! An HTTP server on loopback that answers as a test says.

use std::{convert::Infallible, net::SocketAddr};

use anyhow::Result;
use axum::{
    Router,
    body::{Body, Bytes},
};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

/// A body of blanks that never ends.
pub fn endless() -> Body {
    Body::from_stream(futures::stream::repeat(Ok::<_, Infallible>(Bytes::from(vec![b' '; 64 << 10]))))
}

/// Serves on loopback, until the returned task is dropped. `routes` is given the address.
pub async fn serve(routes: impl FnOnce(SocketAddr) -> Router) -> Result<(SocketAddr, AbortOnDropHandle<()>)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let server = axum::serve(listener, routes(address));
    Ok((address, AbortOnDropHandle::new(tokio::spawn(async { _ = server.await }))))
}

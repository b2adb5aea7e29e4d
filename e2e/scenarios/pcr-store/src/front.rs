//! Passes a request on, for servers that stand before Trustee.

use std::net::SocketAddr;

use anyhow::Result;
use axum::{
    body::to_bytes,
    extract::Request,
    http::StatusCode,
    response::{IntoResponse, Response},
};

/// The answer of the plain server at `address`, whichever host the request names.
pub async fn relay(address: SocketAddr, request: Request) -> Response {
    try_relay(address, request).await.unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response())
}

async fn try_relay(address: SocketAddr, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let request = http.request(head.method, format!("http://{address}{}", head.uri.path())).headers(head.headers);
    let reply = request.body(to_bytes(body, usize::MAX).await?).send().await?;
    Ok((reply.status(), reply.headers().clone(), reply.bytes().await?).into_response())
}

//! The Kubernetes client: a deadline on every call, no hidden retries, and no write without the Lease.

use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header::DATE};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use jiff::fmt::rfc2822::DateTimeParser;
use kube::{
    Client, Config,
    client::Body,
    config::{KubeConfigOptions, Kubeconfig},
};
use prometheus::IntCounterVec;
use tower::BoxError;

use super::{
    ClusterArgs, NotLeading,
    lease::Leadership,
    managed_fields,
    middleware::{intercept, is_watch},
    redact, throttle,
};
use crate::{bounded, clock};

const CALL_DEADLINE: Duration = Duration::from_secs(30);

/// As an extension of a request, the most bytes that its reply may have.
#[derive(Debug, Clone, Copy)]
pub struct ReplyLimit(pub usize);

/// A client for the cluster that `args` name, whose calls have a deadline and are tried once. Its replies set
/// the [`clock`].
pub async fn connect(args: &ClusterArgs) -> anyhow::Result<Client> {
    let options = KubeConfigOptions { context: args.context.clone(), ..KubeConfigOptions::default() };
    let mut config = match (&args.kubeconfig, &args.context) {
        (Some(path), _) => {
            let file = Kubeconfig::read_from(path).with_context(|| format!("cannot read {}", path.display()))?;
            Config::from_custom_kubeconfig(file, &options).await.context("cannot use the kubeconfig")?
        }
        (None, Some(_)) => Config::from_kubeconfig(&options).await.context("cannot use the kubeconfig")?,
        (None, None) => Config::infer().await.context("found no cluster: set KUBECONFIG or pass --kubeconfig")?,
    };
    // kube would repeat a write for minutes, long after the decision behind it went stale.
    config.default_retry = false;
    let client = Client::try_from(config).context("cannot set up the Kubernetes client")?;
    let client = intercept(client, |client, request| within(CALL_DEADLINE, client, request));
    Ok(intercept(client, with_decodable_times))
}

async fn with_decodable_times(
    client: Client,
    request: Request<Body>,
) -> Result<Response<UnsyncBoxBody<Bytes, kube::Error>>, BoxError> {
    let is_watch = is_watch(&request);
    let response = client.send(request).await?;
    // Any other body has been collected into one chunk.
    let mut watch = (is_watch && response.status().is_success()).then(managed_fields::WatchBody::default);
    let mut clamp = move |chunk| match &mut watch {
        Some(watch) => watch.clamp_times(chunk),
        None => managed_fields::clamp_times(chunk),
    };
    Ok(response.map(|body| body.map_frame(move |frame| frame.map_data(&mut clamp)).boxed_unsync()))
}

/// The deadline covers the whole reply, except for a watch, whose body is meant to last.
async fn within(deadline: Duration, client: Client, request: Request<Body>) -> Result<Response<Body>, BoxError> {
    let streams = is_watch(&request);
    let limit = request.extensions().get().map_or(usize::MAX, |ReplyLimit(bytes)| *bytes);
    let call = async {
        let sent = Instant::now();
        let response = client.send(request).await?;
        if let Some(Ok(date)) = response.headers().get(DATE).map(|date| DateTimeParser::new().parse_timestamp(date)) {
            clock::observe(date, sent);
        }
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            return throttle::too_many_requests(throttle::retry_after(&response));
        }
        if streams {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = bounded::collect(body.into_data_stream(), limit).await?;
        let body = body.ok_or_else(|| format!("the reply has over {limit} bytes"))?;
        let body = if head.status == StatusCode::UNPROCESSABLE_ENTITY { redact::quoted_object(body) } else { body };
        Ok(Response::from_parts(head, body.into()))
    };
    let late = |_| format!("the apiserver did not answer within {}", handover_common::duration::format(deadline));
    tokio::time::timeout(deadline, call).await.map_err(late)?
}

/// Counts requests, and refuses writes unless `leadership` is certain at the moment of sending.
pub(super) fn leader_only(client: Client, leadership: Leadership, requests: IntCounterVec) -> Client {
    intercept(client, move |client, request| {
        let (leadership, requests) = (leadership.clone(), requests.clone());
        async move {
            let method = request.method().clone();
            if method != Method::GET && !leadership.is_certain() {
                return Err(NotLeading.into());
            }
            let verb = if is_watch(&request) { "WATCH" } else { method.as_str() };
            let result = client.send(request).await;
            let code = result.as_ref().ok().map(Response::status);
            requests.with_label_values(&[verb, code.as_ref().map_or("none", |code| code.as_str())]).inc();
            Ok(result?)
        }
    })
}

#[cfg(test)]
mod tests {
    use prometheus::Opts;
    use tokio::{io::AsyncWriteExt, net::TcpListener};

    use super::*;

    /// A server that sends the head of a reply and never its body.
    async fn stalling_server() -> Client {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            loop {
                let (mut socket, _) = listener.accept().await.unwrap();
                tokio::spawn(async move {
                    socket.readable().await.unwrap();
                    socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n").await.unwrap();
                    std::future::pending::<()>().await;
                });
            }
        });
        Client::try_from(Config::new(url.parse().unwrap())).unwrap()
    }

    fn request(method: Method, uri: &str) -> Request<Body> {
        Request::builder().method(method).uri(uri).body(Body::empty()).unwrap()
    }

    #[tokio::test]
    async fn the_deadline_covers_the_body_unless_it_is_a_watch() {
        let client = stalling_server().await;
        let stalled = within(Duration::from_millis(50), client.clone(), request(Method::GET, "/api")).await;
        assert_eq!(stalled.unwrap_err().to_string(), "the apiserver did not answer within 50ms");
        assert!(within(CALL_DEADLINE, client, request(Method::GET, "/api?&watch=true")).await.is_ok());
    }

    #[tokio::test]
    async fn a_reply_is_held_to_its_requests_limit() {
        let server = intercept(stalling_server().await, async |_, _| Ok(Response::new(Body::from(vec![b'x'; 100]))));
        let client = intercept(server, |client, request| within(CALL_DEADLINE, client, request));
        let get = |limit| client.request_text(Request::get("/").extension(ReplyLimit(limit)).body(vec![]).unwrap());
        assert_eq!(get(100).await.unwrap().len(), 100);
        assert!(get(99).await.unwrap_err().to_string().contains("over 99 bytes"));
    }

    #[tokio::test]
    async fn a_replica_without_the_lease_reads_but_does_not_write() {
        let requests = IntCounterVec::new(Opts::new("requests", "help"), &["method", "code"]).unwrap();
        let client = leader_only(stalling_server().await, Leadership::new(true), requests);
        assert!(client.send(request(Method::GET, "/api")).await.is_ok());
        let refusal = client.send(request(Method::PATCH, "/api")).await.unwrap_err();
        assert!(super::super::lost_lease(&refusal), "{refusal}");
    }
}

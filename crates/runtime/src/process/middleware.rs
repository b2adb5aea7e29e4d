//! Wraps a Kubernetes client in a function of each request.

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use kube::{Client, client::Body};
use tower::BoxError;

/// A client whose every request goes through `handle`, which gets the inner client to send it with.
pub(super) fn intercept<F, B>(inner: Client, handle: impl Fn(Client, Request<Body>) -> F + Send + 'static) -> Client
where
    F: Future<Output = Result<Response<B>, BoxError>> + Send + 'static,
    B: BodyExt<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let namespace = inner.default_namespace().to_owned();
    Client::new(tower::service_fn(move |request| handle(inner.clone(), request)), namespace)
}

pub(super) fn is_watch(request: &Request<Body>) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"))
}

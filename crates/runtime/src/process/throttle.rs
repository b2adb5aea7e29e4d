//! Honours the apiserver's 429: until its `Retry-After` has passed, similar requests fail here, without being sent.
//!
//! They fail rather than wait, so that no write is sent long after the decision behind it. A FlowSchema, a webhook or a
//! cache that is still filling can throttle a single verb, kind or namespace for good, so each is paused by itself.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use http::{Request, Response, StatusCode, header};
use kube::{
    Client,
    client::Body,
    core::{Status, response::StatusDetails},
};
use tower::BoxError;

use super::middleware::{intercept, is_watch};
use crate::lock;

const USUAL_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// If this many classes of request are newly throttled, with no other answer between them, all are paused.
const SIGN_OF_OVERLOAD: usize = 5;
/// Longer than any back-off, so that a class which stays throttled counts only once towards an overload.
const REMEMBERED_FOR: Duration = Duration::from_secs(900);

/// What the apiserver has asked of this process. Clones share it.
#[derive(Clone, Default)]
pub(super) struct Throttle(Arc<Mutex<Pauses>>);

#[derive(Default)]
struct Pauses {
    /// When each pause ends, by the [`class_of`] a request.
    by_class: BTreeMap<String, Instant>,
    all: Option<Instant>,
    new_in_a_row: usize,
}

impl Pauses {
    fn left(&self, class: &str, now: Instant) -> Option<Duration> {
        self.by_class.get(class).copied().max(self.all).filter(|end| *end > now).map(|end| end - now)
    }

    fn throttled(&mut self, class: String, pause: Duration, now: Instant) {
        self.by_class.retain(|_, end| *end + REMEMBERED_FOR > now);
        let end = self.by_class.get(&class).map_or(now + pause, |known| (now + pause).max(*known));
        self.new_in_a_row += usize::from(self.by_class.insert(class, end).is_none());
        if self.new_in_a_row == SIGN_OF_OVERLOAD {
            (self.all, self.new_in_a_row) = (self.all.max(Some(end)), 0);
        }
    }
}

impl Throttle {
    pub(super) fn apply(&self, client: Client) -> Client {
        let throttle = self.clone();
        intercept(client, move |client, request| throttle.clone().send(client, request))
    }

    async fn send(self, client: Client, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let class = class_of(&request);
        if let Some(left) = lock(&self.0).left(&class, Instant::now()) {
            return too_many_requests(left);
        }
        let response = client.send(request).await?;
        if response.status() != StatusCode::TOO_MANY_REQUESTS {
            lock(&self.0).new_in_a_row = 0;
            return Ok(response);
        }
        let pause = retry_after(&response);
        lock(&self.0).throttled(class, pause, Instant::now());
        Ok(response)
    }
}

/// How long a 429 asks for.
pub(super) fn retry_after(response: &Response<Body>) -> Duration {
    let seconds = response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    seconds.map_or(USUAL_PAUSE, Duration::from_secs).clamp(USUAL_PAUSE, LONGEST_PAUSE)
}

/// The method and the path, without an object's name.
fn class_of(request: &Request<Body>) -> String {
    let mut segments: Vec<&str> = request.uri().path().split('/').collect();
    let mut resource = if segments.get(1) == Some(&"api") { 3 } else { 4 };
    if segments.get(resource) == Some(&"namespaces") && segments.len() > resource + 2 {
        resource += 2;
    }
    if let Some(name) = segments.get_mut(resource + 1) {
        *name = "*";
    }
    format!("{} {}", if is_watch(request) { "WATCH" } else { request.method().as_str() }, segments.join("/"))
}

/// The apiserver's own 429 is plain text, and kube drops its header. The words never vary, as they reach statuses.
pub(super) fn too_many_requests(wait: Duration) -> Result<Response<Body>, BoxError> {
    let retry_after_seconds = wait.as_millis().div_ceil(1000).try_into()?;
    let (name, group, kind, uid, causes) = Default::default();
    let status = Status::failure("the apiserver is throttling requests", "TooManyRequests")
        .with_code(StatusCode::TOO_MANY_REQUESTS.as_u16())
        .with_details(StatusDetails { name, group, kind, uid, causes, retry_after_seconds });
    let head =
        Response::builder().status(StatusCode::TOO_MANY_REQUESTS).header(header::RETRY_AFTER, retry_after_seconds);
    Ok(head.body(serde_json::to_vec(&status)?.into())?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::calls::throttled_for;

    const PAUSE: Duration = Duration::from_secs(30);

    #[tokio::test]
    async fn a_429_pauses_its_class_and_no_others() {
        let sent = Arc::new(Mutex::new(Vec::new()));
        let log = sent.clone();
        let server = tower::service_fn(move |request: Request<Body>| {
            lock(&log).push(request.uri().to_string());
            let is_busy = request.uri().path().ends_with("/busy");
            std::future::ready(if is_busy { too_many_requests(PAUSE) } else { Ok(Response::new(Body::empty())) })
        });
        let client = Throttle::default().apply(Client::new(server, "a"));
        let get = |path: &str| client.request_text(Request::get(path).body(vec![]).unwrap());
        for path in ["/api/v1/namespaces/a/secrets/busy", "/api/v1/namespaces/a/secrets/other"] {
            let error = get(path).await.unwrap_err();
            assert!(
                throttled_for(&error).is_some_and(|wait| wait <= PAUSE) && error.to_string().contains("throttling")
            );
        }
        let others = ["/api/v1/namespaces/a/secrets", "/api/v1/namespaces/b/secrets/x", "/api/v1/namespaces/a"];
        for path in others {
            get(path).await.unwrap();
        }
        assert_eq!(lock(&sent)[1..], others);
    }

    #[test]
    fn overload_pauses_all_and_what_stays_throttled_starves_nothing() {
        let (mut pauses, start) = (Pauses::default(), Instant::now());
        let throttle_some = |pauses: &mut Pauses, now| {
            (0..SIGN_OF_OVERLOAD).for_each(|class| pauses.throttled(class.to_string(), PAUSE, now));
            (pauses.left("0", now), pauses.left("other", now))
        };
        assert_eq!(throttle_some(&mut pauses, start), (Some(PAUSE), Some(PAUSE)));
        assert_eq!(pauses.left("0", start + PAUSE), None);
        assert_eq!(throttle_some(&mut pauses, start + PAUSE), (Some(PAUSE), None));
    }
}

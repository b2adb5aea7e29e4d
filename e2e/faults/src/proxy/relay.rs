//! Relays one request, and injects the fault into it.

use std::{
    io,
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use axum::body::{Body, Bytes, to_bytes};
use futures::{StreamExt, stream};
use handover_runtime::lock;
use http::{Method, Request, Response, StatusCode, header};
use serde_json::{Value, json};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    Action, Proxy,
    call::{Call, CallClass},
    connection::{BODY_LIMIT, Connection},
    refusal::{self, Refusal},
    throttling::{self, Throttling},
};
use crate::fault::Kind;

/// Long enough for a leader that wakes to act on its old plan, unless it knows by itself that its term is over.
const SLOW_LEASE: Duration = Duration::from_secs(1);

pub enum Answer {
    Reply(Response<Body>),
    Hang(TaskTrackerToken),
}

impl Proxy {
    pub(super) async fn relay(&self, connection: &Connection, request: Request<Bytes>) -> Result<Answer> {
        let classify = if connection.target.tls.is_some() { Call::to_apiserver } else { Call::to_other };
        let call = classify(request.method(), request.uri());
        match call.class {
            CallClass::Election => {
                if self.0.waking.load(Ordering::Relaxed) {
                    tokio::time::sleep(SLOW_LEASE).await;
                }
                connection.send(request).await.map(Answer::Reply)
            }
            _ if self.throttles(connection, &call, &request) => too_many_requests(),
            CallClass::Read | CallClass::Watch => self.read(connection, &call, request).await,
            CallClass::Write => self.write(connection, &call, request).await,
        }
    }

    fn throttles(&self, connection: &Connection, call: &Call, request: &Request<Bytes>) -> bool {
        let mut journal = lock(&self.0.journal);
        let Some(throttling) = journal.throttling.as_mut().filter(|_| connection.target.tls.is_some()) else {
            return false;
        };
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let event = body["metadata"]["name"].as_str().filter(|_| call.label == "post:events");
        throttling.throttles(
            format!("{} {} {}", connection.target.caller, call.label, request.uri().path()),
            event,
            Instant::now(),
        )
    }

    fn inject(&self, connection: &Connection, call: &Call, path: &str) -> Option<Kind> {
        let (fault, mut journal) = (self.0.fault.as_ref()?, lock(&self.0.journal));
        let kind = journal.inject(fault, call, connection.target.caller);
        if !fault.kind.lasts() {
            return kind;
        }
        if kind.is_some() {
            journal.refusal = Some(Refusal::of(call, Instant::now()));
            self.spawn(self.0.unfinished.track_future(tokio::time::sleep(refusal::SPAN)));
        }
        (!journal.faults_suspended && journal.refusal.as_mut()?.refuses(call, path, Instant::now()))
            .then_some(fault.kind)
    }

    /// The answer, for the faults under which the server never sees the request.
    fn withhold(&self, kind: Option<Kind>) -> Option<Answer> {
        let (code, reason) = match kind? {
            Kind::Write409 => (StatusCode::CONFLICT, "Conflict"),
            Kind::Write429 | Kind::Read429 => (StatusCode::TOO_MANY_REQUESTS, "TooManyRequests"),
            Kind::Write500 | Kind::Read500 => (StatusCode::INTERNAL_SERVER_ERROR, "InternalError"),
            Kind::RefusedWrites | Kind::RefusedReads => (StatusCode::FORBIDDEN, "Forbidden"),
            Kind::HungWrite | Kind::HungRead => return Some(Answer::Hang(self.0.unfinished.token())),
            _ => return None,
        };
        let mut response = Response::builder().status(code).header(header::CONTENT_TYPE, "application/json");
        if code == StatusCode::TOO_MANY_REQUESTS {
            response = response.header(header::RETRY_AFTER, 1);
        }
        response.body(failure(code, reason).to_string().into()).ok().map(Answer::Reply)
    }

    async fn read(&self, connection: &Connection, call: &Call, request: Request<Bytes>) -> Result<Answer> {
        let _shared = self.0.reading.read().await;
        {
            let mut journal = lock(&self.0.journal);
            if !journal.faults_suspended {
                journal.reads.insert(call.label.clone());
            }
        }
        let kind = self.inject(connection, call, request.uri().path());
        if let Some(answer) = self.withhold(kind) {
            return Ok(answer);
        }
        let (head, body) = connection.send(request).await?.into_parts();
        let body = if call.class == CallClass::Watch && head.status.is_success() {
            self.follow(&call.label, body)
        } else if kind == Some(Kind::BrokenRead) {
            half_of(&to_bytes(body, BODY_LIMIT).await?)
        } else {
            body
        };
        Ok(Answer::Reply(Response::from_parts(head, body)))
    }

    async fn write(&self, connection: &Connection, call: &Call, mut request: Request<Bytes>) -> Result<Answer> {
        let (caller, content) = (connection.target.caller, request.body().clone());
        if caller == 0 && !has_precondition(call, &request) && !call.is_login() {
            lock(&self.0.journal).unconditional.push(call.label.clone());
        }
        let mut guard = self.0.write_lock.lock().await;
        let counts = lock(&self.0.journal).counts(call, caller, &content);
        let kind = counts.then(|| self.inject(connection, call, request.uri().path())).flatten();
        if let Some(answer) = self.withhold(kind) {
            return Ok(answer);
        }
        let mut _late = None;
        match kind {
            Some(Kind::KillBefore) => {
                self.request(Action::Kill(caller)).await?;
                bail!("the caller was killed");
            }
            Some(Kind::Throttled) => {
                lock(&self.0.journal).throttling = Some(Throttling::new(Instant::now()));
                self.spawn(self.0.unfinished.track_future(tokio::time::sleep(throttling::SPAN * 2)));
                self.throttles(connection, call, &request);
                return too_many_requests();
            }
            Some(Kind::UndoneWrite) => {
                let sent: Value = serde_json::from_slice(&content)?;
                let nothing = json!({"metadata": {"resourceVersion": sent["metadata"]["resourceVersion"]}});
                request.headers_mut().remove(header::CONTENT_LENGTH);
                request.headers_mut().insert(header::CONTENT_TYPE, "application/merge-patch+json".parse()?);
                *request.uri_mut() = request.uri().path().parse()?;
                *request.body_mut() = nothing.to_string().into();
            }
            Some(kind) if kind.affects_watches() => self.0.watch_fault.send_replace(()),
            Some(Kind::Recreated) if !self.request(Action::Recreate).await? => lock(&self.0.journal).injected.clear(),
            Some(Kind::ApiserverRestart) => _ = self.request(Action::RestartApiserver).await?,
            Some(Kind::FrozenLeader) => {
                self.request(Action::Freeze(caller)).await?;
                // Only the apiserver has preconditions by which a write that is this late could be refused.
                if connection.target.tls.is_some() {
                    drop(guard);
                    self.0.thaw.cancelled().await;
                    _late = Some(self.0.unfinished.token());
                    guard = self.0.write_lock.lock().await;
                }
            }
            _ => {}
        }
        let (head, body) = connection.send(request).await?.into_parts();
        let body = to_bytes(body, BODY_LIMIT).await?;
        lock(&self.0.journal).note_write(call, caller, &content, head.status.as_u16());
        self.request(Action::CheckRule(call.label.clone())).await?;
        if kind == Some(Kind::KillAfter) {
            self.request(Action::Kill(caller)).await?;
        }
        drop(guard);
        if matches!(kind, Some(Kind::KillAfter | Kind::LostReply)) {
            bail!("the reply is lost");
        }
        Ok(Answer::Reply(Response::from_parts(head, body.into())))
    }
}

/// A create needs the name to be free. Other servers than the apiserver have no preconditions.
fn has_precondition(call: &Call, request: &Request<Bytes>) -> bool {
    let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
    let has_version = ["metadata", "preconditions"].iter().any(|part| body[part]["resourceVersion"].is_string());
    call.concerns_objects() && (request.method() == Method::POST || has_version)
}

/// A refusal, in the apiserver's form.
pub fn failure(code: StatusCode, reason: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure", "metadata": {},
        "code": code.as_u16(), "reason": reason, "message": refusal::MESSAGE,
    })
}

/// As the apiserver's own: plain text.
fn too_many_requests() -> Result<Answer> {
    let head = Response::builder().status(StatusCode::TOO_MANY_REQUESTS);
    let head = head.header(header::RETRY_AFTER, throttling::SPAN.as_secs());
    Ok(Answer::Reply(head.body("Too many requests, please try again later.\n".into())?))
}

fn half_of(content: &Bytes) -> Body {
    let broken = async {
        // The server sends what it has only when the body has nothing more for now.
        tokio::time::sleep(Duration::from_millis(10)).await;
        Err(io::Error::from(io::ErrorKind::ConnectionReset))
    };
    Body::from_stream(stream::iter([Ok(content.slice(..content.len() / 2))]).chain(stream::once(broken)))
}

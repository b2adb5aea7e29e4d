//! One request on its way, and what each fault does to it.

use std::{io, sync::atomic::Ordering, time::Duration};

use anyhow::{Result, bail};
use axum::body::{Body, Bytes, to_bytes};
use futures::{StreamExt, stream};
use handover_common::lock;
use http::{Request, Response, StatusCode, header};
use serde_json::{Value, json};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    Cue, Proxy,
    call::{Call, Nature},
    wire::{BODY_LIMIT, Line},
};
use crate::fault::Kind;

/// Long enough for a leader that wakes to act on its old plan, unless it knows by itself that its term is over.
const SLOW_LEASE: Duration = Duration::from_secs(1);

pub enum Outcome {
    Reply(Response<Body>),
    Silence(TaskTrackerToken),
}

impl Proxy {
    pub(super) async fn relay(&self, line: &Line, request: Request<Bytes>) -> Result<Outcome> {
        let classify = if line.gate.tls.is_some() { Call::to_apiserver } else { Call::to_other };
        let call = classify(request.method(), request.uri());
        match call.nature {
            Nature::Election => {
                if self.0.waking.load(Ordering::Relaxed) {
                    tokio::time::sleep(SLOW_LEASE).await;
                }
                line.send(request).await.map(Outcome::Reply)
            }
            Nature::Read | Nature::Watch => self.read(line, &call, request).await,
            Nature::Write => self.write(line, &call, request).await,
        }
    }

    fn strike(&self, line: &Line, call: &Call) -> Option<Kind> {
        lock(&self.0.journal).strike(self.0.fault.as_ref()?, call, line.gate.caller)
    }

    /// The outcome of the faults under which the server never sees the request.
    fn withhold(&self, kind: Option<Kind>) -> Option<Outcome> {
        let (code, reason) = match kind? {
            Kind::Write409 => (StatusCode::CONFLICT, "Conflict"),
            Kind::Write429 | Kind::Read429 => (StatusCode::TOO_MANY_REQUESTS, "TooManyRequests"),
            Kind::Write500 | Kind::Read500 => (StatusCode::INTERNAL_SERVER_ERROR, "InternalError"),
            Kind::HungWrite | Kind::HungRead => return Some(Outcome::Silence(self.0.unfinished.token())),
            _ => return None,
        };
        let mut response = Response::builder().status(code).header(header::CONTENT_TYPE, "application/json");
        if code == StatusCode::TOO_MANY_REQUESTS {
            response = response.header(header::RETRY_AFTER, 1);
        }
        response.body(failure(code, reason).to_string().into()).ok().map(Outcome::Reply)
    }

    async fn read(&self, line: &Line, call: &Call, request: Request<Bytes>) -> Result<Outcome> {
        let _shared = self.0.reading.read().await;
        {
            let mut journal = lock(&self.0.journal);
            if !journal.spared {
                journal.reads.insert(call.label.clone());
            }
        }
        let kind = self.strike(line, call);
        if let Some(outcome) = self.withhold(kind) {
            return Ok(outcome);
        }
        let (head, body) = line.send(request).await?.into_parts();
        let body = if call.nature == Nature::Watch && head.status.is_success() {
            self.follow(&call.label, body)
        } else if kind == Some(Kind::BrokenRead) {
            half_of(&to_bytes(body, BODY_LIMIT).await?)
        } else {
            body
        };
        Ok(Outcome::Reply(Response::from_parts(head, body)))
    }

    async fn write(&self, line: &Line, call: &Call, request: Request<Bytes>) -> Result<Outcome> {
        let (caller, content) = (line.gate.caller, request.body().clone());
        lock(&self.0.journal).unconditional += usize::from(line.gate.tls.is_none() && !call.is_login());
        let mut turn = self.0.turn_to_write.lock().await;
        let counts = lock(&self.0.journal).counts(call, caller, &content);
        let kind = counts.then(|| self.strike(line, call)).flatten();
        if let Some(outcome) = self.withhold(kind) {
            return Ok(outcome);
        }
        let mut _late = None;
        match kind {
            Some(Kind::KillBefore) => {
                self.cue(Cue::Kill(caller)).await?;
                bail!("the caller was killed");
            }
            Some(kind) if kind.strikes_watches() => self.0.jolt.send_replace(()),
            Some(Kind::Recreated) if !self.cue(Cue::Recreate).await? => lock(&self.0.journal).struck.clear(),
            Some(Kind::ApiserverRestart) => _ = self.cue(Cue::RestartApiserver).await?,
            Some(Kind::FrozenLeader) => {
                self.cue(Cue::Freeze(caller)).await?;
                // Only the apiserver has preconditions by which a write that is this late could be refused.
                if line.gate.tls.is_some() {
                    drop(turn);
                    self.0.thaw.cancelled().await;
                    _late = Some(self.0.unfinished.token());
                    turn = self.0.turn_to_write.lock().await;
                }
            }
            _ => {}
        }
        let (head, body) = line.send(request).await?.into_parts();
        let body = to_bytes(body, BODY_LIMIT).await?;
        lock(&self.0.journal).note_write(call, caller, &content, head.status.as_u16());
        self.cue(Cue::Judge(call.label.clone())).await?;
        if kind == Some(Kind::KillAfter) {
            self.cue(Cue::Kill(caller)).await?;
        }
        drop(turn);
        if matches!(kind, Some(Kind::KillAfter | Kind::LostReply)) {
            bail!("the reply is lost");
        }
        Ok(Outcome::Reply(Response::from_parts(head, body.into())))
    }
}

/// A refusal, in the apiserver's form.
pub fn failure(code: StatusCode, reason: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure", "metadata": {},
        "code": code.as_u16(), "reason": reason, "message": "the fault proxy says so",
    })
}

fn half_of(content: &Bytes) -> Body {
    let broken = async {
        // The server sends what it has only when the body has nothing more for now.
        tokio::time::sleep(Duration::from_millis(10)).await;
        Err(io::Error::from(io::ErrorKind::ConnectionReset))
    };
    Body::from_stream(stream::iter([Ok(content.slice(..content.len() / 2))]).chain(stream::once(broken)))
}

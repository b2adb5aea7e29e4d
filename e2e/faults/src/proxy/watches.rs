//! Relays a watch event by event, so that events can be delayed, repeated or lost.

use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::{Body, Bytes};
use futures::StreamExt;
use handover_runtime::lock;
use http::StatusCode;
use serde_json::json;
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{Proxy, relay::failure};
use crate::fault::Kind;

/// Each watch draws its own delay, so that a controller's caches disagree with one another.
const DELAY_MILLIS: std::ops::Range<usize> = 1000..4000;

struct Watch {
    proxy: Proxy,
    label: String,
    out: mpsc::UnboundedSender<Result<Bytes, axum::Error>>,
    past: Vec<Bytes>,
}

impl Proxy {
    pub(super) fn follow(&self, label: &str, events: Body) -> Body {
        let (out, receiver) = mpsc::unbounded_channel();
        let watch = Watch { proxy: self.clone(), label: label.to_owned(), out, past: Vec::new() };
        self.spawn(watch.pass(events, self.0.watch_fault.subscribe()));
        Body::from_stream(UnboundedReceiverStream::new(receiver))
    }
}

impl Watch {
    async fn pass(mut self, events: Body, mut watch_fault: watch::Receiver<()>) -> Result<()> {
        let (mut chunks, mut buffer) = (events.into_data_stream(), Vec::new());
        loop {
            let chunk = tokio::select! {
                biased;
                () = self.out.closed() => return Ok(()),
                _ = watch_fault.changed() => if self.inject().await? { continue } else { return Ok(()) },
                chunk = chunks.next() => chunk.context("the watch has ended")?,
            };
            match chunk {
                Ok(chunk) => buffer.extend_from_slice(&chunk),
                Err(broken) => return Ok(self.out.send(Err(broken))?),
            }
            while let Some(end) = buffer.iter().position(|byte| *byte == b'\n') {
                let rest = buffer.split_off(end + 1);
                let event = Bytes::from(std::mem::replace(&mut buffer, rest));
                if !event.starts_with(br#"{"type":"BOOKMARK""#) {
                    lock(&self.proxy.0.journal).watch_events += 1;
                    self.past.push(event.clone());
                }
                self.out.send(Ok(event))?;
            }
        }
    }

    /// Injects the fault, and returns whether the watch goes on. The server's events wait in the connection meanwhile.
    async fn inject(&self) -> Result<bool> {
        let fault = self.proxy.0.fault.as_ref().context("there is no fault")?;
        let _unfinished = self.proxy.0.unfinished.token();
        let delay = Duration::from_millis((DELAY_MILLIS.start + fault.draw(&self.label) % DELAY_MILLIS.len()) as u64);
        let repeat = |events: &[Bytes]| events.iter().try_for_each(|event| self.out.send(Ok(event.clone())));
        let past = if fault.kind == Kind::RewoundWatch { &self.past[..] } else { &[] };
        let (earlier, later) = past.split_at(past.len().div_ceil(2));
        repeat(earlier)?;
        sleep(delay).await;
        repeat(later)?;
        if fault.kind == Kind::Watch410 {
            let gone = json!({"type": "ERROR", "object": failure(StatusCode::GONE, "Expired")});
            self.out.send(Ok(format!("{gone}\n").into()))?;
        }
        Ok(fault.kind != Kind::Watch410)
    }
}

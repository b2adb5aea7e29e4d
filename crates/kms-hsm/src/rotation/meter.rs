//! What a turn has cost the apiserver, and how long that has asked us to wait.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use handover_runtime::lock;
use http::{StatusCode, header::RETRY_AFTER};
use kube::Client;
use tokio::time::Instant;

#[derive(Clone, Default)]
pub(super) struct Meter(Arc<Mutex<Reading>>);

#[derive(Default)]
pub(super) struct Reading {
    pub requests: u32,
    /// The end of the last `Retry-After`.
    pub quiet_until: Option<Instant>,
}

impl Meter {
    /// The same client, with its requests counted here.
    pub(super) fn attach(&self, client: Client) -> Client {
        let (meter, namespace) = (self.clone(), client.default_namespace().to_owned());
        let service = tower::service_fn(move |request| {
            lock(&meter.0).requests += 1;
            let (meter, client) = (meter.clone(), client.clone());
            async move {
                let response = client.send(request).await?;
                if response.status() == StatusCode::TOO_MANY_REQUESTS {
                    let seconds =
                        response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
                    let mut reading = lock(&meter.0);
                    let end = Instant::now() + Duration::from_secs(seconds.unwrap_or(1));
                    reading.quiet_until = reading.quiet_until.max(Some(end));
                }
                Ok::<_, kube::Error>(response)
            }
        });
        Client::new(service, namespace)
    }

    /// What has been counted since the last call.
    pub(super) fn take(&self) -> Reading {
        std::mem::take(&mut lock(&self.0))
    }
}

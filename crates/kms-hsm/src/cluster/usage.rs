//! What a reconcile has cost the apiserver, and how long that has asked us to wait.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use handover_runtime::lock;
use http::{StatusCode, header::RETRY_AFTER};
use kube::Client;
use tokio::time::Instant;

#[derive(Clone, Default)]
pub(crate) struct UsageCounter(Arc<Mutex<Usage>>);

#[derive(Default)]
pub(crate) struct Usage {
    pub requests: u32,
    /// The end of the last `Retry-After`.
    pub quiet_until: Option<Instant>,
}

impl UsageCounter {
    /// The same client, with its requests counted here.
    pub(crate) fn attach(&self, client: Client) -> Client {
        let (counter, namespace) = (self.clone(), client.default_namespace().to_owned());
        let service = tower::service_fn(move |request| {
            lock(&counter.0).requests += 1;
            let (counter, client) = (counter.clone(), client.clone());
            async move {
                let response = client.send(request).await?;
                if response.status() == StatusCode::TOO_MANY_REQUESTS {
                    let seconds =
                        response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
                    let mut usage = lock(&counter.0);
                    let end = Instant::now() + Duration::from_secs(seconds.unwrap_or(1));
                    usage.quiet_until = usage.quiet_until.max(Some(end));
                }
                Ok::<_, kube::Error>(response)
            }
        });
        Client::new(service, namespace)
    }

    /// What has been counted.
    pub(crate) fn take(&self) -> Usage {
        std::mem::take(&mut lock(&self.0))
    }
}

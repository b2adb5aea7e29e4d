//! What the steps of a reconcile work with.

use std::time::{Duration, Instant};

use handover_runtime::{cache::Key, egress::Egress, process::Manager};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use tokio::sync::OwnedSemaphorePermit;

use super::{cached::CachedViews, concurrency::ConcurrencyLimiter, dispatch::Dispatcher, passwords::Passwords};
use crate::{api::ApplicationCredential, cluster::Index, keystone::Keystone, metrics::Metrics};

/// What all reconciles share.
pub struct Context<'a> {
    pub manager: &'a Manager,
    pub index: &'a Index,
    pub metrics: &'a Metrics,
    pub dispatcher: &'a Dispatcher,
    pub test_interval: Duration,
    pub egress: &'a Egress,
    pub passwords: Passwords,
    pub limiter: ConcurrencyLimiter,
}

/// The clients of one reconcile, for the resource at `key`.
pub struct Clients<'a> {
    pub context: &'a Context<'a>,
    pub key: &'a Key,
    pub kube: Client,
    pub resources: Api<ApplicationCredential>,
    pub secrets: Api<Secret>,
    pub keystone: Keystone,
    pub views: CachedViews<'a>,
}

impl<'a> Clients<'a> {
    pub fn new(context: &'a Context<'a>, key: &'a Key, permit: OwnedSemaphorePermit) -> Self {
        let kube = context.manager.client();
        Self {
            context,
            key,
            resources: Api::namespaced(kube.clone(), &key.namespace),
            secrets: Api::namespaced(kube.clone(), &key.namespace),
            kube,
            keystone: Keystone::new(context.manager, context.egress, permit),
            views: CachedViews::new(context.index, &key.namespace),
        }
    }

    /// Notes that the current credential has just logged in.
    pub fn note_test(&self) {
        self.context.dispatcher.remember(self.key, |memory| memory.tested = Some(Instant::now()));
    }
}

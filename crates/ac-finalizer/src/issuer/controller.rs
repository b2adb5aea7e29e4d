//! Watches `ApplicationCredential`s, and takes each through one pass at a time. A pass begins with a live read.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::StreamExt;
use handover_common::finalizer;
use handover_runtime::{
    cache::Key,
    calls::is_refusal,
    egress::Egress,
    process::{Manager, Next},
};
use kube::{Api, runtime::watcher};
use tokio::time::Instant;

pub use super::inbox::Inbox;
use super::{
    caches::Caches,
    error::Result,
    inbox::SETTLE_DELAY,
    lockout::Passwords,
    login,
    pass::Pass,
    turns::{Turn, Turns},
};
use crate::{
    api::{ApplicationCredential, ISSUER_FINALIZER},
    cluster::Index,
    metrics::{CredentialGauges, Metrics},
};

pub struct Issuer<'a> {
    manager: &'a Manager,
    index: &'a Index,
    metrics: &'a Metrics,
    test_interval: Duration,
    egress: &'a Egress,
}

/// What all passes share.
pub(super) struct Context<'a> {
    pub manager: &'a Manager,
    pub index: &'a Index,
    pub metrics: &'a Metrics,
    pub test_interval: Duration,
    pub inbox: &'a Inbox,
    pub passwords: Passwords,
    turns: Turns,
    egress: &'a Egress,
}

impl<'a> Issuer<'a> {
    pub fn new(
        manager: &'a Manager,
        index: &'a Index,
        metrics: &'a Metrics,
        test_interval: Duration,
        egress: &'a Egress,
    ) -> Self {
        Self { manager, index, metrics, test_interval, egress }
    }

    pub async fn run(&self, inbox: &Inbox) {
        let Self { manager, index, metrics, test_interval, egress } = *self;
        let (passwords, turns) = (Passwords::default(), Turns::default());
        let context = Context { manager, index, metrics, test_interval, inbox, passwords, turns, egress };
        // The guard can do without this kind, whose CRD may be missing.
        let updates = manager.watch::<ApplicationCredential>(&(), &watcher::Config::default()).separable().updates;
        tokio::select! {
            () = updates.for_each(async |update| inbox.absorb(update)) => {}
            // The turns limit the passes at once. The queue's own limit would let a dead Keystone take every place.
            () = inbox.queue.run(manager, "issuer", usize::MAX, |key| context.reconcile(key)) => {}
        }
    }
}

impl Context<'_> {
    async fn reconcile(&self, key: Key) -> Result<Next> {
        let (version, login) = self.inbox.seen(&key).unzip();
        if let Some(delay) = self.delay(&key, version) {
            return Ok(Next::After(delay));
        }
        match self.turns.take(self.manager, self.egress, key.sibling(&login.unwrap_or_default())).await {
            // Boxed, so that a resource which only waits for its turn takes little memory.
            Some(turn) => Box::pin(self.pass(&key, turn)).await,
            None => Ok(Next::OnChange),
        }
    }

    /// How long the resource can still be left alone, by the caches.
    fn delay(&self, key: &Key, version: Option<[u8; 32]>) -> Option<Duration> {
        let mut caches = Caches::new(self.index, &key.namespace);
        if version.is_some() && caches.home().is_loading() {
            return Some(SETTLE_DELAY);
        }
        let outlook = caches.outlook(&self.inbox.remember(key, |memory| memory.watched.clone()));
        self.inbox.remember(key, |memory| memory.pace.delay(version, &outlook, Instant::now()))
    }

    async fn pass(&self, key: &Key, turn: Arc<Turn>) -> Result<Next> {
        let client = self.manager.client();
        let found = Api::<ApplicationCredential>::namespaced(client.clone(), &key.namespace).get_opt(&key.name).await;
        if let Err(error) = &found {
            // A failed read ends no warning. But a namespace that takes our rights away may be gone for good.
            let is_lost = is_refusal(error) && self.manager.unseen(&key.namespace).is_some();
            self.metrics
                .observe_credential(key, self.inbox.gauges(key).filter(|_| !is_lost).map(CredentialGauges::unready));
        }
        let is_ours = |found: &ApplicationCredential| {
            found.metadata.deletion_timestamp.is_none() || finalizer::has(&found.metadata, ISSUER_FINALIZER)
        };
        let Some(resource) = found?.filter(is_ours) else {
            self.metrics.observe_credential(key, None);
            self.inbox.forget(key);
            login::release(&client, self.index, key, &BTreeSet::new()).await?;
            self.inbox.revoked.withdraw(&client, self.index, key, &BTreeSet::new()).await?;
            return Ok(Next::OnChange);
        };
        Pass::run(self, key, turn, resource).await
    }
}

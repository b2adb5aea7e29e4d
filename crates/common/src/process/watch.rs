//! Watches that retry by themselves and know whether they are alive.

use std::{
    fmt::Debug,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::BoxStream};
use kube::{
    Api, Client, Resource,
    core::{DynamicResourceScope, NamespaceResourceScope},
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use tracing::warn;

use super::{Check, Shell, backoff, client};
use crate::{cache::Update, lock, output::causes};

/// The apiserver ends each watch after this long, so a silent connection is noticed soon after.
const WATCH_SECONDS: u32 = 120;
const LONGEST_RETRY: Duration = Duration::from_secs(10);

/// The watches on one kind: one for each namespace in scope, or one for the whole cluster.
pub struct Watch<K> {
    /// Their events. The stream never ends; dropping it stops the watches.
    pub updates: BoxStream<'static, Update<K>>,
    /// Whether those events can be relied on.
    pub health: WatchHealth,
}

/// The scope of a kind that lives in namespaces. kube opens typed and dynamic kinds by different calls.
pub trait Namespaced<K: Resource> {
    /// The kind's API in one namespace.
    fn api(client: Client, namespace: &str, kind: &K::DynamicType) -> Api<K>;
}

impl<K: Resource<Scope = Self, DynamicType: Default>> Namespaced<K> for NamespaceResourceScope {
    fn api(client: Client, namespace: &str, _: &K::DynamicType) -> Api<K> {
        Api::namespaced(client, namespace)
    }
}

impl<K: Resource<Scope = Self>> Namespaced<K> for DynamicResourceScope {
    fn api(client: Client, namespace: &str, kind: &K::DynamicType) -> Api<K> {
        Api::namespaced_with(client, namespace, kind)
    }
}

/// The state of the watches on one kind.
#[derive(Clone)]
pub struct WatchHealth(Vec<Arc<Mutex<Scope>>>);

#[derive(Default)]
struct Scope {
    name: String,
    listed: bool,
    connected: bool,
    live_since: Option<Instant>,
    error: Option<String>,
    check: Option<Check>,
}

impl WatchHealth {
    /// Whether every list is complete and every watch is connected.
    pub fn is_live(&self) -> bool {
        self.live_since().is_some()
    }

    /// When the last of the watches became live, if all are. It tells a caller of an outage that began and ended
    /// between two of its looks.
    pub fn live_since(&self) -> Option<Instant> {
        let all: Option<Vec<Instant>> = self.0.iter().map(|scope| lock(scope).live_since).collect();
        all?.into_iter().max()
    }

    /// Why a watch is down, if one is.
    pub fn error(&self) -> Option<String> {
        self.0.iter().find_map(|scope| lock(scope).error.clone())
    }
}

impl<K> Watch<K> {
    /// Takes these watches out of readiness, for a kind that may be missing or forbidden. Consult `health` instead.
    #[must_use]
    pub fn optional(self) -> Self {
        self.health.0.iter().for_each(|scope| lock(scope).check = None);
        self
    }
}

fn update(scope: &Mutex<Scope>, change: impl FnOnce(&mut Scope)) {
    let mut scope = lock(scope);
    change(&mut scope);
    let is_live = scope.listed && scope.connected;
    scope.live_since = is_live.then(|| scope.live_since.unwrap_or_else(Instant::now));
    if let Some(check) = &scope.check {
        check.set(is_live);
    }
}

impl Shell {
    /// Watches a namespaced kind in the namespaces of `--namespaces`. Readiness waits for it.
    pub fn watch<K>(&self, kind: &K::DynamicType, config: &watcher::Config) -> Watch<K>
    where
        K: Resource<Scope: Namespaced<K>> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        if self.namespaces().is_empty() {
            return self.watch_cluster(kind, config);
        }
        merge(self.namespaces().iter().map(|namespace| self.watch_namespace(kind, namespace, config)))
    }

    /// Watches a kind in one namespace, whatever `--namespaces` says.
    pub fn watch_namespace<K>(&self, kind: &K::DynamicType, namespace: &str, config: &watcher::Config) -> Watch<K>
    where
        K: Resource<Scope: Namespaced<K>> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        self.watch_scope(kind, Some(namespace.into()), config, |client| K::Scope::api(client, namespace, kind))
    }

    /// Watches a kind in the whole cluster, whatever `--namespaces` says.
    pub fn watch_cluster<K>(&self, kind: &K::DynamicType, config: &watcher::Config) -> Watch<K>
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        self.watch_scope(kind, None, config, |client| Api::all_with(client, kind))
    }

    fn watch_scope<K>(
        &self,
        kind: &K::DynamicType,
        namespace: Option<Arc<str>>,
        config: &watcher::Config,
        api: impl FnOnce(Client) -> Api<K>,
    ) -> Watch<K>
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let plural = K::plural(kind);
        let name =
            namespace.as_ref().map_or_else(|| plural.to_string(), |namespace| format!("{plural} in {namespace}"));
        let check = Some(self.check(name.clone()));
        let scope = Arc::new(Mutex::new(Scope { name, check, ..Scope::default() }));
        let driver = Driver {
            events: watcher::watcher(api(self.reporting_to(&scope)), config.clone().timeout(WATCH_SECONDS)).boxed(),
            scope: scope.clone(),
            namespace,
            errors: self.0.metrics.watch_errors.with_label_values(&[&plural]),
            failures: 0,
        };
        Watch { updates: futures::stream::unfold(driver, Driver::next).boxed(), health: WatchHealth(vec![scope]) }
    }

    /// kube's watcher does not tell when it has reconnected, so its client does.
    fn reporting_to(&self, scope: &Arc<Mutex<Scope>>) -> Client {
        let scope = Arc::downgrade(scope);
        client::intercept(self.client(), move |client, request| {
            let scope = scope.clone();
            async move {
                let is_watch = client::is_watch(&request);
                let response = client.send(request).await?;
                if let Some(scope) = scope.upgrade().filter(|_| is_watch && response.status().is_success()) {
                    update(&scope, |scope| (scope.connected, scope.error) = (true, None));
                }
                Ok(response)
            }
        })
    }
}

fn merge<K: 'static>(watches: impl Iterator<Item = Watch<K>>) -> Watch<K> {
    let (streams, scopes): (Vec<_>, Vec<_>) = watches.map(|watch| (watch.updates, watch.health.0)).unzip();
    Watch { updates: futures::stream::select_all(streams).boxed(), health: WatchHealth(scopes.concat()) }
}

struct Driver<K> {
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    scope: Arc<Mutex<Scope>>,
    namespace: Option<Arc<str>>,
    errors: prometheus::IntCounter,
    failures: u32,
}

impl<K> Driver<K> {
    async fn next(mut self) -> Option<(Update<K>, Self)> {
        loop {
            let error = match self.events.next().await? {
                Ok(event) => {
                    match event {
                        // The watch connects only when the stream is polled again, after the consumer has taken in
                        // `InitDone`. So "live" never runs ahead of the cache.
                        Event::Init => update(&self.scope, |scope| (scope.listed, scope.connected) = (false, false)),
                        Event::InitDone => update(&self.scope, |scope| scope.listed = true),
                        Event::InitApply(_) => {}
                        Event::Apply(_) | Event::Delete(_) => {
                            self.failures = 0;
                            update(&self.scope, |scope| (scope.connected, scope.error) = (true, None));
                        }
                    }
                    return Some((Update { scope: self.namespace.clone(), event }, self));
                }
                Err(error) => std::error::Error::source(&error).map_or_else(|| error.to_string(), causes),
            };
            self.errors.inc();
            update(&self.scope, |scope| {
                warn!(watch = scope.name, error, "a watch failed; trying again");
                (scope.connected, scope.error) = (false, Some(error));
            });
            tokio::time::sleep(backoff(self.failures, LONGEST_RETRY)).await;
            self.failures = self.failures.saturating_add(1);
        }
    }
}

impl<K> Drop for Driver<K> {
    fn drop(&mut self) {
        update(&self.scope, |scope| (scope.connected, scope.check) = (false, None));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_between_two_looks_is_seen_and_an_ordinary_reconnection_is_none() {
        let health = WatchHealth(vec![Arc::default(), Arc::default()]);
        let connect = |index: usize, up| update(&health.0[index], |scope| (scope.listed, scope.connected) = (true, up));
        connect(0, true);
        assert!(!health.is_live());
        connect(1, true);
        let first = health.live_since().unwrap();
        connect(0, true);
        assert_eq!(health.live_since(), Some(first));

        connect(0, false);
        assert!(!health.is_live());
        while Instant::now() == first {}
        connect(0, true);
        assert!(health.live_since().unwrap() > first);
    }
}

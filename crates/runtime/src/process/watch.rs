//! Watches that retry by themselves and know whether they are alive.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::BoxStream};
use kube::{
    Api, Client, Resource,
    core::{DynamicResourceScope, NamespaceResourceScope},
    runtime::watcher::{self, Event},
};
use prometheus::{IntCounter, IntCounterVec, IntGaugeVec};
use serde::de::DeserializeOwned;
use tracing::warn;

use super::{
    health::{Check, Health, State},
    middleware::{intercept, is_watch},
};
use crate::{
    backoff::Backoff,
    cache::Update,
    calls::{is_refusal, status_code, throttled_for},
    lock,
    output::causes,
};

/// The apiserver ends each watch after this long, so a silent connection is noticed soon after.
const WATCH_SECONDS: u32 = 120;
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// A deleted namespace of `--namespaces` refuses each of its watches for good, so these are retried less often.
const LONGEST_RETRY_OF_A_NAMESPACE: Duration = Duration::from_secs(120);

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
    plural: String,
    namespace: Option<Arc<str>>,
    listed: bool,
    connected: bool,
    live_since: Option<Instant>,
    error: Option<String>,
    /// The HTTP status of the last failure.
    code: Option<u16>,
    check: Option<Check>,
    /// There is nothing to watch: the kind is not installed, or the watch was stopped.
    absent: bool,
    /// Whether readiness passes while the kind is not installed.
    may_be_missing: bool,
}

impl WatchHealth {
    /// The state of the one watch that covers `namespace`.
    #[must_use]
    pub fn in_namespace(&self, namespace: &str) -> Self {
        let covers = |scope: &&Arc<Mutex<Scope>>| lock(scope).namespace.as_deref().is_none_or(|own| own == namespace);
        Self(self.0.iter().filter(covers).cloned().collect())
    }

    /// Whether every list is complete and every watch is connected.
    pub fn is_live(&self) -> bool {
        self.live_since().is_some()
    }

    /// When the last of the watches became live, if all are. It tells a caller of an outage that began and ended
    /// between two of its checks.
    pub fn live_since(&self) -> Option<Instant> {
        let all: Option<Vec<Instant>> = self.0.iter().map(|scope| lock(scope).live_since).collect();
        all?.into_iter().max()
    }

    /// Whether a watch is down for want of a right.
    pub fn is_forbidden(&self) -> bool {
        self.0.iter().map(|scope| lock(scope)).any(|scope| scope.error.is_some() && scope.code == Some(403))
    }

    /// Whether a watch is down because the apiserver is throttling it.
    pub fn is_throttled(&self) -> bool {
        self.0.iter().map(|scope| lock(scope)).any(|scope| scope.error.is_some() && scope.code == Some(429))
    }

    /// Why a watch is down, if one is.
    pub fn error(&self) -> Option<String> {
        self.0.iter().find_map(|scope| lock(scope).error.clone())
    }
}

impl<K> Watch<K> {
    /// Has readiness wait for these watches only until they are live or have failed, for a kind that the others can do
    /// without. Consult `health` before relying on it.
    #[must_use]
    pub fn separable(self) -> Self {
        self.health.0.iter().for_each(|scope| lock(scope).check.iter().for_each(Check::make_separable));
        self
    }

    /// Lets readiness pass while the kind is not installed. Any other failure still counts.
    #[must_use]
    pub fn may_be_missing(self) -> Self {
        self.health.0.iter().for_each(|scope| lock(scope).may_be_missing = true);
        self
    }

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
    scope.absent &= !is_live;
    scope.live_since = is_live.then(|| scope.live_since.unwrap_or_else(Instant::now));
    if let Some(check) = &scope.check {
        let passes = is_live || (scope.absent && scope.may_be_missing);
        check.enter(if passes { State::Passing } else { scope.error.clone().map_or(State::Waiting, State::Failed) });
    }
}

/// Every watch of the process.
pub(super) struct Watches {
    client: Client,
    health: Health,
    errors: IntCounterVec,
    scopes: Mutex<Vec<Weak<Mutex<Scope>>>>,
}

impl Watches {
    pub(super) fn new(client: Client, health: Health, errors: IntCounterVec) -> Self {
        Self { client, health, errors, scopes: Mutex::default() }
    }

    /// Watches that differ only in their selectors share a series, which is up if all of them are.
    pub(super) fn export(&self, up: &IntGaugeVec) {
        let mut series = BTreeMap::new();
        for scope in lock(&self.scopes).iter().filter_map(Weak::upgrade) {
            let scope = lock(&scope);
            if !scope.absent {
                let labels = [scope.plural.clone(), scope.namespace.as_deref().unwrap_or_default().to_owned()];
                *series.entry(labels).or_insert(true) &= scope.live_since.is_some();
            }
        }
        up.reset();
        series.into_iter().for_each(|(labels, is_live)| up.with_label_values(&labels).set(is_live.into()));
    }

    pub(super) fn start<K>(
        &self,
        kind: &K::DynamicType,
        reach: Reach<'_>,
        config: &watcher::Config,
        api: impl FnOnce(Client) -> Api<K>,
    ) -> Watch<K>
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let plural = K::plural(kind);
        let namespace: Option<Arc<str>> = match reach {
            Reach::Cluster => None,
            Reach::Listed(namespace) | Reach::Named(namespace) => Some(namespace.into()),
        };
        let is_listed = matches!(reach, Reach::Listed(_));
        let name =
            namespace.as_ref().map_or_else(|| plural.to_string(), |namespace| format!("{plural} in {namespace}"));
        let check = Some(self.health.add(name.clone(), namespace.clone().filter(|_| is_listed)));
        let scope = Scope { name, plural: plural.to_string(), namespace: namespace.clone(), check, ..Scope::default() };
        let scope = Arc::new(Mutex::new(scope));
        lock(&self.scopes).retain(|scope| scope.strong_count() > 0);
        lock(&self.scopes).push(Arc::downgrade(&scope));
        let driver = Driver {
            events: watcher::watcher(api(self.reporting_to(&scope)), config.clone().timeout(WATCH_SECONDS)).boxed(),
            scope: scope.clone(),
            namespace,
            errors: self.errors.with_label_values(&[&plural]),
            failures: 0,
            refusals: 0,
            longest_when_refused: if is_listed { LONGEST_RETRY_OF_A_NAMESPACE } else { LONGEST_RETRY },
        };
        Watch { updates: futures::stream::unfold(driver, Driver::next).boxed(), health: WatchHealth(vec![scope]) }
    }

    /// kube's watcher does not tell when it has reconnected, so its client does.
    fn reporting_to(&self, scope: &Arc<Mutex<Scope>>) -> Client {
        let scope = Arc::downgrade(scope);
        intercept(self.client.clone(), move |client, request| {
            let scope = scope.clone();
            async move {
                let is_watch = is_watch(&request);
                let response = client.send(request).await?;
                if let Some(scope) = scope.upgrade().filter(|_| is_watch && response.status().is_success()) {
                    update(&scope, |scope| (scope.connected, scope.error) = (true, None));
                }
                Ok(response)
            }
        })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Reach<'a> {
    Cluster,
    /// A namespace of `--namespaces`, which the others can do without.
    Listed(&'a str),
    Named(&'a str),
}

pub(super) fn merge<K: 'static>(watches: impl Iterator<Item = Watch<K>>) -> Watch<K> {
    let (streams, scopes): (Vec<_>, Vec<_>) = watches.map(|watch| (watch.updates, watch.health.0)).unzip();
    Watch { updates: futures::stream::select_all(streams).boxed(), health: WatchHealth(scopes.concat()) }
}

struct Driver<K> {
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    scope: Arc<Mutex<Scope>>,
    namespace: Option<Arc<str>>,
    errors: IntCounter,
    failures: u32,
    /// The 403s in a row. They back off apart from `failures`, as an apiserver that restarts answers 403 for a moment.
    refusals: u32,
    longest_when_refused: Duration,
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
                Err(error) => error,
            };
            let is_refused = is_refusal(&error);
            let (code, pause) = (status_code(&error), throttled_for(&error));
            let error = std::error::Error::source(&error).map_or_else(|| error.to_string(), causes);
            // An event resets the back-off. For a kind that has none, having been live for a while does.
            if lock(&self.scope).live_since.is_some_and(|since| since.elapsed() > LONGEST_RETRY) {
                (self.failures, self.refusals) = (0, 0);
            }
            self.errors.inc();
            update(&self.scope, |scope| {
                warn!(watch = scope.name, error, "a watch failed; trying again");
                (scope.connected, scope.error, scope.code, scope.absent) =
                    (false, Some(error), code, code == Some(404));
            });
            let wait = if is_refused {
                Backoff::slow(self.longest_when_refused).delay(self.refusals)
            } else {
                Backoff::quick(LONGEST_RETRY).delay(self.failures)
            };
            self.failures = self.failures.saturating_add(1);
            self.refusals = if is_refused { self.refusals.saturating_add(1) } else { 0 };
            tokio::time::sleep(wait.max(pause.unwrap_or_default())).await;
        }
    }
}

impl<K> Drop for Driver<K> {
    fn drop(&mut self) {
        update(&self.scope, |scope| (scope.connected, scope.check, scope.absent) = (false, None, true));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_between_two_checks_is_seen_and_an_ordinary_reconnection_is_none() {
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

//! Shares the issuer among tenants, so that a slow or dead Keystone delays only those who log in to it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
};

use handover_runtime::{cache::Key, lock, process::Manager};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const RECONCILES_AT_ONCE: usize = 8;
const RECONCILES_FOR_ONE_LOGIN: usize = 4;

pub struct ConcurrencyLimiter {
    all: Arc<Semaphore>,
    by_login: Semaphores<Key>,
    by_namespace: Semaphores<Arc<str>>,
}

/// A semaphore for each key that is in use.
struct Semaphores<K>(Mutex<BTreeMap<K, Weak<Semaphore>>>);

impl<K: Ord> Semaphores<K> {
    async fn acquire(&self, key: K, count: usize) -> Option<OwnedSemaphorePermit> {
        let semaphore = {
            let mut all = lock(&self.0);
            all.retain(|_, semaphore| semaphore.strong_count() > 0);
            let semaphore = all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(count)));
            all.insert(key, Arc::downgrade(&semaphore));
            semaphore
        };
        semaphore.acquire_owned().await.ok()
    }
}

impl Default for ConcurrencyLimiter {
    fn default() -> Self {
        let all = Arc::new(Semaphore::new(RECONCILES_AT_ONCE));
        Self { all, by_login: Semaphores(Mutex::default()), by_namespace: Semaphores(Mutex::default()) }
    }
}

impl ConcurrencyLimiter {
    /// Waits for the permits of a resource with this login Secret: among those of the login, and among all. There are
    /// none once the process is told to stop.
    pub async fn acquire(&self, manager: &Manager, login: Key) -> Option<[OwnedSemaphorePermit; 2]> {
        tokio::select! {
            biased;
            () = manager.stopping() => None,
            permits = self.wait(login) => permits,
        }
    }

    /// Only one resource of a namespace queues with the others', so namespaces alternate however many each has.
    async fn wait(&self, login: Key) -> Option<[OwnedSemaphorePermit; 2]> {
        let namespace = login.namespace.clone();
        let for_login = self.by_login.acquire(login, RECONCILES_FOR_ONE_LOGIN).await?;
        let _first_of_namespace = self.by_namespace.acquire(namespace, 1).await?;
        Some([for_login, self.all.clone().acquire_owned().await.ok()?])
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_namespace_with_many_logins_is_only_one_reconcile_ahead_of_another() {
        let limiter = ConcurrencyLimiter::default();
        let wait = |namespace: &str, login: usize| {
            Box::pin(limiter.wait(Key { namespace: namespace.into(), name: login.to_string().into() }))
        };
        let running = Vec::from_iter((0..RECONCILES_AT_ONCE).map(|login| wait("many", login).now_or_never().unwrap()));
        let mut waiting = Vec::from_iter((100..200).map(|login| wait("many", login)).chain([wait("one", 0)]));
        assert!(waiting.iter_mut().all(|permits| permits.now_or_never().is_none()));
        drop(running);
        assert!(waiting.pop().unwrap().now_or_never().is_some());
    }
}

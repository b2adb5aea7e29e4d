//! Shares the issuer among tenants, so that a slow or dead Keystone delays only those who log in to it.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    thread,
    time::Duration,
};

use handover_runtime::{cache::Key, egress::Egress, lock, process::Manager};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::timeout,
};

use super::error::{Cause, Result};

const PASSES_AT_ONCE: usize = 8;
const PASSES_FOR_ONE_LOGIN: usize = 4;
/// A pass that has waited this long for Keystone no longer counts among the passes at once.
const PATIENCE: Duration = Duration::from_millis(500);
/// As the main thread has. The limits on templates are set for it.
const STACK_SIZE: usize = 8 << 20;

pub struct Turns {
    all: Arc<Semaphore>,
    by_login: Places<Key>,
    by_namespace: Places<Arc<str>>,
}

/// A semaphore for each key that is in use.
struct Places<K>(Mutex<BTreeMap<K, Weak<Semaphore>>>);

impl<K: Ord> Places<K> {
    async fn take(&self, key: K, count: usize) -> Option<OwnedSemaphorePermit> {
        let places = {
            let mut all = lock(&self.0);
            all.retain(|_, places| places.strong_count() > 0);
            let places = all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(count)));
            all.insert(key, Arc::downgrade(&places));
            places
        };
        places.acquire_owned().await.ok()
    }
}

/// The right to run one pass.
pub struct Turn {
    pub manager: Manager,
    pub egress: Egress,
    /// How long Keystone has asked this pass to wait.
    pub retry_after: Mutex<Duration>,
    among_all: Mutex<Option<OwnedSemaphorePermit>>,
    _for_login: OwnedSemaphorePermit,
}

impl Default for Turns {
    fn default() -> Self {
        let all = Arc::new(Semaphore::new(PASSES_AT_ONCE));
        Self { all, by_login: Places(Mutex::default()), by_namespace: Places(Mutex::default()) }
    }
}

impl Turns {
    /// Waits for a turn for a resource with this login Secret. There is none once the process is told to stop.
    pub async fn take(&self, manager: &Manager, egress: &Egress, login: Key) -> Option<Arc<Turn>> {
        let [_for_login, among_all] = tokio::select! {
            biased;
            () = manager.stopping() => None,
            places = self.wait(login) => places,
        }?;
        Some(Arc::new(Turn {
            manager: manager.clone(),
            egress: egress.clone(),
            retry_after: Mutex::default(),
            among_all: Mutex::new(Some(among_all)),
            _for_login,
        }))
    }

    /// Only one resource of a namespace queues with the others', so namespaces take turns however many each has.
    async fn wait(&self, login: Key) -> Option<[OwnedSemaphorePermit; 2]> {
        let namespace = login.namespace.clone();
        let for_login = self.by_login.take(login, PASSES_FOR_ONE_LOGIN).await?;
        let _first_of_namespace = self.by_namespace.take(namespace, 1).await?;
        Some([for_login, self.all.clone().acquire_owned().await.ok()?])
    }
}

impl Turn {
    /// Waits for something that depends on Keystone, and makes way for other passes if that takes long.
    pub async fn wait_for<T>(&self, answer: impl Future<Output = T>) -> T {
        let mut answer = pin!(answer);
        if let Ok(prompt) = timeout(PATIENCE, &mut answer).await {
            return prompt;
        }
        lock(&self.among_all).take();
        answer.await
    }
}

/// Works on a user's files and templates away from the thread that serves the probes and the Lease.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, result) = oneshot::channel();
    let started = thread::Builder::new().stack_size(STACK_SIZE).spawn(move || _ = sender.send(work()));
    started.map_err(|error| Cause::InternalError.because(format!("cannot start a thread: {error}")))?;
    result.await.map_err(|_| Cause::InternalError.because("a thread ended without a result"))?
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_namespace_with_many_logins_is_only_one_turn_ahead_of_another() {
        let turns = Turns::default();
        let wait = |namespace: &str, login: usize| {
            Box::pin(turns.wait(Key { namespace: namespace.into(), name: login.to_string().into() }))
        };
        let running = Vec::from_iter((0..PASSES_AT_ONCE).map(|login| wait("many", login).now_or_never().unwrap()));
        let mut waiting = Vec::from_iter((100..200).map(|login| wait("many", login)).chain([wait("one", 0)]));
        assert!(waiting.iter_mut().all(|turn| turn.now_or_never().is_none()));
        drop(running);
        assert!(waiting.pop().unwrap().now_or_never().is_some());
    }
}

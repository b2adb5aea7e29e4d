//! Shares the issuer among tenants, so that a slow or dead Keystone delays only those who log in to it.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    thread,
    time::Duration,
};

use handover_common::{cache::Key, lock, process::Shell};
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
    by_login: Mutex<BTreeMap<Key, Weak<Semaphore>>>,
}

/// The right to run one pass.
pub struct Turn {
    pub shell: Shell,
    among_all: Mutex<Option<OwnedSemaphorePermit>>,
    _for_login: OwnedSemaphorePermit,
}

impl Default for Turns {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(PASSES_AT_ONCE)), by_login: Mutex::default() }
    }
}

impl Turns {
    /// Waits for a turn for a resource with this login Secret. There is none once the process is told to stop.
    pub async fn take(&self, shell: &Shell, login: Key) -> Option<Arc<Turn>> {
        let of_login = {
            let mut by_login = lock(&self.by_login);
            by_login.retain(|_, places| places.strong_count() > 0);
            let places = by_login.get(&login).and_then(Weak::upgrade);
            let places = places.unwrap_or_else(|| Arc::new(Semaphore::new(PASSES_FOR_ONE_LOGIN)));
            by_login.insert(login, Arc::downgrade(&places));
            places
        };
        let granted = async {
            let _for_login = of_login.acquire_owned().await.ok()?;
            let among_all = Mutex::new(self.all.clone().acquire_owned().await.ok());
            Some(Arc::new(Turn { shell: shell.clone(), among_all, _for_login }))
        };
        tokio::select! {
            biased;
            () = shell.stopping() => None,
            turn = granted => turn,
        }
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

//! How many calls may be on their way to one vault. It starts low, so that a starting apiserver's flood meets the
//! vault's limit gently, grows while calls queue and succeed, and halves when the vault throttles.

use std::{sync::Mutex, time::Duration};

use handover_runtime::lock;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::Instant,
};

const LEAST: usize = 8;
/// Each call holds a connection. At 100 ms a call, this is above what a vault allows.
const MOST: usize = 64;
/// After so long with no need of more than the least, the next flood starts from there again.
const IDLE: Duration = Duration::from_secs(10);

pub(super) struct Limiter {
    permits: Semaphore,
    state: Mutex<Limit>,
}

struct Limit {
    size: usize,
    /// Below this it doubles with each batch of calls, and above it grows by one.
    threshold: usize,
    successes: usize,
    /// Permits in use that are not to be given back.
    excess: usize,
    /// When more than the least were last in use.
    needed_at: Instant,
    halved_at: Instant,
}

/// The right to make one call.
pub(super) struct Permit<'a> {
    limiter: &'a Limiter,
    permit: Option<SemaphorePermit<'a>>,
    queued: bool,
    began: Instant,
}

impl Limiter {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        let state = Limit { size: LEAST, threshold: MOST, successes: 0, excess: 0, needed_at: now, halved_at: now };
        Self { permits: Semaphore::new(LEAST), state: state.into() }
    }

    pub(super) async fn acquire(&self) -> Permit<'_> {
        {
            let mut state = lock(&self.state);
            if state.needed_at.elapsed() >= IDLE {
                state.threshold = MOST;
                self.shrink(&mut state, LEAST);
            }
            if state.size.saturating_sub(self.permits.available_permits()) >= LEAST {
                state.needed_at = Instant::now();
            }
        }
        let queued = self.permits.available_permits() == 0;
        let permit = self.permits.acquire().await.ok();
        Permit { limiter: self, permit, queued, began: Instant::now() }
    }

    fn shrink(&self, state: &mut Limit, size: usize) {
        let fewer = state.size - size;
        state.excess += fewer - self.permits.forget_permits(fewer);
        (state.size, state.successes) = (size, 0);
    }
}

impl Permit<'_> {
    pub(super) fn succeeded(&self) {
        let mut state = lock(&self.limiter.state);
        if !self.queued || state.size == MOST || self.began < state.halved_at {
            return;
        }
        state.successes += 1;
        if state.size < state.threshold || state.successes >= state.size {
            (state.size, state.successes) = (state.size + 1, 0);
            self.limiter.permits.add_permits(1);
        }
    }

    pub(super) fn throttled(&self) {
        let mut state = lock(&self.limiter.state);
        // The calls of one batch are all refused together, which is one signal.
        if self.began >= state.halved_at {
            let half = (state.size / 2).max(LEAST);
            (state.threshold, state.halved_at, state.needed_at) = (half, Instant::now(), Instant::now());
            self.limiter.shrink(&mut state, half);
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.limiter.state);
        if let Some(permit) = self.permit.take().filter(|_| state.excess > 0) {
            state.excess -= 1;
            permit.forget();
        }
    }
}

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

pub(super) struct Window {
    permits: Semaphore,
    state: Mutex<State>,
}

struct State {
    size: usize,
    /// Below this it doubles with each round of calls, and above it grows by one.
    threshold: usize,
    successes: usize,
    /// Permits in use that are not to be given back.
    excess: usize,
    /// When more than the least were last in use.
    needed_at: Instant,
    halved_at: Instant,
}

/// The right to make one call.
pub(super) struct Turn<'a> {
    window: &'a Window,
    permit: Option<SemaphorePermit<'a>>,
    queued: bool,
    began: Instant,
}

impl Window {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        let state = State { size: LEAST, threshold: MOST, successes: 0, excess: 0, needed_at: now, halved_at: now };
        Self { permits: Semaphore::new(LEAST), state: state.into() }
    }

    pub(super) async fn enter(&self) -> Turn<'_> {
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
        Turn { window: self, permit, queued, began: Instant::now() }
    }

    fn shrink(&self, state: &mut State, size: usize) {
        let fewer = state.size - size;
        state.excess += fewer - self.permits.forget_permits(fewer);
        (state.size, state.successes) = (size, 0);
    }
}

impl Turn<'_> {
    pub(super) fn succeeded(&self) {
        let mut state = lock(&self.window.state);
        if !self.queued || state.size == MOST || self.began < state.halved_at {
            return;
        }
        state.successes += 1;
        if state.size < state.threshold || state.successes >= state.size {
            (state.size, state.successes) = (state.size + 1, 0);
            self.window.permits.add_permits(1);
        }
    }

    pub(super) fn throttled(&self) {
        let mut state = lock(&self.window.state);
        // The calls of one round are all refused together, which is one signal.
        if self.began >= state.halved_at {
            let half = (state.size / 2).max(LEAST);
            (state.threshold, state.halved_at, state.needed_at) = (half, Instant::now(), Instant::now());
            self.window.shrink(&mut state, half);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.window.state);
        if let Some(permit) = self.permit.take().filter(|_| state.excess > 0) {
            state.excess -= 1;
            permit.forget();
        }
    }
}

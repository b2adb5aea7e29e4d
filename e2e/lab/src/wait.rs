//! Waiting for conditions, never for a fixed time.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;

/// Long enough for an overloaded machine: only a failing test waits this long.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Repeats `check` until it succeeds. After two minutes, fails with its last error.
pub async fn until<T>(what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    until_within(TIMEOUT, what, check).await
}

/// [`until`], with another deadline.
pub async fn until_within<T>(timeout: Duration, what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut began = Instant::now();
    loop {
        match check().await {
            Ok(value) => return Ok(value),
            Err(error) if began.elapsed() > timeout => {
                return Err(error.context(format!("waited {} s for {what}", timeout.as_secs())));
            }
            // Polls less often as the wait grows.
            Err(_) => {
                let delay = (began.elapsed() / 8).clamp(Duration::from_millis(40), Duration::from_millis(500));
                tokio::time::sleep(delay).await;
                if let Ok(script_pause) = PAUSE.try_with(ScriptPause::clone) {
                    began += script_pause.wait_if_paused().await;
                }
            }
        }
    }
}

tokio::task_local! {
    static PAUSE: ScriptPause;
}

/// Pauses a script inside [`until`], where it has no request in flight.
#[derive(Clone, Default)]
pub struct ScriptPause(watch::Sender<PauseState>);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum PauseState {
    #[default]
    Running,
    Requested,
    Paused,
    /// The script has ended.
    Finished,
}

impl ScriptPause {
    /// Runs a script that may be paused.
    pub async fn scope<T>(&self, script: impl Future<Output = T>) -> T {
        let result = PAUSE.scope(self.clone(), script).await;
        self.0.send_replace(PauseState::Finished);
        result
    }

    /// Pauses the script at its next wait, does `work`, and lets it go on.
    pub async fn while_paused<T>(&self, work: impl Future<Output = T>) -> T {
        self.change(PauseState::Running, PauseState::Requested);
        // The sender lives in `self`, so the channel cannot close.
        let _ = self.0.subscribe().wait_for(|state| *state != PauseState::Requested).await;
        let result = work.await;
        self.change(PauseState::Paused, PauseState::Running);
        result
    }

    /// Waits out a pause, if one is requested. Returns its length, which does not count towards the script's timeout.
    async fn wait_if_paused(&self) -> Duration {
        let began = Instant::now();
        self.change(PauseState::Requested, PauseState::Paused);
        let _ = self.0.subscribe().wait_for(|state| *state != PauseState::Paused).await;
        began.elapsed()
    }

    fn change(&self, from: PauseState, to: PauseState) {
        self.0.send_modify(|state| *state = if *state == from { to } else { *state });
    }
}

//! Waiting for conditions, never for a fixed time.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;

/// Long enough for an overloaded machine: only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// Repeats `check` until it succeeds. After two minutes, fails with its last error.
pub async fn until<T>(what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    until_within(PATIENCE, what, check).await
}

/// [`until`], with another deadline.
pub async fn until_within<T>(patience: Duration, what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut began = Instant::now();
    loop {
        match check().await {
            Ok(value) => return Ok(value),
            Err(error) if began.elapsed() > patience => {
                return Err(error.context(format!("waited {} s for {what}", patience.as_secs())));
            }
            // The longer the wait has been, the less a prompt answer is worth.
            Err(_) => {
                let pause = (began.elapsed() / 8).clamp(Duration::from_millis(40), Duration::from_millis(500));
                tokio::time::sleep(pause).await;
                if let Ok(intermission) = INTERMISSION.try_with(Intermission::clone) {
                    began += intermission.sit_out().await;
                }
            }
        }
    }
}

tokio::task_local! {
    static INTERMISSION: Intermission;
}

/// Halts a script where it waits anyway, and so has no request in flight.
#[derive(Clone, Default)]
pub struct Intermission(watch::Sender<Halt>);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Halt {
    #[default]
    None,
    Asked,
    Made,
    /// The script has ended.
    Needless,
}

impl Intermission {
    /// Runs a script that may be halted.
    pub async fn allow<T>(&self, script: impl Future<Output = T>) -> T {
        let result = INTERMISSION.scope(self.clone(), script).await;
        self.0.send_replace(Halt::Needless);
        result
    }

    /// Halts the script at its next wait, does `work`, and lets it go on.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        self.change(Halt::None, Halt::Asked);
        // The sender lives in `self`, so the channel cannot close.
        let _ = self.0.subscribe().wait_for(|halt| *halt != Halt::Asked).await;
        let result = work.await;
        self.change(Halt::Made, Halt::None);
        result
    }

    /// Returns how long it took, which does not count against the script's patience.
    async fn sit_out(&self) -> Duration {
        let began = Instant::now();
        self.change(Halt::Asked, Halt::Made);
        let _ = self.0.subscribe().wait_for(|halt| *halt != Halt::Made).await;
        began.elapsed()
    }

    fn change(&self, from: Halt, to: Halt) {
        self.0.send_modify(|halt| *halt = if *halt == from { to } else { *halt });
    }
}

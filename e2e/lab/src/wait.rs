//! Waiting for conditions, never for a fixed time.

use std::time::{Duration, Instant};

use anyhow::Result;

/// Long enough for an overloaded machine: only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// Repeats `check` until it succeeds. After two minutes, fails with its last error.
pub async fn until<T>(what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    until_within(PATIENCE, what, check).await
}

/// [`until`], with another deadline.
pub async fn until_within<T>(patience: Duration, what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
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
            }
        }
    }
}

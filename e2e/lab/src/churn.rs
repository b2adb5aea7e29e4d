//! Steady change, for the soak.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use crate::{Launch, TestEnv};

/// One controller's part in the soak.
#[allow(async_fn_in_trait, reason = "scenarios stay on one thread")]
pub trait Churn: Sized {
    /// The controller.
    const NAME: &'static str;
    /// How often a round begins, unless the one before takes longer.
    const INTERVAL: Duration;

    /// Starts the controller, with `configure` applied to its launch, and creates objects for it to manage.
    async fn start(env: &TestEnv, configure: impl Fn(Launch) -> Launch) -> Result<Self>;

    /// Makes changes, waits for their effect, and checks the safety rule. Objects come and go under names that are
    /// never reused, and as many are left as there were before.
    async fn round(&mut self, number: u32) -> Result<()>;

    /// Differs after any write of the controller's to another server than the apiserver.
    async fn outside_writes(&self) -> Result<Value> {
        Ok(Value::Null)
    }

    /// The name, process id and metrics of each of our processes that was not started through [`TestEnv::controller`].
    async fn other_processes(_env: &TestEnv) -> Result<Vec<(String, u32, String)>> {
        Ok(Vec::new())
    }
}

//! A scenario that also runs under faults, with what the oracle needs to know about it.

use std::sync::Arc;

use anyhow::Result;
use futures::{FutureExt, future::LocalBoxFuture};
use serde_json::Value;

use crate::{
    Objects, Scenario, TestEnv,
    scenario::{Step, step},
};

type ReadState = Arc<dyn Fn(TestEnv) -> LocalBoxFuture<'static, Result<Value>> + Send + Sync>;

/// A scenario whose script tolerates a controller that is killed at any moment.
#[derive(Clone)]
#[must_use]
pub struct FaultScenario {
    /// The script and the safety rule.
    pub scenario: Scenario,
    /// No run makes fewer writes, so a fault at any of these is sure to be injected.
    pub min_writes: usize,
    /// The collections whose objects may be deleted and restored while the script runs.
    pub restorable: fn(&TestEnv) -> Vec<Objects>,
    end_state: ReadState,
    restart: Step,
}

impl FaultScenario {
    /// `end_state` reads all that a disturbed run must leave as an undisturbed one does.
    pub fn new(
        scenario: Scenario,
        min_writes: usize,
        restorable: fn(&TestEnv) -> Vec<Objects>,
        end_state: impl AsyncFn(&TestEnv) -> Result<Value> + Copy + Send + Sync + 'static,
    ) -> Self {
        Self {
            scenario,
            min_writes,
            restorable,
            end_state: Arc::new(move |env| async move { end_state(&env).await }.boxed_local()),
            restart: step(async |env| env.cluster().without_apiserver(async { Ok(()) }).await),
        }
    }

    /// Says how to restart the apiservers of a cluster that the scenario starts itself.
    pub fn restarting(self, restart: impl AsyncFn(&TestEnv) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { restart: step(restart), ..self }
    }

    /// Reads the end state, with its random names and its times still in it.
    pub async fn end_state(&self, env: &TestEnv) -> Result<Value> {
        (self.end_state)(env.clone()).await
    }

    /// Kills the cluster's apiservers, and starts them again.
    pub async fn restart_apiservers(&self, env: &TestEnv) -> Result<()> {
        (self.restart)(env.clone()).await
    }
}

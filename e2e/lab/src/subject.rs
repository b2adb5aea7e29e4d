//! A scenario that is also played under faults, with what the judge needs to know about it.

use std::sync::Arc;

use anyhow::Result;
use futures::{FutureExt, future::LocalBoxFuture};
use serde_json::Value;

use crate::{
    Objects, Scenario, Stage,
    scenario::{Step, step},
};

type Reading = Arc<dyn Fn(Stage) -> LocalBoxFuture<'static, Result<Value>> + Send + Sync>;

/// A scenario whose script bears with a controller that is killed at any moment.
#[derive(Clone)]
#[must_use]
pub struct Subject {
    /// The script and the safety rule.
    pub scenario: Scenario,
    /// No run makes fewer writes, so a fault at any of these is sure to strike.
    pub sure_writes: usize,
    /// The collections whose objects may be deleted and restored behind the script's back.
    pub restorable: fn(&Stage) -> Vec<Objects>,
    end_state: Reading,
    restart: Step,
}

impl Subject {
    /// `end_state` reads all that a disturbed run must leave as an undisturbed one does.
    pub fn new(
        scenario: Scenario,
        sure_writes: usize,
        restorable: fn(&Stage) -> Vec<Objects>,
        end_state: impl AsyncFn(&Stage) -> Result<Value> + Copy + Send + Sync + 'static,
    ) -> Self {
        Self {
            scenario,
            sure_writes,
            restorable,
            end_state: Arc::new(move |stage| async move { end_state(&stage).await }.boxed_local()),
            restart: step(async |stage| stage.cluster().without_apiserver(async { Ok(()) }).await),
        }
    }

    /// Says how to restart the apiservers of a cluster that the scenario founds itself.
    pub fn restarting(self, restart: impl AsyncFn(&Stage) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { restart: step(restart), ..self }
    }

    /// Reads the end state, with its random names and its times still in it.
    pub async fn end_state(&self, stage: &Stage) -> Result<Value> {
        (self.end_state)(stage.clone()).await
    }

    /// Kills the cluster's apiservers, and starts them again.
    pub async fn restart_apiservers(&self, stage: &Stage) -> Result<()> {
        (self.restart)(stage.clone()).await
    }
}

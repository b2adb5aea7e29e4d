//! A scenario: a script, and the safety rule that must hold all the while.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::{FutureExt, future::LocalBoxFuture};

use crate::{Cluster, Stage, leaks, need::Need};

const RULE_INTERVAL: Duration = Duration::from_millis(400);

pub(crate) type Step = Arc<dyn Fn(Stage) -> LocalBoxFuture<'static, Result<()>> + Send + Sync>;
type Founder = Arc<dyn Fn() -> LocalBoxFuture<'static, Result<Cluster>> + Send + Sync>;

pub(crate) fn step(step: impl AsyncFn(&Stage) -> Result<()> + Send + Sync + 'static) -> Step {
    let step = Arc::new(step);
    Arc::new(move |stage| {
        let step = step.clone();
        async move { step(&stage).await }.boxed_local()
    })
}

/// A story about one controller, written once for the tests, the demo and runs through a [`crate::route::Route`].
#[derive(Clone)]
#[must_use]
pub struct Scenario {
    /// What it shows, as a sentence in snake case.
    pub name: &'static str,
    script: Step,
    rule: Step,
    pub(crate) founder: Option<Founder>,
    pub(crate) upgrades: bool,
    pub(crate) needs: Vec<Need>,
}

/// Lists scenarios that share a safety rule, each named after its function: `scenarios![rule => first, second]`.
#[macro_export]
macro_rules! scenarios {
    ($rule:expr => $($script:ident),+ $(,)?) => {
        vec![$($crate::Scenario::new(stringify!($script), $script, $rule)),+]
    };
}

impl Scenario {
    /// `rule` must hold at every instant of `script`. It only reads, and passes while there is nothing to judge.
    pub fn new(
        name: &'static str,
        script: impl AsyncFn(&Stage) -> Result<()> + Send + Sync + 'static,
        rule: impl AsyncFn(&Stage) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { name, script: step(script), rule: step(rule), founder: None, upgrades: false, needs: Vec::new() }
    }

    /// Has it reported as ignored on a machine that lacks this.
    pub fn needs(mut self, need: Need) -> Self {
        self.needs.push(need);
        self
    }

    /// Gives it a cluster of its own, for what would disturb the others.
    pub fn alone(self) -> Self {
        self.on(Cluster::start)
    }

    /// Says that it needs the last release. It plays alone, because that release has CRDs of its own.
    pub fn upgrading(mut self) -> Self {
        self.upgrades = true;
        if self.is_alone() { self } else { self.alone() }
    }

    /// Gives it a cluster that `found` starts.
    pub fn on(mut self, found: impl AsyncFn() -> Result<Cluster> + Send + Sync + 'static) -> Self {
        let found = Arc::new(found);
        self.founder = Some(Arc::new(move || {
            let found = found.clone();
            async move { found().await }.boxed_local()
        }));
        self
    }

    /// Whether it needs a cluster of its own.
    pub fn is_alone(&self) -> bool {
        self.founder.is_some()
    }

    /// Starts a cluster that it can play on.
    pub async fn found(&self) -> Result<Cluster> {
        match &self.founder {
            Some(found) => found().await,
            None => Cluster::start().await,
        }
    }

    /// Plays the script alone, for a caller that does the judging.
    pub async fn perform(&self, stage: &Stage) -> Result<()> {
        (self.script)(stage.clone()).await
    }

    /// Checks the safety rule once.
    pub async fn judge(&self, stage: &Stage) -> Result<()> {
        (self.rule)(stage.clone()).await.context("the safety rule is broken")
    }

    /// Plays the script, checking the rule throughout and at the end.
    pub async fn play(&self, stage: &Stage) -> Result<()> {
        let vigil = async {
            loop {
                tokio::time::sleep(RULE_INTERVAL).await;
                match self.judge(stage).await {
                    // A script may take the apiserver away. The check at the end allows no such excuse.
                    Err(error) if !error.chain().any(|cause| cause.is::<kube::Error>()) => return Err(error),
                    _ => {}
                }
            }
        };
        let run = async {
            tokio::select! {
                result = self.perform(stage) => result?,
                result = vigil => return result,
                () = leaks::harvest(stage) => {}
            }
            self.judge(stage).await?;
            stage.inspect().await
        };
        run.await.map_err(|error| anyhow!("{error:#}\n{}", stage.evidence()))
    }
}

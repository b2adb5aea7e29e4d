//! A scenario: a script, and the safety rule that must hold all the while.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::{FutureExt, future::LocalBoxFuture};

use crate::{Cluster, TestEnv, leaks, need::Need};

const RULE_INTERVAL: Duration = Duration::from_millis(400);

pub(crate) type Step = Arc<dyn Fn(TestEnv) -> LocalBoxFuture<'static, Result<()>> + Send + Sync>;
type StartCluster = Arc<dyn Fn() -> LocalBoxFuture<'static, Result<Cluster>> + Send + Sync>;

pub(crate) fn step(step: impl AsyncFn(&TestEnv) -> Result<()> + Send + Sync + 'static) -> Step {
    let step = Arc::new(step);
    Arc::new(move |env| {
        let step = step.clone();
        async move { step(&env).await }.boxed_local()
    })
}

/// An end-to-end test of one controller. The same scenario serves as a test, as a demo and for runs under faults.
#[derive(Clone)]
#[must_use]
pub struct Scenario {
    /// What it shows, as a sentence in snake case.
    pub name: &'static str,
    script: Step,
    rule: Step,
    pub(crate) own_cluster: Option<StartCluster>,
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
    /// `rule` must hold at every instant of `script`. It only reads, and passes while there is nothing to check.
    pub fn new(
        name: &'static str,
        script: impl AsyncFn(&TestEnv) -> Result<()> + Send + Sync + 'static,
        rule: impl AsyncFn(&TestEnv) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { name, script: step(script), rule: step(rule), own_cluster: None, upgrades: false, needs: Vec::new() }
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

    /// Says that it needs the last release. It gets a cluster of its own, because that release has CRDs of its own.
    pub fn upgrading(mut self) -> Self {
        self.upgrades = true;
        if self.is_alone() { self } else { self.alone() }
    }

    /// Gives it a cluster of its own, which `start` starts.
    pub fn on(mut self, start: impl AsyncFn() -> Result<Cluster> + Send + Sync + 'static) -> Self {
        let start = Arc::new(start);
        self.own_cluster = Some(Arc::new(move || {
            let start = start.clone();
            async move { start().await }.boxed_local()
        }));
        self
    }

    /// Why it cannot run on this machine, if it cannot.
    pub fn unmet_need(&self) -> Option<String> {
        self.needs.iter().find_map(|need| need.unmet())
    }

    /// Whether it needs a cluster of its own.
    pub fn is_alone(&self) -> bool {
        self.own_cluster.is_some()
    }

    /// Starts a cluster that it can run on.
    pub async fn start_cluster(&self) -> Result<Cluster> {
        match &self.own_cluster {
            Some(start) => start().await,
            None => Cluster::start().await,
        }
    }

    /// Runs only the script, for a caller that checks the safety rule itself.
    pub async fn run_script(&self, env: &TestEnv) -> Result<()> {
        (self.script)(env.clone()).await
    }

    /// Checks the safety rule once.
    pub async fn check_rule(&self, env: &TestEnv) -> Result<()> {
        (self.rule)(env.clone()).await.context("the safety rule is broken")
    }

    /// Runs the script, checking the rule throughout and at the end.
    pub async fn run(&self, env: &TestEnv) -> Result<()> {
        let monitor = async {
            loop {
                tokio::time::sleep(RULE_INTERVAL).await;
                match self.check_rule(env).await {
                    // A script may stop the apiserver, so failed requests are ignored here. The check at the end does
                    // not ignore them.
                    Err(error) if !error.chain().any(|cause| cause.is::<kube::Error>()) => return Err(error),
                    _ => {}
                }
            }
        };
        let run = async {
            tokio::select! {
                result = self.run_script(env) => result?,
                result = monitor => return result,
                () = leaks::collect_secrets(env) => {}
            }
            self.check_rule(env).await?;
            env.check_invariants().await
        };
        run.await.map_err(|error| anyhow!("{error:#}\n{}", env.diagnostics()))
    }
}

//! One run: a script, one fault or none, and the oracle that checks the result.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use handover_lab::{Cluster, FaultScenario, Process, ScriptPause, TestEnv, route::Route, until};
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use crate::{
    barrier::Participant,
    fault::Fault,
    normal::{differences, normalise},
    proxy::{Action, Actions, Journal, Proxy},
    recreate,
};

/// Between writes the rule is checked too: pods come and go, and kms-hsm's agent writes a file.
const RULE_INTERVAL: Duration = Duration::from_secs(1);
/// Longer than any controller's polling or settling in these scenarios.
const QUIET: Duration = Duration::from_secs(5);
/// How long to wait for the end state, once the script is over. It is above every deadline on a call.
const END_STATE_TIMEOUT: Duration = Duration::from_secs(90);
/// A run that is stuck in a way that no wait notices must still end.
const LONGEST_RUN: Duration = Duration::from_secs(900);

/// The calls and the end state of a finished run.
pub struct Record {
    pub journal: Journal,
    pub end_state: BTreeMap<String, String>,
}

pub struct Run {
    pub case: FaultScenario,
    /// The fault, and the record of an undisturbed run.
    pub trial: Option<(Fault, Arc<Record>)>,
    pub restart: Option<Participant>,
}

struct Oracle<'a> {
    case: &'a FaultScenario,
    env: &'a TestEnv,
    proxy: &'a Proxy,
    pause: ScriptPause,
    frozen: RefCell<Option<Arc<Process>>>,
}

impl Run {
    pub async fn execute(self, cluster: Arc<Cluster>, namespace: &str) -> Result<Record> {
        let (fault, undisturbed) = self.trial.unzip();
        let (proxy, actions) = Proxy::new(fault);
        let env = TestEnv::new(cluster, namespace, Arc::new(proxy.clone()), false).await?;
        let oracle = Oracle {
            case: &self.case,
            env: &env,
            proxy: &proxy,
            pause: ScriptPause::default(),
            frozen: RefCell::default(),
        };
        let result = tokio::select! {
            result = oracle.run_to_end(undisturbed.as_deref()) => result,
            Err(error) = oracle.monitor(actions, self.restart) => Err(error),
            () = sleep(LONGEST_RUN) => Err(anyhow!("the run does not end")),
        };
        let journal = proxy.journal();
        let result = result.map_err(|error| {
            anyhow!("{error:#}\n--- writes ---\n{}\n{}", journal.attempts.join("\n"), env.diagnostics())
        });
        env.tear_down();
        proxy.close();
        Ok(Record { end_state: result?, journal })
    }
}

impl Oracle<'_> {
    /// Runs the script, and returns the state in which the controller comes to rest.
    async fn run_to_end(&self, undisturbed: Option<&Record>) -> Result<BTreeMap<String, String>> {
        self.pause.scope(self.case.scenario.run_script(self.env)).await.context("the script failed")?;
        let mut began = Instant::now();
        loop {
            let activity = self.proxy.activity();
            sleep(QUIET).await;
            if self.proxy.activity() == activity && self.wake_old_leader().await? {
                began = Instant::now();
                continue;
            }
            let state = self.settled_state(activity, undisturbed).await;
            if let Some(refusal) = self.proxy.journal().refusal.filter(|_| state.is_ok()) {
                refusal
                    .check(&self.env.requests()?.into_iter().map(|request| request.published).collect::<String>())?;
            }
            if state.is_ok() || began.elapsed() > END_STATE_TIMEOUT {
                return state;
            }
        }
    }

    /// The end state, if it is as it should be and nothing was written since `activity`.
    async fn settled_state(
        &self,
        activity: Option<usize>,
        undisturbed: Option<&Record>,
    ) -> Result<BTreeMap<String, String>> {
        ensure!(self.frozen.borrow().is_none(), "the writes have not stopped");
        let state = normalise(&self.case.end_state(self.env).await?, self.env.namespace());
        let differences = undisturbed.map(|record| differences(&record.end_state, &state)).unwrap_or_default();
        ensure!(differences.is_empty(), "the end state differs:\n{}", differences.join("\n"));
        for controller in self.env.controllers() {
            controller.get("/readyz").await?;
        }
        self.env.check_invariants().await?;
        self.proxy.journal().throttling.map_or(Ok(()), |throttling| throttling.check())?;
        let now = self.proxy.activity().context("the controller has not given up on a call that hangs")?;
        ensure!(activity == Some(now), "the writes have not stopped");
        Ok(state)
    }

    /// Resumes the frozen leader, and returns whether there was one. Its late write arrives first, and it must exit by
    /// itself.
    async fn wake_old_leader(&self) -> Result<bool> {
        let Some(old) = self.frozen.take() else { return Ok(false) };
        let successor = self.env.controllers().into_iter().next().context("no controller runs")?;
        until("the successor to lead", async || {
            ensure!(successor.metric("handover_leader", &[]).await? == Some(1.0), "it does not");
            Ok(())
        })
        .await?;
        // The successor is stopped meanwhile, so that every write is the old leader's.
        let (successor, before) = (successor.process(), self.proxy.journal().unconditional.len());
        successor.signal(Signal::STOP)?;
        let awake = async {
            old.signal(Signal::CONT)?;
            old.ended().await
        };
        ensure!(!self.proxy.thaw(awake).await?.success(), "the old leader ended as if it had been told to");
        let stale = self.proxy.journal().unconditional.split_off(before);
        ensure!(stale.is_empty(), "after its term, the old leader sent writes that have no precondition: {stale:?}");
        successor.signal(Signal::CONT)?;
        Ok(true)
    }

    /// Checks the rule after every write, and does what the fault needs. Only a failure ends it.
    async fn monitor(&self, mut actions: Actions, mut restart: Option<Participant>) -> Result<()> {
        loop {
            let Ok(next) = timeout(RULE_INTERVAL, actions.recv()).await else {
                self.check_rule().await.context("between writes")?;
                self.ensure_controllers_run()?;
                continue;
            };
            let (action, done) = next.context("the proxy is gone")?;
            let controller = |number| self.env.controllers().into_iter().nth(number).context("no such controller");
            let mut found = true;
            match action {
                Action::CheckRule(label) => self.check_rule().await.with_context(|| format!("after {label}"))?,
                Action::Kill(number) => controller(number)?.crash(self.env)?,
                Action::Freeze(number) => {
                    controller(number)?.process().signal(Signal::STOP)?;
                    self.frozen.replace(Some(controller(number)?.replace(self.env)?));
                }
                Action::Recreate => {
                    let collections = (self.case.restorable)(self.env);
                    found =
                        self.pause.while_paused(self.proxy.with_reads_blocked(recreate::all_in(&collections))).await?;
                }
                Action::RestartApiserver => {
                    let participant = restart.take().context("this run may not restart the apiserver")?;
                    self.pause.while_paused(participant.wait_then(self.case.restart_apiservers(self.env))).await?;
                }
            }
            // The proxy may have been closed.
            let _ = done.send(found);
        }
    }

    /// Retries while the rule cannot read the cluster, because that is no proof that it holds.
    async fn check_rule(&self) -> Result<()> {
        let checked = async || match self.case.scenario.check_rule(self.env).await {
            Err(error) if error.chain().any(|cause| cause.is::<kube::Error>()) => Err(error),
            checked => Ok(checked),
        };
        until("the safety rule to be checked", checked).await?
    }

    /// No fault may end a controller, but for the loss of its Lease. Then it is started again, as a kubelet would.
    fn ensure_controllers_run(&self) -> Result<()> {
        for controller in self.env.controllers() {
            let process = controller.process();
            // One that the script has killed is the script's to start again.
            let Some(status) = process.exit_status().filter(|_| !process.was_killed()) else { continue };
            if self.proxy.lease().is_none() || !process.tail().contains("lost the Lease") {
                bail!("a controller ended with {status}");
            }
            controller.crash(self.env)?;
        }
        Ok(())
    }
}

//! One chart's release in the cluster: installed, upgraded, failed over and uninstalled.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use handover_lab::{Objects, until};
use serde_json::{Value, json};

use crate::{
    fixture::{Fixture, expect, is_ready, items, name, names, text},
    release::Component,
};

const WAIT: [&str; 2] = ["--wait", "--timeout=300s"];

pub struct Installed<'a> {
    pub component: &'a Component,
    pub namespace: &'static str,
    fixture: &'a Fixture,
    helm: &'a Path,
    /// How many requests the audit log had of this namespace before.
    earlier_requests: usize,
}

impl<'a> Installed<'a> {
    /// Installs a chart under its own name, and waits until it is ready.
    pub async fn install(
        fixture: &'a Fixture,
        helm: &'a Path,
        component: &'a Component,
        namespace: &'static str,
        mut values: Value,
    ) -> Result<Self> {
        if !component.has_default_tag {
            values["image"] = json!({"tag": component.tag});
        }
        let earlier_requests = fixture.node().map_or(Ok(Vec::new()), |node| node.requests(namespace))?.len();
        let installed = Self { component, namespace, fixture, helm, earlier_requests };
        installed.with_chart("install", &[&WAIT[..], &["--values=-"]].concat(), &values.to_string()).await?;
        installed.runs_its_image().await?;
        Ok(installed)
    }

    /// Upgrades it as docs/install.md says, and waits until a new leader has reconciled and emptied its queue.
    pub async fn upgrade(&mut self, to: &'a Component) -> Result<()> {
        self.component = to;
        let tag = format!("--set-string=image.tag={}", to.tag);
        self.with_chart("upgrade", &[&WAIT[..], &["--reset-then-reuse-values", &tag]].concat(), "").await?;
        self.runs_its_image().await?;
        until("the new leader to catch up", async || {
            let metrics = self.fixture.get(self.namespace, name(&self.leader().await?), 8080, "/metrics").await?;
            let is_busy =
                |part: &str| metrics.lines().any(|it| !it.starts_with('#') && it.contains(part) && !it.ends_with(" 0"));
            ensure!(is_busy("reconciles_total{") && !is_busy("queue_depth{"), "it has not");
            Ok(())
        })
        .await
    }

    /// The objects that the chart would make with these values.
    pub async fn render(&self, values: &Value) -> Result<Vec<Value>> {
        Ok(serde_saphyr::from_multiple(&self.with_chart("template", &["--values=-"], &values.to_string()).await?)?)
    }

    async fn with_chart(&self, verb: &str, flags: &[&str], input: &str) -> Result<String> {
        let chart = self.component.chart.to_string_lossy();
        let args = [verb, &self.component.name, &chart, "--namespace", self.namespace];
        self.fixture.run(self.helm, &[&args, flags].concat(), input).await
    }

    fn selector(&self) -> String {
        format!("app.kubernetes.io/instance={}", self.component.name)
    }

    fn all_pods(&self) -> Objects {
        self.fixture.objects(self.namespace, "v1/pods")
    }

    pub async fn pods(&self) -> Result<Vec<Value>> {
        self.all_pods().list_where(&format!("labelSelector={}", self.selector())).await
    }

    async fn runs_its_image(&self) -> Result<()> {
        until(&format!("every pod to run {}", self.component.image()), async || {
            let pods = self.pods().await?;
            let runs = |pod: &Value| is_ready(pod) && pod["spec"]["containers"][0]["image"] == self.component.image();
            ensure!(!pods.is_empty() && pods.iter().all(runs), "the pods are {:?}", names(&pods));
            Ok(())
        })
        .await
    }

    /// The pod that holds the Lease.
    async fn leader(&self) -> Result<Value> {
        let lease = self.leases().get(&self.component.name).await?;
        self.all_pods().get(holder(&lease).context("nobody holds the Lease")?).await
    }

    fn leases(&self) -> Objects {
        self.fixture.objects(self.namespace, "coordination.k8s.io/v1/leases")
    }

    /// Kills the leader, so that it finishes nothing and keeps its Lease. Returns its name.
    pub async fn kill_leader(&self) -> Result<String> {
        let leader = self.leader().await?;
        if let Some(node) = self.fixture.node() {
            node.kill(text(&leader["status"]["containerStatuses"][0]["containerID"])).await?;
        }
        // On an existing cluster this is the nearest to a kill: SIGTERM, and SIGKILL at once after.
        self.all_pods().delete_with(name(&leader), &json!({"gracePeriodSeconds": 1})).await?;
        Ok(name(&leader).to_owned())
    }

    /// Waits until another pod than `former` leads, and all replicas are ready again.
    pub async fn wait_for_failover(&self, former: &str) -> Result<()> {
        let is_taken = |lease: &Value| holder(lease).is_some_and(|pod| pod != former);
        expect(&self.leases(), &self.component.name, "taken over", is_taken).await?;
        self.runs_its_image().await
    }

    /// Checks that no container has crashed or panicked, and that RBAC has refused nothing.
    pub async fn check_invariants(&self) -> Result<()> {
        for pod in self.pods().await? {
            let restarted = items(&pod["status"]["containerStatuses"]).iter().find(|it| it["restartCount"] != 0);
            ensure!(restarted.is_none(), "{} was restarted: {}", name(&pod), json!(restarted));
            let log = self.fixture.kubectl(self.namespace, &["logs", name(&pod)]).await?;
            ensure!(!log.contains("panicked at"), "{} panicked: {log}", name(&pod));
        }
        let Some(node) = self.fixture.node() else { return Ok(()) };
        let requests = node.requests(self.namespace)?.split_off(self.earlier_requests);
        let refused = requests.iter().find(|request| request.forbidden);
        ensure!(!requests.is_empty() && refused.is_none(), "a chart lacks a right: {refused:?}");
        Ok(())
    }

    /// Uninstalls it, and checks that its pods and rights have gone and its definitions have not.
    pub async fn uninstall(&self) -> Result<()> {
        let definitions = self.fixture.definitions().await?;
        let args = ["uninstall", &self.component.name, "--namespace", self.namespace];
        self.fixture.run(self.helm, &[&args[..], &WAIT].concat(), "").await?;
        let kinds = "pods,services,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings";
        let list = ["get", kinds, "--all-namespaces", "--output=name", "--selector", &self.selector()];
        until("the release's objects to go", async || {
            let left = self.fixture.kubectl(self.namespace, &list).await?;
            ensure!(left.is_empty(), "there is still {left}");
            Ok(())
        })
        .await?;
        ensure!(self.fixture.definitions().await? == definitions, "uninstalling took a definition away");
        Ok(())
    }
}

/// The name of the pod that holds a Lease.
fn holder(lease: &Value) -> Option<&str> {
    Some(lease["spec"]["holderIdentity"].as_str()?.rsplit_once('_')?.0)
}

//! A real Prometheus in a pod: it discovers what the charts' monitors select, evaluates our alerts, and answers every
//! query of our dashboards.

mod monitors;

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use handover_lab::until;
use serde_json::{Value, json};

use crate::{
    NAMES,
    chart::Installed,
    fixture::{Fixture, items, text},
    jobs::{CONTROLLERS, restricted},
    suite::Jobs,
};

pub const IMAGE: &str = "localhost/handover/prometheus:1";
const POD: &str = "prometheus";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// The metrics that this run gives no series, and why.
const ABSENT: [(&str, &str); 4] = [
    ("handover_kms_idle", "its one release serves the resource"),
    ("handover_pcr_store_trustee_repairs_total", "the Trustee never loses its values here"),
    ("handover_ac_held_expiry_timestamp_seconds", "it is about keystone-operator's resources, and that does not run"),
    ("handover_ac_issuer_errors_total", "no reconcile of the issuer need fail"),
];

pub struct Prometheus<'a> {
    fixture: &'a Fixture,
    deploy: &'a Path,
}

impl<'a> Prometheus<'a> {
    /// Starts it, and waits until it scrapes everything.
    pub async fn start(
        fixture: &'a Fixture,
        deploy: &'a Path,
        jobs: &Jobs<'_>,
        charts: &[Installed<'_>],
    ) -> Result<Self> {
        let (mut scrapes, mut files) = (Vec::new(), json!({}));
        for (index, (job, chart)) in jobs.iter().zip(charts).enumerate() {
            // Half of the charts are found by each kind of monitor.
            let kind = if index % 2 == 0 { "serviceMonitor" } else { "podMonitor" };
            let mut values = job.values();
            values[kind] = json!({"enabled": true});
            for object in chart.render(&values).await? {
                scrapes.extend(monitors::scrapes(&object)?);
            }
            files[format!("{}.rules", job.name())] =
                fs::read_to_string(deploy.join(job.name()).join("alerts.yaml"))?.into();
        }
        let global = json!({"scrape_interval": "3s", "evaluation_interval": "3s"});
        files["config"] =
            json!({"global": global, "rule_files": ["*.rules"], "scrape_configs": scrapes}).to_string().into();

        let metadata = json!({"name": POD});
        let create = async |resource: &str, object: Value| fixture.objects(CONTROLLERS, resource).create(&object).await;
        create("v1/configmaps", json!({"metadata": metadata, "data": files})).await?;
        create("v1/serviceaccounts", json!({"metadata": metadata})).await?;
        for namespace in BTreeSet::from_iter(charts.iter().map(|chart| chart.namespace)) {
            let binding = json!({
                "metadata": metadata, "roleRef": {"kind": "ClusterRole", "name": "view"},
                "subjects": [{"kind": "ServiceAccount", "name": POD, "namespace": CONTROLLERS}],
            });
            fixture.objects(namespace, &format!("{RBAC}/rolebindings")).create(&binding).await?;
        }
        let container = json!({
            "image": IMAGE, "args": ["--config.file=/config/config", "--storage.tsdb.path=/data"],
            "volumeMounts": [{"name": "config", "mountPath": "/config"}, {"name": "data", "mountPath": "/data"}],
        });
        let volumes = json!([{"name": "config", "configMap": metadata}, {"name": "data", "emptyDir": {}}]);
        let mut spec = restricted(container, volumes);
        spec["serviceAccountName"] = POD.into();
        create("v1/pods", json!({"metadata": metadata, "spec": spec})).await?;

        let prometheus = Self { fixture, deploy };
        prometheus.scrapes_all().await?;
        Ok(prometheus)
    }

    async fn get(&self, path: &str, parameters: &[(&str, &str)]) -> Result<Value> {
        let url = reqwest::Url::parse_with_params("http://prometheus", parameters)?;
        let path = format!("/api/v1/{path}?{}", url.query().unwrap_or_default());
        let mut answer: Value = serde_json::from_str(&self.fixture.get(CONTROLLERS, POD, 9090, &path).await?)?;
        ensure!(answer["status"] == "success", "Prometheus answered {answer}");
        Ok(answer["data"].take())
    }

    async fn query(&self, query: &str) -> Result<Vec<Value>> {
        let data = self.get("query", &[("query", query)]).await.with_context(|| query.to_owned())?;
        Ok(items(&data["result"]).to_vec())
    }

    /// Waits until the targets are both replicas of each controller, the agent and the plugin, and all are up.
    async fn scrapes_all(&self) -> Result<()> {
        let mut wanted = [NAMES, NAMES].concat();
        wanted.extend(self.fixture.node().map(|_| ["kms-hsm-agent", "kms-hsm-plugin"]).into_iter().flatten());
        wanted.sort_unstable();
        until("Prometheus to scrape everything", async || {
            let data = self.get("targets", &[("state", "active")]).await?;
            let targets = items(&data["activeTargets"]);
            let down = targets.iter().find(|target| target["health"] != "up");
            ensure!(down.is_none(), "it has not scraped {}", json!(down));
            let mut found = Vec::from_iter(targets.iter().map(|target| text(&target["labels"]["job"])));
            found.sort_unstable();
            ensure!(found == wanted, "its targets are {found:?}");
            Ok(())
        })
        .await
    }

    /// Checks the targets, the alerts and the dashboards.
    pub async fn check(&self) -> Result<()> {
        self.scrapes_all().await?;
        let rules = until("every alert to be evaluated and quiet", async || self.quiet_alerts().await).await?;
        self.fixture
            .say(format!("Prometheus scrapes every pod of ours, and none of {rules} alerts is pending or firing."));
        for name in NAMES {
            if name == "kms-hsm" && self.fixture.node().is_none() {
                self.fixture.skip("kms-hsm's dashboard");
                continue;
            }
            self.check_dashboard(name).await.with_context(|| format!("the dashboard of {name}"))?;
        }
        Ok(())
    }

    async fn quiet_alerts(&self) -> Result<usize> {
        let data = self.get("rules", &[]).await?;
        ensure!(items(&data["groups"]).len() == NAMES.len(), "it has loaded {data}");
        let mut rules = Vec::from_iter(items(&data["groups"]).iter().flat_map(|group| items(&group["rules"])));
        // Where there is no plugin, agent or EtcdEncryption, the alerts about them fire correctly.
        let needs_node = |rule: &Value| text(&rule["query"]).contains("kms-hsm-") || rule["name"] == "HandoverKmsIdle";
        rules.retain(|rule| self.fixture.node().is_some() || !needs_node(rule));
        let active = rules.iter().find(|rule| rule["health"] != "ok" || rule["state"] != "inactive");
        ensure!(active.is_none(), "{}", json!(active));
        Ok(rules.len())
    }

    async fn check_dashboard(&self, name: &str) -> Result<()> {
        let dashboard = serde_json::from_str(&fs::read_to_string(self.deploy.join(name).join("dashboard.json"))?)?;
        let releases = self.releases(&dashboard).await?;
        let queries = Vec::from_iter(queries(&dashboard).into_iter().map(|query| query.replace("$release", &releases)));
        ensure!(!queries.is_empty(), "it has no query");
        let known_absent = |query: &str| ABSENT.iter().find(|(metric, _)| query.contains(metric));
        // A rate needs two scrapes of the new leader.
        let absent = until("every query to return data", async || {
            let mut empty = Vec::new();
            for query in &queries {
                if self.query(query).await?.is_empty() {
                    empty.push(query);
                }
            }
            let absent = empty.iter().map(|query| known_absent(query)).collect::<Option<Vec<_>>>();
            absent.with_context(|| format!("these are empty: {empty:#?}"))
        })
        .await?;
        let (all, full) = (queries.len(), queries.len() - absent.len());
        self.fixture.say(format!("{name}: all {all} queries of its dashboard run, and {full} return data."));
        absent.iter().for_each(|(metric, why)| self.fixture.say(format!("  {metric} is empty: {why}.")));
        Ok(())
    }

    /// What Grafana would offer for the dashboard's variable `release`, as a pattern.
    async fn releases(&self, dashboard: &Value) -> Result<String> {
        let variable = items(&dashboard["templating"]["list"]).iter().find(|variable| variable["name"] == "release");
        let call = variable.and_then(|it| text(&it["query"]).strip_prefix("label_values(")?.strip_suffix(')'));
        let (series, label) = call.and_then(|call| call.rsplit_once(", ")).context("it has no variable release")?;
        let found = self.query(series).await?;
        let values = BTreeSet::from_iter(found.iter().filter_map(|series| series["metric"][label].as_str()));
        ensure!(values.len() == 1, "its variable offers {values:?}");
        Ok(values.into_iter().collect())
    }
}

/// Every `expr` in a dashboard, at any depth.
fn queries(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(list) => list.iter().flat_map(queries).collect(),
        Value::Object(fields) => value["expr"].as_str().into_iter().chain(fields.values().flat_map(queries)).collect(),
        _ => Vec::new(),
    }
}

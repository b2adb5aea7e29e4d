//! The chains of `CredentialGuard` and `ConsumerProfile`. All guards look at the same consumers and Secrets.

use anyhow::{Result, ensure};
use handover_lab::{
    Objects, TestEnv,
    chain::{Chain, Driver, Field, conditions_of},
};
use serde_json::{Value, json};

use crate::{
    fixture::{API, Fixture, HOLDS, expect, finalizers, items, text, workload},
    service::{crd, profiles, report, ship_profile},
};

const PATH: &str = "spec.auth.applicationCredentialSecret";

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": API, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn chains() -> Vec<Chain> {
    let guard = |field| Chain::new(&object("CredentialGuard", "$", json!({"profiles": ["heat"]})), [field]);
    let heat = json!({"group": "heat.openstack.org", "kind": "Heat", "secretPaths": [PATH]});
    let profile = |fields: Vec<Field>| Chain::new(&object("ConsumerProfile", "$", heat.clone()), fields);
    let labels = |path| Field::spec(path, json!({"tier": "b"}), json!({"tier": "c"}));
    let expression = |operator: &str, tier: &str| json!([{"key": "tier", "operator": operator, "values": [tier]}]);
    let expressions =
        |path| Field::spec(path, expression("In", "b"), expression("In", "c")).broken(expression("Near", "b"), "Near");
    let paths = |path, set, change| Field::spec(path, set, change).broken(json!(["spec..a"]), "joined by dots");
    vec![
        guard(
            Field::spec("profiles", json!(["heat", "barbican"]), json!(["cinder"]))
                .broken(Value::Null, "name at least one profile")
                .broken(json!(["absent"]), "ProfileNotFound"),
        ),
        guard(Field::spec("finalizer", "openstack.org/$-ac-consumer", "example.com/$").broken("a b", "should match")),
        guard(labels("pods.secretSelector.matchLabels")),
        guard(expressions("pods.secretSelector.matchExpressions")),
        profile(vec![
            Field::spec("group", "barbican.openstack.org", "cinder.openstack.org").broken("example.com", "example.com"),
            Field::spec("kind", "Barbican", "Cinder").required().broken("Cold", "serves no Cold"),
        ]),
        profile(vec![paths("secretPaths", json!([PATH, "spec.second"]), json!(["spec.third"])).required()]),
        profile(vec![Field::spec("version", "v1beta1", "v1beta1").broken("v9", "not as v9")]).unseen(),
        // These bear only on how a rotation is proven.
        profile(vec![
            paths("statusPaths", json!(["status.first"]), json!(["status.second"])),
            Field::spec("readyCondition", "Ready", "Deployed"),
            Field::switch("rereadsSecret"),
            Field::spec("pods.nameLabel", "owner", "instance"),
            labels("pods.matchLabels"),
            expressions("pods.matchExpressions"),
        ])
        .unseen(),
    ]
}

pub struct Guarding(Fixture);

impl Guarding {
    pub async fn start(env: &TestEnv) -> Result<Self> {
        let fixture = Fixture::of(env);
        fixture.launch().start().await?;
        fixture.issue(&["a", "b", "c"]).await?;
        for (kind, secret) in [("Heat", "a"), ("Barbican", "b"), ("Cinder", "c")] {
            let name = kind.to_lowercase();
            let (group, plural) = (format!("{name}.openstack.org"), format!("{name}s"));
            env.cluster().install_crd(&crd(&group, "v1beta1", kind, &plural)).await?;
            ship_profile(env, &name).await?;
            let (version, metadata) = (format!("{group}/v1beta1"), json!({"name": name}));
            let spec = json!({"auth": {"applicationCredentialSecret": secret}, "second": "b", "third": "c"});
            let consumers = fixture.objects(&format!("{version}/{plural}"));
            consumers.create(&json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})).await?;
            report(&consumers, &name, true).await?;
            fixture.secrets().patch(secret, &json!({"metadata": {"labels": {"tier": secret}}})).await?;
            // A running pod would keep its hold through every edit of a guard.
            let mut idle = workload("Deployment", secret, Some(secret));
            idle["spec"]["replicas"] = json!(0);
            fixture.deployments().create(&idle).await?;
            fixture.rolled(secret).await?;
        }
        Ok(Self(fixture))
    }

    /// A guard that has the profile of its own name.
    async fn guard_by(&self, name: &str) -> Result<()> {
        self.0.guards().apply(&object("CredentialGuard", name, json!({"profiles": [name]}))).await.map(drop)
    }

    /// A hold outlasts an edit of its profile, by design, until the profile is taken off the guard's list.
    async fn release_profile(&self, name: &str) -> Result<()> {
        let nothing = json!({"pods": {"secretSelector": {"matchLabels": {"tier": "none"}}}});
        self.0.guards().apply(&object("CredentialGuard", name, nothing)).await?;
        expect(&self.0.guards(), name, "no holds", |guard| guard["status"]["holds"] == 0).await?;
        self.guard_by(name).await
    }
}

impl Driver for Guarding {
    fn collection(&self, kind: &str, _: &str) -> Objects {
        if kind == "ConsumerProfile" { profiles(&self.0.env) } else { self.0.guards() }
    }

    async fn create(&self, name: &str, object: &Value) -> Result<()> {
        self.collection(text(&object["kind"]), name).apply(object).await?;
        if object["kind"] == "ConsumerProfile" { self.guard_by(name).await } else { Ok(()) }
    }

    async fn observe(&self, _: &str, name: &str) -> Result<Value> {
        let guard = self.0.guards().get(name).await?;
        let conditions = conditions_of(&guard)?;
        if conditions[0].contains("ProfileChanged") {
            self.release_profile(name).await?;
        }
        let is_proven = |consumer: &Value| consumer["blockedBy"].is_null();
        let is_settled = conditions[0].starts_with("Ready=True") && items(&guard["status"]["consumers"]).all(is_proven);
        ensure!(is_settled, "{}", guard["status"]);
        let mut marks = Vec::new();
        for secret in self.0.secrets().list().await? {
            let record: Value =
                serde_json::from_str(text(&secret["metadata"]["annotations"][HOLDS])).unwrap_or_default();
            let holds = items(&record["holds"]).filter(|hold| hold["guard"] == name);
            let holds = Vec::from_iter(holds.map(|hold| [&hold["kind"], &hold["name"], &hold["finalizer"]]));
            let own = Vec::from_iter(finalizers(&secret).into_iter().filter(|finalizer| finalizer.contains(name)));
            marks.push(json!([secret["metadata"]["name"], holds, own]));
        }
        Ok(json!([conditions, guard["status"]["holds"], guard["status"]["consumers"], marks]))
    }

    async fn reported_errors(&self, _: &str, name: &str) -> Result<String> {
        Ok(conditions_of(&self.0.guards().get(name).await?)?.join("\n"))
    }
}

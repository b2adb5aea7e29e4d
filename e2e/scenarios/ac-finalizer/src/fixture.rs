//! A namespace, with what scenarios do and expect in it, and the guard's safety rule.

use std::{collections::BTreeSet, sync::Mutex};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use handover_common::conditions;
use handover_lab::{Launch, Objects, TestEnv, kubelet::Behaviour, until};
use handover_runtime::lock;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::{
    NAME,
    guard::rule::{Ties, no_tie_is_cut},
};

pub const API: &str = "credentials.handover.dev/v1alpha1";
pub const FINALIZER: &str = "openstack.org/handover-ac-consumer";
pub const HOLDS: &str = "credentials.handover.dev/holds";
/// The name of the guard that [`Fixture::guard`] makes.
pub const GUARD: &str = "guard";

/// The Secrets, by namespace and name, that the script says are in use.
#[derive(Default)]
struct InUse(Mutex<BTreeSet<(String, String)>>);

/// No Secret that is in use, as the script says or by what the cluster shows, is without a finalizer that
/// keystone-operator honours.
pub async fn nothing_in_use_is_exposed(env: &TestEnv) -> Result<()> {
    let in_use = env.state::<InUse>();
    let before = lock(&in_use.0).clone();
    for key @ (namespace, name) in &before {
        let secret = env.cluster().objects_in(namespace, "v1/secrets").find(name).await?;
        let is_safe = secret.as_ref().is_some_and(is_protected);
        ensure!(is_safe || !lock(&in_use.0).contains(key), "Secret {name} is in use and unprotected");
    }
    let ever_held = Vec::from_iter(lock(&env.state::<Ties>().0).keys().cloned());
    for (namespace, name) in ever_held {
        no_tie_is_cut(&Fixture { env: env.clone(), namespace }, &name).await?;
    }
    Ok(())
}

/// As keystone-operator judges it.
pub fn is_protected(secret: &Value) -> bool {
    finalizers(secret).iter().any(|name| name.starts_with("openstack.org/") && name.ends_with("-ac-consumer"))
}

pub fn finalizers(object: &Value) -> Vec<&str> {
    items(&object["metadata"]["finalizers"]).filter_map(Value::as_str).collect()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A key of a Secret.
pub fn key(secret: &Value, key: &str) -> Result<String> {
    let encoded = secret["data"][key].as_str().with_context(|| format!("the Secret has no key {key}"))?;
    Ok(String::from_utf8(BASE64_STANDARD.decode(encoded)?)?)
}

pub fn holders(secret: &Value) -> BTreeSet<String> {
    let record: Value = serde_json::from_str(text(&secret["metadata"]["annotations"][HOLDS])).unwrap_or_default();
    items(&record["holds"]).map(|hold| format!("{}/{}", text(&hold["kind"]), text(&hold["name"]))).collect()
}

/// Waits until the object passes `check`, and returns it.
pub async fn expect(objects: &Objects, name: &str, what: &str, check: impl Fn(&Value) -> bool) -> Result<Value> {
    until(&format!("{name}: {what}"), async || {
        let object = objects.get(name).await?;
        ensure!(
            check(&object),
            "finalizers {:?}, holders {:?}, status {}",
            finalizers(&object),
            holders(&object),
            object["status"]
        );
        Ok(object)
    })
    .await
}

pub async fn expect_gone(objects: &Objects, name: &str) -> Result<()> {
    until(&format!("{name} to go"), async || {
        let found = objects.find(name).await?.unwrap_or_default();
        ensure!(
            found.is_null(),
            "finalizers {:?}, holders {:?}, status {}",
            finalizers(&found),
            holders(&found),
            found["status"]
        );
        Ok(())
    })
    .await
}

/// Waits for a condition of the current generation with this reason, and returns its message.
pub async fn expect_condition(objects: &Objects, name: &str, type_: &str, reason: &str) -> Result<String> {
    let find = |object: &Value| {
        let is_it = |found: &&Value| found["type"] == type_ && found["reason"] == reason;
        let found = items(&object["status"]["conditions"]).find(is_it)?;
        (found["observedGeneration"] == object["metadata"]["generation"]).then(|| text(&found["message"]).to_owned())
    };
    let object =
        expect(objects, name, &format!("{type_} with the reason {reason}"), |object| find(object).is_some()).await?;
    let list: Vec<conditions::Condition> = serde_json::from_value(object["status"]["conditions"].clone())?;
    conditions::check(&list, object["metadata"]["generation"].as_i64()).map_err(anyhow::Error::msg)?;
    Ok(find(&object).unwrap_or_default())
}

pub fn ensure_mentions(message: &str, part: &str) -> Result<()> {
    ensure!(message.contains(part), "{message:?} does not mention {part:?}");
    Ok(())
}

/// A pod's spec that mounts this Secret, or none.
pub fn pod_spec(secret: Option<&str>) -> Value {
    let volumes = Vec::from_iter(secret.map(|name| json!({"name": "credential", "secret": {"secretName": name}})));
    json!({"containers": [{"name": "main", "image": "none"}], "volumes": volumes})
}

/// A workload of the `apps` group with one pod.
pub fn workload(kind: &str, name: &str, secret: Option<&str>) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod_spec(secret)});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

#[derive(Clone)]
pub struct Fixture {
    pub env: TestEnv,
    pub namespace: String,
}

impl Fixture {
    pub fn of(env: &TestEnv) -> Self {
        Self { env: env.clone(), namespace: env.namespace().to_owned() }
    }

    /// A second namespace, which can be deleted without taking the controller's account and rights with it.
    pub async fn disposable(env: &TestEnv) -> Result<Self> {
        let namespace = format!("{}-second", env.namespace());
        env.cluster().create_namespace(&namespace).await?;
        Ok(Self { env: env.clone(), namespace })
    }

    pub fn launch(&self) -> Launch {
        let launch = self.env.controller(NAME);
        if self.namespace == self.env.namespace() {
            launch
        } else {
            launch.cluster_wide().args(&["--namespaces", &self.namespace])
        }
    }

    pub fn objects(&self, resource: &str) -> Objects {
        self.env.cluster().objects_in(&self.namespace, resource)
    }

    pub fn secrets(&self) -> Objects {
        self.objects("v1/secrets")
    }

    pub fn pods(&self) -> Objects {
        self.objects("v1/pods")
    }

    pub fn deployments(&self) -> Objects {
        self.objects("apps/v1/deployments")
    }

    pub fn guards(&self) -> Objects {
        self.objects(&format!("{API}/credentialguards"))
    }

    pub async fn guard(&self, spec: Value) -> Result<()> {
        self.guard_named(GUARD, spec).await
    }

    pub async fn guard_named(&self, name: &str, spec: Value) -> Result<()> {
        let guard = json!({"apiVersion": API, "kind": "CredentialGuard", "metadata": {"name": name}, "spec": spec});
        self.guards().apply(&guard).await.map(drop)
    }

    /// Makes Secrets that look like keystone-operator's.
    pub async fn issue(&self, names: &[&str]) -> Result<()> {
        for name in names {
            let metadata = json!({"name": name, "labels": {"application-credentials": "true"}});
            let data = json!({"AC_ID": name, "AC_SECRET": "the-secret-of-a-credential"});
            self.secrets().create(&json!({"metadata": metadata, "immutable": true, "stringData": data})).await?;
        }
        self.env.register_secret("the-secret-of-a-credential");
        Ok(())
    }

    pub async fn run_pod(&self, name: &str, secret: &str) -> Result<()> {
        self.pods().create(&json!({"metadata": {"name": name}, "spec": pod_spec(Some(secret))})).await?;
        expect(&self.pods(), name, "running", |pod| pod["status"]["phase"] == "Running").await.map(drop)
    }

    pub fn pods_behave(&self, behaviour: Behaviour) {
        self.env.cluster().kubelet.behave(&self.namespace, move |_: &Pod| behaviour);
    }

    /// Lets stuck pods become ready, and lingering ones go.
    pub async fn let_pods_go(&self) -> Result<()> {
        self.pods_behave(Behaviour::Ready);
        Ok(())
    }

    /// Waits until a Deployment has only ready pods of its current template, not counting terminating ones.
    pub async fn rolled(&self, name: &str) -> Result<()> {
        let is_rolled = |found: &Value| {
            let (status, wanted) = (&found["status"], found["spec"]["replicas"].as_i64());
            status["observedGeneration"] == found["metadata"]["generation"]
                && ["replicas", "updatedReplicas", "readyReplicas"]
                    .iter()
                    .all(|count| status[count].as_i64().or(Some(0)) == wanted)
        };
        expect(&self.deployments(), name, "rolled out", is_rolled).await.map(drop)
    }

    /// Waits until exactly these hold the Secret. From then on, the safety rule watches it.
    pub async fn held(&self, secret: &str, by: &[&str]) -> Result<()> {
        let is_held = |found: &Value| {
            is_protected(found) && holders(found) == by.iter().map(|&holder| holder.to_owned()).collect()
        };
        expect(&self.secrets(), secret, &format!("held by {by:?}"), is_held).await?;
        self.watch(secret);
        Ok(())
    }

    /// [`Fixture::held`], by whomever. Returns the Secret.
    pub async fn protected(&self, secret: &str) -> Result<Value> {
        expect(&self.secrets(), secret, "protected", is_protected).await.inspect(|_| self.watch(secret))
    }

    fn watch(&self, secret: &str) {
        let key = (self.namespace.clone(), secret.to_owned());
        lock(&self.env.state::<InUse>().0).insert(key.clone());
        lock(&self.env.state::<Ties>().0).entry(key).or_default();
    }

    /// Runs `ac-finalizer release`, the one thing that may free a Secret whatever uses it.
    pub async fn release(&self, secrets: &[&str]) -> Result<String> {
        lock(&self.env.state::<Ties>().0).retain(|(_, name), _| !secrets.contains(&name.as_str()));
        self.env.cli(NAME, &[&["release", "-n", &self.namespace], secrets].concat(), "").await
    }

    /// Checks that the Secrets are still protected, does what should free them, and waits until it has.
    pub async fn released_by<T>(&self, secrets: &[&str], step: impl Future<Output = Result<T>>) -> Result<()> {
        nothing_in_use_is_exposed(&self.env).await?;
        lock(&self.env.state::<InUse>().0)
            .retain(|(namespace, name)| *namespace != self.namespace || !secrets.contains(&name.as_str()));
        step.await?;
        for name in secrets {
            until(&format!("the release of {name}"), async || {
                let secret = self.secrets().find(name).await?.unwrap_or_default();
                let is_free =
                    secret["metadata"]["annotations"][HOLDS].is_null() && !finalizers(&secret).contains(&FINALIZER);
                ensure!(is_free, "{}", self.env.cli(NAME, &["holds", "-n", &self.namespace], "").await?);
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    /// Waits until the guard's entry for a consumer passes `check`.
    pub async fn consumer(&self, name: &str, what: &str, check: impl Fn(&Value) -> bool) -> Result<()> {
        let passes =
            |guard: &Value| items(&guard["status"]["consumers"]).any(|entry| entry["name"] == name && check(entry));
        expect(&self.guards(), GUARD, &format!("{name} {what}"), passes).await.map(drop)
    }

    pub async fn proven(&self, name: &str, secret: &str) -> Result<()> {
        self.consumer(name, &format!("proven on {secret}"), |entry| entry["applicationCredentialSecret"] == secret)
            .await
    }

    pub async fn blocked(&self, name: &str, why: &str) -> Result<()> {
        self.consumer(name, &format!("blocked by {why:?}"), |entry| text(&entry["blockedBy"]).contains(why)).await
    }

    /// Waits until `ac-finalizer holds`, which needs no guard's status, gives this reason.
    pub async fn listed(&self, why: &str) -> Result<()> {
        let listing = async || ensure_mentions(&self.env.cli(NAME, &["holds", "-n", &self.namespace], "").await?, why);
        until("the list of holds", listing).await
    }

    pub async fn guard_is(&self, reason: &str) -> Result<String> {
        expect_condition(&self.guards(), GUARD, "Ready", reason).await
    }
}

/// Waits until the controller's metric has this value.
pub async fn expect_metric(
    env: &TestEnv,
    name: &str,
    labels: &[(&str, &str)],
    check: impl Fn(f64) -> bool,
) -> Result<()> {
    if env.has_faults() && name.ends_with("_total") {
        return Ok(());
    }
    let controller = env.controllers().pop().context("no controller runs")?;
    until(name, async || {
        let value = controller.metric(name, labels).await?;
        ensure!(value.is_some_and(&check), "it is {value:?}");
        Ok(())
    })
    .await
}

/// Waits for an Event, and returns the note of the last one.
pub async fn expect_event(env: &TestEnv, object: &str, reason: &str) -> Result<String> {
    until(&format!("the Event {reason}"), async || env.events(object, reason).await?.pop().context("there is none"))
        .await
}

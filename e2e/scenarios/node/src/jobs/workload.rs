//! Real pods that mount a Secret. They run the machine's `openssl`, which also serves to look inside them.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use handover_lab::{Objects, until};
use serde_json::{Value, json};

use super::object;
use crate::fixture::{Fixture, is_ready, name, names, text};

pub const OPENSSL: &str = "localhost/handover/openssl:1";

/// The spec of a pod with one container that the restricted Pod Security level admits.
pub fn restricted(mut container: Value, volumes: Value) -> Value {
    container["name"] = "main".into();
    container["securityContext"] = json!({
        "runAsNonRoot": true, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    });
    json!({"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 1})
}

pub struct Workload<'a> {
    pub objects: Objects,
    fixture: &'a Fixture,
    namespace: &'a str,
    kind: &'static str,
    name: &'static str,
}

impl<'a> Workload<'a> {
    pub fn new(fixture: &'a Fixture, namespace: &'a str, kind: &'static str, name: &'static str) -> Self {
        let objects = fixture.objects(namespace, &format!("apps/v1/{}s", kind.to_lowercase()));
        Self { objects, fixture, namespace, kind, name }
    }

    /// Runs a TLS server on port 8443, with `secret` in `/secret`. It reads its files once, as it starts.
    pub async fn apply(&self, secret: &str, flags: &[&str], annotations: Value) -> Result<()> {
        let args = [&["s_server", "-accept", "8443", "-www"], flags].concat();
        let container = json!({
            "image": OPENSSL, "args": args,
            "volumeMounts": [{"name": "secret", "mountPath": "/secret"}],
            "readinessProbe": {"tcpSocket": {"port": 8443}, "periodSeconds": 1},
        });
        let pod = restricted(container, json!([{"name": "secret", "secret": {"secretName": secret}}]));
        let labels = json!({"app": self.name});
        let spec =
            json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        let mut workload = object("apps/v1", self.kind, self.name, spec);
        workload["metadata"]["annotations"] = annotations;
        self.objects.apply(&workload).await.map(drop)
    }

    /// Waits until it has had exactly this many templates, and has only ready pods of the last. Returns their names.
    pub async fn settled(&self, templates: u32) -> Result<Vec<String>> {
        until(&format!("{} to run its template {templates}", self.name), async || {
            let (workload, pods) = (self.objects.get(self.name).await?, self.pods().await?);
            let (status, annotations) = (&workload["status"], &workload["metadata"]["annotations"]);
            let (revision, updated) = match self.kind {
                "DaemonSet" => ("deprecated.daemonset.template.generation", "updatedNumberScheduled"),
                _ => ("deployment.kubernetes.io/revision", "updatedReplicas"),
            };
            ensure!(text(&annotations[revision]).parse() == Ok(templates), "it is at {}", annotations[revision]);
            let is_seen = status["observedGeneration"] == workload["metadata"]["generation"];
            let are_new = status[updated] == pods.len() && have_the_template(&workload, &pods);
            ensure!(is_seen && are_new && pods.iter().all(is_ready), "it has {:?} and {status}", names(&pods));
            Ok(names(&pods))
        })
        .await
    }

    async fn pods(&self) -> Result<Vec<Value>> {
        self.fixture.objects(self.namespace, "v1/pods").list_where(&format!("labelSelector=app={}", self.name)).await
    }

    /// Its template and its very pods, which any roll would change.
    pub async fn state(&self) -> Result<Value> {
        let pods = self.pods().await?;
        let pod = |pod: &Value| json!([name(pod), pod["metadata"]["uid"], pod["metadata"]["deletionTimestamp"]]);
        let template = self.objects.get(self.name).await?["spec"]["template"].take();
        Ok(json!({"template": template, "pods": Vec::from_iter(pods.iter().map(pod))}))
    }

    /// Runs `openssl` in a pod.
    pub async fn openssl(&self, pod: &str, args: &[&str]) -> Result<String> {
        self.fixture.kubectl(self.namespace, &[&["exec", pod, "--", "/openssl"], args].concat()).await
    }

    /// A key of the Secret, as a pod has it.
    pub async fn read(&self, pod: &str, key: &str) -> Result<String> {
        let encoded = self.openssl(pod, &["base64", "-A", "-in", &format!("/secret/{key}")]).await?;
        Ok(String::from_utf8(BASE64_STANDARD.decode(encoded.trim())?)?)
    }
}

/// A status can lag behind the pods.
fn have_the_template(workload: &Value, pods: &[Value]) -> bool {
    let wanted = workload["spec"]["template"]["metadata"]["annotations"].as_object();
    pods.iter().all(|pod| {
        let metadata = &pod["metadata"];
        let is_stamped = wanted.into_iter().flatten().all(|(key, value)| metadata["annotations"][key] == *value);
        is_stamped && metadata["deletionTimestamp"].is_null()
    })
}

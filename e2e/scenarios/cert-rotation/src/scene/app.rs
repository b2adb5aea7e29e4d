//! Workload manifests.

use serde_json::{Value, json};

use super::PREFIX;

/// A workload's manifest, in the making.
#[derive(Clone)]
#[must_use]
pub struct App(pub Value);

impl App {
    /// A workload of one replica that uses nothing and does not opt in.
    pub fn bare(kind: &str, name: &str) -> Self {
        let version = if kind == "Rollout" { "argoproj.io/v1alpha1" } else { "apps/v1" };
        let container = json!({"name": "app", "image": "app.example.test/app:1", "volumeMounts": []});
        Self(json!({
            "apiVersion": version, "kind": kind, "metadata": {"name": name},
            "spec": {
                "selector": {"matchLabels": {"app": name}},
                "template": {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container], "volumes": []}},
            },
        }))
    }

    /// A workload that mounts `secret` and opts in with `auto`.
    pub fn of_kind(kind: &str, name: &str, secret: &str) -> Self {
        Self::bare(kind, name).mounting(secret).with("auto", "true")
    }

    /// A Deployment that mounts `secret` and opts in with `auto`.
    pub fn new(name: &str, secret: &str) -> Self {
        Self::of_kind("Deployment", name, secret)
    }

    pub fn mounting(self, secret: &str) -> Self {
        self.volume(secret, json!({"secret": {"secretName": secret}}))
    }

    /// Adds a volume, and mounts it.
    pub fn volume(mut self, name: &str, mut source: Value) -> Self {
        source["name"] = name.into();
        let push = |list: &mut Value, item| {
            if let Some(list) = list.as_array_mut() {
                list.push(item);
            }
        };
        let pod = &mut self.0["spec"]["template"]["spec"];
        push(&mut pod["volumes"], source);
        push(&mut pod["containers"][0]["volumeMounts"], json!({"name": name, "mountPath": format!("/{name}")}));
        self
    }

    /// Sets one of our annotations.
    pub fn with(self, key: &str, value: &str) -> Self {
        self.annotated(&format!("{PREFIX}{key}"), value)
    }

    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    pub fn template_annotated(mut self, key: &str, value: &str) -> Self {
        self.0["spec"]["template"]["metadata"]["annotations"][key] = value.into();
        self
    }

    pub fn spec(mut self, field: &str, value: Value) -> Self {
        self.0["spec"][field] = value;
        self
    }

    pub fn pod(mut self, field: &str, value: Value) -> Self {
        self.0["spec"]["template"]["spec"][field] = value;
        self
    }

    pub fn container(mut self, field: &str, value: Value) -> Self {
        self.0["spec"]["template"]["spec"]["containers"][0][field] = value;
        self
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// Its API version and plural.
    pub fn resource(&self) -> String {
        let text = |field: &str| self.0[field].as_str().unwrap_or_default().to_lowercase();
        format!("{}/{}s", text("apiVersion"), text("kind"))
    }
}

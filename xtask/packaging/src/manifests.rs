//! A chart's defaults as plain manifests for kustomize, and its alerts as a Prometheus rule file.

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Files, helm, yaml};

pub async fn files(name: &str) -> Result<Files> {
    // The KMS agent mounts host paths, and belongs with the control plane.
    let own_namespace = (name != "kms-hsm").then(|| format!("{name}-system"));
    let namespace = own_namespace.as_deref().unwrap_or("kube-system");
    let mut objects = helm::plain(name, namespace, &json!({"prometheusRule": {"enabled": true}})).await?;
    let mut take = |kind: &str| -> Vec<Value> { objects.extract_if(.., |object| object["kind"] == kind).collect() };
    let (rules, crds, profiles) = (take("PrometheusRule"), take("CustomResourceDefinition"), take("ConsumerProfile"));
    if own_namespace.is_some() {
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        let metadata = json!({"name": namespace, "labels": labels});
        objects.insert(0, json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
    }

    let mut files = Files::new();
    let mut add = |file: &str, documents: &[Value]| -> Result<()> {
        files.insert(format!("deploy/{name}/{file}").into(), yaml(&format!("charts/{name}"), documents)?);
        Ok(())
    };
    add("alerts.yaml", &[helm::find(&rules, "PrometheusRule")?["spec"].clone()])?;
    add("controller.yaml", &objects)?;
    if crds.is_empty() {
        add("kustomization.yaml", &[kustomization(&["controller.yaml"])])?;
    } else {
        add("crds.yaml", &crds)?;
        add("kustomization.yaml", &[kustomization(&["crds.yaml", "controller.yaml"])])?;
    }
    // kubectl cannot make an object in the same step as its definition.
    if !profiles.is_empty() {
        add("profiles/profiles.yaml", &profiles)?;
        add("profiles/kustomization.yaml", &[kustomization(&["profiles.yaml"])])?;
    }
    Ok(files)
}

fn kustomization(resources: &[&str]) -> Value {
    json!({"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": resources})
}

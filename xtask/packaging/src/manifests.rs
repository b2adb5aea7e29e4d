//! A chart's defaults as plain manifests for kustomize, and its alerts as a Prometheus rule file.

use anyhow::{Context, Result};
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
    if name == "pcr-store" {
        add("managed/rights.yaml", &rights_to_deploy(name, namespace, &objects).await?)?;
        add("managed/kustomization.yaml", &[kustomization(&["rights.yaml"])])?;
    }
    Ok(files)
}

/// A ClusterRole with what `trusteeImage` adds to the `defaults`, and its binding.
async fn rights_to_deploy(name: &str, namespace: &str, defaults: &[Value]) -> Result<[Value; 2]> {
    let with_image = helm::plain(name, namespace, &json!({"trusteeImage": "any"})).await?;
    let mut role = helm::find(&with_image, "ClusterRole")?.clone();
    let mut binding = helm::find(&with_image, "ClusterRoleBinding")?.clone();
    let granted = helm::find(defaults, "ClusterRole")?["rules"].as_array().context("there are no rules")?;
    role["rules"].as_array_mut().context("there are no rules")?.retain(|rule| !granted.contains(rule));
    let own_name = json!(format!("{name}-managed:{namespace}"));
    role["metadata"]["name"] = own_name.clone();
    binding["metadata"]["name"] = own_name.clone();
    binding["roleRef"]["name"] = own_name;
    Ok([role, binding])
}

fn kustomization(resources: &[&str]) -> Value {
    json!({"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": resources})
}

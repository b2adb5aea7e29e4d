//! Renders a chart with no cluster.

use std::process::Command;

use anyhow::{Context, Result};
use handover_lab::{chart, output, programs};
use serde_json::Value;

use crate::{objects, read_yaml};

/// The objects of a release, as they are once its CRDs are served.
pub async fn render(name: &str, release: &str, namespace: &str, values: &Value) -> Result<Vec<Value>> {
    let mut helm = Command::new(programs::path("helm").await?);
    helm.args(["template", release]).arg(chart::dir(name)).args(["--namespace", namespace, "--values=-"]);
    helm.args(["--kube-version=1.34.0", "--api-versions=credentials.handover.dev/v1alpha1/ConsumerProfile"]);
    objects(&output(helm, &values.to_string()).await?)
}

/// The objects of a release that is named after its chart, without the marks that would say that Helm manages them.
pub(crate) async fn plain(name: &str, namespace: &str, values: &Value) -> Result<Vec<Value>> {
    let mut objects = render(name, name, namespace, values).await?;
    for object in &mut objects {
        for place in ["/metadata/labels", "/spec/template/metadata/labels"] {
            if let Some(Value::Object(labels)) = object.pointer_mut(place) {
                labels.retain(|key, _| !["helm.sh/chart", "app.kubernetes.io/managed-by"].contains(&key.as_str()));
            }
        }
        if let Value::Object(metadata) = &mut object["metadata"] {
            metadata.retain(|key, value| key != "annotations" || value.get("helm.sh/resource-policy").is_none());
        }
    }
    Ok(objects)
}

/// A chart's `Chart.yaml`.
pub(crate) fn metadata(name: &str) -> Result<Value> {
    read_yaml(&format!("charts/{name}/Chart.yaml"))
}

/// The first object of a kind.
pub fn find<'a>(objects: &'a [Value], kind: &str) -> Result<&'a Value> {
    objects.iter().find(|object| object["kind"] == kind).with_context(|| format!("the chart has no {kind}"))
}

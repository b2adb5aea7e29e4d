//! Turns a ServiceMonitor or PodMonitor into scrape configurations. It stands in for the Prometheus operator, for the
//! fields that our charts use, and refuses any other.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::fixture::{items, name};

const SPEC: [&str; 4] = ["namespaceSelector", "selector", "endpoints", "podMetricsEndpoints"];
const ENDPOINT: [&str; 4] = ["port", "interval", "honorLabels", "relabelings"];

/// The scrape configurations of an object: none, unless it is a monitor.
pub fn scrapes(object: &Value) -> Result<Vec<Value>> {
    let spec = &object["spec"];
    let (role, selected, port, endpoints) = match object["kind"].as_str() {
        Some("ServiceMonitor") => ("endpoints", "service", "endpoint_port_name", &spec["endpoints"]),
        Some("PodMonitor") => ("pod", "pod", "pod_container_port_name", &spec["podMetricsEndpoints"]),
        _ => return Ok(Vec::new()),
    };
    ensure_known(spec, &SPEC)?;
    ensure_known(&spec["selector"], &["matchLabels"])?;
    let meta = |label: &str| [format!("__meta_kubernetes_{}", label.replace(['.', '/', '-'], "_"))];
    let keep = |label: &str, value: &Value| json!({"action": "keep", "source_labels": meta(label), "regex": value});
    let copy = |label: &str, to: &str| json!({"source_labels": meta(label), "target_label": to});
    let labels = spec["selector"]["matchLabels"].as_object().context("the monitor selects no labels")?;

    let scrape = |(index, endpoint): (usize, &Value)| {
        ensure_known(endpoint, &ENDPOINT)?;
        let mut steps = Vec::from_iter(labels.iter().map(|(key, it)| keep(&format!("{selected}_label_{key}"), it)));
        steps.extend([keep(port, &endpoint["port"]), copy("namespace", "namespace"), copy("pod_name", "pod")]);
        for step in items(&endpoint["relabelings"]) {
            ensure_known(step, &["action", "targetLabel", "replacement"])?;
            let (action, target, replacement) = (&step["action"], &step["targetLabel"], &step["replacement"]);
            steps.push(json!({"action": action, "target_label": target, "replacement": replacement}));
        }
        let namespaces = &spec["namespaceSelector"]["matchNames"];
        ensure!(namespaces.is_array(), "the monitor names no namespace");
        Ok(json!({
            "job_name": format!("{role}/{}/{index}", name(object)),
            "honor_labels": endpoint["honorLabels"] == true,
            "kubernetes_sd_configs": [{"role": role, "namespaces": {"names": namespaces}}],
            "relabel_configs": steps,
        }))
    };
    items(endpoints).iter().enumerate().map(scrape).collect()
}

fn ensure_known(object: &Value, fields: &[&str]) -> Result<()> {
    match object.as_object().into_iter().flatten().find(|(field, _)| !fields.contains(&field.as_str())) {
        Some((field, _)) => bail!("a monitor has the field {field}, which this stand-in does not know"),
        None => Ok(()),
    }
}

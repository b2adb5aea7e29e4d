//! The part of the safety rule that holds the controller to its word: a current workload has no old pod.
//!
//! The controller may rightly lag behind a Secret. So its word is read together with the expiry that it exports for the
//! Secret, which tells the certificate that it speaks of.

use std::{sync::Mutex, time::Duration};

use anyhow::{Result, ensure};
use handover_lab::Stage;
use handover_runtime::lock;
use jiff::Timestamp;
use serde_json::Value;

use super::server::RELOADS;

/// A controller that is frozen or gone claims nothing.
const SCRAPE_DEADLINE: Duration = Duration::from_secs(2);

/// The script's writes of certificates, in order.
#[derive(Default)]
pub struct Writes(pub Mutex<Vec<Write>>);

#[derive(Clone)]
pub struct Write {
    pub secret: String,
    pub expires: Timestamp,
    pub began: Timestamp,
    /// The Secret's resourceVersion afterwards.
    pub revision: u64,
}

/// In the lab all kinds share one etcd, so their versions can be compared.
pub fn revision(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse().ok()).unwrap_or(u64::MAX)
}

impl Write {
    /// Whether this pod read the Secret for the last time before the write.
    fn outdates(&self, pod: &Value) -> bool {
        let Ok(started) = serde_json::from_value::<Timestamp>(pod["status"]["startTime"].clone()) else { return false };
        (started.as_second() < self.began.as_second() || revision(pod) < self.revision)
            && pod["status"]["phase"] == "Running"
            && pod["spec"].to_string().contains(&format!("\"{}\"", self.secret))
            && pod["metadata"]["annotations"][RELOADS].is_null()
    }
}

pub async fn no_current_workload_has_an_old_pod(stage: &Stage) -> Result<()> {
    let Some(controller) = stage.controllers().pop() else { return Ok(()) };
    let Ok(Ok(metrics)) = tokio::time::timeout(SCRAPE_DEADLINE, controller.get("/metrics")).await else {
        return Ok(());
    };
    let claims = claims(&metrics, stage.namespace(), &lock(&stage.state::<Writes>().0));
    if claims.is_empty() {
        return Ok(());
    }
    // A pod that is still there after the claim was there when it was made.
    for pod in stage.objects("v1/pods").list().await? {
        for (workload, write) in claims.iter().filter(|(workload, _)| pod["metadata"]["labels"]["app"] == *workload) {
            let (name, secret) = (&pod["metadata"]["name"], &write.secret);
            ensure!(!write.outdates(&pod), "{workload} is reported as current, and its pod {name} has an old {secret}");
        }
    }
    Ok(())
}

/// Each current workload, with each renewal that its pods are thereby said to have.
fn claims<'a>(metrics: &'a str, namespace: &'a str, writes: &[Write]) -> Vec<(&'a str, Write)> {
    let series = |name: &'a str| {
        let lines =
            metrics.lines().filter_map(move |line| line.strip_prefix("handover_cert_rotation_")?.strip_prefix(name));
        lines.filter(move |line| label(line, "namespace") == Some(namespace))
    };
    let claim = |line: &'a str| {
        let (workload, secret) = (label(line, "workload")?, label(line, "secret")?);
        let state = series("workload_state").find(|state| label(state, "workload") == Some(workload))?;
        let expires: i64 = line.rsplit_once(' ')?.1.parse().ok()?;
        let mut of_secret = writes.iter().filter(|write| write.secret == secret).enumerate();
        let (earlier, write) = of_secret.find(|(_, write)| write.expires.as_second() == expires)?;
        (earlier > 0 && label(state, "state") == Some("current")).then(|| (workload, write.clone()))
    };
    series("stored_expiry_timestamp_seconds").filter_map(claim).collect()
}

fn label<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split(['{', ',']).find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\"")?.split('"').next())
}

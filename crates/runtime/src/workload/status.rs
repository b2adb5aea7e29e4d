//! The status of a pod or a workload.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

/// The status of a pod, or of any kind of workload.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// The phase of a pod or an Argo Rollout.
    pub phase: String,
    /// Its conditions.
    pub conditions: Vec<Condition>,
    /// A number, but text in an Argo Rollout.
    observed_generation: Value,
    /// How many pods a workload has.
    #[serde(alias = "currentNumberScheduled")]
    pub replicas: usize,
    /// How many of them have the present template.
    #[serde(alias = "updatedNumberScheduled")]
    pub updated_replicas: usize,
    /// How many are ready.
    #[serde(alias = "numberReady")]
    pub ready_replicas: usize,
    /// How many a DaemonSet wants.
    pub desired_number_scheduled: Option<usize>,
    /// A pod's address, or nothing.
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    /// When the kubelet took a pod on, by its own clock.
    pub start_time: Option<Timestamp>,
    /// A pod's containers.
    pub container_statuses: Vec<ContainerStatus>,
    /// A pod's init containers.
    pub init_container_statuses: Vec<ContainerStatus>,
}

/// A condition of a pod or a workload.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    r#type: String,
    status: String,
    /// Its reason, or nothing.
    pub reason: String,
    /// When its status last changed.
    pub last_transition_time: Option<Timestamp>,
}

/// One container of a pod.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    /// How often it was started again.
    pub restart_count: i64,
    state: ContainerState,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct ContainerState {
    running: Option<Started>,
    /// A merge patch of the status can leave both.
    terminated: Option<Started>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Started {
    started_at: Option<Timestamp>,
}

impl Status {
    /// Whether a pod has ended for good.
    pub fn has_ended(&self) -> bool {
        matches!(self.phase.as_str(), "Succeeded" | "Failed")
    }

    /// The generation that a workload's controller has seen. `None` if none has ever reported.
    pub fn observed_generation(&self) -> Option<i64> {
        let seen = &self.observed_generation;
        seen.as_i64().or_else(|| seen.as_str()?.parse().ok()).filter(|seen| *seen > 0)
    }

    /// The condition of this type.
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.r#type == type_)
    }

    /// The same, if it is true.
    pub fn true_condition(&self, type_: &str) -> Option<&Condition> {
        self.condition(type_).filter(|condition| condition.status == "True")
    }
}

impl ContainerStatus {
    /// When its present or last run began, by the kubelet's clock.
    pub fn started_at(&self) -> Option<Timestamp> {
        self.state.running.iter().chain(&self.state.terminated).filter_map(|run| run.started_at).max()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_container_with_two_states_has_the_later_start() {
        let [first, second] = ["2030-01-01T00:00:01Z", "2030-01-01T00:00:02Z"];
        let state = json!({"running": {"startedAt": second}, "terminated": {"startedAt": first}});
        let container: ContainerStatus = from_value(json!({"state": state})).unwrap();
        assert_eq!(container.started_at().unwrap().to_string(), second);
    }

    #[test]
    fn an_argo_rollouts_generation_is_text_and_may_be_a_hash() {
        for (sent, seen) in [(json!(3), Some(3)), (json!("3"), Some(3)), (json!("5d9c7f"), None), (json!(null), None)] {
            let conditions = json!([{"type": "Progressing", "lastTransitionTime": null}]);
            let status: Status = from_value(json!({"observedGeneration": sent, "conditions": conditions})).unwrap();
            assert_eq!(status.observed_generation(), seen);
        }
    }
}

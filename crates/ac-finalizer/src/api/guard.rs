//! The kind `CredentialGuard`.

use handover_common::conditions::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, Time};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::names::DEFAULT_FINALIZER;

/// Selects the consumers whose credential Secrets are held in this namespace.
#[derive(CustomResource, Debug, Clone, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "credentials.handover.dev",
    version = "v1alpha1",
    kind = "CredentialGuard",
    namespaced,
    category = "handover",
    status = "CredentialGuardStatus",
    derive = "PartialEq",
    doc = "Keeps each credential Secret in its namespace until every consumer has rolled off it.",
    printcolumn(name = "Holds", type_ = "integer", json_path = ".status.holds"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(validation = Rule::new("(has(self.profiles) && size(self.profiles) > 0) || has(self.pods)")
    .message("name at least one profile, or set pods"))]
#[serde(rename_all = "camelCase")]
pub struct CredentialGuardSpec {
    /// The ConsumerProfiles whose consumers are guarded. Removing one releases its holds, once no pod uses their
    /// Secrets and no rotation is under way.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub profiles: Vec<String>,
    /// The finalizer of this guard's holds. keystone-operator honours only `openstack.org/*-ac-consumer`: any other
    /// name keeps the Secret but not the credential. Never use an operator's own, such as
    /// `openstack.org/heat-ac-consumer`, because each would remove the other's.
    #[serde(default = "default_finalizer")]
    #[schemars(regex(
        pattern = r"^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$"
    ))]
    pub finalizer: String,
    /// Also holds the selected Secrets for any pod or workload that refers to them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<GuardedPods>,
}

/// Which Secrets are guarded for plain workloads.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GuardedPods {
    /// Selects Secrets by their labels. `{}` selects all.
    pub secret_selector: LabelSelector,
}

/// What a guard holds, and why.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct CredentialGuardStatus {
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready`; `CredentialExpiring` and `Stalled` while they are true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
    /// How many holds the guard has.
    #[serde(default)]
    pub holds: i64,
    /// The earliest expiry among the held credentials of keystone-operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_expiry: Option<Time>,
    /// Each consumer, with up to 200 Secrets in `held` and in `unprotected`, and in `blockedBy` what delays a release.
    /// Beyond 2,000 consumers or 1 MiB the list is cut, starting with those that have nothing to report. No hold is
    /// lost.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub consumers: Vec<ConsumerStatus>,
}

/// One consumer.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConsumerStatus {
    /// Its kind.
    pub kind: String,
    /// Its name.
    pub name: String,
    /// The profile by which it is read. Absent for pods and workloads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    /// The Secret that is proven in use. Of several, the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub application_credential_secret: Option<String>,
    /// The Secrets that are held for it, up to 200.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held: Vec<String>,
    /// Secrets that it names and that cannot be held, because they are missing, are already being deleted or refuse
    /// the write.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unprotected: Vec<String>,
    /// What keeps each Secret that it no longer names from being released.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked_by: Option<String>,
}

fn default_finalizer() -> String {
    DEFAULT_FINALIZER.to_owned()
}

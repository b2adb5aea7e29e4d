//! Trustee.

use std::{collections::BTreeMap, time::Duration};

use handover_common::conditions::{self, Condition};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ResourceRequirements, Toleration};
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{POLICY_INSTALLED, Ref, ResourcePattern};
use crate::boot::event::Digest;

/// Trustee's default limit on the body of a request.
pub const DEFAULT_REQUEST_LIMIT: u32 = 2 << 20;

/// The port of a managed Trustee's container and Service.
pub const MANAGED_PORT: u16 = 8080;
/// A restore creates objects in any order, so a new Trustee resource waits this long for what its predecessor approved.
pub const RESTORE_WINDOW: Duration = Duration::from_secs(60);

/// The Trustee server to which this namespace's images and keys are published.
#[derive(Debug, Clone, PartialEq, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(group = "attestation.handover.dev", version = "v1alpha1", kind = "Trustee", namespaced)]
#[kube(status = "TrusteeStatus", category = "handover")]
#[kube(doc = "The Trustee server to which this namespace's images and keys are published.")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Enforcing","type":"string","jsonPath":".status.conditions[?(@.type==\"Enforcing\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Policy","type":"string","jsonPath":".status.conditions[?(@.type==\"PolicyInstalled\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name":"Combinations","type":"integer","jsonPath":".status.combinations"}"#)]
#[kube(printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.version"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[x_kube(validation = Rule::new("has(self.external) != has(self.managed)").message("set exactly one of external and managed"))]
#[x_kube(validation = Rule::new("has(self.managed) == has(oldSelf.managed)").message("a Trustee cannot change between external and managed"))]
#[x_kube(validation = Rule::new("!has(self.managed) || !has(self.managed.tlsSecretRef) || !has(self.managed.plainHttp) || !self.managed.plainHttp").message("set at most one of tlsSecretRef and plainHttp"))]
#[serde(rename_all = "camelCase")]
pub struct TrusteeSpec {
    /// Connects to a Trustee that someone else runs. Set exactly one of external and managed. You cannot switch later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub external: Option<External>,
    /// Has pcr-store deploy a Trustee from the chart's trusteeImage, and keep it up to date.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub managed: Option<Managed>,
    /// Keeps your own resource policy, which then decides which key gets which secret. It must require an affirming
    /// verdict. pcr-store only tests that it denies an unknown key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_resource_policy: bool,
    /// Admits only TPMs with a trusted key. Azure's SEV-SNP vTPM presents no key, so it needs false. With false,
    /// anyone's Azure machine with approved PCRs gets every path that is not reserved, as its launch measurement is not
    /// checked.
    #[serde(default = "enabled")]
    pub require_trusted_key: bool,
    /// Entries of status.reservedResources to share with all approved nodes again. Delete their secrets first. An entry
    /// must match exactly, and has no effect while a key lists it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 4096))]
    pub shared_resources: Vec<ResourcePattern>,
    /// Stops trusting the keys that the trusted-execution-clusters operator approves in this namespace, including those
    /// left after its CRD was deleted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignore_upstream_keys: bool,
    /// The largest request that Trustee accepts, from 4 KiB to 32 MiB. The default is 2 MiB, as in Trustee. A managed
    /// Trustee is configured to match.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 4096, max = 33_554_432))]
    pub request_limit_bytes: Option<u32>,
}

fn enabled() -> bool {
    true
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct External {
    /// The address of Trustee's Key Broker Service, without /kbs/v0. Redirects are not followed.
    #[schemars(regex(pattern = r"^https?://[^@?# ]+$"))]
    pub url: String,
    /// A Secret whose private.key is an administrator's Ed25519 key, in PEM.
    pub admin_key_secret_ref: Ref,
    /// The certificate authorities to trust for this Trustee, in PEM. They replace the system's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
    /// The iss claim of pcr-store's admin tokens, if Trustee requires one. Trustee's chart requires TrusteeInHelm, and
    /// its compose file TrusteeInDocker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub issuer: Option<String>,
    /// The aud claim of pcr-store's admin tokens, if Trustee requires one. v0.20.0 rejects a token that has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub audience: Option<String>,
    /// Installs pcr-store's policies, and overwrites values that others wrote. The first time, it waits while any node
    /// would gain or lose access.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub take_over: bool,
}

#[derive(Debug, Clone, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Managed {
    /// The address at which pcr-store reaches Trustee, if not through its Service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^https?://[^@?# ]+$"))]
    pub url: Option<String>,
    /// A TLS Secret to serve instead of pcr-store's certificate. It must also be valid for NAME-kbs.NAMESPACE.svc, or
    /// for the host in url. pcr-store trusts the Secret's ca.crt, or else the system's authorities. The pod restarts
    /// within a minute of a change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls_secret_ref: Option<Ref>,
    /// The host names and IP addresses at which nodes reach Trustee. They are added to the certificate that pcr-store
    /// makes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = 32),
        inner(length(max = 253), regex(pattern = r"^(\*\.)?[\w.-]+$|^[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*$"))
    )]
    pub server_names: Vec<String>,
    /// Serves plain HTTP. Anyone who sees the traffic gets an admin token that is valid for 5 to 20 minutes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub plain_http: bool,
    /// Stops the pod, for example while you back up or restore its volume. pcr-store undoes any scaling of the
    /// Deployment.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,
    /// Your own PersistentVolumeClaim for Trustee's storage, which the pod's user or group must be able to write to. If
    /// unset, pcr-store creates one and never deletes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim_ref: Option<Ref>,
    /// The storage class of the claim that pcr-store makes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage_class_name: Option<String>,
    /// How the image configures administrators: Personas in Trustee v0.20, and Roles later. If unset, the pod detects
    /// it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub admin_schema: Option<AdminSchema>,
    /// The user and group to run as. The default is 65532. Set 0 to let OpenShift choose.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 2_147_483_647))]
    pub run_as_user: Option<u32>,
    /// Secrets for pulling Trustee's image.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub image_pull_secrets: Vec<Ref>,
    /// The container's requests and limits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    /// The pod's node selector.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// The pod's affinity. Trustee publishes no arm64 image, so the pod runs on amd64 unless you set a nodeAffinity
    /// here or an architecture in nodeSelector.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub affinity: Map<String, Value>,
    /// The pod's tolerations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// The pod's priority class.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, JsonSchema, Serialize, Deserialize)]
pub enum AdminSchema {
    Personas,
    Roles,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TrusteeStatus {
    /// The generation that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready means that Trustee holds and enforces everything that is approved. The others are Enforcing,
    /// PolicyInstalled, WithinLimit, Deployed (if managed) and MatchesUpstream (beside the operator).
    #[serde(default)]
    #[schemars(schema_with = "super::schema::conditions_schema")]
    pub conditions: Vec<Condition>,
    /// Whether Trustee was ever confirmed to hold what this namespace approves.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub published: bool,
    /// This resource's UID when published was set. A different UID shows that the status came from a backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub published_by: Option<String>,
    /// Which Trustee resource owns the values, and whether the takeover has happened.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ownership: Option<Ownership>,
    /// Whether the takeover is waiting. It then keeps waiting even if Trustee loses its storage.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takeover_waits: bool,
    /// The UID of each CRD, by name. It lets pcr-store tell a reinstalled CRD from deleted objects.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub crds: BTreeMap<String, String>,
    /// The reserved paths, including those of deleted keys. Only a key that lists such a path can read it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reserved_resources: Vec<ResourcePattern>,
    /// How many combinations of PCR values are approved.
    #[serde(default)]
    pub combinations: u32,
    /// How many attestation keys are trusted.
    #[serde(default)]
    pub keys: u32,
    /// The image of the managed Trustee's last available pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The tag or digest of the image that the managed Trustee runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The version of pcr-store that completed the managed Trustee's last rollout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operator_version: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Ownership {
    /// The address of the Trustee.
    pub url: String,
    /// The UID of the owner's Namespace, a slash, and the name of its Trustee resource.
    pub owner: String,
    /// The value of the annotation handover.dev/claim that has taken effect. A claim counts once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claimed: Option<String>,
    /// Whether the takeover has happened. From then on, policies are restored without a comparison.
    #[serde(default, rename = "takenOver", skip_serializing_if = "std::ops::Not::not")]
    pub taken_over: bool,
}

/// How a managed Trustee is reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport<'a> {
    /// HTTPS, under a CA that we make.
    Own,
    /// HTTPS, with the TLS Secret of this name.
    Given(&'a str),
    /// Plain HTTP.
    Plain,
}

impl<'a> Transport<'a> {
    /// The one that `spec` asks for.
    pub fn of(spec: &'a Managed) -> Self {
        match &spec.tls_secret_ref {
            Some(secret) => Self::Given(&secret.name),
            None if spec.plain_http => Self::Plain,
            None => Self::Own,
        }
    }
}

impl Trustee {
    /// The one that counts, which is the oldest. One that is being deleted does not, or what goes with it would be
    /// withdrawn.
    pub fn active(trustees: &[Self]) -> Option<&Self> {
        (trustees.iter())
            .filter(|trustee| trustee.metadata.deletion_timestamp.is_none())
            .min_by_key(|trustee| (trustee.creation_timestamp(), trustee.status.is_none(), trustee.name_any()))
    }

    /// Where we reach it.
    pub fn url(&self) -> String {
        if let Some(external) = &self.spec.external {
            return external.url.clone();
        }
        let spec = self.spec.managed.clone().unwrap_or_default();
        let scheme = if Transport::of(&spec) == Transport::Plain { "http" } else { "https" };
        let namespace = self.namespace().unwrap_or_default();
        spec.url.unwrap_or_else(|| format!("{scheme}://{}.{namespace}.svc:{MANAGED_PORT}", self.managed_name()))
    }

    /// The name of each object of a managed one. It is a DNS label, as a Service's must be.
    pub fn managed_name(&self) -> String {
        let own = self.name_any();
        if own.len() <= 50 && !own.contains('.') && own.starts_with(|c: char| c.is_ascii_lowercase()) {
            format!("{own}-kbs")
        } else {
            format!("kbs-{:.16}", Digest::of(own).to_string())
        }
    }

    /// Whether a restore that brought this resource may still be under way.
    pub fn is_new(&self, now: Timestamp) -> bool {
        self.creation_timestamp().is_some_and(|created| now.duration_since(created.0).unsigned_abs() < RESTORE_WINDOW)
    }

    /// How much longer it is new, if it is.
    pub fn restore_time_left(&self, now: Timestamp) -> Option<Duration> {
        let end = self.creation_timestamp().filter(|_| self.is_new(now))?.0.checked_add(RESTORE_WINDOW).ok()?;
        end.duration_since(now).try_into().ok()
    }

    /// Whether our policies were in force at its URL at some time since `takeOver` was set.
    pub fn has_taken_over(&self) -> bool {
        let Some(status) = self.status.as_ref().filter(|_| self.is_ours_alone()) else { return false };
        match &status.ownership {
            Some(seen) => seen.taken_over && seen.url == self.url().trim_end_matches('/'),
            // As the last release left it.
            None => conditions::is_true(&status.conditions, POLICY_INSTALLED),
        }
    }

    /// Whether it is yet to replace policies that may be someone else's.
    pub fn awaits_takeover(&self) -> bool {
        self.spec.external.is_some() && self.is_ours_alone() && !self.has_taken_over()
    }

    /// The largest request that it takes.
    pub fn request_limit(&self) -> usize {
        self.spec.request_limit_bytes.unwrap_or(DEFAULT_REQUEST_LIMIT) as usize
    }

    /// Whether we may overwrite what we did not write.
    pub fn is_ours_alone(&self) -> bool {
        self.spec.external.as_ref().is_none_or(|external| external.take_over)
    }

    /// Whether we install its resource policy.
    pub fn takes_our_resource_policy(&self) -> bool {
        self.is_ours_alone() && !self.spec.keep_resource_policy
    }

    /// Whether Trustee was ever in step with this very resource, and not only with one that it was restored from.
    pub fn has_published(&self) -> bool {
        let status = self.status.as_ref().filter(|status| status.published);
        status.is_some_and(|status| status.published_by.is_none() || status.published_by == self.metadata.uid)
    }
}

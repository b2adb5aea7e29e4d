//! The objects of a managed Trustee.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use serde_json::{Value, json};

use super::{
    keys::{ADMIN_PUBLIC, Keys, TOKEN_AUTHORITY, TOKEN_CHAIN, TOKEN_KEY},
    tls,
};
use crate::{
    api::{AdminSchema, MANAGED_PORT, Managed, TRUSTEE_LABEL, Transport, Trustee},
    boot::event::Digest,
    trustee::policy,
};

/// Changes whenever something that Trustee reads only at its start does.
const HASH_ANNOTATION: &str = "attestation.handover.dev/configuration";
const PROGRAM: &str = "/usr/local/bin/kbs";
const CONFIG_DIR: &str = "/etc/kbs/config";
const KEYS_DIR: &str = "/etc/kbs/keys";
const TLS_DIR: &str = "/etc/kbs/tls";
const STORAGE_DIR: &str = "/var/lib/kbs";
const DEFAULT_USER: u32 = 65532;
const ARCHITECTURE: &str = "kubernetes.io/arch";
/// A pod that is not ready by then has failed, and the last good image comes back.
pub(super) const PROGRESS_DEADLINE_SECONDS: u32 = 300;

/// All that its objects depend on.
pub struct Manifests<'a> {
    /// The resource.
    pub trustee: &'a Trustee,
    /// Its `spec.managed`.
    pub spec: &'a Managed,
    /// The data of its Secret.
    pub keys: &'a Keys,
    /// A digest of the public parts of its keys and certificates.
    pub credentials: Digest,
    /// The address of its Service, once there is one.
    pub cluster_ip: Option<IpAddr>,
}

impl Manifests<'_> {
    /// Its configuration. The storage is LocalFs, as v0.20.0 drops updates with LocalJson. There is one worker, so that
    /// a hang stops the liveness probe too: a second would go on answering that, and nothing else.
    pub fn config(&self, schema: AdminSchema) -> String {
        let transport = match Transport::of(self.spec) {
            Transport::Plain => "insecure_http = true".to_owned(),
            _ => format!("private_key = \"{TLS_DIR}/tls.key\"\ncertificate = \"{TLS_DIR}/tls.crt\""),
        };
        let admin = match schema {
            AdminSchema::Personas => format!(
                r#"type = "Simple"
personas = [{{ id = "admin", public_key_path = "{KEYS_DIR}/{ADMIN_PUBLIC}" }}]"#
            ),
            AdminSchema::Roles => format!(
                r#"authorization_mode = "AuthenticatedAuthorization"
authentication.bearer_jwt.identity_providers = [{{ public_key_uri = "{KEYS_DIR}/{ADMIN_PUBLIC}" }}]
authorization.regex_acl.acls = [{{ role = "admin", allowed_endpoints = "^/kbs/.+$" }}]"#
            ),
        };
        // Probes and the Service use the cluster's first IP family, and Trustee exits on a host that lacks it.
        let any: IpAddr = match self.cluster_ip {
            Some(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        let socket = SocketAddr::new(any, MANAGED_PORT);
        let megabytes = self.trustee.request_limit().div_ceil(1 << 20);
        format!(
            r#"session_storage_type = "Memory"

[http_server]
sockets = ["{socket}"]
payload_request_size = {megabytes}
worker_count = 1
{transport}

[admin]
{admin}

[attestation_token]
trusted_certs_paths = ["{KEYS_DIR}/{TOKEN_AUTHORITY}"]

[attestation_service]
type = "coco_as_builtin"
rvps_config.type = "BuiltIn"

[attestation_service.attestation_token_broker]
duration_min = 5
signer = {{ key_path = "{KEYS_DIR}/{TOKEN_KEY}", cert_path = "{KEYS_DIR}/{TOKEN_CHAIN}" }}

[storage_backend]
storage_type = "LocalFs"
backends.local_fs.dir_path = "{STORAGE_DIR}"

[[plugins]]
name = "resource"
storage_backend_type = "kvstorage"
"#
        )
    }

    /// Nodes depend on its keys, so like the claim it has no owner, and outlives the Trustee.
    pub(super) fn secret(&self, annotations: &BTreeMap<&str, &str>) -> Value {
        let mut metadata = metadata(&self.name());
        metadata["annotations"] = json!(annotations);
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": self.keys})
    }

    pub(super) fn config_map(&self) -> Value {
        let mut data = json!({
            "kbs-config.toml": self.config(AdminSchema::Roles),
            "kbs-config-personas.toml": self.config(AdminSchema::Personas),
            "default_cpu.rego": policy::attestation(),
            "resource-policy.rego": policy::CLOSED,
        });
        if let Some(authority) = self.keys.get(tls::CA).filter(|_| Transport::of(self.spec) == Transport::Own) {
            data[tls::CA] = String::from_utf8_lossy(&authority.0).into();
        }
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": self.owned(&self.name()), "data": data})
    }

    pub(super) fn service(&self) -> Value {
        let ports = json!([{"name": "kbs", "port": MANAGED_PORT, "targetPort": "kbs", "protocol": "TCP"}]);
        let spec = json!({"selector": {TRUSTEE_LABEL: self.name()}, "ports": ports});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": self.owned(&self.name()), "spec": spec})
    }

    pub(super) fn claim(&self) -> Value {
        json!({
            "metadata": metadata(&self.name()),
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": self.spec.storage_class_name,
                "resources": {"requests": {"storage": "1Gi"}},
            },
        })
    }

    pub(super) fn deployment(&self, image: &str) -> Value {
        let claim = self.spec.claim_ref.as_ref().map_or_else(|| self.name(), |claim| claim.name.clone());
        self.workload(&self.name(), image, json!({"name": "storage", "persistentVolumeClaim": {"claimName": claim}}))
    }

    /// The same pod, with no volume and outside the Service.
    pub(super) fn trial(&self, image: &str) -> Value {
        self.workload(&trial_name(self.trustee), image, json!({"name": "storage", "emptyDir": {}}))
    }

    fn workload(&self, name: &str, image: &str, storage: Value) -> Value {
        let hash = Digest::of([AdminSchema::Roles, AdminSchema::Personas].map(|schema| self.config(schema)).concat());
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": self.owned(name),
            "spec": {
                "replicas": u8::from(!self.spec.stopped),
                "paused": false,
                "progressDeadlineSeconds": PROGRESS_DEADLINE_SECONDS,
                // The volume takes one writer.
                "strategy": {"type": "Recreate"},
                "selector": {"matchLabels": {TRUSTEE_LABEL: name}},
                "template": {
                    "metadata": {"labels": labels(name), "annotations": {HASH_ANNOTATION: hash.extend(self.credentials)}},
                    "spec": self.pod(image, storage),
                },
            },
        })
    }

    fn pod(&self, image: &str, storage: Value) -> Value {
        let (name, transport) = (self.name(), Transport::of(self.spec));
        // The private keys of the administrator and the CA stay out of the pod.
        let files = |keys: &[&str]| {
            let items: Value = keys.iter().map(|key| json!({"key": key, "path": key})).collect();
            json!({"secretName": name, "items": items})
        };
        let mut volumes = vec![
            (CONFIG_DIR, json!({"name": "config", "configMap": {"name": name}})),
            (
                KEYS_DIR,
                json!({"name": "keys", "secret": files(&[ADMIN_PUBLIC, TOKEN_KEY, TOKEN_CHAIN, TOKEN_AUTHORITY])}),
            ),
            (STORAGE_DIR, storage),
            ("/opt/confidential-containers", json!({"name": "work", "emptyDir": {}})),
        ];
        let certificate = match transport {
            Transport::Own => Some(files(&[tls::CERTIFICATE, tls::KEY])),
            Transport::Given(name) => Some(json!({"secretName": name})),
            Transport::Plain => None,
        };
        volumes.extend(certificate.map(|secret| (TLS_DIR, json!({"name": "tls", "secret": secret}))));
        let mounts: Vec<Value> =
            volumes.iter().map(|(path, volume)| json!({"name": volume["name"], "mountPath": path})).collect();
        let mut security = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
        if let user @ 1.. = self.spec.run_as_user.unwrap_or(DEFAULT_USER) {
            ["runAsUser", "runAsGroup", "fsGroup"].into_iter().for_each(|field| security[field] = json!(user));
        }
        let schema = self.spec.admin_schema.map_or_else(|| json!("any"), |schema| json!(schema));
        // v0.20.0 has no health endpoint, and a hung Trustee's port still accepts.
        let answers = json!({"path": "/metrics", "port": "kbs", "scheme": if transport == Transport::Plain { "HTTP" } else { "HTTPS" }});
        let mut pod = json!({
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "imagePullSecrets": self.spec.image_pull_secrets,
            "securityContext": security,
            "affinity": self.affinity(),
            "nodeSelector": self.spec.node_selector,
            "tolerations": self.spec.tolerations,
            // A hung Trustee does not end when it is asked to.
            "terminationGracePeriodSeconds": 10,
            "volumes": volumes.iter().map(|(_, volume)| volume).collect::<Vec<_>>(),
            "containers": [{
                "name": "kbs",
                "image": image,
                "command": ["/bin/sh", "-c", include_str!("start.sh"), "start", PROGRAM, CONFIG_DIR, STORAGE_DIR, schema],
                "ports": [{"name": "kbs", "containerPort": MANAGED_PORT, "protocol": "TCP"}],
                "readinessProbe": {"tcpSocket": {"port": "kbs"}, "periodSeconds": 2},
                "livenessProbe": {"httpGet": answers, "periodSeconds": 10, "timeoutSeconds": 10, "failureThreshold": 3},
                "resources": self.spec.resources.clone().unwrap_or_default(),
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "volumeMounts": mounts,
            }],
        });
        self.spec.priority_class_name.iter().for_each(|class| pod["priorityClassName"] = json!(class));
        pod
    }

    /// Trustee publishes no image for arm64.
    fn affinity(&self) -> Value {
        let mut affinity = self.spec.affinity.clone();
        if !self.spec.node_selector.contains_key(ARCHITECTURE) {
            let term = json!({"matchExpressions": [{"key": ARCHITECTURE, "operator": "In", "values": ["amd64"]}]});
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
            affinity.entry("nodeAffinity").or_insert(required);
        }
        affinity.into()
    }

    fn name(&self) -> String {
        self.trustee.managed_name()
    }

    fn owned(&self, name: &str) -> Value {
        // Without blockOwnerDeletion, which on OpenShift would take a further right.
        let owner = self.trustee.owner_ref(&()).map(|owner| OwnerReference { controller: Some(true), ..owner });
        let mut metadata = metadata(name);
        metadata["ownerReferences"] = json!([owner]);
        metadata
    }
}

/// The name of the Deployment in which a new image is tried.
pub fn trial_name(trustee: &Trustee) -> String {
    format!("{}-trial", trustee.managed_name())
}

fn labels(name: &str) -> Value {
    json!({TRUSTEE_LABEL: name, "app.kubernetes.io/name": "trustee", "app.kubernetes.io/managed-by": crate::NAME})
}

fn metadata(name: &str) -> Value {
    json!({"name": name, "labels": labels(name)})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_listens_in_the_family_of_its_service() {
        let trustee: Trustee = serde_json::from_value(json!({"metadata": {}, "spec": {"managed": {}}})).unwrap();
        let (spec, keys) = (trustee.spec.managed.as_ref().unwrap(), &Keys::new());
        for (address, socket) in [("10.96.0.7", "0.0.0.0:8080"), ("fd00::7", "[::]:8080"), ("None", "0.0.0.0:8080")] {
            let (credentials, cluster_ip) = (Digest::of(""), address.parse().ok());
            let config =
                Manifests { trustee: &trustee, spec, keys, credentials, cluster_ip }.config(AdminSchema::Roles);
            let config: toml::Table = config.parse().unwrap();
            assert_eq!(config["http_server"]["sockets"][0].as_str(), Some(socket));
        }
    }
}

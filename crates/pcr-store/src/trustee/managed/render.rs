//! The objects of a managed Trustee.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use serde_json::{Value, json};

use super::keys::{ADMIN_PUBLIC, Keys, TOKEN_AUTHORITY, TOKEN_CHAIN, TOKEN_KEY};
use crate::{
    api::{AdminSchema, Managed, TRUSTEE_LABEL, Trustee},
    boot::event::Digest,
};

/// The port of its container and its Service.
pub const PORT: u16 = 8080;
/// Changes whenever something that Trustee reads only at its start does.
const HASH_ANNOTATION: &str = "attestation.handover.dev/configuration";
const CONFIG_DIR: &str = "/etc/kbs/config";
const KEYS_DIR: &str = "/etc/kbs/keys";
const TLS_DIR: &str = "/etc/kbs/tls";
const STORAGE_DIR: &str = "/var/lib/kbs";
const DEFAULT_USER: u32 = 65532;

/// All that its objects depend on.
pub struct Blueprint<'a> {
    /// The resource.
    pub trustee: &'a Trustee,
    /// Its `spec.managed`.
    pub spec: &'a Managed,
    /// The image to run.
    pub image: &'a str,
    /// How that image configures administrators.
    pub schema: AdminSchema,
    /// A digest of the public parts of its keys and certificates.
    pub credentials: Digest,
}

impl Blueprint<'_> {
    /// Its `kbs-config.toml`. The storage is LocalFs, as v0.20.0 drops updates with LocalJson.
    pub fn config(&self) -> String {
        let transport = match self.spec.tls_secret_ref {
            Some(_) => format!("private_key = \"{TLS_DIR}/tls.key\"\ncertificate = \"{TLS_DIR}/tls.crt\""),
            None => "insecure_http = true".to_owned(),
        };
        let admin = match self.schema {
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
        let megabytes = self.trustee.request_limit().div_ceil(1 << 20);
        format!(
            r#"session_storage_type = "Memory"

[http_server]
sockets = ["0.0.0.0:{PORT}"]
payload_request_size = {megabytes}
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

    pub(super) fn secret(&self, keys: &Keys) -> Value {
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": self.metadata(), "data": keys})
    }

    pub(super) fn config_map(&self) -> Value {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": self.metadata(), "data": {"kbs-config.toml": self.config()}})
    }

    pub(super) fn service(&self) -> Value {
        let ports = json!([{"name": "kbs", "port": PORT, "targetPort": "kbs", "protocol": "TCP"}]);
        json!({"apiVersion": "v1", "kind": "Service", "metadata": self.metadata(), "spec": {"selector": self.selector(), "ports": ports}})
    }

    pub(super) fn claim(&self) -> Value {
        json!({
            "metadata": {"name": super::name(self.trustee), "labels": self.labels()},
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": self.spec.storage_class_name,
                "resources": {"requests": {"storage": "1Gi"}},
            },
        })
    }

    pub(super) fn deployment(&self) -> Value {
        let hash = Digest::of(self.config()).extend(self.credentials);
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": self.metadata(),
            "spec": {
                "replicas": 1,
                "paused": false,
                // The volume takes one writer.
                "strategy": {"type": "Recreate"},
                "selector": {"matchLabels": self.selector()},
                "template": {
                    "metadata": {"labels": self.labels(), "annotations": {HASH_ANNOTATION: hash}},
                    "spec": self.pod(),
                },
            },
        })
    }

    fn pod(&self) -> Value {
        let name = super::name(self.trustee);
        let claim = self.spec.claim_ref.as_ref().map_or(&name, |claim| &claim.name);
        // The private admin key stays out of the pod.
        let items = [ADMIN_PUBLIC, TOKEN_KEY, TOKEN_CHAIN, TOKEN_AUTHORITY].map(|key| json!({"key": key, "path": key}));
        let mut volumes = vec![
            (CONFIG_DIR, json!({"name": "config", "configMap": {"name": name}})),
            (KEYS_DIR, json!({"name": "keys", "secret": {"secretName": name, "items": items}})),
            (STORAGE_DIR, json!({"name": "storage", "persistentVolumeClaim": {"claimName": claim}})),
            ("/opt/confidential-containers", json!({"name": "work", "emptyDir": {}})),
        ];
        if let Some(tls) = &self.spec.tls_secret_ref {
            volumes.push((TLS_DIR, json!({"name": "tls", "secret": {"secretName": tls.name}})));
        }
        let mounts: Vec<Value> =
            volumes.iter().map(|(path, volume)| json!({"name": volume["name"], "mountPath": path})).collect();
        let mut security = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
        if let user @ 1.. = self.spec.run_as_user.unwrap_or(DEFAULT_USER) {
            ["runAsUser", "runAsGroup", "fsGroup"].into_iter().for_each(|field| security[field] = json!(user));
        }
        json!({
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "imagePullSecrets": self.spec.image_pull_secrets,
            "securityContext": security,
            "volumes": volumes.iter().map(|(_, volume)| volume).collect::<Vec<_>>(),
            "containers": [{
                "name": "kbs",
                "image": self.image,
                "command": ["/usr/local/bin/kbs", "--config-file", format!("{CONFIG_DIR}/kbs-config.toml")],
                "ports": [{"name": "kbs", "containerPort": PORT, "protocol": "TCP"}],
                // v0.20.0 has no health endpoint.
                "readinessProbe": {"tcpSocket": {"port": "kbs"}, "periodSeconds": 2},
                "resources": self.spec.resources.clone().unwrap_or_default(),
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
                "volumeMounts": mounts,
            }],
        })
    }

    fn selector(&self) -> Value {
        json!({TRUSTEE_LABEL: super::name(self.trustee)})
    }

    fn labels(&self) -> Value {
        let mut labels = self.selector();
        labels["app.kubernetes.io/name"] = json!("trustee");
        labels["app.kubernetes.io/managed-by"] = json!(crate::NAME);
        labels
    }

    fn metadata(&self) -> Value {
        // Without blockOwnerDeletion, which on OpenShift would take a further right.
        let owner = self.trustee.owner_ref(&()).map(|owner| OwnerReference { controller: Some(true), ..owner });
        json!({"name": super::name(self.trustee), "labels": self.labels(), "ownerReferences": [owner]})
    }
}

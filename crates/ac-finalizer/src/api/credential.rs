//! The kind `ApplicationCredential`.

use std::collections::BTreeMap;

use handover_common::conditions::Condition;
use handover_runtime::whole_second;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;

const DURATION: &str = r"^ *([0-9]+(\.[0-9]+)?([dDhHmMsS]|ms))+ *$";
const OBJECT_NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

/// Describes a Keystone application credential that the issuer keeps in a Secret and renews.
#[derive(CustomResource, Debug, Clone, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "credentials.handover.dev",
    version = "v1alpha1",
    kind = "ApplicationCredential",
    namespaced,
    category = "handover",
    status = "ApplicationCredentialStatus",
    doc = "Keeps a Keystone application credential in a Secret, renews it, and revokes the old ones.",
    printcolumn(name = "Secret", type_ = "string", json_path = ".status.secretName"),
    printcolumn(name = "Expires", type_ = "string", json_path = ".status.current.expiresAt"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(
    validation = Rule::new("!(self.restartConsumers && self.target.immutable)")
        .message("a restart cannot move a consumer to another Secret: unset restartConsumers or target.immutable"),
    validation = Rule::new("self.target.name != self.authSecretRef.name")
        .message("the target cannot be the Secret that holds the login")
)]
#[serde(rename_all = "camelCase")]
pub struct ApplicationCredentialSpec {
    /// The login Secret of the Keystone user who owns the credential. It is held until the last credential is revoked.
    pub auth_secret_ref: AuthSecretRef,
    /// The names of the credential's roles. Keystone adds the implied ones. When empty, it gets all the roles that the
    /// user has in the project.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub roles: Vec<String>,
    /// Limits the credential to these API calls.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub access_rules: Vec<AccessRule>,
    /// Lets the credential create and delete other credentials and trusts.
    #[serde(default)]
    pub unrestricted: bool,
    /// How long each credential is valid, such as `720h` or `30d`. The minimum is `5s`.
    #[serde(default = "default_lifetime")]
    #[schemars(regex(pattern = DURATION))]
    pub lifetime: String,
    /// How long before its expiry in Keystone a credential is renewed. The default is a third of the lifetime. A
    /// credential that is published with less time left is renewed after two thirds of that time.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = DURATION))]
    pub renew_before: Option<String>,
    /// The Secret that receives the credential. It always has `AC_ID`, `AC_SECRET` and `clouds.yaml`, and `cacert` if
    /// the login has one. It names no project, because Keystone refuses a credential with a scope.
    pub target: Target,
    /// Restarts the Deployments, StatefulSets and DaemonSets whose pods may have an older credential. It cannot be
    /// combined with `target.immutable`.
    #[serde(default)]
    pub restart_consumers: bool,
    /// When an old credential is revoked. `WhenUnused` does not wait for its expiry, so use it only if the issuer can
    /// see every consumer. Both wait for the pods that use the target Secret.
    #[serde(default)]
    pub revoke: RevokePolicy,
    /// What deleting this resource does. `Revoke` revokes its credentials and deletes their Secrets once nothing uses
    /// them. `Orphan` leaves both in place.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Stops issuing, restarting and revoking. Holds and deletion still work.
    #[serde(default)]
    pub suspend: bool,
}

/// A Secret with the key `clouds.yaml`, and optionally `secure.yaml` and `cacert`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuthSecretRef {
    /// The name of the login Secret, in this namespace.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub name: String,
    /// Which cloud to use, if the file has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud: Option<String>,
}

/// An API call that a credential may make.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct AccessRule {
    /// The type of the service, such as `compute`, in up to 64 characters.
    #[schemars(length(min = 1, max = 64))]
    pub service: String,
    /// The HTTP method.
    #[schemars(regex(pattern = "^(GET|HEAD|POST|PUT|PATCH|DELETE)$"))]
    pub method: String,
    /// The path, of up to 225 characters. `*` matches one segment and `**` any number.
    #[schemars(length(max = 225), regex(pattern = "^/"))]
    pub path: String,
}

/// Where a credential is published. The Secret always has `AC_ID`, `AC_SECRET` and `clouds.yaml`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    /// The name of the Secret, of up to 240 characters. With `immutable`, it is the prefix of each name.
    #[schemars(length(max = 240), regex(pattern = OBJECT_NAME))]
    pub name: String,
    /// Creates a new immutable Secret for each credential. Point consumers at `status.secretName`.
    #[serde(default)]
    pub immutable: bool,
    /// Merges the credential into a Secret that already exists. A Secret that is immutable, keystone-operator's, or
    /// another ApplicationCredential's login or target is never adopted.
    #[serde(default)]
    pub adopt: bool,
    /// Adds a key for each `OS_*` environment variable, for `envFrom`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: bool,
    /// Additional keys, such as `cloud.conf`, each with its Jinja template.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub templates: BTreeMap<String, String>,
    /// The name of the cloud in the target's `clouds.yaml`. The default is its name in the login.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud: Option<String>,
    /// The path at which consumers mount the key `cacert`. It is written into their configuration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_file: Option<String>,
}

/// When a superseded credential is revoked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RevokePolicy {
    /// Once it has expired, since copies elsewhere cannot be seen.
    #[default]
    AtExpiry,
    /// As soon as nothing in this cluster can hold it.
    WhenUnused,
}

/// What deleting an `ApplicationCredential` does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    /// Revokes its credentials and deletes their Secrets, once nothing here uses them.
    #[default]
    Revoke,
    /// Leaves them.
    Orphan,
}

/// The ledger of the credentials that exist, or are about to.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApplicationCredentialStatus {
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready` and `ConsumersCurrent`; `CredentialExpiring`, `Inherited` and `Stalled` while they are true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
    /// The Secret with the current credential.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
    /// When the current credential will be replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renew_at: Option<Time>,
    /// The last value of the annotation `credentials.handover.dev/renew` that was acted on. A value above 256 bytes is
    /// stored as its SHA-256.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_handled_renew: Option<String>,
    /// The credential that is published.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current: Option<Credential>,
    /// The credential that is being created. If the spec or login changes before it is published, it is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pending: Option<Intent>,
    /// Old credentials that are not yet revoked, oldest first. `blockedBy` says what each one waits for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub previous: Vec<Credential>,
    /// The logins whose password Keystone has refused, each with the time of its next try. An entry without an `answer`
    /// is a try that is under way or was interrupted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused_logins: Vec<RefusedLogin>,
}

impl ApplicationCredentialStatus {
    /// The credentials that were published, oldest first.
    pub fn published(&self) -> impl Iterator<Item = &Credential> + Clone {
        self.previous.iter().chain(&self.current)
    }

    /// The origin of each of those, and the pending one.
    pub fn ledger(&self) -> impl Iterator<Item = &Intent> {
        self.published().map(|credential| &credential.origin).chain(&self.pending)
    }

    /// The credentials that are to be revoked: the superseded ones and, if the resource is deleted, the current one.
    pub fn to_revoke(&self, is_deleting: bool) -> impl Iterator<Item = &Credential> {
        self.previous.iter().chain(self.current.iter().filter(move |_| is_deleting))
    }

    /// The entries of the published credential with this ID. A ledger that was edited can have several.
    pub fn entries_mut(&mut self, id: &str) -> impl Iterator<Item = &mut Credential> {
        self.previous.iter_mut().chain(&mut self.current).filter(move |credential| credential.id == id)
    }

    /// Takes a published credential off the ledger.
    pub fn remove(&mut self, id: &str) {
        self.previous.retain(|credential| credential.id != id);
        self.current.take_if(|credential| credential.id == id);
    }

    /// Makes the pending credential the current one. Those that its Secret had before count as overwritten.
    pub fn promote(&mut self, new: Credential) {
        self.previous.extend(self.current.take());
        let in_its_secret = self.previous.iter_mut().filter(|old| old.origin.secret_name == new.origin.secret_name);
        for old in in_its_secret.filter(|old| old.overwritten.is_none()) {
            old.overwritten.clone_from(&new.replaced_content);
        }
        self.last_handled_renew = new.origin.renew.clone().or(self.last_handled_renew.take());
        self.secret_name = Some(new.origin.secret_name.clone());
        (self.pending, self.current) = (None, Some(new));
    }
}

/// A login whose password Keystone has refused, or has been sent and not yet answered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RefusedLogin {
    /// The login.
    pub auth_secret_ref: AuthSecretRef,
    /// The `resourceVersion` of its Secret.
    pub secret_version: String,
    /// How often the password has been tried, for any resource.
    pub tries: u32,
    /// When it may be tried again.
    pub retry_at: Time,
    /// What Keystone answered, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer: Option<String>,
}

/// What is stored before Keystone is asked for a credential, so that a retry finds it rather than makes another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Intent {
    /// Its name in Keystone.
    pub name: String,
    /// Why it was asked for.
    pub reason: String,
    /// The Secret that it is published in.
    pub secret_name: String,
    /// The login that makes it, and that will revoke it.
    pub auth_secret_ref: AuthSecretRef,
    /// The Keystone that has it.
    pub auth_url: String,
    /// The user who owns it.
    pub user_id: String,
    /// The resource that issued it: the UID of its Namespace, a slash, and its name. Keystone's record decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// A digest of the settings that it is made from.
    pub spec_hash: String,
    /// The value that the renewal annotation had. Above 256 bytes, its SHA-256.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renew: Option<String>,
}

/// A credential that was published.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Credential {
    /// Its ID in Keystone.
    pub id: String,
    /// How it was requested.
    #[serde(flatten)]
    pub origin: Intent,
    /// When it was published.
    pub issued_at: Time,
    /// When it expires, as Keystone reported it.
    pub expires_at: Time,
    /// When it replaced other content of its Secret. Pods from before may not have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaced_content: Option<Cutoff>,
    /// When it was itself replaced in its Secret. Only pods from before can have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overwritten: Option<Cutoff>,
    /// It has expired, and was deleted in Keystone to make room under `user_limit`. It stays listed while a pod may
    /// have it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gave_way: bool,
    /// What keeps it from being revoked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked_by: Option<String>,
}

impl Credential {
    /// A credential that is published `now`.
    pub fn new(id: &str, origin: &Intent, expires_at: Timestamp, now: Timestamp) -> Self {
        Self {
            id: id.to_owned(),
            origin: origin.clone(),
            issued_at: Time(whole_second(now)),
            expires_at: Time(expires_at),
            replaced_content: None,
            overwritten: None,
            gave_way: false,
            blocked_by: None,
        }
    }

    /// Whether it has expired and still takes up one of the places that Keystone's `user_limit` gives this user.
    pub fn wastes_quota_of(&self, user_id: &str, now: Timestamp) -> bool {
        !self.gave_way && self.origin.user_id == user_id && self.expires_at.0 <= now
    }
}

/// A moment that divides pods into those created before it and those created after.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cutoff {
    /// The second in which it fell.
    pub time: Time,
    /// The UIDs of the pods that their creation time cannot place, and that count as created before.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tied_pods: Vec<String>,
}

fn default_lifetime() -> String {
    "720h".to_owned()
}

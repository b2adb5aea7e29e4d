//! The reasons of conditions and Events.

use std::error::Error;

use handover_common::conditions::{self, Because, Condition, Conditions, Status};
use handover_runtime::calls::throttled_for;
use serde::{
    Deserialize,
    de::{IntoDeserializer, value},
};

/// The reason of a condition or an Event. The manual lists these comments.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum Reason {
    // An image's values.
    /// The image is being read, is waiting for its turn, or is being retried after a brief failure.
    Computing,
    /// The image's predicted values are stored in its status.
    ImageCommitted,
    /// The values cannot be predicted. With `Stalled`, the image is refused until its spec, its platforms or
    /// pcr-store's version changes.
    ComputationFailed,
    /// The registry or its token service keeps failing, or sends content that does not match its digest.
    RegistryUnavailable,
    /// The registry rejected the logins in the image's pull secrets.
    LoginRejected,
    /// A BootPlatform in `platformRefs` does not exist.
    PlatformNotFound,
    /// A BootPlatform has a field that cannot be used.
    InvalidPlatform,
    // Whether Trustee holds something.
    /// The change is not yet confirmed in Trustee.
    Publishing,
    /// Trustee holds and enforces the image, the key, or everything that is approved.
    Published,
    /// The image is not published, because it has no `platformRefs` and there is no BootPlatform `default`.
    PlatformRequired,
    /// The namespace has no Trustee resource.
    NoTrustee,
    /// Trustee does not answer, or only a load balancer in front of it does.
    TrusteeUnreachable,
    /// Trustee accepts connections but does not answer.
    TrusteeHung,
    /// Trustee rejects the admin token because of its key, issuer, audience or time.
    Unauthorized,
    /// A pull secret, the admin key or a TLS Secret is missing or unusable.
    InvalidSecret,
    /// Trustee answers with an error.
    Rejected,
    /// Trustee accepted a value but kept the old one.
    WriteDropped,
    /// pcr-store will not overwrite a value in Trustee, or a Kubernetes object, that it did not create. Also given for a
    /// managed Trustee under `--external-only`.
    NotOurs,
    /// Trustee's values belong to another Trustee resource.
    ClaimRequired,
    /// pcr-store keeps what Trustee holds, because a restore may still be running.
    Restoring,
    /// A deleted image stays until another ApprovedImage with the same digest is computed.
    AwaitingSuccessor,
    /// The events in an image's status do not produce its stored values.
    DamagedStatus,
    /// A new image or key does not fit in a request to Trustee, or the reserved paths are full.
    TooLarge,
    /// The values or the reserved paths take over 80% of their limit.
    NearLimit,
    /// The values are well within the limit.
    Fits,
    // Whether Trustee enforces it.
    /// Trustee judged the test attestations as expected.
    TestPassed,
    /// The test attestation cannot be run.
    TestInconclusive,
    /// Trustee would release a secret to a machine with an unknown key.
    AdmitsStrangers,
    /// A policy in Trustee is not pcr-store's, and pcr-store cannot or may not replace it.
    PolicyDiffers,
    /// Trustee does not use the values that pcr-store wrote.
    ValuesDiffer,
    /// A managed Trustee with `keepResourcePolicy` is waiting for your resource policy.
    NoResourcePolicy,
    /// Trustee does not trust its own verdicts, so no node gets a secret.
    VerdictRefused,
    // The first takeover.
    /// The takeover waits, because a node would gain or lose access.
    AccessWouldChange,
    /// The takeover waits for images that are not computed or have no BootPlatform.
    ImagesNotReady,
    /// The operator has not created the Secret `trustee-auth`, so its Trustee cannot be taken over.
    NoAdminApi,
    // Removal.
    /// A CRD is being deleted or is not installed. Trustee keeps the values of that kind.
    CrdMissing,
    /// A CRD was installed again, and Trustee still trusts objects that were deleted with it.
    CrdReinstalled,
    /// The Trustee resource or the namespace is being deleted. Nothing is withdrawn.
    Deleting,
    // Keys.
    /// `publicKey` is not an RSA public key of at least 2048 bits in PEM.
    InvalidKey,
    /// The operator no longer admits the key that this one was imported from.
    Superseded,
    /// A deletion waits, because another AttestationKey has the same public key.
    StillTrusted,
    /// The Secrets of some of the operator's keys have no owner, so those keys are not trusted.
    SecretNotOwned,
    // The Trustee itself.
    /// The namespace already has an older Trustee resource.
    NonUnique,
    /// Trustee accepted pcr-store's policies.
    Installed,
    /// The managed Trustee runs the requested image.
    RolledOut,
    /// The managed Trustee is waiting for a pod of the requested image.
    RollingOut,
    /// `managed.stopped` is set, so no node is served.
    Stopped,
    /// `trusteeImage` is not set, or is older than v0.20.0.
    UnusableImage,
    /// `managed.url` begins with `http://`, but `managed.plainHttp` is not set.
    PlainHttpRefused,
    /// The managed Trustee's objects cannot be applied, or its pod does not start.
    DeploymentFailed,
    // Alongside upstream's operator.
    /// The operator approves the same images and keys.
    SameAsUpstream,
    /// The operator approves other images or keys. This does not affect `Ready`.
    DiffersFromUpstream,
    // A registry, or a proxy in front of Trustee.
    /// The registry, or a proxy in front of Trustee, answers 429.
    RateLimited,
    /// A host is not in `allowedHosts`, or has a link-local or metadata address. Nothing is withdrawn.
    AddressRefused,
    // The apiserver.
    /// The apiserver answers 429. Nothing that depends on the request is withdrawn.
    Throttled,
    /// A kind cannot be listed. Trustee keeps the values of that kind, and other work continues.
    ListFailed,
    /// An object cannot be read. Nothing that depends on it is withdrawn.
    ReadFailed,
    /// A watch has been down for 30 seconds, so a change can take five minutes to be noticed.
    WatchFailed,
    /// A write to a finalizer, an annotation or the ConfigMap `pcr-store-import` failed.
    WriteFailed,
    /// RBAC or admission refuses a change to the finalizer.
    FinalizerRefused,
    /// Event: admission refuses or changes the status, so the conditions are out of date.
    StatusRefused,
    /// This replica stopped being the leader before it could write.
    LeaseLost,
    // Only Events have these.
    /// Event: Trustee had lost its values, and pcr-store wrote them again.
    Repaired,
    /// Event: someone had replaced a policy, and pcr-store installed it again.
    PolicyRestored,
    /// Event: a managed Trustee has a new CA, which every node needs.
    NewAuthority,
    /// Event: a resource was deleted, but Trustee still trusts what it approved.
    LeftInTrustee,
    /// Event: the deletion of one of the operator's Machines or keys is waiting for Trustee.
    DeletionWaits,
    /// Event on the Lease: another release of pcr-store serves the namespace.
    ServedByAnother,
    /// Event on the Lease: pcr-store may not read or write it. It serves the namespace anyway, unless it has seen
    /// another release do so.
    LeaseRefused,
}

impl Because for Reason {}

impl Reason {
    /// The reason of a stored condition, if it is one of ours.
    pub fn of(condition: &Condition) -> Option<Self> {
        Self::deserialize(IntoDeserializer::<value::Error>::into_deserializer(condition.reason.as_str())).ok()
    }

    /// The reason as a word.
    pub fn word(self) -> String {
        format!("{self:?}")
    }

    /// Whether it says that we cannot read something, and nothing about how things are.
    pub fn is_unknown(self) -> bool {
        matches!(self, Self::ListFailed | Self::ReadFailed | Self::WatchFailed | Self::Throttled)
    }

    /// This reason for a failed call to the apiserver, unless that answered 429.
    #[must_use]
    pub fn unless_throttled(self, error: &(dyn Error + 'static)) -> Self {
        if throttled_for(error).is_some() { Self::Throttled } else { self }
    }
}

/// A reason, and a message for people.
pub type Finding = conditions::Finding<Reason>;

/// Why a condition is true, or why it is not.
pub type Outcome = Result<Finding, Finding>;

/// Sets a condition from an outcome.
pub fn set_condition(conditions: &mut Conditions, type_: &str, outcome: &Outcome) {
    let (Ok(finding) | Err(finding)) = outcome;
    let status = if finding.reason.is_unknown() { Status::Unknown } else { outcome.is_ok().into() };
    conditions.set(type_, status, &finding.reason.word(), &finding.message);
}

//! Our finalizer, annotations, labels and condition types.

/// Keeps an image or a key until Trustee no longer holds its values.
pub const FINALIZER: &str = "attestation.handover.dev/published";
/// On an ApprovedImage, keeps its imported values. On an AttestationKey, the digest of upstream's key at the import.
pub const IMPORTED: &str = "attestation.handover.dev/imported";
/// On an imported AttestationKey, the id of its Machine, after which its default resources are named.
pub const MACHINE: &str = "attestation.handover.dev/machine";
/// On upstream's AttestationKey: it is not trusted here. The deletion of its imported copy sets this.
pub const WITHDRAWN: &str = "attestation.handover.dev/withdrawn";
/// The label that `import` puts on the Secrets of upstream's approved keys.
pub const KEY_LABEL: &str = "attestation.handover.dev/attestation-key";
/// The label on the objects of a managed Trustee.
pub const TRUSTEE_LABEL: &str = "attestation.handover.dev/trustee";
/// On a Trustee: with the UID of its Namespace, takes over the values of another Trustee resource.
pub use handover_runtime::CLAIM;
/// On a Trustee: lets its first takeover go ahead in spite of the difference that has this digest.
pub const ACCEPT_DIFFERENCE: &str = "attestation.handover.dev/accept-difference";
/// The BootPlatform of an image that names none.
pub const DEFAULT_PLATFORM: &str = "default";

/// On an ApprovedImage: its values are stored in its status.
pub const COMMITTED: &str = "Committed";
/// On a managed Trustee: its pods run what is asked for.
pub const DEPLOYED: &str = "Deployed";
/// On a Trustee: it has just judged test attestations as our policies and values would.
pub const ENFORCING: &str = "Enforcing";
/// On a Trustee alongside upstream's operator: that approves the same images and keys.
pub const MATCHES_UPSTREAM: &str = "MatchesUpstream";
/// On a Trustee: it has our policy.
pub const POLICY_INSTALLED: &str = "PolicyInstalled";
/// On a Trustee: the reference values are well within its limit on a request.
pub const WITHIN_LIMIT: &str = "WithinLimit";

//! The names of our finalizers, labels, annotations and conditions.

/// The finalizer of a hold, unless its guard names another. keystone-operator honours `openstack.org/*-ac-consumer`.
pub const DEFAULT_FINALIZER: &str = "openstack.org/handover-ac-consumer";
/// Keeps an `ApplicationCredential` until its credentials are revoked.
pub const ISSUER_FINALIZER: &str = "credentials.handover.dev/revoke";
/// On a Secret: who holds it. If its annotations have no room, this begins the keys of labels that say the same.
pub const HOLDS_ANNOTATION: &str = "credentials.handover.dev/holds";
/// On an `ApplicationCredential`: each new value asks for a new credential.
pub const RENEW_ANNOTATION: &str = "credentials.handover.dev/renew";
/// On an issued Secret, as a label with the value `true`, and as an annotation that says what it contains.
pub const ISSUED: &str = "credentials.handover.dev/issued";
/// Begins the pod template annotation by which a workload is restarted.
pub const RESTART_PREFIX: &str = "credentials.handover.dev/restarted-";
/// Begins the name of the Secret in which a pending credential's secret waits.
pub const STAGING_PREFIX: &str = "handover-pending-";

/// A condition that is there while something depends on a credential that ends soon.
pub const EXPIRING: &str = "CredentialExpiring";
/// A condition that is true once no consumer can have a superseded credential.
pub const CONSUMERS_CURRENT: &str = "ConsumersCurrent";

/// A condition that is there while the ledger has a credential of another owner's.
pub const INHERITED: &str = "Inherited";

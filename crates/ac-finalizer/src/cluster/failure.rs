//! Why something could not be read or written.

use std::{ops::Deref, sync::Arc, time::Duration};

use handover_common::conditions::{Because, Finding};
use handover_runtime::{calls::throttled_for, output::causes};
use kube::api::ApiResource;

use crate::api::GuardReason;

/// Something that was read, or why it was not.
pub type Known<T> = Result<T, Failure>;

/// A finding, with what a retry needs to know.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{finding}")]
pub struct Failure {
    pub finding: Finding<GuardReason>,
    /// The kind whose list failed, so that one request can tell whether it still does.
    pub unlisted: Option<Arc<ApiResource>>,
    /// How long the apiserver has asked us to wait.
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub fn new(reason: GuardReason, message: impl Into<String>) -> Self {
        Self { finding: reason.because(message), unlisted: None, retry_after: None }
    }

    /// A failed call, which has this reason unless it was throttled. `what` says what could not be done.
    pub fn of_call(reason: GuardReason, what: &str, error: &(dyn std::error::Error + 'static)) -> Self {
        let retry_after = throttled_for(error);
        let reason = if retry_after.is_some() { GuardReason::Throttled } else { reason };
        Self { retry_after, ..Self::new(reason, format!("{what}: {}", causes(error))) }
    }

    /// A failed read of `what`.
    pub fn reading(what: &str, error: &kube::Error) -> Self {
        let forbidden = matches!(error, kube::Error::Api(status) if status.is_forbidden());
        let reason = if forbidden { GuardReason::Forbidden } else { GuardReason::ListFailed };
        Self::of_call(reason, &format!("cannot read {what}"), error)
    }

    /// A failed list of a namespaced kind.
    pub fn listing(resource: &ApiResource, error: &kube::Error) -> Self {
        Self { unlisted: Some(Arc::new(resource.clone())), ..Self::reading(&resource.plural, error) }
    }

    /// Whether there may be consumers that we do not see. A kind that is not served has none.
    pub fn hides_consumers(&self) -> bool {
        self.reason != GuardReason::KindNotServed
    }
}

impl Deref for Failure {
    type Target = Finding<GuardReason>;

    fn deref(&self) -> &Self::Target {
        &self.finding
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use handover_runtime::backoff::{Backoff, Retry};
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_apiservers_wait_is_the_least() {
        let status = json!({"code": 429, "details": {"retryAfterSeconds": 900}});
        let failure = Failure::reading("pods", &kube::Error::Api(from_value(status).unwrap()));
        let wait = Retry::default().fail(Backoff::quick(Duration::from_secs(30)), Instant::now(), failure.retry_after);
        assert!(wait.as_secs() >= 900 && failure.reason == GuardReason::Throttled);
    }
}

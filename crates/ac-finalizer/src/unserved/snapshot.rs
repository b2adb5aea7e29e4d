//! A resource as the watch shows it. Nothing else is read.

use handover_common::conditions::Condition;

use crate::api::ApplicationCredential;

#[derive(Clone)]
pub struct Snapshot {
    pub resource: ApplicationCredential,
}

impl Snapshot {
    pub fn of(mut resource: ApplicationCredential) -> Self {
        (resource.metadata.managed_fields, resource.metadata.annotations) = (None, None);
        Self { resource }
    }

    /// The conditions as they are stored.
    pub fn conditions(&self) -> &[Condition] {
        self.resource.status.as_ref().map(|status| &*status.conditions).unwrap_or_default()
    }
}

/// The metadata has the version, which tells of every other change.
impl PartialEq for Snapshot {
    fn eq(&self, other: &Self) -> bool {
        self.resource.metadata == other.resource.metadata
    }
}

//! The CRDs of what is approved. They tell objects that went with their CRD from objects that someone has withdrawn.
//!
//! The apiserver marks a CRD as deleted before it deletes any object of it. So a CRD that is read after a list, and is
//! neither marked nor another one than before, had no part in what that list lacks.

use std::collections::BTreeMap;

use handover_common::conditions::Because;
use handover_runtime::{calls::status_code, output::causes};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, Client, CustomResourceExt, ResourceExt};

use crate::api::{ApprovedImage, AttestationKey, BootPlatform, Finding, Reason, Trustee};

/// What a live read has shown of a CRD.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Crd {
    /// It has this UID.
    Installed(String),
    /// It is being deleted, or is not installed.
    Missing,
    /// It could not be read.
    Unknown(Finding),
}

/// The CRDs of what is approved.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Crds {
    pub images: Crd,
    pub keys: Crd,
    pub platforms: Crd,
    /// By name, those of upstream's that its keys go with, if the namespace follows them and may have had any.
    pub upstream: Vec<(&'static str, Crd)>,
}

impl Crd {
    pub(super) async fn read(client: &Client, name: &str) -> Self {
        match Api::<CustomResourceDefinition>::all(client.clone()).get_metadata(name).await {
            Ok(found) if found.metadata.deletion_timestamp.is_none() => {
                Self::Installed(found.uid().unwrap_or_default())
            }
            Err(error) if status_code(&error) != Some(404) => {
                Crd::Unknown(Reason::ReadFailed.unless_throttled(&error).because(format!(
                    "nothing is withdrawn while it is not known whether the CRD {name} is being deleted: {}",
                    causes(&error)
                )))
            }
            _ => Self::Missing,
        }
    }

    /// Why the objects of `K`, whose CRD this is, do not count, if it is missing.
    pub fn absence<K: CustomResourceExt>(&self) -> Option<Finding> {
        (*self == Self::Missing).then(|| {
            Reason::CrdMissing.because(format!(
                "the CRD {} is being deleted or is not installed, which withdraws nothing from Trustee",
                K::crd_name()
            ))
        })
    }

    /// Why it could not be read, if so.
    pub fn doubt(&self) -> Option<Finding> {
        if let Self::Unknown(why) = self { Some(why.clone()) } else { None }
    }
}

impl Crds {
    pub(super) async fn read(client: &Client, upstream: Vec<(&'static str, Crd)>) -> Self {
        let (images, keys, platforms) = tokio::join!(
            Crd::read(client, ApprovedImage::crd_name()),
            Crd::read(client, AttestationKey::crd_name()),
            Crd::read(client, BootPlatform::crd_name())
        );
        Self { images, keys, platforms, upstream }
    }

    /// The name of a CRD of upstream's that is being deleted or has gone.
    pub fn missing_upstream(&self) -> Option<&'static str> {
        self.upstream.iter().find(|(_, crd)| *crd == Crd::Missing).map(|(name, _)| *name)
    }

    /// Whether one is being deleted or is not installed.
    pub fn is_any_missing(&self) -> bool {
        self.named().iter().any(|(_, crd)| **crd == Crd::Missing)
    }

    /// Our own, each with its name.
    pub fn named(&self) -> [(&'static str, &Crd); 3] {
        [
            (ApprovedImage::crd_name(), &self.images),
            (AttestationKey::crd_name(), &self.keys),
            (BootPlatform::crd_name(), &self.platforms),
        ]
    }
}

/// The UIDs of the CRDs that `trustee` has published under.
/// A status from a backup may name the CRDs of another cluster, and a restore has its own rules.
pub fn recorded(trustee: &Trustee) -> BTreeMap<String, String> {
    let own = trustee.status.as_ref().filter(|it| it.published_by.is_none() || it.published_by == trustee.uid());
    own.map(|status| status.crds.clone()).unwrap_or_default()
}

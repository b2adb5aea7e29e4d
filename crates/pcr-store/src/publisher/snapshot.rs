//! Lists a namespace. A list that fails is unknown, and takes none of the others with it.
//!
//! The order of the reads matters. A Trustee resource, a Namespace or a CRD is marked as deleted before anything goes
//! with it, so those are read after the lists of what is approved.

mod approved;
pub mod crds;
mod operator;

pub use self::approved::{Approved, Lost};

use handover_common::conditions::Because;
use handover_runtime::{calls::status_code, output::causes};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, CustomResourceExt, ResourceExt, api::ListParams, core::PartialObjectMeta};

use self::{
    crds::{Crd, Crds},
    operator::UpstreamView,
};
use super::context::Context;
use crate::{
    api::{AttestationKey, BootPlatform, Finding, Reason, Trustee},
    cluster::{Namespaced, Writer},
    trustee::record::Owner,
    upstream::{KeySecrets, UpstreamNodes},
};

/// A namespace, as it was just read.
pub struct Snapshot {
    /// Its images and keys, and upstream's.
    pub approved: Approved,
    /// All its Trustee resources.
    pub trustees: Vec<Trustee>,
    /// The one that is published to, if there is one, or why that is not known.
    pub target: Result<Option<Target>, Finding>,
    /// Whether the Trustees were listed.
    pub has_trustees: bool,
    /// Whether the images were. `approved` has them then, even if their platforms were not.
    pub has_images: bool,
    /// Whether the keys were.
    pub has_keys: bool,
    /// The new keys that did not get their finalizer, which are not in `approved`.
    pub keys_without_finalizer: Vec<(AttestationKey, Finding)>,
    /// Upstream's objects, also where they are not followed.
    pub nodes: Result<UpstreamNodes, Finding>,
    /// Whether upstream's keys are to be followed, and their kind is not installed.
    pub lacks_upstream: bool,
    /// Whether the Namespace is being deleted or has gone.
    pub is_terminating: bool,
    /// Read only if there is a Trustee, or a list has failed.
    pub crds: Option<Crds>,
    /// Why no Trustee counts, if the Namespace or the Trustees' CRD is the cause.
    pub removal: Option<Finding>,
}

/// The Trustee resource that counts.
#[derive(Clone)]
pub struct Target {
    /// The resource.
    pub trustee: Trustee,
    /// The same as the owner of the values, unless the UID of the Namespace cannot be read.
    pub owner: Result<Owner, Finding>,
}

impl Snapshot {
    /// A failed list of ours is noted in `writer`.
    pub(super) async fn gather(
        context: &Context,
        namespace: &str,
        secrets: &mut KeySecrets,
        writer: &mut Writer<'_>,
    ) -> Self {
        let (client, _permit) = (&context.manager.client(), context.lists.acquire().await);
        let (mut images, mut keys) = (list(client, namespace).await, list(client, namespace).await);
        let mut platforms = list::<PartialObjectMeta<BootPlatform>>(client, namespace).await;
        let mut trustees = list::<Trustee>(client, namespace).await;
        let active = trustees.as_deref().ok().and_then(Trustee::active);
        let mut theirs =
            UpstreamView::read(context, namespace, active, keys.as_deref().unwrap_or_default(), secrets).await;
        let mut crds = None;
        if active.is_some() || images.is_err() || keys.is_err() || platforms.is_err() || trustees.is_err() {
            crds = Some(Crds::read(client, theirs.crds).await);
        }
        let is_unserved = trustees.as_ref().is_err_and(is_not_found);
        let own_crd = if is_unserved { Some(Crd::read(client, Trustee::crd_name()).await) } else { None };
        let uid = match Api::<Namespace>::all(client.clone()).get_metadata(namespace).await {
            Ok(found) => found.metadata.deletion_timestamp.is_none().then(|| Ok(found.uid().unwrap_or_default())),
            Err(error) if is_not_found(&error) => {
                // Nothing is left of it, though without its Role no list can show that.
                (images, keys, platforms, trustees) = (Ok(vec![]), Ok(vec![]), Ok(vec![]), Ok(vec![]));
                theirs.nodes = Ok(UpstreamNodes::default());
                None
            }
            Err(error) => Some(Err(unread_namespace(&error))),
        };

        let images = listed(images, crds.as_ref().map(|crds| &crds.images), writer);
        let keys = listed(keys, crds.as_ref().map(|crds| &crds.keys), writer);
        let trustees = listed(trustees, own_crd.as_ref(), writer);
        let platforms = listed(platforms, crds.as_ref().map(|crds| &crds.platforms), writer);
        let removal = match uid {
            None => Some(deleting("the namespace")),
            Some(_) => own_crd.as_ref().and_then(Crd::absence::<Trustee>),
        };
        let target = |trustee: &Trustee| {
            let owner = uid.clone()?.map(|uid| Owner::new(trustee, &uid, &trustee.url()));
            Some(Target { trustee: trustee.clone(), owner })
        };
        Self {
            target: match (&removal, &trustees) {
                (Some(_), _) => Ok(None),
                (None, Ok(all)) => Ok(Trustee::active(all).and_then(target)),
                (None, Err(why)) => Err(why.clone()),
            },
            has_trustees: trustees.is_ok(),
            has_images: images.is_ok(),
            has_keys: keys.is_ok(),
            approved: Approved {
                images_unknown: images.as_ref().err().or(platforms.as_ref().err()).cloned(),
                images: images.unwrap_or_default(),
                platforms: platforms.iter().flatten().map(ResourceExt::name_any).collect(),
                keys_unknown: keys.as_ref().err().cloned(),
                keys: keys.unwrap_or_default(),
                ..theirs.approved
            },
            trustees: trustees.unwrap_or_default(),
            keys_without_finalizer: Vec::new(),
            nodes: theirs.nodes,
            lacks_upstream: theirs.lacks_kind,
            is_terminating: uid.is_none(),
            crds,
            removal,
        }
    }

    /// The Trustee resource that counts, if one is known to.
    pub fn active(&self) -> Option<&Target> {
        self.target.as_ref().ok()?.as_ref()
    }

    /// Whether something waits for a CRD, whose return may come with no event.
    pub fn awaits_crd(&self) -> bool {
        let is_missing = self.removal.is_some() || self.crds.as_ref().is_some_and(Crds::is_any_missing);
        is_missing && !(self.trustees.is_empty() && self.approved.images.is_empty() && self.approved.keys.is_empty())
    }
}

/// One consistent read from storage.
async fn list<K: Namespaced>(client: &Client, namespace: &str) -> kube::Result<Vec<K>> {
    Ok(Api::<K>::namespaced(client.clone(), namespace).list(&ListParams::default()).await?.items)
}

fn is_not_found(error: &kube::Error) -> bool {
    status_code(error) == Some(404)
}

/// A 404 alone does not show that there are none: the objects may live on under another version.
fn listed<K: Namespaced>(
    list: kube::Result<Vec<K>>,
    crd: Option<&Crd>,
    writer: &mut Writer<'_>,
) -> Result<Vec<K>, Finding> {
    if list.as_ref().is_err_and(is_not_found) && crd == Some(&Crd::Missing) {
        return Ok(Vec::new());
    }
    list.map_err(|error| {
        let (kind, why) = (K::kind(&()), causes(&error));
        let reason = Reason::ListFailed.unless_throttled(&error);
        writer.note(error);
        reason
            .because(format!("the {kind}s cannot be listed, so nothing that depends on them is withdrawn: {why:.500}"))
    })
}

fn unread_namespace(error: &kube::Error) -> Finding {
    Reason::ReadFailed.unless_throttled(error).because(format!(
        "nothing is written without the UID of the Namespace, which identifies the owner of the values: {}",
        causes(error)
    ))
}

/// Why Trustee is left as it is while `what` goes.
pub fn deleting(what: &str) -> Finding {
    Reason::Deleting.because(format!("{what} is being deleted, which withdraws nothing from Trustee"))
}

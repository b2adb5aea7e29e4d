//! Lists a namespace. A list that fails is unknown, and takes none of the others with it.
//!
//! The order of the reads matters. A Trustee resource, a Namespace or a CRD is marked as deleted before anything goes
//! with it, so those are read after the lists of what is approved.

use handover_runtime::{calls::status_code, output::causes};
use k8s_openapi::{
    api::core::v1::Namespace, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{Api, CustomResourceExt, ResourceExt, api::ListParams, core::PartialObjectMeta};

use super::{Publisher, operator};
use crate::{
    api::{ApprovedImage, AttestationKey, BootPlatform, Trustee},
    status::{Reason, Verdict},
    trustee::{
        operator::Operator,
        removal::{self, Crd, Crds},
        report,
        wanted::Approved,
    },
    upstream::{self, KeySecrets, Nodes},
    writer::{Kind, Writer},
};

pub struct Snapshot {
    pub approved: Approved,
    pub trustees: Result<Vec<Trustee>, Verdict>,
    /// Whether the images were listed. `approved` has them then, even if their platforms were not.
    pub has_images: bool,
    pub has_keys: bool,
    /// The new keys that did not get their finalizer, which are not in `approved`.
    pub unheld_keys: Vec<(AttestationKey, Verdict)>,
    /// Upstream's objects, also where they are not followed.
    pub nodes: Result<Nodes, Verdict>,
    /// Whether upstream's keys are to be followed, and their kind is not installed.
    pub lacks_upstream: bool,
    /// The UID of the Namespace, unless it is being deleted or has gone.
    pub namespace: Option<Result<String, Verdict>>,
    /// Read only if there is a Trustee, or a list has failed.
    pub crds: Option<Crds>,
    /// Why no Trustee counts, if the Namespace or the Trustees' CRD is the cause.
    pub removal: Option<Verdict>,
}

impl Publisher {
    pub(super) async fn snapshot(
        &self,
        namespace: &str,
        secrets: &mut KeySecrets,
        writer: &mut Writer<'_>,
    ) -> Snapshot {
        let permit = self.lists.acquire().await;
        let (mut images, mut keys) = (self.list(namespace).await, self.list(namespace).await);
        let mut platforms = self.list::<PartialObjectMeta<BootPlatform>>(namespace).await;
        let mut trustees = self.list::<Trustee>(namespace).await;
        let (active, mut approved) = (trustees.as_deref().ok().and_then(report::active), Approved::default());
        let follower = active.filter(|trustee| !trustee.spec.ignore_upstream_keys);
        let ours = keys.as_deref().unwrap_or_default();
        let has_operator = operator::is_there(self.manager.client(), namespace, active).await;
        let needs_all = follower.is_some() || has_operator == Ok(true);
        let copies_of = if active.is_some() { ours } else { &[] };
        let mut nodes = self.read_nodes(namespace, needs_all, copies_of, secrets).await;
        let lacks_upstream = follower.is_some() && nodes.as_ref().is_ok_and(|nodes| !nodes.has_keys);
        match &nodes {
            Ok(nodes) if active.is_some() => {
                (approved.upstream_keys, approved.sees_upstream) = (Ok(nodes.keys.clone()), nodes.has_keys);
                approved.machine_ids = nodes.machines.iter().map(|machine| machine.id.clone()).collect();
            }
            Err(why) if follower.is_some() => approved.upstream_keys = Err(why.clone()),
            _ => {}
        }
        let upstream = match follower {
            Some(trustee) => self.upstream_crds(trustee, ours, nodes.as_ref().ok().map(|nodes| nodes.has_keys)).await,
            None => Vec::new(),
        };
        approved.operator = match has_operator {
            Ok(true) => Operator::Present(operator::theirs(self.manager.client(), namespace, &nodes).await),
            Ok(false) => Operator::Absent,
            Err(why) => Operator::Unknown(why),
        };
        let mut crds = None;
        if active.is_some() || images.is_err() || keys.is_err() || platforms.is_err() || trustees.is_err() {
            let (images, keys, platforms) = tokio::join!(
                self.crd(ApprovedImage::crd_name()),
                self.crd(AttestationKey::crd_name()),
                self.crd(BootPlatform::crd_name())
            );
            crds = Some(Crds { images, keys, platforms, upstream });
        }
        let own_crd =
            if trustees.as_ref().is_err_and(is_not_found) { Some(self.crd(Trustee::crd_name()).await) } else { None };
        let uid = match Api::<Namespace>::all(self.manager.client()).get_metadata(namespace).await {
            Ok(found) => found.metadata.deletion_timestamp.is_none().then(|| Ok(found.uid().unwrap_or_default())),
            Err(error) if is_not_found(&error) => {
                // Nothing is left of it, though without its Role no list can show that.
                (images, keys, platforms, trustees) = (Ok(vec![]), Ok(vec![]), Ok(vec![]), Ok(vec![]));
                nodes = Ok(Nodes::default());
                None
            }
            Err(error) => Some(Err(unread_namespace(&error))),
        };
        drop(permit);

        let images = listed(images, crds.as_ref().map(|crds| &crds.images), writer);
        let keys = listed(keys, crds.as_ref().map(|crds| &crds.keys), writer);
        let trustees = listed(trustees, own_crd.as_ref(), writer);
        let platforms = listed(platforms, crds.as_ref().map(|crds| &crds.platforms), writer);
        let (has_images, has_keys) = (images.is_ok(), keys.is_ok());
        let approved = Approved {
            images_unknown: images.as_ref().err().or(platforms.as_ref().err()).cloned(),
            images: images.unwrap_or_default(),
            platforms: platforms.iter().flatten().map(ResourceExt::name_any).collect(),
            keys_unknown: keys.as_ref().err().cloned(),
            ..approved
        };
        let removal = match uid {
            None => Some(report::deleting("the namespace")),
            Some(_) => own_crd.as_ref().and_then(Crd::absence::<Trustee>),
        };
        let mut snapshot = Snapshot {
            approved,
            trustees,
            has_images,
            has_keys,
            unheld_keys: Vec::new(),
            nodes,
            lacks_upstream,
            namespace: uid,
            crds,
            removal,
        };
        for key in keys.unwrap_or_default() {
            snapshot.add(key, writer).await;
        }
        snapshot
    }

    /// One consistent read from storage.
    async fn list<K: Kind>(&self, namespace: &str) -> kube::Result<Vec<K>> {
        Ok(Api::<K>::namespaced(self.manager.client(), namespace).list(&ListParams::default()).await?.items)
    }

    /// One that is missing counts only if keys may have gone with it. `has_keys` is what the list of the keys has shown
    /// of their kind.
    async fn upstream_crds(
        &self,
        trustee: &Trustee,
        ours: &[AttestationKey],
        has_keys: Option<bool>,
    ) -> Vec<(&'static str, Crd)> {
        let mut crds = Vec::new();
        for name in [upstream::KEYS_CRD].into_iter().chain(upstream::OWNER_CRDS) {
            let (had_it, is_of_keys) = (removal::had_upstream(name, trustee, ours), name == upstream::KEYS_CRD);
            let crd = match has_keys {
                // The status may not have caught up with keys that were published, and only the CRD is sure to show them.
                Some(false) if !had_it && is_of_keys && self.upstream_watches.get().is_some() => {
                    match self.crd(name).await {
                        Crd::Missing => continue,
                        Crd::Installed(_) => Crd::Missing,
                        unknown @ Crd::Unknown(_) => unknown,
                    }
                }
                Some(false) if !had_it => continue,
                Some(false) if is_of_keys => Crd::Missing,
                _ => self.crd(name).await,
            };
            if crd != Crd::Missing || had_it || (is_of_keys && has_keys.is_some()) {
                crds.push((name, crd));
            }
        }
        crds
    }

    async fn crd(&self, name: &str) -> Crd {
        match Api::<CustomResourceDefinition>::all(self.manager.client()).get_metadata(name).await {
            Ok(found) if found.metadata.deletion_timestamp.is_none() => Crd::Installed(found.uid().unwrap_or_default()),
            Err(error) if !is_not_found(&error) => {
                Crd::Unknown(Reason::ReadFailed.unless_throttled(&error).because(format!(
                    "nothing is withdrawn while it is not known whether the CRD {name} is being deleted: {}",
                    causes(&error)
                )))
            }
            _ => Crd::Missing,
        }
    }
}

fn is_not_found(error: &kube::Error) -> bool {
    status_code(error) == Some(404)
}

/// A 404 alone does not show that there are none: the objects may live on under another version.
fn listed<K: Kind>(list: kube::Result<Vec<K>>, crd: Option<&Crd>, writer: &mut Writer<'_>) -> Result<Vec<K>, Verdict> {
    if list.as_ref().is_err_and(is_not_found) && crd == Some(&Crd::Missing) {
        return Ok(Vec::new());
    }
    list.map_err(|error| {
        let (kind, why) = (K::kind(&()), causes(&error));
        let reason = Reason::ListFailed.unless_throttled(&error);
        writer.note(error);
        reason.because(format!("the {kind}s cannot be listed, so what depends on them stays: {why:.500}"))
    })
}

fn unread_namespace(error: &kube::Error) -> Verdict {
    Reason::ReadFailed.unless_throttled(error).because(format!(
        "nothing is written without the UID of the Namespace, which tells whose the values are: {}",
        causes(error)
    ))
}

impl Snapshot {
    /// Why the images, and why the keys, are let go without proof when they are deleted, if they are.
    pub fn exemptions(&self) -> [Option<Verdict>; 2] {
        let crds = self.crds.as_ref();
        let all = self.removal.clone().or_else(|| crds?.obstacle(report::active(self.trustees.as_ref().ok()?)?));
        [
            all.clone().or_else(|| crds?.images.absence::<ApprovedImage>()),
            all.or_else(|| crds?.keys.absence::<AttestationKey>()),
        ]
    }

    /// Whether something waits for a CRD, whose return may come with no event.
    pub fn awaits_crd(&self) -> bool {
        let is_missing = self.removal.is_some() || self.crds.as_ref().is_some_and(Crds::is_any_missing);
        let has_trustees = self.trustees.as_ref().is_ok_and(|all| !all.is_empty());
        is_missing && (has_trustees || !self.approved.images.is_empty() || !self.approved.keys.is_empty())
    }

    /// A new key that does not get its finalizer is left out, so that it cannot stop the rest from being published.
    async fn add(&mut self, mut key: AttestationKey, writer: &mut Writer<'_>) {
        if key.metadata.deletion_timestamp.is_none()
            && let Err(why) = writer.hold(&mut key).await
        {
            let message = format!("no key is removed while key {} waits: {}", key.name_any(), why.message);
            self.approved.keys_incomplete.get_or_insert(why.reason.because(message));
            if key.status.as_ref().is_none_or(|status| status.ak_public.is_none()) {
                return self.unheld_keys.push((key, why));
            }
        }
        self.approved.keys.push(key);
    }
}

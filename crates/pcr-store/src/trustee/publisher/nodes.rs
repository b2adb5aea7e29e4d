//! A pass's dealings with upstream's Machines and keys, and with the copies of those.

use std::collections::{BTreeMap, BTreeSet};

use handover_common::{conditions, finalizer::Edit};
use handover_runtime::{output::causes, process::EventType};
use kube::{
    Api, Resource, ResourceExt,
    api::{DynamicObject, ListParams, ObjectMeta},
};

use super::{Publisher, snapshot::Snapshot};
use crate::{
    api::{AttestationKey, ENFORCING, FINALIZER, MACHINE, ResourcePattern, Trustee, WITHDRAWN},
    status::{Reason, Verdict},
    trustee::{
        holds::{self, Object},
        removal::Crd,
        report::Evidence,
        wanted::copies,
    },
    upstream::{self, KeySecrets, Nodes},
    writer::Writer,
};

/// By UID, the reason that an Event has last given for the wait of each of upstream's objects.
pub type Waits = BTreeMap<Option<String>, Reason>;

/// The objects of the removed nodes, each with why it has to wait. None if all are let go, removed or not.
pub type Removals<'a> = Option<Vec<(Object<'a>, Option<Verdict>)>>;

impl Publisher {
    /// Without `needs_all`, they are read only for our finalizers and for the copies among `ours`.
    pub(super) async fn read_nodes(
        &self,
        namespace: &str,
        needs_all: bool,
        ours: &[AttestationKey],
        secrets: &mut KeySecrets,
    ) -> Result<Nodes, Verdict> {
        let client = self.manager.client();
        let copies = BTreeSet::from_iter(ours.iter().filter(|key| copies::is_copy(key)).map(ResourceExt::name_any));
        let read = async {
            if self.upstream_watches.get().is_none() {
                let matters = needs_all || !copies.is_empty();
                if !matters || upstream::list(client.clone(), namespace, "AttestationKey").await?.is_none() {
                    return Ok(Nodes::default());
                }
                self.upstream_found.notify_one();
            }
            Nodes::read(&client, namespace, secrets, |name| needs_all || copies.contains(name)).await
        };
        read.await.map_err(|error: anyhow::Error| {
            let message = format!("no key is removed while upstream's cannot be listed: {}", causes(error.as_ref()));
            Reason::ListFailed.unless_throttled(error.as_ref()).because(message)
        })
    }

    /// Gives each copy the id of its Machine, and marks the original of a deleted one, so that it stays withdrawn.
    pub(super) async fn tie_copies(&self, trustee: &Trustee, snapshot: &mut Snapshot, writer: &mut Writer<'_>) {
        let namespace = trustee.namespace().unwrap_or_default();
        let is_users_will = snapshot.exemptions()[1].is_none()
            && matches!(snapshot.namespace, Some(Ok(_)))
            && snapshot.crds.as_ref().is_some_and(|crds| matches!(crds.keys, Crd::Installed(_)));
        let (Ok(originals), Ok(nodes)) = (&mut snapshot.approved.upstream_keys, &mut snapshot.nodes) else { return };
        let (api, mut marked) = (Api::<AttestationKey>::namespaced(self.manager.client(), &namespace), BTreeMap::new());
        for copy in &mut snapshot.approved.keys {
            let Some(original) = copies::original(copy, originals) else { continue };
            let id = original.machine_id.as_ref().filter(|id| ResourcePattern::of_machine(id).is_some());
            let is_attached = upstream::original_of(copy).is_some();
            if copy.metadata.deletion_timestamp.is_some() {
                // Also while upstream does not send the key, as it makes a Secret again that is missing.
                let may_return = !original.is_removed && copies::claim(copy) == Some(original.claim());
                if is_users_will && is_attached && may_return {
                    let edit = Edit::default().annotate(WITHDRAWN, Some("true".to_owned()));
                    let written = self.edit(&namespace, Object::Key(original), edit, "marked as withdrawn", writer);
                    marked.extend(written.await.ok().flatten().map(|meta| (original.uid.clone(), meta)));
                }
            } else if let Some(id) = id.filter(|_| is_attached || !copy.annotations().contains_key(MACHINE)) {
                let edit = Edit::default().annotate(MACHINE, Some(id.clone()));
                match writer.edit(&api, &copy.metadata, edit, "it cannot be given its Machine's id").await {
                    Ok(changed) => changed.into_iter().for_each(|changed| *copy = changed),
                    Err(_) => _ = copy.annotations_mut().insert(MACHINE.to_owned(), id.clone()),
                }
            }
        }
        for key in originals.iter_mut().chain(&mut nodes.keys) {
            if let Some(meta) = marked.get(&key.uid) {
                (key.trusted, key.is_removed, key.meta) = (false, true, meta.clone());
            }
        }
    }

    /// Holds the trusted nodes, if Trustee enforces our policy or did. That is tried before a delivery, so that a new
    /// key is held before it is trusted, and again with its `evidence`. Returns why one is not held.
    pub(super) async fn hold_nodes(
        &self,
        trustee: &Trustee,
        snapshot: &Snapshot,
        evidence: Option<&Evidence<'_>>,
        writer: &mut Writer<'_>,
    ) -> Option<Verdict> {
        let nodes = snapshot.nodes.as_ref().ok().filter(|_| !snapshot.lets_nodes_go(trustee))?;
        let has_enforced = trustee.status.as_ref().is_some_and(|it| conditions::is_true(&it.conditions, ENFORCING))
            || (trustee.is_ours_alone() && holds::held(nodes).next().is_some());
        let is_due = evidence.map_or(has_enforced, |it| !has_enforced && it.delivered.enforcing.doubt().is_none());
        let (namespace, mut failure) = (trustee.namespace().unwrap_or_default(), None);
        for object in if is_due { holds::unheld(nodes, &snapshot.approved) } else { Vec::new() } {
            let held = self.edit(&namespace, object, Edit::default().with(FINALIZER), "given our finalizer", writer);
            failure = failure.or(held.await.err().filter(|why| why.reason != Reason::Publishing));
        }
        failure
    }

    /// Removes our finalizers, and says once why each of the others stays.
    pub(super) async fn release_nodes(
        &self,
        namespace: &str,
        snapshot: &Snapshot,
        removals: Removals<'_>,
        waits: &mut Waits,
        writer: &mut Writer<'_>,
    ) {
        let (earlier, mut with_held_key) = (std::mem::take(waits), BTreeSet::new());
        let releases = match (removals, &snapshot.nodes) {
            (Some(removals), _) => removals,
            (None, Ok(nodes)) => holds::held(nodes).map(|object| (object, None)).collect(),
            (None, Err(_)) => return self.release_unread(namespace, writer).await,
        };
        for (object, mut wait) in releases {
            // Only its Machine shows that a key goes with the TrustedExecutionCluster.
            let must_stay = matches!(object, Object::Machine(machine) if with_held_key.contains(&machine.name));
            if wait.is_none() && !must_stay {
                let edit = Edit::default().without(FINALIZER);
                wait = self.edit(namespace, object, edit, "freed of our finalizer", writer).await.err();
            }
            let Some(why) = wait else { continue };
            if let Object::Key(key) = object {
                with_held_key.extend(&key.machine);
            }
            let meta = object.meta();
            if meta.deletion_timestamp.is_none() || why.reason == Reason::Publishing {
                continue;
            }
            waits.insert(meta.uid.clone(), why.reason);
            if earlier.get(&meta.uid) != Some(&why.reason) {
                let note = format!(
                    "the deletion waits until Trustee is proven to deny this node: {}. To end it without that, remove \
                     the finalizer {FINALIZER}",
                    why.message
                );
                let about = DynamicObject { types: None, metadata: meta.clone(), data: serde_json::Value::Null };
                let about = about.object_ref(&upstream::resource(object.kind()));
                self.manager.event(about, EventType::Warning, "DeletionWaits", &note).await;
            }
        }
    }

    /// Lets go of what can still be listed, under whichever version it is served. The pass is repeated in any case.
    async fn release_unread(&self, namespace: &str, writer: &mut Writer<'_>) {
        for kind in upstream::NODE_KINDS {
            let Ok(Some(version)) = upstream::served_as(&self.manager.client(), kind).await else { continue };
            let resource = upstream::resource_as(kind, &version);
            let api = Api::<DynamicObject>::namespaced_with(self.manager.client(), namespace, &resource);
            for object in api.list_metadata(&ListParams::default()).await.into_iter().flatten() {
                let edit = Edit::default().without(FINALIZER);
                _ = writer.edit(&api, &object.metadata, edit, "its finalizer cannot be removed").await;
            }
        }
    }

    async fn edit(
        &self,
        namespace: &str,
        object: Object<'_>,
        edit: Edit,
        what: &str,
        writer: &mut Writer<'_>,
    ) -> Result<Option<ObjectMeta>, Verdict> {
        let (kind, meta) = (object.kind(), object.meta());
        let api = Api::<DynamicObject>::namespaced_with(self.manager.client(), namespace, &upstream::resource(kind));
        let what = format!("upstream's {kind} {} cannot be {what}", meta.name.as_deref().unwrap_or_default());
        Ok(writer.edit(&api, meta, edit, &what).await?.map(|changed| changed.metadata))
    }
}

impl Snapshot {
    /// Whether a part of pcr-store or of upstream is being removed, or upstream's keys are not followed.
    fn lets_nodes_go(&self, trustee: &Trustee) -> bool {
        trustee.spec.ignore_upstream_keys
            || self.exemptions()[1].is_some()
            || self.crds.as_ref().is_some_and(|crds| crds.missing_upstream().is_some())
    }

    /// What becomes of our finalizers on upstream's objects.
    pub(super) fn removals(&self, evidence: &Evidence) -> Removals<'_> {
        let is_in_charge = !self.lets_nodes_go(evidence.trustee) && !holds::has_stood_down(evidence);
        let removals = |nodes| holds::removals(nodes, &self.approved, evidence);
        is_in_charge.then(|| self.nodes.as_ref().map(removals).unwrap_or_default())
    }
}

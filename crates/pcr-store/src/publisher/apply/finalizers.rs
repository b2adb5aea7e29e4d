//! Adds and removes our finalizer, and the annotations of imported keys. Each write names the version that was read.

use std::collections::{BTreeMap, BTreeSet};

use handover_common::finalizer::Edit;
use handover_runtime::process::Manager;
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams, ObjectMeta},
};

use crate::{
    api::{FINALIZER, Finding, MACHINE, Reason, WITHDRAWN},
    cluster::{Namespaced, Writer},
    publisher::{
        plan::{
            finalizers::Decision,
            nodes::{NodeObject, NodeRemovals},
            prepare::{self, CopyEdit},
        },
        snapshot::Snapshot,
    },
    upstream,
};

/// Returns the decision, unless its write has failed.
pub async fn carry_out<K: Namespaced>(
    object: &K,
    decision: Decision,
    writer: &mut Writer<'_>,
) -> Result<Decision, Finding> {
    if decision == Decision::Remove {
        writer.remove_finalizer(object).await?;
    }
    Ok(decision)
}

/// A key gets its finalizer before it is trusted.
pub async fn add_to_keys(snapshot: &mut Snapshot, writer: &mut Writer<'_>) {
    for mut key in std::mem::take(&mut snapshot.approved.keys) {
        let is_deleted = key.metadata.deletion_timestamp.is_some();
        match if is_deleted { Ok(()) } else { writer.add_finalizer(&mut key).await } {
            Ok(()) => snapshot.approved.keys.push(key),
            Err(why) => prepare::without_finalizer(snapshot, key, why),
        }
    }
}

/// Makes the edits, and updates the snapshot with them.
pub async fn annotate_copies(
    manager: &Manager,
    edits: Vec<CopyEdit>,
    snapshot: &mut Snapshot,
    writer: &mut Writer<'_>,
) {
    let mut marked = BTreeMap::new();
    for edit in edits {
        match edit {
            CopyEdit::MarkWithdrawn(original) => {
                let edit = Edit::default().annotate(WITHDRAWN, Some("true".to_owned()));
                let written = edit_node(manager, NodeObject::Key(&original), edit, "marked as withdrawn", writer).await;
                marked.extend(written.ok().flatten().map(|meta| (original.uid, meta)));
            }
            CopyEdit::SetMachine(position, id) => {
                let (copy, edit) =
                    (&mut snapshot.approved.keys[position], Edit::default().annotate(MACHINE, Some(id.clone())));
                let api = Api::namespaced(manager.client(), &copy.namespace().unwrap_or_default());
                match writer.edit(&api, &copy.metadata, edit, "it cannot be given its Machine's id").await {
                    Ok(changed) => changed.into_iter().for_each(|changed| *copy = changed),
                    // Its paths follow its Machine even so.
                    Err(_) => _ = copy.annotations_mut().insert(MACHINE.to_owned(), id),
                }
            }
        }
    }
    let listed = snapshot.nodes.iter_mut().flat_map(|nodes| &mut nodes.keys);
    for key in snapshot.approved.upstream_keys.iter_mut().flatten().chain(listed) {
        if let Some(meta) = marked.get(&key.uid) {
            (key.trusted, key.is_removed, key.meta) = (false, true, meta.clone());
        }
    }
}

/// Gives upstream's objects our finalizer. Returns why one did not get it, unless that write only lost a race.
pub async fn add_to_nodes(manager: &Manager, objects: Vec<NodeObject<'_>>, writer: &mut Writer<'_>) -> Option<Finding> {
    let mut failure = None;
    for object in objects {
        let added =
            edit_node(manager, object, Edit::default().with(FINALIZER), "given pcr-store's finalizer", writer).await;
        failure = failure.or(added.err().filter(|why| why.reason != Reason::Publishing));
    }
    failure
}

/// Removes our finalizer from upstream's objects. Returns those that keep it, each with why.
pub async fn remove_from_nodes<'a>(
    manager: &Manager,
    namespace: &str,
    removals: NodeRemovals<'a>,
    writer: &mut Writer<'_>,
) -> Vec<(NodeObject<'a>, Finding)> {
    let NodeRemovals::Each(removals) = removals else {
        remove_from_unread(manager, namespace, writer).await;
        return Vec::new();
    };
    let (mut waiting, mut with_waiting_key) = (Vec::new(), BTreeSet::new());
    for (object, mut blocker) in removals {
        // A Machine goes after its keys, as only it shows that a key goes with the TrustedExecutionCluster.
        let is_early = matches!(object, NodeObject::Machine(machine) if with_waiting_key.contains(&machine.name));
        if blocker.is_none() && !is_early {
            let edit = Edit::default().without(FINALIZER);
            blocker = edit_node(manager, object, edit, "freed of pcr-store's finalizer", writer).await.err();
        }
        if let Some(why) = blocker {
            with_waiting_key.extend(object.machine());
            waiting.push((object, why));
        }
    }
    waiting
}

/// Removes it from what can still be listed, under whichever version it is served. The reconcile is repeated in any case.
async fn remove_from_unread(manager: &Manager, namespace: &str, writer: &mut Writer<'_>) {
    for kind in upstream::NODE_KINDS {
        let Ok(Some(version)) = upstream::served_as(&manager.client(), kind).await else { continue };
        let resource = upstream::resource_as(kind, &version);
        let api = Api::<DynamicObject>::namespaced_with(manager.client(), namespace, &resource);
        for object in api.list_metadata(&ListParams::default()).await.into_iter().flatten() {
            let edit = Edit::default().without(FINALIZER);
            _ = writer.edit(&api, &object.metadata, edit, "its finalizer cannot be removed").await;
        }
    }
}

async fn edit_node(
    manager: &Manager,
    object: NodeObject<'_>,
    edit: Edit,
    what: &str,
    writer: &mut Writer<'_>,
) -> Result<Option<ObjectMeta>, Finding> {
    let (kind, meta) = (object.kind(), object.meta());
    let namespace = meta.namespace.as_deref().unwrap_or_default();
    let api = Api::<DynamicObject>::namespaced_with(manager.client(), namespace, &upstream::resource(kind));
    let what = format!("upstream's {kind} {} cannot be {what}", meta.name.as_deref().unwrap_or_default());
    Ok(writer.edit(&api, meta, edit, &what).await?.map(|changed| changed.metadata))
}

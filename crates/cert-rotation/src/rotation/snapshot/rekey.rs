//! Carries a record over from a former key, so that a move neither hides a change nor makes one up.

use std::sync::Arc;

use handover_runtime::{cache::Key, clock};

use crate::{
    api::record::Record,
    cluster::{Cluster, ReadError, contents},
    parse::is_name,
    rotation::Source,
    source::Content,
    workload::WorkloadId,
};

/// Gives the revisions of each source's present content their digest under our key. Where the former key is not to be
/// had, the plan goes by the time of the source's last write.
pub(super) async fn rekey(
    cluster: &Cluster,
    id: &WorkloadId,
    record: &mut Arc<Record>,
    sources: &[Source],
) -> Result<(), ReadError> {
    for source in sources {
        let follow = &source.follow;
        let history = record.history(&follow.id).filter(|history| history.scope == follow.scope);
        let keys = history.and_then(|history| history.key).zip(source.key());
        let Some((former, _)) = keys.filter(|(former, ours)| former != ours) else { continue };
        let Some(former) = cluster.keys.former(former, key_secret_of(cluster, record).as_ref()).await? else {
            continue;
        };
        let ours = cluster.keys.get().await?;
        let object = contents::read(cluster.manager.client(), &id.key.namespace, &follow.id).await?;
        let Some(object) = object else { continue };
        let [old, new] = [&former, &ours].map(|key| {
            let content = Some(Arc::new(Content::read(&object, Some(key), None, clock::latest())));
            Source { follow: follow.clone(), content }.digest()
        });
        for history in Arc::make_mut(record).sources.iter_mut().filter(|history| history.source == follow.id) {
            for revision in history.revisions.iter_mut().filter(|revision| revision.digest == old) {
                revision.digest = new;
            }
            history.key = Some(ours.id);
        }
    }
    Ok(())
}

/// The Secret that the record names for its key, if that is where we have rights.
fn key_secret_of(cluster: &Cluster, record: &Record) -> Option<Key> {
    let (namespace, name) = record.key_secret.as_deref()?.split_once('/')?;
    let listed = cluster.manager.namespaces();
    let is_in_reach = listed.is_empty() || listed.iter().any(|listed| listed == namespace);
    (is_in_reach && is_name(namespace) && is_name(name)).then(|| Key::new(namespace, name))
}

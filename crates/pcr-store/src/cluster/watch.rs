//! Watches that carry only metadata. They trigger reconciles, and no decision rests on them.

use futures::{StreamExt, stream::BoxStream};
use handover_runtime::{
    cache::{Cache, Key, Update},
    process::{Manager, Watch, WatchHealth},
};
use kube::{Resource, api::PartialObjectMeta, runtime::watcher::Config};

use super::Namespaced;

/// Watches the metadata of a kind.
pub fn metadata<K: Namespaced + Send + 'static>(manager: &Manager, config: &Config) -> Watch<PartialObjectMeta<K>> {
    manager.watch(&(), config)
}

/// The events of a watch, whose health joins `all`.
pub fn track_health<K>(watch: Watch<K>, all: &mut Vec<WatchHealth>) -> BoxStream<'static, Update<K>> {
    all.push(watch.health);
    watch.updates
}

/// The keys of the objects that change, those that vanished while the watch was down included.
pub fn changes<K: Resource + Send + 'static>(updates: BoxStream<'static, Update<K>>) -> BoxStream<'static, Key> {
    let mut versions = Cache::default();
    let changed = move |update| versions.absorb(update, |object: K| object.meta().resource_version.clone());
    updates.map(changed).flat_map(futures::stream::iter).map(|change| change.key).boxed()
}

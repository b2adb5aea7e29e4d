//! Turns a watch into a map of plain data.
//!
//! A cache keeps only what its owner extracts from each object. It may trigger work; it never justifies a release.

use std::{collections::BTreeMap, fmt, sync::Arc};

use kube::{Resource, api::ObjectMeta, runtime::watcher::Event};

/// The namespace and name of an object. The namespace is empty for cluster-scoped kinds.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    /// The namespace.
    pub namespace: Arc<str>,
    /// The name.
    pub name: Arc<str>,
}

impl Key {
    /// A key from its parts.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    /// The key of an object.
    pub fn of(meta: &ObjectMeta) -> Self {
        Self::new(meta.namespace.as_deref().unwrap_or_default(), meta.name.as_deref().unwrap_or_default())
    }

    /// The key of another object in the same namespace.
    pub fn sibling(&self, name: &str) -> Self {
        Self { namespace: self.namespace.clone(), name: name.into() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() { f.write_str(&self.name) } else { write!(f, "{}/{}", self.namespace, self.name) }
    }
}

/// One event of a watch.
#[derive(Debug)]
pub struct Update<K> {
    /// The namespace that the watch covers, or `None` for all. A relist speaks for this scope alone.
    pub scope: Option<Arc<str>>,
    /// What happened.
    pub event: Event<K>,
}

/// An entry that was added, changed or removed. The new value, if any, is in the cache.
#[derive(Debug, PartialEq, Eq)]
pub struct Change<V> {
    /// Which entry.
    pub key: Key,
    /// Its value before.
    pub old: Option<V>,
}

#[derive(Debug)]
struct Entry<V> {
    value: V,
    /// False from the start of a relist until the relist shows the object.
    listed: bool,
}

/// What a watch has shown, by key.
#[derive(Debug)]
pub struct Cache<V> {
    entries: BTreeMap<Key, Entry<V>>,
}

impl<V> Default for Cache<V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new() }
    }
}

impl<V: PartialEq> Cache<V> {
    /// Takes in one event, keeping what `extract` returns, and lists the entries that differ now.
    ///
    /// What vanished while the watch was down is removed only once the relist is complete.
    pub fn absorb<K: Resource>(&mut self, update: Update<K>, extract: impl FnOnce(K) -> Option<V>) -> Vec<Change<V>> {
        let in_scope = |key: &Key| update.scope.as_ref().is_none_or(|scope| *scope == key.namespace);
        match update.event {
            Event::Apply(object) | Event::InitApply(object) => {
                let key = Key::of(object.meta());
                self.put(key, extract(object)).into_iter().collect()
            }
            Event::Delete(object) => self.put(Key::of(object.meta()), None).into_iter().collect(),
            Event::Init => {
                self.entries.iter_mut().filter(|(key, _)| in_scope(key)).for_each(|(_, entry)| entry.listed = false);
                Vec::new()
            }
            Event::InitDone => (self.entries.extract_if(.., |key, entry| in_scope(key) && !entry.listed))
                .map(|(key, entry)| Change { key, old: Some(entry.value) })
                .collect(),
        }
    }

    fn put(&mut self, mut key: Key, value: Option<V>) -> Option<Change<V>> {
        let Some(value) = value else {
            return self.entries.remove(&key).map(|entry| Change { key, old: Some(entry.value) });
        };
        // Keys of one namespace share one copy of its name.
        if let Some(shared) = self.in_namespace(&key.namespace).next().map(|(other, _)| other.namespace.clone()) {
            key.namespace = shared;
        }
        let old = self.entries.insert(key.clone(), Entry { value, listed: true }).map(|entry| entry.value);
        (old.as_ref() != self.get(&key)).then_some(Change { key, old })
    }

    /// The value under `key`.
    pub fn get(&self, key: &Key) -> Option<&V> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    /// All entries, by namespace and name.
    pub fn iter(&self) -> impl Iterator<Item = (&Key, &V)> {
        self.entries.iter().map(|(key, entry)| (key, &entry.value))
    }

    /// The entries of one namespace, by name.
    pub fn in_namespace<'a>(&'a self, namespace: &str) -> impl Iterator<Item = (&'a Key, &'a V)> + use<'a, V> {
        self.with_prefix(Key::new(namespace, ""))
    }

    /// The entries in the namespace of `prefix` whose names begin with its name.
    pub fn with_prefix(&self, prefix: Key) -> impl Iterator<Item = (&Key, &V)> {
        (self.entries.range(prefix.clone()..))
            .take_while(move |(key, _)| key.namespace == prefix.namespace && key.name.starts_with(&*prefix.name))
            .map(|(key, entry)| (key, &entry.value))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    fn object(namespace: &str, name: &str, value: &str) -> ConfigMap {
        serde_json::from_value(json!({"metadata": {"namespace": namespace, "name": name}, "data": {"v": value}}))
            .unwrap()
    }

    fn feed(cache: &mut Cache<String>, scope: &str, event: Event<ConfigMap>) -> Vec<String> {
        let extract = |map: ConfigMap| map.data?.remove("v").filter(|value| !value.is_empty());
        cache.absorb(Update { scope: Some(scope.into()), event }, extract).iter().map(|c| c.key.to_string()).collect()
    }

    #[test]
    fn only_real_changes_are_reported() {
        let cache = &mut Cache::default();
        assert_eq!(feed(cache, "a", Event::Apply(object("a", "x", "1"))), ["a/x"]);
        assert!(feed(cache, "a", Event::Apply(object("a", "x", "1"))).is_empty());
        assert_eq!(feed(cache, "a", Event::Apply(object("a", "x", ""))), ["a/x"]);
        assert!(feed(cache, "a", Event::Delete(object("a", "x", ""))).is_empty());
    }

    #[test]
    fn a_relist_removes_what_vanished_in_its_scope_once_it_is_complete() {
        let cache = &mut Cache::default();
        for (namespace, name) in [("a", "x"), ("a", "y"), ("b", "x")] {
            feed(cache, namespace, Event::Apply(object(namespace, name, "1")));
        }
        // The first attempt breaks half way.
        for event in [Event::Init, Event::InitApply(object("a", "y", "1")), Event::Init] {
            assert!(feed(cache, "a", event).is_empty());
        }
        feed(cache, "a", Event::InitApply(object("a", "x", "1")));
        assert_eq!(cache.iter().count(), 3);
        assert_eq!(feed(cache, "a", Event::InitDone), ["a/y"]);
        assert_eq!((cache.in_namespace("a").count(), cache.in_namespace("b").count()), (1, 1));
    }
}

//! Wave's opt-in.

use super::builder::{Builder, list};
use crate::source::{Scope, SourceKind};

/// Returns whether it opts the workload in.
pub(super) fn read(builder: &mut Builder<'_>) -> bool {
    let annotations = builder.input.annotations;
    if annotations.get("wave.pusher.com/update-on-config-change").is_none_or(|value| value != "true") {
        return false;
    }
    let own_namespace = format!("{}/", builder.input.namespace);
    for kind in SourceKind::ALL {
        builder.referenced(kind).for_each(|(_, selection)| selection.scope = Some(Scope::Everything));
        let key = format!("wave.pusher.com/extra-{}s", kind.singular());
        // A source in another namespace is refused: its changes and expiry are not this workload's to learn.
        let names = list(annotations.get(&key).map_or("", String::as_str));
        for id in builder.names(&key, kind, names.map(|name| name.strip_prefix(&own_namespace).unwrap_or(name))) {
            builder.select(id).scope = Some(Scope::Everything);
        }
    }
    true
}

//! Wave's opt-in.

use super::{Draft, list};
use crate::source::{Scope, SourceKind};

/// Returns whether it opts the workload in.
pub(super) fn read(draft: &mut Draft<'_>) -> bool {
    let annotations = draft.subject.annotations;
    if annotations.get("wave.pusher.com/update-on-config-change").is_none_or(|value| value != "true") {
        return false;
    }
    let own_namespace = format!("{}/", draft.subject.namespace);
    for kind in SourceKind::ALL {
        draft.referenced(kind).for_each(|(_, want)| want.scope = Some(Scope::Everything));
        let key = format!("wave.pusher.com/extra-{}s", kind.singular());
        // A source in another namespace is refused: its changes and expiry are not this workload's to learn.
        let names = list(annotations.get(&key).map_or("", String::as_str));
        for id in draft.names(&key, kind, names.map(|name| name.strip_prefix(&own_namespace).unwrap_or(name))) {
            draft.want(id).scope = Some(Scope::Everything);
        }
    }
    true
}

//! The sources that a pod's spec refers to.

use std::collections::BTreeMap;

use handover_runtime::workload::{ReferenceKind, Spec, Use};

use crate::source::{SourceId, SourceKind};

/// How the pods use a source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Reference {
    /// A container of the template reads it. A volume that none mounts may still be meant for an injected one.
    pub mounted: bool,
    /// No pod starts without it.
    pub required: bool,
}

pub fn references(spec: &Spec) -> BTreeMap<SourceId, Reference> {
    let mut found: BTreeMap<SourceId, Reference> = BTreeMap::new();
    for named in spec.references() {
        let mounted = match named.used_by {
            Use::Container => true,
            Use::UnmountedVolume => false,
            // The containers that serve never read these.
            Use::EphemeralContainer | Use::VolumeDriver => continue,
        };
        let kind = if named.kind == ReferenceKind::Secret { SourceKind::Secret } else { SourceKind::ConfigMap };
        let reference = found.entry(SourceId::new(kind, named.name)).or_default();
        reference.mounted |= mounted;
        reference.required |= mounted && !named.optional;
    }
    found
}

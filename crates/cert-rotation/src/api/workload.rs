//! A workload, reduced to its annotations, its record and the progress of its rollout.

use std::sync::Arc;

use handover_runtime::workload::{RawManifest, Spec, Template};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;

use super::{
    annotations::{self, Annotations, Input, OptIn, Rules},
    record::Record,
};
use crate::workload::{Kind, Progress, WorkloadId, progress};

/// A workload that is followed, or still carries our record.
#[derive(Debug, Clone, PartialEq)]
pub struct Workload {
    pub uid: Box<str>,
    pub version: Box<str>,
    /// `None` if it does not opt in.
    pub opt_in: Option<OptIn>,
    /// It has the record's annotation, readable or not.
    pub annotated: bool,
    pub record: Option<Arc<Record>>,
    /// The hash annotation of its template.
    pub stamp: Option<Box<str>>,
    pub progress: Progress,
}

impl Workload {
    /// `None` for a workload that neither opts in nor has a record.
    pub fn parse(kind: Kind, object: &RawManifest, rules: &Rules, hash_annotation: &str) -> Option<Self> {
        let meta = object.meta();
        let empty = Annotations::new();
        let annotations = meta.annotations.as_ref().unwrap_or(&empty);
        let recorded = annotations.get(annotations::RECORD);
        let namespace = meta.namespace.as_deref()?;
        if meta.deletion_timestamp.is_some() || !rules.may_apply(namespace, annotations) {
            return None;
        }
        let (spec, unreadable) = match object.decode_spec() {
            Ok(spec) => (spec, false),
            Err(_) => (Spec::default(), true),
        };
        let no_template = Template::default();
        let template = spec.template().unwrap_or(&no_template);
        let input = Input { namespace, kind, annotations, template, borrows_template: spec.has_workload_ref() };
        let mut opt_in = rules.read(&input);
        if let Some(opt_in) = opt_in.as_mut().filter(|_| unreadable) {
            opt_in.policy.paused = true;
            opt_in.warn("the workload's spec does not have the shape of its kind".to_owned());
        }
        (opt_in.is_some() || recorded.is_some()).then(|| Self {
            uid: meta.uid.as_deref().unwrap_or_default().into(),
            version: meta.resource_version.as_deref().unwrap_or_default().into(),
            opt_in,
            annotated: recorded.is_some(),
            record: recorded.and_then(|text| Record::parse(text)).map(Arc::new),
            stamp: template.annotations().get(hash_annotation).map(|stamp| stamp.as_str().into()),
            progress: progress(meta.generation, &spec, &object.decode_status().unwrap_or_default()),
        })
    }

    /// What an Event about it refers to.
    pub fn reference(&self, id: &WorkloadId) -> ObjectReference {
        ObjectReference {
            api_version: Some(id.kind.resource().api_version),
            kind: Some(id.kind.name().to_owned()),
            namespace: Some(id.key.namespace.to_string()),
            name: Some(id.key.name.to_string()),
            uid: Some(self.uid.to_string()),
            ..ObjectReference::default()
        }
    }
}

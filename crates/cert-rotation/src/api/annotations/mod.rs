//! Reads a workload's annotations: which sources it follows, and on what terms it rolls.

mod builder;
mod keys;
mod opt_in;
mod ours;
mod policy;
mod reloader;
mod reloader_rules;
#[cfg(test)]
mod tests;
mod wave;

use self::{builder::Builder, opt_in::Selection};
pub use self::{
    builder::{Annotations, Input},
    keys::{HASH, KEYS, PREFIX, RECORD, RESTARTED_AT},
    opt_in::{Follow, MOST_SOURCES, OptIn, SourceLookup},
    policy::{Policy, TlsProbe},
    reloader::ReloaderArgs,
    reloader_rules::SourceFlags,
};
use crate::workload::references;

/// The flags that say which annotations count.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Rules {
    /// Ignore the workloads in these namespaces.
    #[arg(long, env = "HANDOVER_IGNORE_NAMESPACES", value_delimiter = ',', value_name = "A,B")]
    pub ignore_namespaces: Vec<String>,
    #[command(flatten)]
    pub reloader: ReloaderArgs,
}

impl Rules {
    /// A quick test that spares most workloads the decoding of their spec.
    pub fn may_apply(&self, namespace: &str, annotations: &Annotations) -> bool {
        !self.ignore_namespaces.iter().any(|ignored| ignored.trim() == namespace)
            && (self.reloader.reloader_annotations || annotations.keys().any(|key| key.starts_with(PREFIX)))
    }

    /// `None` if the workload asks nothing of us.
    pub fn read(&self, input: &Input<'_>) -> Option<OptIn> {
        let selections = references(&input.template.spec).into_iter();
        let selections = selections
            .map(|(id, reference)| (id, Selection { reference: Some(reference), ..Selection::default() }))
            .collect();
        let mut builder = Builder { input, selections, opt_in: OptIn::default() };
        let mut asked = false;
        if self.reloader.reloader_annotations {
            asked |= reloader::read(&mut builder, &self.reloader) | wave::read(&mut builder);
        }
        asked |= ours::read(&mut builder);
        let Builder { mut selections, mut opt_in, .. } = builder;
        if opt_in.patterns.is_empty() && opt_in.warnings.is_empty() {
            selections.retain(|_, selection| selection.scope.is_some() || selection.reloader.is_some());
        }
        opt_in.named = selections.into_iter().collect();
        (asked || !opt_in.warnings.is_empty()).then_some(opt_in)
    }
}

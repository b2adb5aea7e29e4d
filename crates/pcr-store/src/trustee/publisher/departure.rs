//! Says what stays in Trustee when something goes without being withdrawn.

use handover_runtime::{clock, process::EventType};
use kube::ResourceExt;
use tracing::warn;

use super::{Publisher, link::Link, snapshot::Snapshot};
use crate::{
    api::{FINALIZER, Trustee},
    trustee::{connection, report},
    writer::{Kind, Writer},
};

const LEFT: &str = "LeftInTrustee";

impl Publisher {
    /// Tells of the Trustee of the last pass, unless a resource still stands for it.
    pub(super) async fn report_departure(&self, link: &Link, active: Option<&Trustee>, snapshot: &Snapshot) {
        let url = connection::url(&link.trustee);
        if active.is_some_and(|it| it.uid() == link.trustee.uid() || connection::url(it) == url) {
            return;
        }
        let cause = snapshot.removal.clone().unwrap_or_else(|| report::deleting("the Trustee resource")).message;
        let mut note = match link.trustee.spec.managed {
            Some(_) => format!("{cause}. It stops, and for as long as its volume exists, that keeps {}", link.holdings),
            None => format!("{cause}. The one at {url} goes on trusting {}", link.holdings),
        };
        if let Some(differences) = &link.differences {
            note += &format!(", until the operator sends its own policy. Then {}", differences.message);
        }
        if snapshot.namespace.is_none() && !self.manager.namespaces().is_empty() {
            note += ". If the namespace stays Terminating, remove from its images, keys and Machines the finalizer ";
            note += FINALIZER;
        }
        self.say_left(&link.trustee, &note, snapshot).await;
    }

    /// Takes back what the Trustee resources say while none of them counts.
    pub(super) async fn report_leaving(&self, snapshot: &Snapshot, writer: &mut Writer<'_>) {
        let why = snapshot.removal.clone().unwrap_or_else(|| report::deleting("this resource"));
        for trustee in snapshot.trustees.iter().flatten() {
            let status = report::unlisted(trustee, &why, clock::now());
            self.store(trustee, status, snapshot.namespace.is_some(), writer).await;
        }
    }

    pub(super) async fn say_left<K: Kind>(&self, object: &K, note: &str, snapshot: &Snapshot) {
        if snapshot.namespace.is_some() {
            self.manager.event(object.object_ref(&()), EventType::Warning, LEFT, note).await;
        } else {
            // A namespace that is being deleted takes no Event.
            warn!(reason = LEFT, "{note}");
        }
    }
}

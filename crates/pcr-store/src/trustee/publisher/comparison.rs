//! Says on the Trustee resource how the upstream operator's approvals differ from ours, and records ours for the import.

use anyhow::{Result, ensure};
use handover_common::conditions::{self, Conditions};
use handover_runtime::{clock, output::causes};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};

use super::Publisher;
use crate::{
    api::{IMPORT_RECORD, Known, MATCHES_UPSTREAM, Past, Trustee, TrusteeStatus},
    status::{self, Outcome, Reason, Verdict},
    trustee::{
        delivery::Delivered,
        differences::{Ours, on_way_back},
        operator::{Operator, Theirs},
        report::Evidence,
        wanted::Approved,
    },
};

impl Publisher {
    /// Sets `MatchesUpstream`, and returns why it is not true.
    pub(super) async fn compare_upstream(
        &self,
        Evidence { trustee, delivered }: &Evidence<'_>,
        approved: &Approved,
        status: &mut TrusteeStatus,
    ) -> Option<Verdict> {
        let had_operator = conditions::find(&status.conditions, MATCHES_UPSTREAM).is_some();
        let conditions = &mut Conditions::new(&mut status.conditions, trustee.metadata.generation, clock::now());
        let namespace = trustee.namespace().unwrap_or_default();
        let outcome = match approved.operator.theirs() {
            Ok(Some(theirs)) => judge(approved, delivered, theirs),
            Err(why) if had_operator || approved.operator.is_present() => Err(why.clone()),
            Ok(None) | Err(_) => {
                conditions.remove(MATCHES_UPSTREAM);
                return None;
            }
        };
        let outcome = outcome.map_err(|why| {
            let is_known = why.reason == Reason::DiffersFromUpstream;
            let doubt = if is_known { "" } else { "it is not known whom the upstream operator admits: " };
            why.reason.because(format!("{doubt}{:.600}. See `pcr-store check-revert -n {namespace}`", why.message))
        });
        status::set(conditions, MATCHES_UPSTREAM, &outcome);
        outcome.err()
    }

    /// Tells the next import of the images that are approved here, before they can be withdrawn.
    pub(super) async fn record_images(&self, trustee: &Trustee, approved: &Approved) -> Result<(), Verdict> {
        if approved.operator == Operator::Absent {
            return Ok(());
        }
        let maps = Api::namespaced(self.manager.client(), &trustee.namespace().unwrap_or_default());
        record(&maps, approved).await.map_err(|error| {
            let why = format!("cannot add to the ConfigMap {IMPORT_RECORD}: {:.500}", causes(error.as_ref()));
            Reason::WriteFailed.unless_throttled(error.as_ref()).because(why)
        })
    }
}

/// Without a record, the import takes nothing for granted.
async fn record(maps: &Api<ConfigMap>, approved: &Approved) -> Result<()> {
    let lacking = |map: &ConfigMap| {
        let before = Known::from(map);
        let mut known = before.clone();
        known.0.extend(approved.images.iter().map(|image| (image.digest().to_owned(), Past::Approved)));
        known.patch_of(&before)
    };
    let Some(map) = maps.get_opt(IMPORT_RECORD).await? else { return Ok(()) };
    let Some(mut patch) = lacking(&map) else { return Ok(()) };
    patch["metadata"]["resourceVersion"] = map.resource_version().into();
    let stored = maps.patch(IMPORT_RECORD, &PatchParams::default(), &Patch::Merge(patch)).await?;
    ensure!(lacking(&stored).is_none(), "admission has undone the change");
    Ok(())
}

fn judge(approved: &Approved, delivered: &Delivered, theirs: &Theirs) -> Outcome {
    if let Some(why) = approved.images_unknown.as_ref().or(approved.keys_unknown.as_ref()) {
        return Err(if why.reason.is_unknown() { why.clone() } else { Reason::ListFailed.because(&why.message) });
    }
    delivered.unrecorded.clone().map_or(Ok(()), Err)?;
    match on_way_back::summary(&on_way_back::differences(&Ours::new(approved, &delivered.wanted), theirs)) {
        Some(summary) => Err(Reason::DiffersFromUpstream.because(summary)),
        None => Ok(Reason::SameAsUpstream.because("the upstream operator approves the same")),
    }
}

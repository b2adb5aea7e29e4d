//! What a Trustee's status says of the CRDs that its values came from.

use std::collections::BTreeMap;

use handover_common::conditions::Because;

use crate::{
    api::{BootPlatform, Finding, Reason, Trustee},
    publisher::{
        plan::{Left, delivered::Delivered},
        snapshot::{
            Approved,
            crds::{Crd, Crds, recorded},
        },
    },
    trustee::record::Owner,
    upstream,
};

/// The UIDs to record. A new CRD takes the place of the old one once nothing of that one is left in Trustee.
pub fn to_record(
    crds: &Crds,
    trustee: &Trustee,
    approved: &Approved,
    delivered: &Delivered,
) -> BTreeMap<String, String> {
    let (desired, lost, mut recorded) = (&delivered.desired, approved.lost, recorded(trustee));
    let has_keys = delivered.doubt_on_keys().is_none() && desired.left.keys == 0;
    let has_pcrs = delivered.doubt_on_pcrs().is_none();
    let is_settled = [
        !lost.images || (has_pcrs && desired.left.images.is_empty()),
        !lost.keys || has_keys,
        !lost.platforms || (has_pcrs && desired.left.without_platform.is_empty()),
    ];
    for ((name, crd), is_settled) in crds.named().into_iter().zip(is_settled) {
        match crd {
            Crd::Installed(uid) if is_settled => _ = recorded.insert(name.to_owned(), uid.clone()),
            // Whichever is installed later is then another one.
            Crd::Missing => _ = recorded.entry(name.to_owned()).or_default(),
            _ => {}
        }
    }
    let is_settled = !lost.upstream || (has_keys && !approved.keys.iter().any(|it| approved.has_lost_original(it)));
    for (name, crd) in &crds.upstream {
        match crd {
            Crd::Installed(uid) if is_settled => _ = recorded.insert((*name).to_owned(), uid.clone()),
            Crd::Missing if is_settled => _ = recorded.remove(*name),
            Crd::Missing => _ = recorded.entry((*name).to_owned()).or_default(),
            _ => {}
        }
    }
    if trustee.spec.ignore_upstream_keys {
        recorded.retain(|name, _| !name.ends_with(upstream::GROUP));
    }
    recorded
}

/// Why Trustee holds more than the namespace approves, or may, if so.
pub fn leftovers(crds: &Crds, left: &Left, owner: Option<&Owner>) -> Option<Finding> {
    let names = |names: &[String]| format!("{:.300}", names.join(", "));
    let parts = [
        (!left.images.is_empty()).then(|| format!("the images {}", names(&left.images))),
        (!left.without_platform.is_empty()).then(|| format!("the platform of {}", names(&left.without_platform))),
        (left.keys > 0).then(|| format!("{} of its keys", left.keys)),
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten());
    let reinstalled = owner.filter(|_| !parts.is_empty()).map(|owner| {
        Reason::CrdReinstalled.because(format!(
            "Trustee goes on trusting what went with a deleted CRD: {}. Create those objects again. To withdraw \
             them instead, claim the Trustee resource: {}",
            parts.join("; "),
            owner.how_to_claim()
        ))
    });
    let uninstalled = crds.missing_upstream().filter(|_| left.keys > 0).map(upstream_missing);
    crds.platforms.absence::<BootPlatform>().or(uninstalled).or(reinstalled)
}

/// Why upstream's keys stay, and how to end that.
fn upstream_missing(crd: &str) -> Finding {
    Reason::CrdMissing.because(format!(
        "the CRD {crd} is being deleted or is not installed, which withdraws nothing from Trustee. Create its keys as \
         AttestationKeys of pcr-store. To withdraw them instead, set ignoreUpstreamKeys"
    ))
}

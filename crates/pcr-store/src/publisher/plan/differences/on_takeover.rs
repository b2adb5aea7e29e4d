//! Who would gain or lose access if our policies replaced those in force.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;
use serde::Serialize;

use super::Ours;
use crate::{
    api::{ApprovedImage, ResourcePattern},
    boot::{
        combine::Tuple,
        event::{Digest, PCRS, UKI_ADDITIONS},
    },
    publisher::plan,
    rsa_key::ak_public,
    trustee::values::{self, KEYS, PCR_LISTS},
    upstream::operator::Theirs,
};

/// Lists in Trustee, by name. One that it does not hold is left out.
pub type Lists = BTreeMap<&'static str, BTreeSet<String>>;

/// The sorts of change. Their names are part of the digest that a user accepts.
#[derive(Debug, Serialize)]
enum Kind {
    ListsLost,
    ImagesDenied,
    ImagesAdmitted,
    ImagesNotCompared,
    PcrUnchecked(u8),
    PcrNewlyChecked(u8),
    ValuesDenied(u8),
    ValuesAdmitted(u8),
    KeysDenied,
    KeysAdmitted,
    KeylessDenied,
    DiskKeyDenied,
}

/// One way in which access would change. Its sentences are not serialized, so rewording them ends no acceptance.
#[derive(Debug, Serialize)]
pub struct AccessChange {
    kind: Kind,
    /// What would happen.
    #[serde(skip)]
    pub effect: String,
    /// To whom.
    pub who: BTreeSet<String>,
    /// The step that ends it.
    #[serde(skip)]
    pub remedy: &'static str,
    /// What else an acceptance is bound to, as a name may come to stand for something else.
    values: BTreeSet<String>,
}

impl Ours<'_> {
    /// Whether a node with this key, or with none, gets the disk key of the Machine `id`.
    fn serves(&self, claim: Option<&String>, id: &str) -> bool {
        let matches = |ResourcePattern(pattern): &ResourcePattern| {
            pattern.split('/').zip(["default", id, "root"]).all(|(part, own)| part == "*" || part == own)
        };
        let named = claim.and_then(|claim| self.access.keys.get(claim));
        named.is_some_and(|it| it.iter().any(matches)) || !self.access.reserved.iter().any(matches)
    }
}

struct Comparison<'a> {
    ours: &'a Ours<'a>,
    theirs: Option<&'a Theirs>,
    lists: &'a Lists,
    found: Vec<AccessChange>,
}

/// Trustee's `lists` say who is admitted now. The operator's objects say who will be once it has sent its lists again.
pub fn differences(ours: &Ours, lists: &Lists) -> Vec<AccessChange> {
    let theirs = ours.approved.operator.theirs().ok().flatten();
    let mut comparison = Comparison { ours, theirs, lists, found: Vec::new() };
    match theirs {
        Some(theirs) => comparison.images(theirs),
        None => comparison.note(
            Kind::ListsLost,
            "Trustee has lost its lists, so these nodes cannot be compared",
            "wait until it is filled again",
            lists.values().all(BTreeSet::is_empty).then(|| ("all that it admitted".to_owned(), String::new())),
        ),
    }
    comparison.listed_pcrs();
    comparison.further_pcrs();
    comparison.keys();
    comparison.nodes();
    comparison.found
}

impl Comparison<'_> {
    /// Each of `items` is a name for people, and the value that it stands for.
    fn note(
        &mut self,
        kind: Kind,
        effect: &str,
        remedy: &'static str,
        items: impl IntoIterator<Item = (String, String)>,
    ) {
        let (who, values): (BTreeSet<_>, _) = items.into_iter().unzip();
        if !who.is_empty() {
            self.found.push(AccessChange { kind, effect: effect.to_owned(), who, remedy, values });
        }
    }

    fn images(&mut self, theirs: &Theirs) {
        let item = |name: &str, digest: &str| (format!("{name}@{digest:.15}"), digest.to_owned());
        self.note(
            Kind::ImagesDenied,
            "Only upstream approves these images, so their nodes would be denied",
            "import them, or withdraw them upstream",
            self.ours.images_only_upstream(theirs).iter().map(|it| item(&it.name, it.digest())),
        );
        self.note(
            Kind::ImagesAdmitted,
            "Upstream does not approve these images, but their nodes would be admitted",
            "delete them here, or approve them upstream",
            self.ours.images_only_here(theirs).iter().map(|it| item(&it.name_any(), it.digest())),
        );
        if !self.lists.contains_key(PCR_LISTS[0]) {
            let predicted = self.ours.images.iter().filter(|image| {
                theirs.is_committed(image.digest()).is_some()
                    && !plan::publishable(self.ours.approved, image).all(|it| it.imported)
            });
            self.note(
                Kind::ImagesNotCompared,
                "Trustee holds no PCR values, so these images, which were not imported, cannot be compared",
                "wait until the operator has filled Trustee",
                Vec::from_iter(predicted.map(|image| (image.name_any(), image.digest().to_owned()))),
            );
        }
    }

    /// The PCRs that Trustee has a list for. Those lists have the mixed states of an upgrade too, as ours do.
    fn listed_pcrs(&mut self) {
        for (pcr, name) in PCRS.into_iter().zip(PCR_LISTS) {
            let Some(listed) = self.list(pcr, name) else { continue };
            let ours = self.ours.values(pcr);
            let remedy = match self.theirs {
                Some(theirs) if theirs.images.is_empty() => {
                    "upstream approves no image, and has left its last list in Trustee: approve their image on both \
                     sides"
                }
                Some(_) => "approve the same images on both sides, with their imported values",
                None => "approve their images here",
            };
            if self.ours.tuples.iter().any(|tuple| tuple.get(pcr).is_none()) {
                let unchecked = self.states(self.ours.tuples.iter().filter(|tuple| tuple.get(pcr).is_none()));
                self.note(
                    Kind::PcrUnchecked(pcr),
                    &format!("These would be admitted with any PCR {pcr}"),
                    "give their BootPlatform its variables",
                    unchecked,
                );
            } else {
                let lost = listed.difference(&ours).map(|value| (format!("{value:.12}"), value.clone()));
                self.note(Kind::ValuesDenied(pcr), &format!("These values of PCR {pcr} would be denied"), remedy, lost);
            }
            let gained =
                ours.difference(&listed).map(|it| (format!("{it:.12} of {}", self.origin(pcr, it)), it.clone()));
            self.note(
                Kind::ValuesAdmitted(pcr),
                &format!("These values of PCR {pcr} would be admitted"),
                "delete the image here, or use the values that upstream has for it",
                Vec::from_iter(gained),
            );
        }
    }

    /// The list that the policy in force tests `pcr` against. An empty one admits nobody, so only that of PCR 4 counts.
    fn list(&self, pcr: u8, name: &str) -> Option<BTreeSet<String>> {
        match self.lists.get(name) {
            None if pcr == 4 && self.theirs.is_none() => Some(BTreeSet::new()),
            list => list.filter(|list| pcr == 4 || !list.is_empty()).cloned(),
        }
    }

    /// The PCRs that only we would check. No list shows whether the nodes match them.
    fn further_pcrs(&mut self) {
        let lists = PCRS.into_iter().zip(PCR_LISTS);
        let mut checked = Vec::from_iter(lists.filter(|(pcr, name)| self.list(*pcr, name).is_some()).map(|it| it.0));
        checked.extend(self.theirs.iter().flat_map(|_| [4, 14]));
        for pcr in PCRS.into_iter().chain([UKI_ADDITIONS]).filter(|pcr| !checked.contains(pcr)) {
            let (bound, free): (Vec<&Tuple>, Vec<_>) = self.ours.tuples.iter().partition(|it| it.get(pcr).is_some());
            let free = BTreeSet::from_iter(free.into_iter().map(|tuple| (tuple.pcr04, tuple.pcr14)));
            self.note(
                Kind::PcrNewlyChecked(pcr),
                &format!("Nothing checks PCR {pcr} now, and it would have to match on the nodes of"),
                "take over with imported values, or check a node with pcr-store explain and accept this",
                self.states(bound.into_iter().filter(|tuple| !free.contains(&(tuple.pcr04, tuple.pcr14)))),
            );
        }
    }

    fn keys(&mut self) {
        let (ours, upstream) = (self.ours.keys(), self.theirs.map(|theirs| &theirs.keys));
        let approved = BTreeSet::from_iter(upstream.into_iter().flat_map(BTreeMap::keys).cloned());
        let listed = self.lists.get(KEYS).unwrap_or(&approved);
        let mut names = upstream.cloned().unwrap_or_default();
        for key in &self.ours.approved.keys {
            names.extend(ak_public(&key.spec.public_key).ok().map(|claim| (claim, key.name_any())));
        }
        let named = |claim: &String| {
            let unnamed = || format!("one that only Trustee has (SHA-256 {:.12})", Digest::of(claim).to_string());
            (names.get(claim).cloned().unwrap_or_else(unnamed), claim.clone())
        };
        self.note(
            Kind::KeysDenied,
            "These keys would be denied",
            "create them as AttestationKeys here, or leave ignoreUpstreamKeys unset",
            listed.union(&approved).filter(|claim| !ours.contains(*claim)).map(named),
        );
        self.note(
            Kind::KeysAdmitted,
            "These keys would be admitted",
            "delete them, and add them after the takeover",
            ours.difference(listed).map(named),
        );
    }

    fn nodes(&mut self) {
        const KEYLESS: &str = "Nodes without a key, as on Azure, would be denied";
        const ALLOW: &str = "set requireTrustedKey: false, or delete those that are not real nodes";
        let needs_key = self.ours.access.require_trusted_key;
        let Some(theirs) = self.theirs else {
            let has_no_keys = self.lists.get(KEYS).is_none_or(BTreeSet::is_empty);
            let all = (needs_key && has_no_keys).then(|| ("all that Trustee admits now".to_owned(), String::new()));
            return self.note(Kind::KeylessDenied, KEYLESS, "set requireTrustedKey: false", all);
        };
        let (mut keyless, mut denied) = (Vec::new(), Vec::new());
        for node in &theirs.nodes {
            let is_served = match node.keys.as_slice() {
                [] if needs_key => {
                    keyless.push((node.name.clone(), node.id.clone()));
                    continue;
                }
                [] => self.ours.serves(None, &node.id),
                // A key that is not trusted is named by itself.
                claims => (claims.iter())
                    .any(|claim| !self.ours.access.keys.contains_key(claim) || self.ours.serves(Some(claim), &node.id)),
            };
            denied.extend((!is_served).then(|| (node.name.clone(), node.id.clone())));
        }
        self.note(Kind::KeylessDenied, &format!("{KEYLESS}, namely these Machines"), ALLOW, keyless);
        self.note(
            Kind::DiskKeyDenied,
            "These Machines would be denied their own disk key, which is reserved for another key",
            "correct the resources of that key, and end the reservation with sharedResources",
            denied,
        );
    }

    fn states<'t>(&self, tuples: impl Iterator<Item = &'t Tuple>) -> Vec<(String, String)> {
        tuples.map(|tuple| (self.origin(4, &tuple.pcr04.to_string()), values::to_json(tuple))).collect()
    }

    /// The image that has this value.
    fn origin(&self, pcr: u8, value: &str) -> String {
        let value = value.parse::<Digest>().ok();
        let has_it = |image: &&&ApprovedImage| {
            plan::publishable(self.ours.approved, image)
                .any(|it| it.pcr(pcr).is_some_and(|pcr| Some(pcr.value) == value))
        };
        let image = self.ours.images.iter().find(has_it);
        image.map_or_else(|| "a mixed state of an upgrade".to_owned(), |image| format!("image {}", image.name_any()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_user_accepts_has_the_kind_and_none_of_the_sentences() {
        let (who, values) = (["os".to_owned()].into(), ["ab".to_owned()].into());
        let change = AccessChange { kind: Kind::ValuesDenied(4), effect: "effect".into(), who, remedy: "fix", values };
        let accepted = serde_json::to_string(&change).unwrap();
        assert_eq!(accepted, r#"{"kind":{"ValuesDenied":4},"who":["os"],"values":["ab"]}"#);
    }
}

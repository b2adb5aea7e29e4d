//! Which nodes would lose or gain access if the policy of the trusted-execution-clusters operator decided.
//!
//! That policy tests PCR 4, PCR 14 and the key, each against a list of its own.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::{Ours, named};
use crate::{
    api::ApprovedImage,
    boot::combine::combine,
    publisher::plan,
    upstream::{
        self,
        operator::{PcrLists, Theirs},
    },
};

/// How many names a message has room for, on each side.
const NAMED: usize = 3;

/// What would become of some nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// We admit them, and the operator does not.
    Lost,
    /// The operator admits them, and we do not.
    Admitted,
}

/// What the two sides differ in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// An image that only one side approves.
    Image,
    /// An image that both approve, with values that only one has.
    Values,
    /// A key.
    Key,
    /// The loader of one image with the kernel of another.
    MixedState,
    /// What the operator needs to fill Trustee.
    ConfigMap,
}

/// One thing that only one side trusts.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Difference {
    /// What would become of its nodes.
    pub nodes: Effect,
    /// What it is.
    pub kind: Kind,
    /// Its name on the side that trusts it.
    pub name: String,
    /// The image's reference or the key's claim, if upstream would have it once it is created there.
    pub lacking: Option<String>,
}

impl Difference {
    /// What ends it, in the operator's `namespace`.
    pub fn remedy(&self, namespace: &str) -> String {
        let delete =
            |plural| format!("kubectl delete {plural}.{} {} --namespace {namespace}", upstream::GROUP, self.name);
        match (self.nodes, self.kind) {
            (_, Kind::ConfigMap) => "create it again, as the note says".to_owned(),
            (Effect::Lost, _) if self.lacking.is_some() => "apply its manifest, or withdraw it here".to_owned(),
            (Effect::Lost, Kind::Image) => "wait until upstream's image is Committed, or withdraw it here".to_owned(),
            (Effect::Lost, Kind::MixedState) => {
                "finish the nodes' update, and withdraw the old image on both sides".to_owned()
            }
            (Effect::Lost, _) => {
                "upstream computes other values: move its nodes to another image, and withdraw this one".to_owned()
            }
            (Effect::Admitted, Kind::Image) => format!("approve it here, or {}", delete("approvedimages")),
            (Effect::Admitted, Kind::Key) => format!("trust it here, or {}", delete("attestationkeys")),
            (Effect::Admitted, _) => "find it in the ConfigMap image-pcrs, and withdraw that image upstream".to_owned(),
        }
    }
}

/// All that only one side trusts. Without the operator's lists, images are compared by their digests alone.
pub fn differences(ours: &Ours, theirs: &Theirs) -> Vec<Difference> {
    let mut all = images(ours, theirs);
    all.extend(keys(ours, theirs));
    all.sort();
    all
}

fn images(ours: &Ours, theirs: &Theirs) -> Vec<Difference> {
    let (approved, lists) = (ours.approved, theirs.lists.as_ref());
    let mut all = Vec::new();
    let mut add = |nodes, kind, name, lacking| all.push(Difference { nodes, kind, name, lacking });

    for image in ours.images_only_here(theirs) {
        add(Effect::Lost, Kind::Image, image.name_any(), Some(image.spec.image.clone()));
    }
    let mut shared: Vec<&ApprovedImage> = Vec::new();
    for image in &ours.images {
        let is_listed = |lists: &PcrLists| {
            plan::publishable(approved, image).flat_map(|it| combine([it]).into_keys()).all(|state| lists.admit(&state))
        };
        match theirs.is_committed(image.digest()) {
            None => {}
            Some(false) => add(Effect::Lost, Kind::Image, image.name_any(), None),
            Some(true) if lists.is_none_or(is_listed) => shared.push(image),
            Some(true) => add(Effect::Lost, Kind::Values, image.name_any(), None),
        }
    }
    let extra = ours.images_only_upstream(theirs);
    for image in &extra {
        add(Effect::Admitted, Kind::Image, image.name.clone(), None);
    }

    // The states of an image that is named already are not named again.
    if let Some(lists) = lists {
        let states = combine(shared.iter().flat_map(|image| plan::publishable(approved, image)));
        let lost = states.keys().filter(|state| !lists.admit(state)).map(|state| state.pcr04);
        for value in BTreeSet::from_iter(lost) {
            add(Effect::Lost, Kind::MixedState, format!("PCR4={value}"), None);
        }
        if extra.is_empty() && shared.len() == ours.images.len() {
            let own = BTreeSet::from_iter(states.keys().map(|state| state.pcr04));
            for value in lists.pcr4.difference(&own) {
                add(Effect::Admitted, Kind::Values, format!("PCR4={value}"), None);
            }
        }
    }
    all
}

fn keys(ours: &Ours, theirs: &Theirs) -> Vec<Difference> {
    let trusted = &ours.access.keys;
    let mut all = Vec::new();
    for key in &ours.approved.keys {
        let claim = key.ak();
        if let Some(claim) = claim.filter(|claim| trusted.contains_key(claim) && !theirs.keys.contains_key(claim)) {
            all.push(Difference { nodes: Effect::Lost, kind: Kind::Key, name: key.name_any(), lacking: Some(claim) });
        }
    }
    for (_, name) in theirs.keys.iter().filter(|(claim, _)| !trusted.contains_key(*claim)) {
        all.push(Difference { nodes: Effect::Admitted, kind: Kind::Key, name: name.clone(), lacking: None });
    }
    all
}

/// The differences in a few words, if there are any.
pub fn summary(differences: &[Difference]) -> Option<String> {
    let side = |nodes, verb: &str| {
        let all = differences.iter().filter(|it| it.nodes == nodes);
        let all = Vec::from_iter(all.map(|it| format!("{:?} {:.64}", it.kind, it.name)));
        (!all.is_empty()).then(|| format!("{verb} the nodes of {}", named(all.iter(), NAMED)))
    };
    let sides = Vec::from_iter([side(Effect::Lost, "denies"), side(Effect::Admitted, "admits")].into_iter().flatten());
    (!sides.is_empty()).then(|| format!("the upstream operator's policy {}", sides.join(", and ")))
}

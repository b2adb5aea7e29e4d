//! Every state that a node may be in while it moves between approved images.
//!
//! A node boots the new kernel one boot before its loader is updated, and after a rollback it is the other way
//! round. So for each pair of images, the loader of one (shim, with GRUB or systemd-boot) may start the payload of the
//! other (the kernel or UKI, and what its initrd measures).

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    authority::ShimKey,
    event::{Digest, Event, Pcr, UKI_ADDITIONS, kind, replay},
    prediction::Prediction,
};

const KERNEL: &str = "Pcr4Vmlinuz";
const PAYLOAD_EVENTS: [&str; 5] = [KERNEL, "Pcr4Uki", "Pcr4UkiLinux", "Pcr7VmlinuzCert", "Pcr7UkiCert"];
/// The events that tell one kind of chain from another.
const CHAIN_EVENTS: [&str; 4] = ["Pcr4Shim", "Pcr4Grub", "Pcr4SystemdBoot", "Pcr4Uki"];

/// PCR values that belong together, under the names of Trustee's claims. A PCR that is absent may have any value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Tuple {
    pub pcr04: Digest,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcr07: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcr11: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcr12: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcr14: Option<Digest>,
}

impl Tuple {
    /// The value of the PCR with this number.
    pub fn get(&self, pcr: u8) -> Option<Digest> {
        match pcr {
            4 => Some(self.pcr04),
            7 => self.pcr07,
            11 => self.pcr11,
            12 => self.pcr12,
            14 => self.pcr14,
            _ => None,
        }
    }

    fn without_pcr7(self) -> Self {
        Self { pcr07: None, ..self }
    }
}

/// Each state, and whether its PCR 7 is for a stated platform. Imported values of PCR 7 are guesses.
pub type States = BTreeMap<Tuple, bool>;

/// The states of `predictions` themselves, and all mixed ones.
pub fn combine<'a>(predictions: impl IntoIterator<Item = &'a Prediction>) -> States {
    let halves: BTreeSet<Halves> = predictions.into_iter().filter_map(Halves::of).collect();
    let mut states = States::new();
    let mut add = |tuple, stated: bool| *states.entry(tuple).or_insert(stated) &= stated;
    let (mut known, mut across) = (BTreeSet::new(), Vec::new());
    for loader in &halves {
        let mut tuples = vec![loader.own];
        for other in halves.iter().filter(|other| *other != loader && loader.mixes_with(other)) {
            if loader.platform == other.platform {
                tuples.extend(loader.mixed(other));
            } else {
                let platform = loader.platform.or(other.platform);
                across.extend(loader.mixed(other).into_iter().map(|tuple| (platform, tuple.without_pcr7())));
            }
        }
        for tuple in tuples {
            known.insert((loader.platform, tuple.without_pcr7()));
            add(tuple, loader.platform.is_some());
        }
    }
    // Who vouches for the half without a platform was never worked out, so any PCR 7 would be a guess. Such a state
    // is needed only where the platform's own images do not give it.
    for (_, tuple) in across.into_iter().filter(|state| !known.contains(state)) {
        add(tuple, false);
    }
    states
}

/// A prediction, cut where the loader hands over.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Halves<'a> {
    own: Tuple,
    platform: Option<&'a str>,
    chain: [bool; 4],
    /// Whether it has the detail of our own predictions, in which PCR 14 is known to follow from shim.
    detailed: bool,
    loader: BootLoader,
    payload: Payload,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct BootLoader {
    pcr4: Digest,
    pcr7: Option<Digest>,
    pcr14: Option<Digest>,
    kernel_events: usize,
    /// The PCR 7 events that a payload does not cause again.
    vouched: Vec<Digest>,
    /// The entry of MokList that vouches for GRUB.
    mok_entry: Option<Digest>,
    shim_keys: Vec<ShimKey>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Payload {
    /// The kernel, which each GRUB measures its own number of times.
    kernel: Option<Digest>,
    uki_events: Vec<Digest>,
    /// Each PCR 7 event as its own shim logs it, and the certificate if that is one of shim's.
    authorities: Vec<(Digest, Option<Digest>)>,
    pcr11: Option<Digest>,
    pcr12: Option<Digest>,
    separator: Option<Digest>,
}

impl<'a> Halves<'a> {
    fn of(prediction: &'a Prediction) -> Option<Self> {
        let events = || prediction.pcrs.iter().flat_map(|pcr| &pcr.events);
        let hashes =
            |is_chosen: &dyn Fn(&Event) -> bool| events().filter(|e| is_chosen(e)).map(|e| e.hash).collect::<Vec<_>>();
        let first = |id: &str| events().find(|event| event.id == id).map(|event| event.hash);
        let of_loader = |event: &Event| event.name != kind::USERSPACE && !PAYLOAD_EVENTS.contains(&&*event.id);
        let before_payload = |pcr: &Pcr| replay(pcr.events.iter().filter(|event| of_loader(event)));
        let value = |id| prediction.pcr(id).map(|pcr| pcr.value);
        // Without a UKI, PCR 11 says nothing about the boot, and is left to whatever else uses it.
        let pcr11 = prediction.pcr(11).filter(|pcr| !pcr.events.is_empty()).map(|pcr| pcr.value);
        let separator = first("Pcr4OsSeparator");
        // A UKI always binds PCR 12: where no addition is declared, there must be none.
        let additions = prediction.pcr(UKI_ADDITIONS).map(before_payload).unwrap_or_default();
        let pcr12 = pcr11.map(|_| separator.into_iter().fold(additions, Digest::extend));
        let handoff = prediction.handoff.as_ref();
        let shim_keys = handoff.map_or(&[][..], |handoff| &handoff.shim_keys);
        let certificate = |hash: Digest| shim_keys.iter().find(|key| key.hash == hash).map(|key| key.certificate);
        let authorities = handoff.into_iter().flat_map(|handoff| &handoff.authorities);
        Some(Self {
            own: Tuple { pcr04: value(4)?, pcr07: value(7), pcr11, pcr12, pcr14: value(14) },
            platform: prediction.platform.as_deref(),
            chain: CHAIN_EVENTS.map(|id| first(id).is_some()),
            detailed: handoff.is_some(),
            loader: BootLoader {
                pcr4: before_payload(prediction.pcr(4)?),
                pcr7: prediction.pcr(7).map(before_payload),
                pcr14: prediction.pcr(14).map(before_payload),
                kernel_events: hashes(&|event| event.id == KERNEL).len(),
                vouched: hashes(&|event| {
                    event.name == kind::AUTHORITY && of_loader(event) && event.id != "Pcr7ShimCert"
                }),
                mok_entry: first("Pcr7GrubMokListCert"),
                shim_keys: shim_keys.to_vec(),
            },
            payload: Payload {
                kernel: handoff.and_then(|handoff| handoff.kernel).or(first(KERNEL)),
                uki_events: hashes(&|event| event.id.starts_with("Pcr4Uki")),
                authorities: authorities.map(|hash| (*hash, certificate(*hash))).collect(),
                pcr11,
                pcr12,
                separator,
            },
        })
    }

    /// A node keeps its platform and its kind of chain. An image without a platform may be on any.
    fn mixes_with(&self, other: &Self) -> bool {
        self.chain == other.chain && (self.platform == other.platform || self.platform.and(other.platform).is_none())
    }

    /// Our loader with what `other` may bring.
    fn mixed(&self, other: &Self) -> Vec<Tuple> {
        let mut tuples = Vec::from_iter(self.loader.start(&other.payload, self.loader.pcr14));
        // compute-pcrs reads the MOK lists from files, so there they move by themselves, unless GRUB depends on them.
        let tied = self.loader.mok_entry.is_some() && self.loader.mok_entry != other.loader.mok_entry;
        if !(tied || (self.detailed && other.detailed)) {
            let payloads = [&self.payload, &other.payload];
            tuples.extend(payloads.into_iter().filter_map(|payload| self.loader.start(payload, other.loader.pcr14)));
        }
        // An image without a platform must not let in another image's own state with its PCR 7 unchecked.
        if self.platform != other.platform {
            tuples.retain(|tuple| ![self.own.pcr04, other.own.pcr04].contains(&tuple.pcr04));
        }
        tuples
    }
}

impl BootLoader {
    /// `None` if this loader measures a kernel whose digest is not known.
    fn start(&self, payload: &Payload, pcr14: Option<Digest>) -> Option<Tuple> {
        let kernels: Vec<Digest> = std::iter::repeat_n(payload.kernel, self.kernel_events).collect::<Option<_>>()?;
        let pcr4 = kernels.iter().chain(&payload.uki_events).fold(self.pcr4, |value, event| value.extend(*event));
        let pcr7 = self.pcr7.map(|mut value| {
            let mut vouched = self.vouched.clone();
            for (hash, certificate) in &payload.authorities {
                // It is this loader's shim that verifies the payload, and logs the certificate in its own way.
                let key = self.shim_keys.iter().find(|key| Some(key.certificate) == *certificate);
                let hash = key.map_or(*hash, |key| key.hash);
                if !vouched.contains(&hash) {
                    vouched.push(hash);
                    value = value.extend(hash);
                }
            }
            value
        });
        let finish = |value: Digest| payload.separator.map_or(value, |separator| value.extend(separator));
        Some(Tuple {
            pcr04: finish(pcr4),
            pcr07: pcr7.map(finish),
            pcr11: payload.pcr11,
            pcr12: payload.pcr12,
            pcr14: pcr14.map(finish),
        })
    }
}

//! Whether the trusted-execution-clusters operator writes to the same Trustee, and what it approves.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::{UpstreamImage, UpstreamKey, UpstreamMachine};
use crate::{
    api::Finding,
    boot::{
        combine::{Tuple, combine},
        event::Digest,
        prediction::Prediction,
    },
};

/// The Secret with Trustee's admin key. The operator makes it in every version whose Trustee has an admin API.
pub const ADMIN_SECRET: &str = "trustee-auth";
/// The ConfigMap with the operator's reference values.
pub const LISTS_MAP: &str = "trustee-rv-data";
/// Their key in it.
pub const LISTS_KEY: &str = "reference-values.json";

/// Whether it does.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Operator {
    /// The namespace has no TrustedExecutionCluster, or the Trustee is a managed one.
    #[default]
    Absent,
    /// It does, and approves this, unless that cannot be listed.
    Present(Result<Theirs, Finding>),
    /// We cannot tell.
    Unknown(Finding),
}

impl Operator {
    /// Whether it is known to be there.
    pub fn is_present(&self) -> bool {
        matches!(self, Self::Present(_))
    }

    /// Why it is not known whether it is there.
    pub fn doubt(&self) -> Option<&Finding> {
        if let Self::Unknown(why) = self { Some(why) } else { None }
    }

    /// What it approves, if it is there.
    pub fn theirs(&self) -> Result<Option<&Theirs>, &Finding> {
        match self {
            Self::Absent => Ok(None),
            Self::Present(theirs) => theirs.as_ref().map(Some),
            Self::Unknown(why) => Err(why),
        }
    }
}

/// What the operator approves.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Theirs {
    /// Its images, but for those that are being deleted.
    pub images: Vec<UpstreamImage>,
    /// The name of each key that it sends to Trustee, by its claim. That includes one that was withdrawn only here.
    pub keys: BTreeMap<String, String>,
    /// Its Machines, but for those that are being deleted.
    pub nodes: Vec<AdmittedNode>,
    /// The PCR values that it sends, if they are known.
    pub lists: Option<PcrLists>,
}

/// One of its Machines.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AdmittedNode {
    /// Its name.
    pub name: String,
    /// Its `spec.id`.
    pub id: String,
    /// The claims of its approved keys. A node on Azure has none.
    pub keys: Vec<String>,
}

impl Theirs {
    /// From its objects in one namespace.
    pub fn new(
        images: impl IntoIterator<Item = UpstreamImage>,
        keys: &[UpstreamKey],
        machines: &[UpstreamMachine],
        lists: Option<PcrLists>,
    ) -> Self {
        let (mut names, mut by_machine) = (BTreeMap::new(), BTreeMap::<_, Vec<String>>::new());
        for (key, claim) in keys.iter().filter_map(|key| Some((key, key.valid_ak()?))) {
            by_machine.entry(key.machine_id.as_ref()).or_default().push(claim.clone());
            names.insert(claim, key.name.clone());
        }
        let node = |machine: &UpstreamMachine| AdmittedNode {
            name: machine.name.clone(),
            id: machine.id.clone(),
            keys: by_machine.get(&Some(&machine.id)).cloned().unwrap_or_default(),
        };
        Self {
            images: images.into_iter().filter(|image| !image.is_withdrawn).collect(),
            keys: names,
            nodes: machines.iter().filter(|machine| !machine.is_removed).map(node).collect(),
            lists,
        }
    }

    /// Whether it has the values of the image with this digest, if it approves that.
    pub fn is_committed(&self, digest: &str) -> Option<bool> {
        self.images.iter().filter(|it| it.digest() == digest).map(|it| it.is_committed).max()
    }
}

/// The PCR values that the operator's policy reads.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PcrLists {
    /// Those of PCR 4.
    pub pcr4: BTreeSet<Digest>,
    pcr14: BTreeSet<Digest>,
}

impl PcrLists {
    /// From the content of [`LISTS_KEY`].
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct NamedList {
            name: String,
            value: Vec<String>,
        }
        let all: Vec<NamedList> = serde_json::from_str(text)?;
        let list =
            |name| all.iter().filter(|it| it.name == name).flat_map(|it| &it.value).flat_map(|it| it.parse()).collect();
        Ok(Self { pcr4: list("tpm_pcr4"), pcr14: list("tpm_pcr14") })
    }

    /// As the operator derives them from its images.
    pub fn of<'a>(predictions: impl IntoIterator<Item = &'a Prediction>) -> Self {
        let states = combine(predictions);
        let list = |pcr| states.keys().filter_map(|state| state.get(pcr)).collect();
        Self { pcr4: list(4), pcr14: list(14) }
    }

    /// Whether the operator's policy admits a node in this state.
    pub fn admit(&self, state: &Tuple) -> bool {
        self.pcr4.contains(&state.pcr04) && state.pcr14.is_none_or(|value| self.pcr14.contains(&value))
    }
}

//! Who would gain or lose access if another policy decided. No I/O happens here.
//!
//! [`on_takeover`] asks that of ours, against the lists that Trustee holds. [`on_way_back`] asks it of the policy of the
//! trusted-execution-clusters operator, against that operator's objects. Both start from [`Ours`].

pub mod on_takeover;
pub mod on_way_back;

use std::collections::BTreeSet;

use handover_common::one_line;
use kube::ResourceExt;

use super::desired::Desired;
use crate::{
    api::ApprovedImage,
    boot::combine::Tuple,
    publisher::snapshot::Approved,
    trustee::values::{self, ACCESS, Access, TUPLES},
    upstream::{UpstreamImage, operator::Theirs},
};

/// What our policy trusts, or would.
pub struct Ours<'a> {
    approved: &'a Approved,
    /// Those that are published.
    images: Vec<&'a ApprovedImage>,
    tuples: Vec<Tuple>,
    access: Access,
}

impl<'a> Ours<'a> {
    /// `desired` is what `approved` comes to.
    pub fn new(approved: &'a Approved, desired: &Desired) -> Self {
        Self {
            approved,
            images: approved.images.iter().filter(|image| desired.images.contains(&image.name_any())).collect(),
            tuples: values::parse(&desired.values, TUPLES).unwrap_or_default(),
            access: values::parse(&desired.values, ACCESS).unwrap_or_default(),
        }
    }

    /// The claims of the keys.
    pub fn keys(&self) -> BTreeSet<String> {
        self.access.keys.keys().cloned().collect()
    }

    /// The values of one PCR.
    pub fn values(&self, pcr: u8) -> BTreeSet<String> {
        self.tuples.iter().filter_map(|tuple| tuple.get(pcr)).map(|value| value.to_string()).collect()
    }

    /// An image without values counts, as Trustee may hold them from before a restore.
    fn images_only_here(&self, theirs: &Theirs) -> Vec<&'a ApprovedImage> {
        let published = BTreeSet::from_iter(self.images.iter().map(|image| image.name_any()));
        let may_be_in_trustee = |image: &&ApprovedImage| {
            published.contains(&image.name_any())
                || (image.metadata.deletion_timestamp.is_none() && image.predictions().next().is_none())
        };
        self.approved
            .images
            .iter()
            .filter(may_be_in_trustee)
            .filter(|it| theirs.is_committed(it.digest()).is_none())
            .collect()
    }

    fn images_only_upstream<'t>(&self, theirs: &'t Theirs) -> Vec<&'t UpstreamImage> {
        theirs.images.iter().filter(|it| !self.images.iter().any(|image| image.digest() == it.digest())).collect()
    }
}

/// The first `most` of these names, for a message.
pub fn named(names: impl ExactSizeIterator<Item = impl AsRef<str>>, most: usize) -> String {
    let more = names.len().saturating_sub(most);
    let first = Vec::from_iter(names.take(most).map(|name| one_line(&format!("{:.100}", name.as_ref())))).join(", ");
    if more > 0 { format!("{first} and {more} more") } else { first }
}

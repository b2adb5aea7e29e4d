//! Combines images' predictions into reference values, as far as they fit Trustee's limit on a request.

use std::collections::BTreeSet;

use super::Desired;
use crate::{
    boot::{
        combine::{Tuple, combine},
        event::{Digest, PCRS},
        prediction::Prediction,
    },
    trustee::values::{Image, PCR_LISTS, TUPLES, Values, needed_bytes, to_json},
};

/// How many predictions are combined before their size is first checked.
const FIRST_STEP: usize = 256;

/// An image that has values to publish.
pub struct ImageCandidate {
    pub name: String,
    pub image: Image,
    /// Whether nodes may be running it already.
    pub is_published: bool,
}

/// Gives `desired` the values of as many of the first images as fit, and returns how many those are.
pub fn fit(desired: &mut Desired, all: &[ImageCandidate], limit: usize) -> usize {
    let predictions = |count: usize| all.iter().take(count).flat_map(|each| &each.image.predictions);
    let combined = |count: usize| pcr_values(predictions(count));
    // Combinations grow with the square of the predictions, so many of them are taken in steps until they do not fit.
    let (mut tried, mut taken, mut step) = (0, 0, FIRST_STEP);
    loop {
        while let Some(next) = all.get(tried).filter(|_| taken < step) {
            (tried, taken) = (tried + 1, taken + next.image.predictions.len());
        }
        (desired.values, desired.combinations) = combined(tried);
        desired.needed_bytes = largest_request(&desired.values);
        if tried == all.len() || desired.needed_bytes > limit {
            break;
        }
        step = taken * 2;
    }
    if desired.needed_bytes <= limit {
        return all.len();
    }
    let fitting = Vec::from_iter(1..tried).partition_point(|count| largest_request(&combined(*count).0) <= limit);
    (desired.values, desired.combinations) = combined(fitting);
    fitting
}

/// The per-PCR values and the tuples for these predictions, and how many tuples there are.
fn pcr_values<'a>(predictions: impl IntoIterator<Item = &'a Prediction>) -> (Values, usize) {
    let states = combine(predictions.into_iter().filter(|prediction| prediction.is_sound()));
    let mut values = Values::from([("tpm_svn", to_json(&["1"]))]);
    for (pcr, name) in PCRS.into_iter().zip(PCR_LISTS) {
        values.insert(name, to_json(&states.keys().filter_map(|tuple| tuple.get(pcr)).collect::<BTreeSet<Digest>>()));
    }
    // Upstream's policy never read its PCR 7, so nobody knows whether the nodes match it.
    let bound = |(tuple, stated): (Tuple, bool)| Tuple { pcr07: tuple.pcr07.filter(|_| stated), ..tuple };
    let tuples: BTreeSet<Tuple> = states.into_iter().map(bound).collect();
    values.insert(TUPLES, to_json(&tuples));
    (values, tuples.len())
}

fn largest_request(values: &Values) -> usize {
    values.iter().map(|(name, value)| needed_bytes(name, value.len())).max().unwrap_or(0)
}

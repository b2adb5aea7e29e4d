//! What Trustee should have, and what it has already.

use std::collections::{BTreeMap, BTreeSet};

use handover_common::conditions::Because;

use crate::{
    api::{Finding, Reason, ResourcePattern},
    trustee::values::Values,
};

/// What Trustee should hold.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Desired {
    /// The reference values.
    pub values: Values,
    /// The images that they are for.
    pub images: BTreeSet<String>,
    /// The deleted ones among them, each with the ApprovedImage of the same image that has no values yet.
    pub successors: BTreeMap<String, String>,
    /// The paths that only the keys that name them get.
    pub reserved: BTreeSet<ResourcePattern>,
    /// Those among them that end with their Machine, as no key has named them yet.
    pub awaited: BTreeSet<ResourcePattern>,
    /// The bytes that all reservations would take.
    pub reserved_bytes: usize,
    /// Whether a key or a Machine of upstream's is left out, as the values would be too large with it.
    pub lacks_room: bool,
    /// The images and keys that are left out, as the values would be too large with them.
    pub left_out_images: BTreeSet<String>,
    /// See `left_out_images`.
    pub left_out_keys: BTreeSet<String>,
    /// Why the PCR values in Trustee stay as they are, if so.
    pub keep_pcrs: Option<Finding>,
    /// Why no key leaves Trustee, if so.
    pub keep_keys: Option<Finding>,
    /// Whether something stays only because a restore may still bring its object.
    pub awaits_restore: bool,
    /// What stays only because its object went with a CRD.
    pub left: Left,
    /// How many combinations there are.
    pub combinations: usize,
    /// How many keys there are.
    pub keys: usize,
    /// The largest request that all that is approved would need. Far beyond the limit, it is a lower bound.
    pub needed_bytes: usize,
}

impl Desired {
    /// Why its counts and its size may be too low, if something could not be read.
    pub fn unseen(&self) -> Option<&Finding> {
        self.keep_pcrs.iter().chain(&self.keep_keys).find(|why| why.reason.is_unknown())
    }
}

/// What stays in Trustee only because its object went with a CRD.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Left {
    /// The images that the namespace lacks.
    pub images: Vec<String>,
    /// The images whose platform it lacks.
    pub without_platform: Vec<String>,
    /// How many keys it lacks.
    pub keys: usize,
}

/// What Trustee holds already, as far as it was read.
#[derive(Debug, Clone, Default)]
pub struct Inherited {
    /// The values.
    pub values: Values,
    /// Whether they come with a record of ours.
    pub is_recorded: bool,
}

/// Why something is not published.
pub fn too_large(limit: usize) -> Finding {
    Reason::TooLarge.because(format!(
        "the reference values would exceed Trustee's limit of {limit} bytes on a request, or the reserved paths \
         512 KiB: withdraw old images or keys, free old reserved paths with sharedResources, or raise the Trustee's \
         requestLimitBytes"
    ))
}

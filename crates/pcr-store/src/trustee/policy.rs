//! The policies, without which reference values bind nothing.

use std::collections::BTreeSet;

use super::values::NAMES;
use crate::{api::ResourcePattern, boot::event::Digest};

/// The resource policy that a managed Trustee starts with.
pub const CLOSED: &str = include_str!("closed.rego");
/// The revision that [`CLOSED`] answers to.
pub const CLOSED_REVISION: &str = "closed";
/// In a test quote, the digests of [`NAMES`] are in the PCRs from this one on.
pub const FIRST_TESTED_PCR: usize = 15;
/// Trustee's Rego engine takes a policy of 1 MiB at most, and the list is in the Trustee's status too.
pub const MAX_RESERVED_BYTES: usize = 512 << 10;

const ATTESTATION: &str = include_str!("attestation.rego");
const RESOURCE: &str = include_str!("resource.rego");
const NO_LIST: &str = "false";
/// A pattern more is still within that engine's 1,024 characters a line.
const FULL_LINE: usize = 600;

/// The attestation policy. All that depends on a namespace is in the reference values.
pub fn attestation() -> String {
    let entry = |(name, pcr): (&str, usize)| format!("\t\"{name}\": \"pcr{pcr}\",\n");
    let tested: String = NAMES.into_iter().zip(FIRST_TESTED_PCR..).map(entry).collect();
    ATTESTATION.replace("@REVISION@", &attestation_revision().to_string()).replace("@TESTED@", &tested)
}

/// What [`attestation`] answers to.
pub fn attestation_revision() -> Digest {
    Digest::of(ATTESTATION).extend(Digest::of(NAMES.join(" ")))
}

/// Our resource policy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResourcePolicy {
    /// Its Rego.
    pub text: String,
    /// What it answers to. It also answers to the revision of the printed one.
    pub revision: Digest,
}

impl ResourcePolicy {
    /// The one that users install themselves. It has the reserved paths from each attestation result.
    pub fn printed() -> Self {
        Self::with_list(NO_LIST)
    }

    /// The one that we install. Many patterns share a string, as Trustee parses the policy for every request.
    pub fn reserving(reserved: &BTreeSet<ResourcePattern>) -> Self {
        let mut lines: Vec<String> = Vec::new();
        for ResourcePattern(pattern) in reserved {
            match lines.last_mut().filter(|line| line.len() < FULL_LINE) {
                Some(line) => line.extend([pattern, " "]),
                None => lines.push(format!(" {pattern} ")),
            }
        }
        let lines: String = lines.into_iter().map(|line| format!("\t{},\n", serde_json::Value::from(line))).collect();
        Self::with_list(&format!("[\n{lines}]"))
    }

    fn with_list(list: &str) -> Self {
        let [printed, revision] = [NO_LIST, list].map(|list| Digest::of([RESOURCE, list].concat()));
        let text = (RESOURCE.replace("@PRINTED@", &printed.to_string()))
            .replace("@REVISION@", &revision.to_string())
            .replace("@RESERVED@", list);
        Self { text, revision }
    }
}

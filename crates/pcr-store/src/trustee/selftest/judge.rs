//! What a test proves.

use super::{Findings, Observation};
use crate::{
    api::Trustee,
    status::{Reason, Verdict},
    trustee::client::{Answer, Claims},
};

/// The condition `Enforcing`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Enforcing {
    True(Verdict),
    False(Verdict),
    Unknown(Verdict),
}

impl Enforcing {
    /// Why it is not proven, if so.
    pub fn doubt(&self) -> Option<&Verdict> {
        match self {
            Self::True(_) => None,
            Self::False(why) | Self::Unknown(why) => Some(why),
        }
    }
}

/// The trust claims of our attestation policy, and their values.
const PCRS: &str = "configuration";
const KEY: &str = "hardware";
const VALUES: &str = "sourced-data";
const APPROVED: i64 = 2;
const REFUSED: i64 = 32;
const UNKNOWN_KEY: i64 = 97;

impl Observation {
    fn shows(&self, check: impl FnOnce(&Findings) -> bool) -> bool {
        self.findings.as_ref().is_ok_and(check)
    }

    /// Whether the attestation policy answers to our revision.
    pub fn recognises_policy(&self) -> bool {
        self.shows(|findings| matches!(findings.other.get(VALUES), Some(APPROVED | REFUSED)))
    }

    /// Whether Trustee holds exactly the expected values, of the expected owner.
    pub fn proves_values(&self) -> bool {
        self.shows(|findings| findings.other.get(VALUES) == Some(APPROVED))
    }

    /// Whether the attestation policy is ours, and judged both quotes as ours does.
    pub fn proves_attestation_policy(&self) -> bool {
        let judges = |claims: &Claims, pcrs| {
            !claims.is_affirming && claims.get(PCRS) == Some(pcrs) && claims.get(KEY) == Some(UNKNOWN_KEY)
        };
        self.recognises_policy()
            && self.shows(|findings| {
                judges(&findings.other, REFUSED) && findings.approved.iter().all(|claims| judges(claims, APPROVED))
            })
    }

    /// Whether the resource policy has the expected revision, and refused the test.
    pub fn proves_resource_policy(&self) -> bool {
        self.shows(|findings| findings.resource == Answer::Denied && findings.has_resource_revision)
    }

    /// Whether Trustee would have served the test a secret.
    pub fn admits_strangers(&self) -> bool {
        self.shows(|findings| findings.resource == Answer::Allowed)
    }
}

/// Decides the condition.
pub fn enforcing(seen: &Observation, trustee: &Trustee) -> Enforcing {
    let findings = match &seen.findings {
        Ok(findings) => findings,
        Err(why) if matches!(why.reason, Reason::TrusteeUnreachable | Reason::RateLimited) => {
            return Enforcing::Unknown(
                why.reason.because(format!("the test attestation cannot be run: {}", why.message)),
            );
        }
        Err(why) => {
            return Enforcing::Unknown(Reason::TestInconclusive.because(format!(
                "the test attestation cannot be run: {}. It needs Trustee's TPM verifier and resource plugin, and the \
                 paths auth, attest and resource open to pcr-store",
                why.message
            )));
        }
    };
    let own_resource_policy = trustee.spec.keep_resource_policy;
    let install = if trustee.is_ours_alone() {
        "pcr-store has sent its policies, and Trustee does not use them: v0.20.0 does that with LocalJson storage, \
         and so do replicas that share no storage"
    } else {
        "set external.takeOver, or install what `pcr-store policy attestation` and `pcr-store policy resource` print"
    };
    let install_own = "install a resource policy that wants an affirming verdict, such as the one that \
                       `pcr-store policy resource` prints, or remove keepResourcePolicy";
    let failure = match findings.resource {
        Answer::Allowed => Reason::AdmitsStrangers.because(format!(
            "Trustee releases secrets to a machine with an unknown key: {}",
            if own_resource_policy && seen.proves_attestation_policy() { install_own } else { install }
        )),
        Answer::VerdictRefused => Reason::VerdictRefused.because(
            "Trustee refuses its own verdicts, so no node gets a secret. Its attestation_token settings must trust the \
             key that signs them, and in v0.20.0 neither coordinate of that key may begin with a zero byte",
        ),
        _ if seen.recognises_policy() && !seen.proves_values() => {
            Reason::ValuesDiffer.because("Trustee's attestation policy does not see the values that pcr-store wrote")
        }
        _ if !seen.proves_attestation_policy() => {
            Reason::PolicyDiffers.because(format!("Trustee's attestation policy is not this pcr-store's: {install}"))
        }
        Answer::PolicyFailed => Reason::PolicyDiffers.because(format!(
            "Trustee cannot evaluate its resource policy: {}",
            if own_resource_policy { install_own } else { install }
        )),
        _ if own_resource_policy && findings.has_resource_revision => {
            Reason::NoResourcePolicy.because(format!("Trustee serves nothing yet: {install_own}"))
        }
        _ if !own_resource_policy && !findings.has_resource_revision => {
            Reason::PolicyDiffers.because(format!("Trustee's resource policy is not this pcr-store's: {install}"))
        }
        Answer::Denied => return Enforcing::True(passed(trustee)),
    };
    Enforcing::False(failure)
}

fn passed(trustee: &Trustee) -> Verdict {
    let azure = if trustee.spec.require_trusted_key {
        "Azure's vTPM is refused, unless you set requireTrustedKey: false"
    } else {
        "Anyone's Azure vTPM with approved PCRs is admitted, as requireTrustedKey is false"
    };
    let own = if trustee.spec.keep_resource_policy { ". Your resource policy decides which key gets what" } else { "" };
    Reason::TestPassed
        .because(format!("Trustee judged the test attestations as the policies and values say. {azure}{own}"))
}

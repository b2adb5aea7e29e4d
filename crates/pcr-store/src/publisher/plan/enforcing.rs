//! Decides the condition `Enforcing` from what a self-test saw.

use handover_common::conditions::Because;

use super::{delivered::Enforcing, takeover};
use crate::{
    api::{Finding, Reason, Trustee},
    trustee::{client::Answer, selftest::Observation},
};

/// Decides the condition.
pub fn enforcing(seen: &Observation, trustee: &Trustee) -> Enforcing {
    let results = match &seen.results {
        Ok(results) => results,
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
    let install_own = "install a resource policy that requires an affirming verdict, such as the one that \
                       `pcr-store policy resource` prints, or remove keepResourcePolicy";
    let failure = match results.resource {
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
        _ if own_resource_policy && results.has_resource_revision => {
            Reason::NoResourcePolicy.because(format!("Trustee serves nothing yet: {install_own}"))
        }
        _ if !own_resource_policy && !results.has_resource_revision => {
            Reason::PolicyDiffers.because(format!("Trustee's resource policy is not this pcr-store's: {install}"))
        }
        Answer::Denied => return Enforcing::True(passed(trustee)),
    };
    Enforcing::False(failure)
}

fn passed(trustee: &Trustee) -> Finding {
    let azure = if trustee.spec.require_trusted_key {
        "Azure's vTPM is refused, unless you set requireTrustedKey: false"
    } else {
        "Anyone's Azure vTPM with approved PCRs is admitted, as requireTrustedKey is false"
    };
    let own = if trustee.spec.keep_resource_policy { ". Your resource policy decides which key gets what" } else { "" };
    Reason::TestPassed
        .because(format!("Trustee judged the test attestations as the policies and values say. {azure}{own}"))
}

/// `Enforcing` while `why` keeps us from writing, if Trustee serves anyone meanwhile.
pub fn admits_strangers(seen: &Observation, why: &Finding) -> Option<Enforcing> {
    let message = format!("Trustee releases secrets to a machine with an unknown key, and {}", why.message);
    seen.admits_strangers().then(|| Enforcing::False(Reason::AdmitsStrangers.because(message)))
}

/// `Enforcing` while the takeover waits.
pub fn waiting(seen: &Observation, why: &Finding) -> Enforcing {
    let why = takeover::in_brief(why);
    admits_strangers(seen, &why).unwrap_or(if why.reason.is_unknown() {
        Enforcing::Unknown(why)
    } else {
        Enforcing::False(why)
    })
}

//! When a credential is renewed, and when its end is warned of.

use handover_common::{
    conditions::{Because, Conditions, Finding},
    duration,
};
use handover_runtime::whole_second;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    credential::{ApplicationCredentialSpec, Credential},
    names::EXPIRING,
    reason::IssuerReason,
};

const SHORTEST_LIFETIME: SignedDuration = SignedDuration::from_secs(5);

#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    pub lifetime: SignedDuration,
    renew_before: SignedDuration,
}

impl Schedule {
    pub fn parse(spec: &ApplicationCredentialSpec) -> Result<Self, Finding<IssuerReason>> {
        let parse = |field: &str, text: &str| -> Result<_, Finding<_>> {
            let parsed = duration::parse(text)
                .map_err(|error| IssuerReason::InvalidSpec.because(format!("{field}: {error}")))?;
            Ok(SignedDuration::try_from(parsed).unwrap_or(SignedDuration::MAX))
        };
        let lifetime = parse("lifetime", &spec.lifetime)?;
        let renew_before = spec.renew_before.as_deref().map_or(Ok(lifetime / 3), |text| parse("renewBefore", text))?;
        if lifetime < SHORTEST_LIFETIME {
            return Err(IssuerReason::InvalidSpec.because("lifetime must be at least 5s"));
        }
        if renew_before.is_zero() || renew_before >= lifetime {
            return Err(IssuerReason::InvalidSpec.because("renewBefore must be more than zero and less than lifetime"));
        }
        Ok(Self { lifetime, renew_before })
    }

    /// How long before its real expiry a credential is replaced. If it was given too short a life for the margin in
    /// the spec, a third of that life, so that renewals never follow each other without pause.
    fn margin(&self, credential: &Credential) -> SignedDuration {
        let life = credential.expires_at.0.duration_since(credential.issued_at.0);
        if self.renew_before < life { self.renew_before } else { life / 3 }
    }

    pub fn renew_at(&self, credential: &Credential) -> Timestamp {
        before_expiry(credential, self.margin(credential))
    }

    /// From when to warn of whatever still depends on it: half way from its renewal to its end.
    pub fn warn_at(&self, credential: &Credential) -> Timestamp {
        before_expiry(credential, self.margin(credential) / 2)
    }
}

fn before_expiry(credential: &Credential, margin: SignedDuration) -> Timestamp {
    let earliest = credential.issued_at.0.saturating_add(SignedDuration::from_secs(1)).unwrap_or(Timestamp::MAX);
    whole_second(credential.expires_at.0.saturating_sub(margin).unwrap_or(earliest)).max(earliest)
}

/// `why` says what makes the end of this credential matter.
pub fn warn_of_expiry(conditions: &mut Conditions, credential: &Credential, why: &str, now: Timestamp) {
    let Credential { id, expires_at: Time(end), .. } = credential;
    let (reason, verb) = if *end <= now { ("Expired", "expired") } else { ("ExpiresSoon", "expires") };
    conditions.set(EXPIRING, true, reason, &format!("Credential {id} {verb} at {end}, and {why}"));
}

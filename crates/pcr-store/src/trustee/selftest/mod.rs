//! Finds out what Trustee enforces by attesting to it, as a machine whose key nobody trusts.
//!
//! Trustee shows neither policy, and a read of a value can hang it. This test needs neither.

pub mod quote;

use handover_common::conditions::Because;

use self::quote::{Pcrs, ThrowawayKey};
use super::{
    client::{Answer, Claims, Kbs, Session},
    policy::{self, FIRST_TESTED_PCR},
    values::{self, NAMES, TUPLES, Values},
};
use crate::{
    api::{Finding, Reason},
    boot::{
        combine::Tuple,
        event::{Digest, PCRS, UKI_ADDITIONS},
    },
};

/// A test that fails leads to reads, so one failed call must not count as one.
const ATTEMPTS: u32 = 3;

/// The trust claims of our attestation policy, and their values.
const PCR_CLAIM: &str = "configuration";
const KEY_CLAIM: &str = "hardware";
const VALUES_CLAIM: &str = "sourced-data";
const APPROVED: i64 = 2;
const REFUSED: i64 = 32;
const UNKNOWN_KEY: i64 = 97;

/// What Trustee is tested for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Expectation {
    /// An approved combination, if there is one.
    approved: Option<Pcrs>,
    /// One that is not, which also names the policy, the owner and the values.
    other: Pcrs,
    /// The revision of the resource policy to ask for.
    resource_revision: String,
}

impl Expectation {
    /// Nothing in particular, to see whether Trustee answers.
    pub fn blank() -> Self {
        Self::new(&Values::new(), Digest::default(), Digest::default().to_string())
    }

    /// That Trustee holds `values`, of `owner`'s.
    pub fn new(values: &Values, owner: Digest, resource_revision: String) -> Self {
        let tuple = values::parse::<Vec<Tuple>>(values, TUPLES).and_then(|tuples| tuples.first().copied());
        let approved = tuple.map(|tuple| {
            let mut pcrs = Pcrs::default();
            for id in PCRS.into_iter().chain([UKI_ADDITIONS]) {
                pcrs[usize::from(id)] = tuple.get(id).unwrap_or_default();
            }
            pcrs
        });
        let mut other = approved.unwrap_or_default();
        (other[0], other[1], other[4]) = (policy::attestation_revision(), owner, Digest::of("no image boots to this"));
        for (pcr, name) in other[FIRST_TESTED_PCR..].iter_mut().zip(NAMES) {
            *pcr = values.get(name).map(Digest::of).unwrap_or_default();
        }
        Self { approved, other, resource_revision }
    }
}

/// All that one test saw. While that stays the same, nothing has to be read again.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Observation {
    /// Whether Trustee takes our admin token.
    pub takes_token: bool,
    /// What it made of the test, or why that could not be run.
    pub results: Result<TestResults, Finding>,
}

/// What Trustee made of the test.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TestResults {
    /// Its attestation result for the approved combination.
    pub approved: Option<Claims>,
    /// Its attestation result for the other.
    pub other: Claims,
    /// Its answer to a request for a resource.
    pub resource: Answer,
    /// Whether its resource policy answers to the expected revision.
    pub has_resource_revision: bool,
}

impl Observation {
    fn shows(&self, check: impl FnOnce(&TestResults) -> bool) -> bool {
        self.results.as_ref().is_ok_and(check)
    }

    /// Whether the attestation policy answers to our revision.
    pub fn recognises_policy(&self) -> bool {
        self.shows(|results| matches!(results.other.get(VALUES_CLAIM), Some(APPROVED | REFUSED)))
    }

    /// Whether Trustee holds exactly the expected values, of the expected owner.
    pub fn proves_values(&self) -> bool {
        self.shows(|results| results.other.get(VALUES_CLAIM) == Some(APPROVED))
    }

    /// Whether the attestation policy is ours, and judged both quotes as ours does.
    pub fn proves_attestation_policy(&self) -> bool {
        let judges = |claims: &Claims, pcrs| {
            !claims.is_affirming && claims.get(PCR_CLAIM) == Some(pcrs) && claims.get(KEY_CLAIM) == Some(UNKNOWN_KEY)
        };
        self.recognises_policy()
            && self.shows(|results| {
                judges(&results.other, REFUSED) && results.approved.iter().all(|claims| judges(claims, APPROVED))
            })
    }

    /// Whether the resource policy has the expected revision, and refused the test.
    pub fn proves_resource_policy(&self) -> bool {
        self.shows(|results| results.resource == Answer::Denied && results.has_resource_revision)
    }

    /// Whether Trustee would have served the test a secret.
    pub fn admits_strangers(&self) -> bool {
        self.shows(|results| results.resource == Answer::Allowed)
    }
}

/// Runs the test. It is an error if Trustee does not answer at all.
pub async fn run(kbs: &Kbs, expectation: &Expectation) -> Result<Observation, Finding> {
    let takes_token = kbs.takes_token().await?;
    let mut attempts = 1;
    loop {
        match attest(kbs, expectation).await {
            Err(why) if why.reason == Reason::TrusteeHung => return Err(why),
            Err(_) if attempts < ATTEMPTS => attempts += 1,
            results => return Ok(Observation { takes_token, results }),
        }
    }
}

async fn attest(kbs: &Kbs, expectation: &Expectation) -> Result<TestResults, Finding> {
    let key = key().await?;
    let session = async |pcrs: &Pcrs| -> Result<(Session, Claims), Finding> {
        let session = kbs.open_session().await?;
        let claims = kbs.attest(&session, &key.evidence(&session.nonce, pcrs).map_err(|_| no_key())?).await?;
        Ok((session, claims))
    };
    let other = session(&expectation.other).await?;
    let approved = match &expectation.approved {
        Some(pcrs) => Some(session(pcrs).await?),
        None => None,
    };
    // The session that lacks only a trusted key is the one most likely to be served.
    let (best, _) = approved.as_ref().unwrap_or(&other);
    let resource = kbs.ask_for(best, &format!("default/handover-test/{}", Digest::of(&best.nonce))).await?;
    let revision = kbs.ask_for(best, &format!("handover-policy/{}", expectation.resource_revision)).await?;
    Ok(TestResults {
        approved: approved.map(|(_, claims)| claims),
        other: other.1,
        resource,
        has_resource_revision: revision == Answer::Allowed,
    })
}

async fn key() -> Result<&'static ThrowawayKey, Finding> {
    static KEY: tokio::sync::OnceCell<ThrowawayKey> = tokio::sync::OnceCell::const_new();
    let generate = async || tokio::task::spawn_blocking(ThrowawayKey::generate).await.ok()?.ok();
    KEY.get_or_try_init(async || generate().await.ok_or_else(no_key)).await
}

fn no_key() -> Finding {
    Reason::TestInconclusive.because("cannot make or use an RSA key")
}

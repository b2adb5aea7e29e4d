//! Decides whether an image needs a prediction, and what its status is afterwards.

use std::time::Duration;

use handover_common::conditions::{self, Conditions, READY, RECONCILING, STALLED};
use handover_runtime::{calls::throttled_for, output::causes};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use crate::{
    api::{ApprovedImage, ApprovedImageStatus, BootPlatform, COMMITTED, RejectedLogin},
    boot::{Refusal, chain::Chain, event::Digest, machine::Machine, quirks::Overrides, refuse},
    image::{
        self,
        layout::{File, Layout},
    },
    prediction::Prediction,
    status::{self, Reason, Verdict},
};

/// After this many attempts, a passing failure is reported as a lasting one. The attempts go on.
const PATIENCE: u32 = 5;
/// etcd takes an object of 1.5 MiB, and a status that cannot be stored could not say so.
const MAX_STORED: usize = 1 << 20;

/// The name of each of an image's `platformRefs`, or else of the default platform if there is one, and what was found.
pub type Platforms = Vec<(String, Option<BootPlatform>)>;

/// What to do about an image.
#[derive(Debug, PartialEq)]
pub enum Plan {
    /// The stored values stand.
    Keep,
    /// Nothing can be computed until a platform is mended.
    Wait(Verdict),
    /// Predict for these machines.
    Predict(Job),
}

/// A prediction to be made.
#[derive(Debug, PartialEq)]
pub struct Job {
    /// The digest of all that it depends on.
    pub inputs: Digest,
    /// The machines, each with its platform's name.
    pub machines: Vec<(Option<String>, Machine)>,
}

impl Job {
    /// Makes it.
    pub fn compute(&self, layout: Layout, overrides: &Overrides) -> Result<Computed, Refusal> {
        let mut predictions = Vec::new();
        for (platform, machine) in &self.machines {
            let on_platform = |why: Refusal| match platform {
                Some(name) => Refusal(format!("on BootPlatform {name}: {why}")),
                None => why,
            };
            predictions.extend(Prediction::all(&layout, platform.as_deref(), machine, overrides).map_err(on_platform)?);
        }
        if json!(predictions).to_string().len() > MAX_STORED {
            refuse!("its values take over {MAX_STORED} bytes: divide its platformRefs among several ApprovedImages");
        }
        Ok(Computed { inputs: self.inputs, chain: layout.chain, files: layout.files, predictions })
    }
}

/// A prediction that was made.
#[derive(Clone, PartialEq)]
pub struct Computed {
    /// The digest of all that it depends on.
    pub inputs: Digest,
    /// The chain.
    pub chain: Chain,
    /// Its files.
    pub files: Vec<File>,
    /// The values.
    pub predictions: Vec<Prediction>,
}

/// Why there is none.
#[derive(Clone, PartialEq)]
pub struct Failure {
    /// The cause.
    pub why: Verdict,
    /// The least wait before another attempt, or `None` if the image will never do.
    pub wait: Option<Duration>,
}

impl Failure {
    /// A failed read from the apiserver, which may ask for a pause.
    pub fn unread(what: &str, error: &kube::Error) -> Self {
        let why = Reason::ReadFailed.unless_throttled(error).because(format!("cannot read {what}: {}", causes(error)));
        Self { why, wait: Some(throttled_for(error).unwrap_or_default()) }
    }

    /// The same, as it is reported at this attempt.
    #[must_use]
    pub fn at_attempt(mut self, attempts: u32) -> Self {
        if self.why.reason == Reason::RegistryUnavailable && attempts < PATIENCE {
            self.why.reason = Reason::Computing;
        }
        self
    }
}

impl From<Verdict> for Failure {
    fn from(why: Verdict) -> Self {
        Self { why, wait: Some(Duration::ZERO) }
    }
}

impl From<Refusal> for Failure {
    fn from(Refusal(why): Refusal) -> Self {
        Self { why: Reason::ComputationFailed.because(why), wait: None }
    }
}

impl From<image::Error> for Failure {
    fn from(error: image::Error) -> Self {
        match error {
            image::Error::Passing(why) => Reason::RegistryUnavailable.because(why).into(),
            image::Error::RateLimited(why, wait) => Self { why: Reason::RateLimited.because(why), wait: Some(wait) },
            image::Error::LoginRejected(why) => {
                let wait = "A rejected login gets another try when its Secret changes, or else within an hour";
                Reason::LoginRejected.because(format!("{why}. {wait}")).into()
            }
            image::Error::Unavailable(why) => Reason::ComputationFailed.because(why).into(),
            image::Error::AddressRefused(_) => Reason::AddressRefused.because(error.to_string()).into(),
            image::Error::Large => Reason::Computing.because(error.to_string()).into(),
            image::Error::Refused(why) => why.into(),
        }
    }
}

/// What became of a plan.
#[derive(Clone, PartialEq)]
pub enum Progress {
    /// The stored values stand.
    Kept,
    /// Nothing can be computed now.
    Waiting(Verdict),
    /// The image waits for its turn.
    Queued,
    /// It is being read.
    Started,
    /// That failed, and these logins were rejected.
    Failed(Failure, Vec<RejectedLogin>),
    /// There are new values.
    Done(Computed),
}

/// Decides what to do about an image.
pub fn plan(image: &ApprovedImage, platforms: &Platforms) -> Plan {
    let mut machines = Vec::new();
    for (name, platform) in platforms {
        match platform.as_ref().map(|platform| platform.spec.machine()) {
            Some(Ok(machine)) => machines.push((Some(name.clone()), machine)),
            Some(Err(why)) => {
                return Plan::Wait(Reason::InvalidPlatform.because(format!("BootPlatform {name}: {why}")));
            }
            None => return Plan::Wait(Reason::PlatformNotFound.because(format!("there is no BootPlatform {name}"))),
        }
    }
    let spec = &image.spec;
    let specs: Vec<_> = platforms.iter().flat_map(|(_, p)| p).map(|p| (p.name_any(), &p.spec)).collect();
    let inputs = Digest::of(json!([crate::VERSION, spec.image, spec.chain, spec.overrides, specs]).to_string());

    let sound = image.predictions().next().is_some() && image.predictions().all(Prediction::is_sound);
    let current = image.status.as_ref().is_some_and(|status| status.inputs == Some(inputs))
        && image.predictions().any(|prediction| !prediction.imported);
    // Imported values are what nodes pass with today, and their image may be out of our reach.
    let imported_suffice = image.keeps_imported()
        && image.predictions().all(|prediction| prediction.imported)
        && (spec.platform_refs.is_empty() && spec.chain.is_none() && spec.overrides.is_none())
        && machines.iter().all(|(_, machine)| machine.variables.is_none());
    if sound && (current || imported_suffice) {
        return Plan::Keep;
    }
    if machines.is_empty() {
        machines.push((None, Machine::default()));
    }
    Plan::Predict(Job { inputs, machines })
}

/// The status after `progress`. Values that are stored stay until new ones take their place.
pub fn status(image: &ApprovedImage, progress: Progress, now: Timestamp) -> ApprovedImageStatus {
    let mut status = image.status.clone().unwrap_or_default();
    // A failed read does not take back the refusal of an image.
    if matches!(&progress, Progress::Waiting(why) if why.reason.is_unknown())
        && conditions::is_true(&status.conditions, STALLED)
        && status.observed_generation == image.metadata.generation
    {
        return status;
    }
    let before: Vec<Prediction> = status.predictions().cloned().collect();
    let wanted = |old: &&Prediction| old.imported && old.is_sound() && image.keeps_imported();
    let committed = Ok(Reason::ImageCommitted.because("the values are stored in the status"));
    let (committed, activity) = match progress {
        Progress::Kept => {
            status.set_predictions(before.iter().filter(|old| !old.imported || wanted(old)).cloned().collect());
            (committed, None)
        }
        Progress::Done(Computed { inputs, chain, files, mut predictions }) => {
            predictions.extend(before.iter().filter(wanted).cloned());
            status.set_predictions(predictions);
            (status.inputs, status.chain, status.files) = (Some(inputs), Some(chain), files);
            status.rejected_logins.clear();
            (committed, None)
        }
        Progress::Waiting(verdict) => (Err(verdict), None),
        Progress::Started => (Err(Reason::Computing.because("reading the image")), Some(RECONCILING)),
        Progress::Queued => {
            (Err(Reason::Computing.because("waiting for its turn, while other images are read")), Some(RECONCILING))
        }
        Progress::Failed(Failure { why, wait }, rejected) => {
            status.rejected_logins = rejected;
            match (wait, why.reason) {
                (None, _) => (Err(why), Some(STALLED)),
                (_, Reason::LoginRejected) => (Err(why), Some(RECONCILING)),
                (_, reason) => (Err(reason.because(format!("{}; trying again", why.message))), Some(RECONCILING)),
            }
        }
    };
    let committed = committed.map_err(|Verdict { reason, message }| {
        reason.because(if before.is_empty() { message } else { format!("{message}; the earlier values stay approved") })
    });

    let generation = image.metadata.generation;
    let settled = before.iter().eq(status.predictions())
        && conditions::is_true(&status.conditions, COMMITTED)
        && conditions::find(&status.conditions, READY).is_some_and(|ready| ready.observed_generation == generation);
    status.observed_generation = generation;
    let conditions = &mut Conditions::new(&mut status.conditions, generation, now);
    status::set(conditions, COMMITTED, &committed);
    for type_ in [RECONCILING, STALLED] {
        match &committed {
            Err(why) if activity == Some(type_) => _ = conditions.set(type_, true, &why.reason.word(), &why.message),
            _ => _ = conditions.remove(type_),
        }
    }
    // Only the publisher turns Ready on.
    match committed {
        Ok(_) if settled => {}
        Ok(_) => status::set(conditions, READY, &Err(Reason::Publishing.because("not yet proven to be in Trustee"))),
        failed => status::set(conditions, READY, &failed),
    }
    status
}

//! Decides whether an image needs a prediction, and what its status is afterwards.

use handover_common::conditions::{self, Conditions, READY, RECONCILING, STALLED};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use crate::{
    api::{ApprovedImage, ApprovedImageStatus, BootPlatform, COMMITTED},
    boot::{chain::Chain, event::Digest, machine::Machine},
    image::{self, layout::File},
    prediction::Prediction,
    status::{self, Reason, Verdict},
};

/// After this many attempts, a passing failure is reported as a lasting one. The attempts go on.
const PATIENCE: u32 = 5;

/// An image, and what was found for each of its `platformRefs`, or else the default platform if there is one.
pub struct Snapshot {
    /// The image.
    pub image: ApprovedImage,
    /// Each platform's name, and the platform if it exists.
    pub platforms: Vec<(String, Option<BootPlatform>)>,
}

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

/// A prediction that was made.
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

/// What became of a plan.
pub enum Progress {
    /// The stored values stand.
    Kept,
    /// See [`Plan::Wait`].
    Waiting(Verdict),
    /// The image is about to be read.
    Started,
    /// It was not, for the last so many attempts.
    Failed(image::Error, u32),
    /// There are new values.
    Done(Computed),
}

/// Decides what to do about an image.
pub fn plan(Snapshot { image, platforms }: &Snapshot) -> Plan {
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
            (committed, None)
        }
        Progress::Waiting(verdict) => (Err(verdict), None),
        Progress::Started => (Err(Reason::Computing.because("reading the image")), Some(RECONCILING)),
        Progress::Failed(image::Error::Refused(why), _) => {
            (Err(Reason::ComputationFailed.because(why.0)), Some(STALLED))
        }
        Progress::Failed(why, attempts) => {
            let passing = matches!(why, image::Error::Passing(_)) && attempts < PATIENCE;
            let reason = if passing { Reason::Computing } else { Reason::ComputationFailed };
            (Err(reason.because(format!("{why}; trying again"))), Some(RECONCILING))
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
            Err(why) if activity == Some(type_) => status::set(conditions, type_, &Ok(why.clone())),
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

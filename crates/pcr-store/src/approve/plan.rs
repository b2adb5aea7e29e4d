//! Decides whether an image needs a prediction.
//!
//! Stored values stay while they replay and were computed from the present spec, platforms and version of pcr-store.
//! Imported values stay until the image or a platform asks for more than they check.

use handover_common::conditions::Because;
use kube::ResourceExt;
use serde_json::json;

use super::{
    progress::{Computed, Failure},
    snapshot::Snapshot,
};
use crate::{
    api::{Finding, Reason},
    boot::{
        Refusal, event::Digest, layout::Layout, machine::Machine, prediction::Prediction, quirks::Overrides, refuse,
    },
};

/// etcd takes an object of 1.5 MiB, and a status that cannot be stored could not say so.
const MAX_STORED: usize = 1 << 20;

/// What to do about an image.
#[derive(PartialEq)]
pub enum Plan {
    /// The stored values stay.
    Keep,
    /// The platforms cannot be read, so a prediction that is under way goes on.
    Unknown(Failure),
    /// Nothing can be computed until a platform is corrected.
    Wait(Finding),
    /// Predict for these machines.
    Predict(Job),
}

pub fn plan(Snapshot { image, platforms }: &Snapshot) -> Plan {
    let platforms = match platforms {
        Ok(platforms) => platforms,
        Err(error) => return Plan::Unknown(Failure::unread("its BootPlatforms", error)),
    };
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

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::{
        api::{ApprovedImage, BootPlatform, IMPORTED},
        boot::event::{Event, Pcr},
    };

    fn decide(image: &ApprovedImage, platform: Option<Value>) -> Plan {
        let platform = platform.map(|spec| BootPlatform::new("default", serde_json::from_value(spec).unwrap()));
        plan(&Snapshot { image, platforms: Ok(vec![("default".to_owned(), platform)]) })
    }

    #[test]
    fn values_are_predicted_again_only_when_what_they_rest_on_has_changed() {
        let (plain, with_keys) = (json!({"secureBoot": true}), json!({"secureBoot": false, "variables": {}}));
        let new = ApprovedImage::new("os", Default::default());
        let Plan::Predict(Job { inputs, .. }) = decide(&new, Some(plain.clone())) else { panic!("nothing to do") };
        let stored = |imported: bool, is_damaged: bool| {
            let (mut image, mut pcr) = (new.clone(), Pcr::from_events(4, &[Event::new(4, "Shim", "", inputs)]));
            pcr.value = if is_damaged { Digest::default() } else { pcr.value };
            image.annotations_mut().extend(imported.then(|| (IMPORTED.to_owned(), "true".to_owned())));
            let status = image.status.get_or_insert_default();
            status.first = Prediction { pcrs: vec![pcr], imported, ..Prediction::default() };
            status.inputs = (!imported).then_some(inputs);
            image
        };
        for (case, image, platform, expected) in [
            ("nothing has changed", stored(false, false), Some(&plain), "keep"),
            ("the platform has changed", stored(false, false), Some(&with_keys), "predict"),
            ("the events do not replay", stored(false, true), Some(&plain), "predict"),
            ("imported values suffice", stored(true, false), Some(&plain), "keep"),
            ("imported values do not check PCR 7", stored(true, false), Some(&with_keys), "predict"),
            ("the platform is missing", stored(false, false), None, "PlatformNotFound"),
            (
                "the platform is damaged",
                new.clone(),
                Some(&json!({"secureBoot": true, "mokList": "!"})),
                "InvalidPlatform",
            ),
        ] {
            let found = match decide(&image, platform.cloned()) {
                Plan::Keep => "keep".to_owned(),
                Plan::Predict(_) => "predict".to_owned(),
                Plan::Wait(why) | Plan::Unknown(Failure { why, .. }) => why.reason.word(),
            };
            assert_eq!(found, expected, "{case}");
        }
    }
}

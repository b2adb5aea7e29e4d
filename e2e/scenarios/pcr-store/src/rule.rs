//! The safety rule.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Result, ensure};
use handover_common::finalizer;
use handover_lab::TestEnv;
use handover_runtime::lock;
use pcr_store::{
    api::{ApprovedImage, AttestationKey, FINALIZER, IMPORTED},
    boot::prediction::Prediction,
    trustee::values::ACCESS,
};
use serde_json::{Value, json};

use crate::{
    fixture::{GROUP, condition, message, pcr},
    verifier::Verifier,
};

/// What it knows of a run.
#[derive(Default)]
pub struct Ledger {
    pub verifier: OnceLock<Arc<Verifier>>,
    /// The last PCR 4 that was seen of each image, by UID.
    seen: Mutex<BTreeMap<String, String>>,
    /// By reference: the PCR 4 that the verifier held, and the approvals that it was last seen to stand on.
    supported: Mutex<BTreeMap<String, (String, BTreeSet<String>)>>,
    pub excused: AtomicBool,
}

/// Stored values replay and are held by the finalizer. An image is Ready only while the verifier holds its value, and
/// is gone only once the verifier does not. A key is Ready only while the verifier holds it, and reserves its paths.
/// Nothing that is approved is withdrawn, and every status is plain text that names its true cause.
pub async fn rule(env: &TestEnv) -> Result<()> {
    let ledger = env.state::<Ledger>();
    let Some(verifier) = ledger.verifier.get() else { return Ok(()) };
    if !ledger.excused.load(Ordering::SeqCst) {
        keys_are_as_they_say(env, verifier).await?;
    }
    let images = env.objects(&format!("{GROUP}/approvedimages"));
    let (before, stored, after) = (images.list().await?, verifier.our_pcr4().await, images.list().await?);
    let stored = stored.ok().filter(|_| lock(&verifier.running).is_some());
    let has_default = env.objects(&format!("{GROUP}/bootplatforms")).find("default").await?.is_some();
    let trustees = env.objects(&format!("{GROUP}/trustees")).list().await?;
    after.iter().chain(&trustees).try_for_each(status_is_plain_and_true)?;
    let mut seen = lock(&ledger.seen);
    for value in &after {
        let image: ApprovedImage = serde_json::from_value(value.clone())?;
        ensure!(image.predictions().all(Prediction::is_sound), "stored events do not replay: {value}");
        if image.predictions().next().is_some() {
            ensure!(finalizer::has(&image.metadata, FINALIZER), "values are stored without the finalizer: {value}");
            seen.insert(image.metadata.uid.unwrap_or_default(), pcr(value, 4));
        }
    }
    // Only a reading between two equal lists can be judged, and only from a verifier that runs and holds something.
    let (Some(stored), true) = (stored, before == after && !ledger.excused.load(Ordering::SeqCst)) else {
        return Ok(());
    };
    for image in after.iter().filter(|image| image["metadata"]["deletionTimestamp"].is_null()) {
        let is_ready = condition(image, "Ready")["status"] == "True";
        ensure!(
            !is_ready || stored.contains(&pcr(image, 4)),
            "{} is Ready, but not in Trustee",
            image["metadata"]["name"]
        );
    }
    nothing_approved_is_withdrawn(&ledger, &after, &stored, has_default)?;
    // A withdrawn image's value may rightly live on as a mixed state of two others, but not of fewer.
    for value in seen.values().filter(|_| after.len() < 2) {
        let approved = after.iter().any(|image| pcr(image, 4) == *value);
        ensure!(approved || !stored.contains(value), "an image is gone, but Trustee still holds {value}");
    }
    Ok(())
}

async fn keys_are_as_they_say(env: &TestEnv, verifier: &Verifier) -> Result<()> {
    let keys = env.objects(&format!("{GROUP}/attestationkeys"));
    let before = keys.list().await?;
    before.iter().try_for_each(status_is_plain_and_true)?;
    // Only a verifier that holds all of it can be judged: one that has restarted is being filled again.
    let (Ok(stored), Ok(Some(access))) = (verifier.our_keys().await, verifier.storage.value(ACCESS)) else {
        return Ok(());
    };
    for value in keys.list().await?.into_iter().filter(|key| before.contains(key)) {
        // An imported key is withdrawn by a change to its original, which its own generation does not show.
        if value["metadata"]["annotations"][IMPORTED].is_string() {
            continue;
        }
        let (key, ready): (AttestationKey, _) = (serde_json::from_value(value.clone())?, condition(&value, "Ready"));
        let is_current = ready["observedGeneration"] == value["metadata"]["generation"];
        let Some(claim) = value["status"]["akPublic"].as_str().filter(|_| is_current) else { continue };
        if ready["status"] != "True" {
            let must_stay = ready["status"] == "Unknown" && key.metadata.deletion_timestamp.is_none();
            ensure!(!must_stay || stored.iter().any(|it| it == claim), "{value} was withdrawn while we could not tell");
            continue;
        }
        let has =
            |list: &Value| key.resources().iter().all(|it| list.as_array().is_some_and(|all| all.contains(&json!(it))));
        let is_stored = stored.iter().any(|it| it == claim) && has(&access["keys"][claim]) && has(&access["reserved"]);
        ensure!(is_stored, "{} is Ready, but not in Trustee", value["metadata"]["name"]);
    }
    Ok(())
}

/// A value that was published stays for as long as its image is approved without a gap, under any name, and whatever
/// its conditions say.
fn nothing_approved_is_withdrawn(
    ledger: &Ledger,
    images: &[Value],
    stored: &[String],
    has_default: bool,
) -> Result<()> {
    let approvals = |reference: &str, value: &str| -> BTreeSet<String> {
        let approves = |image: &&Value| {
            image["spec"]["image"] == reference
                && (image["metadata"]["deletionTimestamp"].is_null() && condition(image, "Stalled").is_null())
                && (has_default || image["spec"]["platformRefs"].is_array())
                && ["", value].contains(&pcr(image, 4).as_str())
        };
        images
            .iter()
            .filter(approves)
            .map(|it| format!("{}{}", it["metadata"]["uid"], it["metadata"]["generation"]))
            .collect()
    };
    let mut supported = lock(&ledger.supported);
    supported.retain(|reference, (value, before)| {
        let now = approvals(reference, value);
        !std::mem::replace(before, now).is_disjoint(before)
    });
    for (reference, (value, _)) in supported.iter() {
        ensure!(stored.contains(value), "{reference} is approved, and its values were withdrawn");
    }
    for image in
        images.iter().filter(|it| condition(it, "Ready")["status"] == "True" && it["status"]["imported"].is_null())
    {
        let (reference, value) = (image["spec"]["image"].as_str().unwrap_or_default(), pcr(image, 4));
        let approvals = approvals(reference, &value);
        supported.insert(reference.to_owned(), (value, approvals));
    }
    Ok(())
}

/// No status has a control character, or blames Trustee or a list for a lost Lease or a refused finalizer.
fn status_is_plain_and_true(object: &Value) -> Result<()> {
    fn is_plain(value: &Value) -> bool {
        match value {
            Value::String(text) => !text.contains(char::is_control),
            Value::Array(all) => all.iter().all(is_plain),
            Value::Object(all) => all.values().all(is_plain),
            _ => true,
        }
    }
    ensure!(is_plain(&object["status"]), "a status has a control character: {object}");
    let (reason, text) = (&condition(object, "Ready")["reason"], message(object, "Ready"));
    ensure!(!text.contains("the Lease") || reason == "LeaseLost", "the reason is not the cause: {object}");
    ensure!(!text.contains("its finalizer") || reason != "ListFailed", "the reason is not the cause: {object}");
    Ok(())
}

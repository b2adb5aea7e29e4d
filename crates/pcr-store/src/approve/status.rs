//! An image's values, its condition `Committed`, and the Event when that changes.

use handover_common::conditions::{self, Because, Conditions, READY, RECONCILING, STALLED};
use handover_runtime::{
    clock,
    process::{EventType, Manager},
};
use jiff::Timestamp;
use kube::Resource;

use super::progress::{Computed, Failure, Progress};
use crate::{
    api::{ApprovedImage, ApprovedImageStatus, COMMITTED, Finding, Reason, set_condition},
    boot::prediction::Prediction,
    cluster::Writer,
};

pub async fn report(manager: &Manager, image: &ApprovedImage, progress: Progress, writer: &mut Writer<'_>) {
    let status = status(image, progress, clock::now());
    let before = image.status.as_ref().and_then(|status| conditions::find(&status.conditions, COMMITTED));
    let Some(now) = conditions::find(&status.conditions, COMMITTED).cloned() else { return };
    let is_news = Reason::of(&now) != Some(Reason::Computing) && before.is_none_or(|old| old.reason != now.reason);
    if writer.store(image, status, &now).await && is_news {
        let type_ = if now.status == "True" { EventType::Normal } else { EventType::Warning };
        manager.event(image.object_ref(&()), type_, &now.reason, &now.message).await;
    }
}

/// The status after `progress`. Values that are stored stay until new ones take their place.
fn status(image: &ApprovedImage, progress: Progress, now: Timestamp) -> ApprovedImageStatus {
    let mut status = image.status.clone().unwrap_or_default();
    // A failed read does not take back the refusal of an image.
    if matches!(&progress, Progress::Waiting(why) if why.reason.is_unknown())
        && conditions::is_true(&status.conditions, STALLED)
        && status.observed_generation == image.metadata.generation
    {
        return status;
    }
    let before: Vec<Prediction> = status.predictions().cloned().collect();
    let stays = |old: &&Prediction| old.imported && old.is_sound() && image.keeps_imported();
    let committed = Ok(Reason::ImageCommitted.because("the values are stored in the status"));
    let (committed, activity) = match progress {
        Progress::Kept => {
            status.set_predictions(before.iter().filter(|old| !old.imported || stays(old)).cloned().collect());
            (committed, None)
        }
        Progress::Done(Computed { inputs, chain, files, mut predictions }) => {
            predictions.extend(before.iter().filter(stays).cloned());
            status.set_predictions(predictions);
            (status.inputs, status.chain, status.files) = (Some(inputs), Some(chain), files);
            status.rejected_logins.clear();
            (committed, None)
        }
        Progress::Waiting(why) => (Err(why), None),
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
    let committed = committed.map_err(|Finding { reason, message }| {
        reason.because(if before.is_empty() { message } else { format!("{message}; the earlier values stay approved") })
    });

    let generation = image.metadata.generation;
    let settled = before.iter().eq(status.predictions())
        && conditions::is_true(&status.conditions, COMMITTED)
        && conditions::find(&status.conditions, READY).is_some_and(|ready| ready.observed_generation == generation);
    status.observed_generation = generation;
    let conditions = &mut Conditions::new(&mut status.conditions, generation, now);
    set_condition(conditions, COMMITTED, &committed);
    for type_ in [RECONCILING, STALLED] {
        match &committed {
            Err(why) if activity == Some(type_) => _ = conditions.set(type_, true, &why.reason.word(), &why.message),
            _ => _ = conditions.remove(type_),
        }
    }
    // Only the publisher turns Ready on.
    match committed {
        Ok(_) if settled => {}
        Ok(_) => set_condition(
            conditions,
            READY,
            &Err(Reason::Publishing.because("the values are not yet confirmed in Trustee")),
        ),
        failed => set_condition(conditions, READY, &failed),
    }
    status
}

//! Writes the images of a plan.

use anyhow::{Context as _, Result, ensure};
use handover_common::finalizer::Edit;
use handover_runtime::calls::{is_lost_race, status_code, store_status};
use kube::{ResourceExt, api::PostParams};

use super::record::{ImportRecord, save};
use crate::{
    api::{ApprovedImage, ApprovedImageSpec, FINALIZER, IMPORTED, Past},
    boot::prediction::Prediction,
    cli::import::{
        context::Context,
        plan::{ImageWrite, Step},
        report::Row,
    },
    cluster,
    upstream::UpstreamImage,
};

/// The controller may write the same status at the same time.
const ATTEMPTS: usize = 10;

/// Adds a row for each image.
pub async fn images(context: &Context, steps: Vec<Step>, mut record: ImportRecord, rows: &mut Vec<Row>) -> Result<()> {
    save(context, &mut record).await?;
    for Step { name, action, detail, write } in steps {
        if let Some(write) = write.filter(|_| !context.dry_run) {
            write_image(context, write, &mut record).await.with_context(|| format!("image {name}"))?;
        }
        rows.push(Row { kind: "ApprovedImage", name, action, detail });
    }
    Ok(())
}

async fn write_image(context: &Context, write: ImageWrite, record: &mut ImportRecord) -> Result<()> {
    match write {
        ImageWrite::Create { name, image, values } => {
            create(context, &name, &image, values.is_some(), record).await?;
            let Some(values) = values else { return Ok(()) };
            fill(context, &name, image.digest(), &values, false).await
        }
        ImageWrite::Fill { name, digest, values, annotate } => fill(context, &name, &digest, &values, annotate).await,
    }
}

/// The record comes first. After a stop in between, an image that is missing may have been created and withdrawn.
async fn create(
    context: &Context,
    name: &str,
    theirs: &UpstreamImage,
    has_values: bool,
    record: &mut ImportRecord,
) -> Result<()> {
    let mut ours =
        ApprovedImage::new(name, ApprovedImageSpec { image: theirs.reference.clone(), ..Default::default() });
    ours.metadata.finalizers = Some(vec![FINALIZER.to_owned()]);
    // Without the annotation, the controller would drop the values again, and no later run would bring them.
    ours.annotations_mut().extend(has_values.then(|| (IMPORTED.to_owned(), "true".to_owned())));
    let digest = theirs.digest().to_owned();
    let before = record.known.0.get(&digest).copied();
    record.known.0.entry(digest.clone()).or_insert(Past::Unknown);
    save(context, record).await?;
    let created = context.api().create(&PostParams::default(), &ours).await;
    match created.as_ref().map_err(|error| status_code(error)) {
        Ok(_) => _ = record.known.0.insert(digest, Past::Approved),
        // Only a refusal shows that nothing was created. A conflict may be with another import.
        Err(Some(code @ 400..500)) if code != 409 && before.is_none() => _ = record.known.0.remove(&digest),
        Err(_) => {}
    }
    let saved = save(context, record).await;
    created?;
    saved
}

/// Adds `values` to whatever the image's status holds.
async fn fill(context: &Context, name: &str, digest: &str, values: &Prediction, annotate: bool) -> Result<()> {
    let api = context.api::<ApprovedImage>();
    let attempt = async || {
        let mut image = api.get(name).await?;
        let is_same = image.digest() == digest && image.metadata.deletion_timestamp.is_none();
        if !is_same || !(annotate || image.keeps_imported()) {
            return Ok(false);
        }
        let edit = Edit::default().with(FINALIZER).annotate(IMPORTED, Some("true".to_owned()));
        if let Some(edited) = edit.apply(&api, &image.metadata, crate::NAME).await? {
            image = edited;
        }
        let mut status = image.status.clone().unwrap_or_default();
        let others = status.predictions().filter(|stored| !stored.imported);
        status.set_predictions(others.chain([values]).cloned().collect());
        // Until the controller has committed the values, nothing may claim that Trustee has them.
        status.conditions.clear();
        match store_status(&api, &image, status, crate::NAME).await {
            Err(kube::Error::Api(gone)) if gone.is_not_found() => {}
            stored => drop(stored?),
        }
        Ok::<_, cluster::Error>(true)
    };
    let mut result = attempt().await;
    for _ in 1..ATTEMPTS {
        if result.as_ref().is_err_and(|error| is_lost_race(error)) {
            result = attempt().await;
        }
    }
    ensure!(result?, "pcr-store's image was changed meanwhile, and did not get the values: run this again");
    Ok(())
}

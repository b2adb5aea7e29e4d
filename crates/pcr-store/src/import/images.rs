//! Writes the images of a plan.

use anyhow::{Context, Result, ensure};
use handover_common::finalizer::Edit;
use handover_runtime::calls::status_code;
use kube::{ResourceExt, api::PostParams};

use super::{
    Import,
    plan::{Step, Write},
    record::Record,
};
use crate::{
    api::{ApprovedImage, ApprovedImageSpec, FINALIZER, IMPORTED, Past},
    prediction::Prediction,
    status,
    upstream::UpstreamImage,
};

/// The controller may write the same status at the same time.
const ATTEMPTS: usize = 10;

impl Import {
    pub(super) async fn images(&mut self, steps: Vec<Step>, mut record: Record) -> Result<()> {
        self.save(&mut record).await?;
        for Step { name, action, detail, write } in steps {
            if let Some(write) = write.filter(|_| !self.dry_run) {
                self.write(write, &mut record).await.with_context(|| format!("image {name}"))?;
            }
            self.note("ApprovedImage", name, action, detail);
        }
        Ok(())
    }

    async fn write(&self, write: Write, record: &mut Record) -> Result<()> {
        match write {
            Write::Create { name, image, values } => {
                self.create(&name, &image, values.is_some(), record).await?;
                let Some(values) = values else { return Ok(()) };
                self.fill(&name, image.digest(), &values, false).await
            }
            Write::Fill { name, digest, values, annotate } => self.fill(&name, &digest, &values, annotate).await,
        }
    }

    /// The record comes first. After a stop in between, an image that is missing may have been created and withdrawn.
    async fn create(&self, name: &str, theirs: &UpstreamImage, has_values: bool, record: &mut Record) -> Result<()> {
        let mut ours =
            ApprovedImage::new(name, ApprovedImageSpec { image: theirs.reference.clone(), ..Default::default() });
        ours.metadata.finalizers = Some(vec![FINALIZER.to_owned()]);
        // Without the annotation, the controller would drop the values again, and no later run would bring them.
        ours.annotations_mut().extend(has_values.then(|| (IMPORTED.to_owned(), "true".to_owned())));
        let digest = theirs.digest().to_owned();
        let before = record.known.0.get(&digest).copied();
        record.known.0.entry(digest.clone()).or_insert(Past::Unknown);
        self.save(record).await?;
        let created = self.api().create(&PostParams::default(), &ours).await;
        match created.as_ref().map_err(|error| status_code(error)) {
            Ok(_) => _ = record.known.0.insert(digest, Past::Approved),
            // Only a refusal shows that nothing was created. A conflict may be with another import.
            Err(Some(code @ 400..500)) if code != 409 && before.is_none() => _ = record.known.0.remove(&digest),
            Err(_) => {}
        }
        let saved = self.save(record).await;
        created?;
        saved
    }

    /// Adds `values` to whatever the image's status holds.
    async fn fill(&self, name: &str, digest: &str, values: &Prediction, annotate: bool) -> Result<()> {
        let api = self.api::<ApprovedImage>();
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
            status::write(&api, &image, status).await?;
            Ok::<_, crate::controller::Error>(true)
        };
        let mut result = attempt().await;
        for _ in 1..ATTEMPTS {
            if result.as_ref().is_err_and(|error| status_code(error) == Some(409)) {
                result = attempt().await;
            }
        }
        ensure!(result?, "ours was changed meanwhile, and did not get the values: run this again");
        Ok(())
    }
}

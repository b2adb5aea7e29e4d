//! Deletes what upstream kept its values in, once Trustee is proven to hold them without it.

use anyhow::{Context, Result, ensure};
use handover_common::conditions::{self, Condition, READY};
use k8s_openapi::api::{batch::v1::Job, core::v1::ConfigMap};
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
};
use serde::Deserialize;

use super::{Action, Import, Row};
use crate::{
    api::{ApprovedImage, AttestationKey},
    trustee::wanted::images::pcr_values,
};

const VALUES: &str = "reference-values.json";
/// Each ConfigMap, with the one key that it may hold if it is to be deleted.
const OLD: [(&str, &str); 3] =
    [("trustee-rv-data", VALUES), ("trustee-data", VALUES), ("image-pcrs", "image-pcrs.json")];

#[derive(Deserialize)]
struct ReferenceValue {
    name: String,
    value: Vec<String>,
}

impl Import {
    /// Deletes the old Jobs, and the old ConfigMaps last.
    pub async fn delete_old(&mut self) -> Result<()> {
        // Only a dry run: importing now would approve again whatever was withdrawn since the cutover.
        let mut survey = Self::new(self.client.clone(), self.namespace.clone(), true);
        survey.run().await?;
        survey.check_handed_over().await.context("nothing was deleted")?;
        let jobs = self.api::<Job>();
        for job in jobs.list_metadata(&ListParams::default().labels("kind=compute-pcrs")).await? {
            if !self.dry_run {
                jobs.delete(&job.name_any(), &DeleteParams::background()).await?;
            }
            self.note("Job", job.name_any(), Action::Delete, "");
        }
        let maps = self.api::<ConfigMap>();
        for (name, key) in OLD {
            let Some(map) = maps.get_opt(name).await? else { continue };
            if map.data.iter().flatten().any(|(other, _)| other != key) {
                self.note("ConfigMap", name.to_owned(), Action::Skip, "it also holds Trustee's configuration");
                continue;
            }
            if !self.dry_run {
                let seen = Preconditions { uid: map.uid(), resource_version: map.resource_version() };
                maps.delete(name, &DeleteParams::default().preconditions(seen)).await?;
            }
            self.note("ConfigMap", name.to_owned(), Action::Delete, "");
        }
        Ok(())
    }

    async fn check_handed_over(&self) -> Result<()> {
        let images = self.api::<ApprovedImage>().list(&ListParams::default()).await?.items;
        let keys = self.api::<AttestationKey>().list(&ListParams::default()).await?.items;
        let is_ready = |list: Option<&Vec<Condition>>| list.is_some_and(|list| conditions::is_true(list, READY));
        let ready_images: Vec<&ApprovedImage> =
            images.iter().filter(|image| is_ready(image.status.as_ref().map(|status| &status.conditions))).collect();
        for row in self.rows.iter().filter(|row| row.action != Action::Skip) {
            let ready = match row.kind {
                "ApprovedImage" => ready_images.iter().any(|image| image.name_any() == row.name),
                "AttestationKey" => (keys.iter()).any(|key| {
                    key.name_any() == row.name && is_ready(key.status.as_ref().map(|status| &status.conditions))
                }),
                _ => true,
            };
            let Row { kind, name, action, detail } = row;
            ensure!(*action != Action::Fail, "{kind} {name} cannot be imported: {detail}");
            ensure!(ready, "{kind} {name} is approved upstream, and ours is missing or not Ready yet");
        }

        let (ours, _) = pcr_values(ready_images.into_iter().flat_map(ApprovedImage::predictions));
        for (map, _) in OLD {
            let Some(text) = self.config_value(map, VALUES).await? else { continue };
            let theirs: Vec<ReferenceValue> =
                serde_json::from_str(&text).with_context(|| format!("cannot read {map}"))?;
            // These two are what upstream's policy checks.
            for ReferenceValue { name, value } in
                theirs.iter().filter(|v| ["tpm_pcr4", "tpm_pcr14"].contains(&&*v.name))
            {
                let published: Vec<String> =
                    serde_json::from_str(ours.get(name.as_str()).map_or("[]", String::as_str))?;
                if let Some(lost) = value.iter().find(|value| !published.contains(value)) {
                    anyhow::bail!("{map} trusts {lost} for {name}, and no Ready image gives that value");
                }
            }
        }
        Ok(())
    }
}

//! Tells the next import of the images that are approved here, before they can be withdrawn.

use anyhow::{Result, ensure};
use handover_common::conditions::Because;
use handover_runtime::output::causes;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};

use crate::{
    api::{Finding, IMPORT_RECORD, ImportHistory, Past, Reason, Trustee},
    publisher::snapshot::Approved,
    upstream::operator::Operator,
};

pub async fn add_images(client: Client, trustee: &Trustee, approved: &Approved) -> Result<(), Finding> {
    if approved.operator == Operator::Absent {
        return Ok(());
    }
    let maps = Api::namespaced(client, &trustee.namespace().unwrap_or_default());
    record(&maps, approved).await.map_err(|error| {
        let why = format!("cannot add to the ConfigMap {IMPORT_RECORD}: {:.500}", causes(error.as_ref()));
        Reason::WriteFailed.unless_throttled(error.as_ref()).because(why)
    })
}

/// Without a record, the import takes nothing for granted.
async fn record(maps: &Api<ConfigMap>, approved: &Approved) -> Result<()> {
    let lacking = |map: &ConfigMap| {
        let before = ImportHistory::from(map);
        let mut known = before.clone();
        known.0.extend(approved.images.iter().map(|image| (image.digest().to_owned(), Past::Approved)));
        known.patch_of(&before)
    };
    let Some(map) = maps.get_opt(IMPORT_RECORD).await? else { return Ok(()) };
    let Some(mut patch) = lacking(&map) else { return Ok(()) };
    patch["metadata"]["resourceVersion"] = map.resource_version().into();
    let stored = maps.patch(IMPORT_RECORD, &PatchParams::default(), &Patch::Merge(patch)).await?;
    ensure!(lacking(&stored).is_none(), "admission has undone the change");
    Ok(())
}

//! Reads and writes the record of what was approved here.

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    ResourceExt,
    api::{Patch, PatchParams, PostParams},
};

use crate::{
    api::{IMPORT_RECORD, IMPORTED, ImportHistory, Past},
    cli::import::{context::Context, plan::is_digest, snapshot::Snapshot},
};

pub struct ImportRecord {
    pub known: ImportHistory,
    stored: Option<ImportHistory>,
}

pub async fn read_record(context: &Context, snapshot: &Snapshot) -> Result<ImportRecord> {
    let map = context.api::<ConfigMap>().get_opt(IMPORT_RECORD).await;
    let stored = map.with_context(|| format!("cannot read {IMPORT_RECORD}"))?.as_ref().map(ImportHistory::from);
    let mut known = stored.clone().unwrap_or_default();
    let is_lost = stored.is_none() && was_in_use(snapshot);
    for digest in snapshot.their_images.iter().map(|it| it.image.digest()).filter(|digest| is_digest(digest)) {
        if snapshot.images.iter().any(|ours| ours.digest() == digest) {
            known.0.insert(digest.to_owned(), Past::Approved);
        } else if is_lost {
            known.0.insert(digest.to_owned(), Past::Unknown);
        }
    }
    Ok(ImportRecord { known, stored })
}

/// Stores the record if it has changed. It is created whole, as an empty one would say that nothing was withdrawn.
pub async fn save(context: &Context, record: &mut ImportRecord) -> Result<()> {
    let (api, patch) = (context.api::<ConfigMap>(), record.known.patch_of(&record.stored.clone().unwrap_or_default()));
    let saved = match (&record.stored, patch) {
        _ if context.dry_run => return Ok(()),
        (Some(_), None) => return Ok(()),
        (Some(_), Some(patch)) => api.patch(IMPORT_RECORD, &PatchParams::default(), &Patch::Merge(patch)).await,
        (None, content) => {
            let mut map: ConfigMap = content.map(serde_json::from_value).transpose()?.unwrap_or_default();
            map.metadata.name = Some(IMPORT_RECORD.to_owned());
            api.create(&PostParams::default(), &map).await
        }
    };
    saved.with_context(|| format!("cannot write the ConfigMap {IMPORT_RECORD}"))?;
    record.stored = Some(record.known.clone());
    Ok(())
}

/// Whether images may have been approved and withdrawn here, with no record or with one that is lost.
fn was_in_use(snapshot: &Snapshot) -> bool {
    !snapshot.images.is_empty()
        || snapshot.keys.iter().any(|key| key.annotations().contains_key(IMPORTED))
        || snapshot.trustees.iter().flat_map(|it| &it.status).any(|status| status.published)
        || snapshot.nodes.keys.iter().any(|key| key.was_imported)
}

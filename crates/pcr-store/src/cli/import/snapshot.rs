//! Reads both sides of a namespace.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result};
use kube::{
    ResourceExt,
    api::{DynamicObject, ListParams},
};

use super::{checks, context::Context, plan::SourceImage, stored};
use crate::{
    api::{ApprovedImage, AttestationKey, BootPlatform, Trustee},
    cluster::Namespaced,
    upstream::{
        KeySecrets, UpstreamCluster, UpstreamImage, UpstreamNodes,
        operator::{LISTS_KEY, LISTS_MAP},
    },
};

pub struct Snapshot {
    pub cluster: Option<UpstreamCluster>,
    pub their_images: Vec<SourceImage>,
    pub nodes: UpstreamNodes,
    pub config: checks::TrusteeConfig,
    /// Upstream's reference values, as JSON.
    pub lists: Option<String>,
    /// Whether the operator keeps its values in ConfigMaps, and one of them has gone.
    pub lacks_maps: bool,
    pub images: Vec<ApprovedImage>,
    pub keys: Vec<AttestationKey>,
    pub platforms: BTreeSet<String>,
    pub trustees: Vec<Trustee>,
}

/// Fails unless the namespace has an operator that pcr-store can work alongside.
pub async fn gather(context: &Context) -> Result<Snapshot> {
    let (clusters, their_images) =
        (context.upstream("TrustedExecutionCluster").await?, context.upstream("ApprovedImage").await?);
    let nodes = UpstreamNodes::read(&context.client, &context.namespace, &mut KeySecrets::default(), |_| true).await?;
    if clusters.is_empty() && their_images.is_empty() && nodes.keys.is_empty() && nodes.machines.is_empty() {
        return Err(checks::wrong_namespace(context).await);
    }
    let config = checks::trustee_config(context.config_value("trustee-data", "kbs-config.toml").await?)?;
    let entries: Option<stored::Entries> = (context.config_value("image-pcrs", "image-pcrs.json").await?)
        .map(|text| serde_json::from_str(&text))
        .transpose()
        .context("image-pcrs.json in ConfigMap image-pcrs is not a JSON object")?;
    let lists = context.config_value(LISTS_MAP, LISTS_KEY).await?;
    let uses_status = their_images.iter().any(|image| stored::in_status(&image.data["status"]).is_some());
    // The operator installs the oldest, and leaves any other alone.
    let cluster = clusters.iter().min_by_key(|it| it.creation_timestamp()).map(UpstreamCluster::from);
    Ok(Snapshot {
        lacks_maps: cluster.is_some() && !uses_status && (entries.is_none() || lists.is_none()),
        cluster,
        their_images: their_images.iter().map(|image| source(image, entries.as_ref())).collect(),
        nodes,
        config,
        lists,
        images: ours(context).await?,
        keys: ours(context).await?,
        platforms: ours::<BootPlatform>(context).await?.iter().map(ResourceExt::name_any).collect(),
        trustees: ours(context).await?,
    })
}

async fn ours<K: Namespaced>(context: &Context) -> Result<Vec<K>> {
    match context.api::<K>().list(&ListParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            anyhow::bail!("this cluster has no kind {}.{}: install pcr-store first", K::kind(&()), K::group(&()))
        }
        listed => Ok(listed.with_context(|| format!("cannot list pcr-store's {}s", K::kind(&())))?.items),
    }
}

fn source(object: &DynamicObject, entries: Option<&stored::Entries>) -> SourceImage {
    let image = UpstreamImage::from(object);
    let in_map = entries.and_then(|all| all.get(&image.name)).map(|entry| stored::prediction(entry, &image.reference));
    let found = [stored::in_status(&object.data["status"]), in_map].into_iter().flatten().min_by_key(Result::is_err);
    SourceImage {
        image,
        values: found.unwrap_or_else(|| Err("it has no values in image-pcrs or in its status".to_owned())),
    }
}

//! Finds out whether the trusted-execution-clusters operator writes to the namespace's Trustee, and what it approves.

use anyhow::{Context, Result};
use handover_runtime::output::causes;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};

use crate::{
    api::Trustee,
    status::{Reason, Verdict},
    trustee::operator::{LISTS_KEY, LISTS_MAP, Operator, PcrLists, Theirs},
    upstream::{self, Nodes, UpstreamImage},
};

const CLUSTER: &str = "TrustedExecutionCluster";
/// The operator makes this Secret in every version whose Trustee has an admin API.
const ADMIN_SECRET: &str = "trustee-auth";

/// Whether it is there, or why that cannot be told.
pub async fn is_there(client: Client, namespace: &str, trustee: Option<&Trustee>) -> Result<bool, Verdict> {
    // It has no key for a managed one.
    if trustee.is_none_or(|it| it.spec.external.is_none()) {
        return Ok(false);
    }
    match upstream::list(client.clone(), namespace, CLUSTER).await {
        Ok(clusters) => Ok(clusters.is_some_and(|all| !all.is_empty())),
        // A list is forbidden before it is found not to exist.
        Err(_) if matches!(upstream::served_as(&client, CLUSTER).await, Ok(None)) => Ok(false),
        Err(error) => Err(unlisted(
            "trusted_aks, tpm_svn and tpm_pcrN are left alone, as upstream's TrustedExecutionClusters cannot be listed",
            &error,
        )),
    }
}

/// What it approves. `nodes` must have been read with every key's Secret.
pub async fn theirs(client: Client, namespace: &str, nodes: &Result<Nodes, Verdict>) -> Result<Theirs, Verdict> {
    let nodes = nodes.as_ref().map_err(Clone::clone)?;
    let images = upstream::list(client.clone(), namespace, "ApprovedImage").await;
    let images = images.map_err(|error| unlisted("upstream's ApprovedImages cannot be listed", &error))?;
    let lists = lists(client, namespace).await.with_context(|| format!("cannot read upstream's values in {LISTS_MAP}"));
    let lists = lists.map_err(|error| {
        Reason::ReadFailed.unless_throttled(error.as_ref()).because(format!("{:.500}", causes(error.as_ref())))
    })?;
    Ok(Theirs::new(images.iter().flatten().map(UpstreamImage::from), &nodes.keys, &nodes.machines, lists))
}

async fn lists(client: Client, namespace: &str) -> Result<Option<PcrLists>> {
    let map = Api::<ConfigMap>::namespaced(client, namespace).get_opt(LISTS_MAP).await?;
    Ok(map.and_then(|map| map.data?.remove(LISTS_KEY)).map(|text| PcrLists::parse(&text)).transpose()?)
}

/// Why `trustee` has no admin key, if its Secret is missing as the operator is too old to make one.
pub fn lacks_admin_api(operator: &Operator, trustee: &Trustee) -> Option<Verdict> {
    let is_theirs = trustee.spec.external.as_ref().is_some_and(|it| it.admin_key_secret_ref.name == ADMIN_SECRET);
    (operator.is_present() && is_theirs).then(|| {
        Reason::NoAdminApi.because(format!(
            "the operator has made no Secret {ADMIN_SECRET}. Unless it is still installing, it is 0.2.2 or older, whose \
             Trustee has no admin API and cannot be taken over. Leave that Trustee as it is: it serves the disk keys"
        ))
    })
}

fn unlisted(what: &str, error: &anyhow::Error) -> Verdict {
    Reason::ListFailed.unless_throttled(error.as_ref()).because(format!("{what}: {:.500}", causes(error.as_ref())))
}

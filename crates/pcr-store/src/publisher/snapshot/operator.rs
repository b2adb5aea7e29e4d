//! Reads what the trusted-execution-clusters operator has in a namespace, and whether it writes to the same Trustee.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result};
use handover_common::conditions::Because;
use handover_runtime::output::causes;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, ResourceExt};

use super::{
    Approved,
    crds::{Crd, recorded},
};
use crate::{
    api::{AttestationKey, Finding, Reason, Trustee},
    publisher::context::Context,
    upstream::{
        self, KeySecrets, UpstreamImage, UpstreamNodes,
        operator::{LISTS_KEY, LISTS_MAP, Operator, PcrLists, Theirs},
    },
};

const CLUSTER: &str = "TrustedExecutionCluster";

/// Upstream's part of a snapshot.
pub struct UpstreamView {
    /// With only the fields that are about upstream.
    pub approved: Approved,
    pub nodes: Result<UpstreamNodes, Finding>,
    /// Whether its keys are to be followed, and their kind is not installed.
    pub lacks_kind: bool,
    pub crds: Vec<(&'static str, Crd)>,
}

impl UpstreamView {
    /// `ours` are the namespace's own keys, which may be copies of upstream's.
    pub async fn read(
        context: &Context,
        namespace: &str,
        active: Option<&Trustee>,
        ours: &[AttestationKey],
        secrets: &mut KeySecrets,
    ) -> Self {
        let (client, mut approved) = (context.manager.client(), Approved::default());
        let follower = active.filter(|trustee| !trustee.spec.ignore_upstream_keys);
        let has_operator = is_there(client.clone(), namespace, active).await;
        let needs_all = follower.is_some() || has_operator == Ok(true);
        let nodes = read_nodes(context, namespace, needs_all, if active.is_some() { ours } else { &[] }, secrets).await;
        match &nodes {
            Ok(nodes) if active.is_some() => {
                (approved.upstream_keys, approved.sees_upstream) = (Ok(nodes.keys.clone()), nodes.has_keys);
                approved.machine_ids = nodes.machines.iter().map(|machine| machine.id.clone()).collect();
            }
            Err(why) if follower.is_some() => approved.upstream_keys = Err(why.clone()),
            _ => {}
        }
        let has_keys = nodes.as_ref().ok().map(|nodes| nodes.has_keys);
        let crds = match follower {
            Some(trustee) => read_crds(context, trustee, ours, has_keys).await,
            None => Vec::new(),
        };
        approved.operator = match has_operator {
            Ok(true) => Operator::Present(theirs(client, namespace, &nodes).await),
            Ok(false) => Operator::Absent,
            Err(why) => Operator::Unknown(why),
        };
        Self { approved, nodes, lacks_kind: follower.is_some() && has_keys == Some(false), crds }
    }
}

/// Its Machines and keys. Without `needs_all`, they are read only for our finalizers and for the copies among `ours`.
async fn read_nodes(
    context: &Context,
    namespace: &str,
    needs_all: bool,
    ours: &[AttestationKey],
    secrets: &mut KeySecrets,
) -> Result<UpstreamNodes, Finding> {
    let client = context.manager.client();
    let copies = BTreeSet::from_iter(ours.iter().filter(|key| upstream::is_copy(key)).map(ResourceExt::name_any));
    let read = async {
        if context.upstream_watches.get().is_none() {
            let matters = needs_all || !copies.is_empty();
            if !matters || upstream::list(client.clone(), namespace, "AttestationKey").await?.is_none() {
                return Ok(UpstreamNodes::default());
            }
            context.upstream_found.notify_one();
        }
        UpstreamNodes::read(&client, namespace, secrets, |name| needs_all || copies.contains(name)).await
    };
    read.await.map_err(|error: anyhow::Error| {
        let message = format!("no key is removed while upstream's cannot be listed: {}", causes(error.as_ref()));
        Reason::ListFailed.unless_throttled(error.as_ref()).because(message)
    })
}

/// The CRDs that its keys go with. One that is missing counts only if keys may have gone with it. `has_keys` is what
/// the list of the keys has shown of their kind.
async fn read_crds(
    context: &Context,
    trustee: &Trustee,
    ours: &[AttestationKey],
    has_keys: Option<bool>,
) -> Vec<(&'static str, Crd)> {
    let (client, mut crds) = (context.manager.client(), Vec::new());
    for name in [upstream::KEYS_CRD].into_iter().chain(upstream::OWNER_CRDS) {
        let (had_it, is_of_keys) = (had_upstream(name, trustee, ours), name == upstream::KEYS_CRD);
        let crd = match has_keys {
            // The status may not have caught up with keys that were published, and only the CRD is sure to show them.
            Some(false) if !had_it && is_of_keys && context.upstream_watches.get().is_some() => {
                match Crd::read(&client, name).await {
                    Crd::Missing => continue,
                    Crd::Installed(_) => Crd::Missing,
                    unknown @ Crd::Unknown(_) => unknown,
                }
            }
            Some(false) if !had_it => continue,
            Some(false) if is_of_keys => Crd::Missing,
            _ => Crd::read(&client, name).await,
        };
        if crd != Crd::Missing || had_it || (is_of_keys && has_keys.is_some()) {
            crds.push((name, crd));
        }
    }
    crds
}

/// Whether `trustee` may hold keys that went with this CRD of upstream's, which is not installed now.
fn had_upstream(crd: &str, trustee: &Trustee, keys: &[AttestationKey]) -> bool {
    let has_copies = || keys.iter().any(|key| upstream::original_of(key).is_some());
    recorded(trustee).contains_key(crd) || (crd == upstream::KEYS_CRD && has_copies())
}

/// Whether it is there, or why that cannot be told.
async fn is_there(client: Client, namespace: &str, trustee: Option<&Trustee>) -> Result<bool, Finding> {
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
async fn theirs(client: Client, namespace: &str, nodes: &Result<UpstreamNodes, Finding>) -> Result<Theirs, Finding> {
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

fn unlisted(what: &str, error: &anyhow::Error) -> Finding {
    Reason::ListFailed.unless_throttled(error.as_ref()).because(format!("{what}: {:.500}", causes(error.as_ref())))
}

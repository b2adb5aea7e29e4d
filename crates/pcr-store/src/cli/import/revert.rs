//! Checks the way back to the operator.

use anyhow::{Context as _, Result, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_runtime::clock;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    advice::LACKS_MAPS,
    context::Context,
    report::Advice,
    snapshot::{self, Snapshot},
};
use crate::{
    api::{ApprovedImage, Trustee},
    boot::event::Digest,
    pem,
    publisher::{
        plan::{
            self, Inherited,
            differences::{
                Ours,
                on_way_back::{self, Difference, Effect, Kind},
            },
        },
        snapshot::Approved,
    },
    upstream::{
        self,
        operator::{LISTS_MAP, PcrLists, Theirs},
    },
};

const NOT_TAKEN_OVER: &str = "pcr-store has not taken over, so the operator's policy may be deciding already. Then \
    going back changes nothing, and whatever you delete upstream denies its nodes at once";

/// What only one side trusts, and the manifests that give upstream what it lacks.
pub async fn check_revert(context: &Context) -> Result<(Vec<Difference>, Advice)> {
    let snapshot = snapshot::gather(context).await?;
    ensure!(snapshot.cluster.is_some(), "{} has no TrustedExecutionCluster to go back to", context.namespace);
    let (nodes, images) = (&snapshot.nodes, snapshot.their_images.iter().map(|it| it.image.clone()));
    let theirs = Theirs::new(images, &nodes.keys, &nodes.machines, lists(&snapshot)?);
    // Without the resource, Trustee holds what one with the defaults would have given it.
    let trustee = match Trustee::active(&snapshot.trustees) {
        Some(trustee) => trustee.clone(),
        None => serde_json::from_value(json!({"metadata": {}, "spec": {}}))?,
    };
    let approved = Approved {
        images: snapshot.images.clone(),
        platforms: snapshot.platforms.clone(),
        keys: snapshot.keys.clone(),
        upstream_keys: Ok(nodes.keys.clone()),
        sees_upstream: nodes.has_keys,
        ..Approved::default()
    };
    // Such an image may be in Trustee from before a restore, with nodes that depend on it.
    let is_unsettled = |it: &&ApprovedImage| it.metadata.deletion_timestamp.is_none() && it.status.is_none();
    if let Some(image) = approved.images.iter().find(is_unsettled) {
        bail!("image {} has no status yet, so its values cannot be compared", image.name_any());
    }
    let desired = plan::desired(&approved, &trustee, &Inherited::default(), clock::now());
    let mut differences = on_way_back::differences(&Ours::new(&approved, &desired), &theirs);

    let mut advice = Advice::default();
    if snapshot.lacks_maps {
        let name = if snapshot.lists.is_none() { LISTS_MAP } else { "image-pcrs" }.to_owned();
        differences.push(Difference { nodes: Effect::Lost, kind: Kind::ConfigMap, name, lacking: None });
        advice.notes.push(LACKS_MAPS.to_owned());
    }
    for difference in &differences {
        advice.manifests.extend(remedy_manifests(context, difference, &snapshot)?);
    }
    if differences.is_empty() {
        advice.notes.push("the operator approves the same images and keys".to_owned());
    } else if !trustee.has_taken_over() {
        advice.notes.push(NOT_TAKEN_OVER.to_owned());
    }
    advice.notes.push(
        "its policy checks only PCRs 4 and 14, requires no key from Azure, and gives each node every secret".to_owned(),
    );
    Ok((differences, advice))
}

/// No manifest takes the name of an object that upstream has.
fn remedy_manifests(
    context: &Context,
    Difference { kind, name, lacking, .. }: &Difference,
    snapshot: &Snapshot,
) -> Result<Vec<Value>> {
    let Some(lacking) = lacking else { return Ok(Vec::new()) };
    let manifest = |kind: &str, name: &str, spec: Value| {
        let metadata = json!({"name": name, "namespace": context.namespace});
        let version = upstream::resource(kind).api_version;
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
    };
    let id = format!("{:.32}", Digest::of(lacking).to_string());
    if *kind == Kind::Image {
        // The operator puts the name into a label.
        let is_usable = name.len() <= 63 && !snapshot.their_images.iter().any(|it| it.image.name == *name);
        let name = if is_usable { name.clone() } else { format!("image-{id}") };
        return Ok(vec![manifest("ApprovedImage", &name, json!({"image": lacking}))]);
    }
    // The operator approves a key for its Machine, and writes a new disk key under that Machine's id. So the id
    // is one under which nothing is stored.
    let public_key = pem::encode("PUBLIC KEY", &STANDARD.decode(lacking)?);
    Ok(vec![
        manifest("Machine", &format!("machine-{id}"), json!({"id": id})),
        manifest("AttestationKey", &format!("ak-{id}"), json!({"publicKey": public_key, "uuid": id})),
    ])
}

fn lists(snapshot: &Snapshot) -> Result<Option<PcrLists>> {
    Ok(match &snapshot.lists {
        Some(text) => Some(PcrLists::parse(text).with_context(|| format!("cannot read the values in {LISTS_MAP}"))?),
        None if snapshot.lacks_maps => None,
        None => {
            let approved = snapshot.their_images.iter().filter(|it| !it.image.is_withdrawn);
            Some(PcrLists::of(approved.flat_map(|it| &it.values)))
        }
    })
}

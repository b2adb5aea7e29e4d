//! Copies upstream's keys.

use anyhow::{Context as _, Result};
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;

use crate::{
    api::{AttestationKey, AttestationKeySpec, IMPORTED, KEY_LABEL, MACHINE, ResourcePattern, WITHDRAWN},
    boot::event::Digest,
    cli::import::{
        context::Context,
        report::{Action, Row},
    },
    rsa_key::ak_public,
    upstream::{self, UpstreamKey},
};

/// Adds a row for each of upstream's keys.
pub async fn keys(context: &Context, keys: &[UpstreamKey], rows: &mut Vec<Row>) -> Result<()> {
    for key in keys {
        let (action, detail) = copy(context, key).await.with_context(|| format!("key {}", key.name))?;
        rows.push(Row { kind: "AttestationKey", name: key.name.clone(), action, detail });
        // Only after the copy exists, as the label without a copy says that the user has deleted it.
        if matches!(action, Action::Import | Action::Unchanged) && !key.was_imported {
            label_secret(context, &key.name).await?;
            let (name, detail) = (key.name.clone(), KEY_LABEL.to_owned());
            rows.push(Row { kind: "Secret", name, action: Action::Label, detail });
        }
    }
    Ok(())
}

async fn copy(context: &Context, key: &UpstreamKey) -> Result<(Action, String)> {
    if let Some(why) = why_not(key) {
        return Ok((Action::Skip, why));
    }
    let claim = match ak_public(&key.public_key) {
        Ok(claim) => claim,
        Err(why) => return Ok((Action::Fail, why.to_string())),
    };
    let api = context.api::<AttestationKey>();
    match api.get_opt(&key.name).await? {
        Some(ours) if ours.metadata.deletion_timestamp.is_some() => {
            return Ok((Action::Skip, "pcr-store's key of that name is being deleted".to_owned()));
        }
        Some(ours) if ours.ak().as_ref() == Some(&claim) => {
            return Ok((Action::Unchanged, String::new()));
        }
        Some(_) => return Ok((Action::Fail, "pcr-store's key of that name holds another key".to_owned())),
        None if key.was_imported => {
            let how = format!("to import it again, remove the label {KEY_LABEL} from its Secret");
            return Ok((Action::Skip, format!("its copy was deleted: {how}")));
        }
        None => {}
    }
    if !context.dry_run {
        api.create(&PostParams::default(), &copy_of(key)).await?;
    }
    let is_edited = ak_public(&key.registered_key) != Ok(claim);
    let detail = if is_edited { "its spec holds another key than its Secret, whose key alone is trusted" } else { "" };
    Ok((Action::Import, detail.to_owned()))
}

async fn label_secret(context: &Context, name: &str) -> Result<()> {
    if !context.dry_run {
        let patch = Patch::Merge(json!({"metadata": {"labels": {KEY_LABEL: "true"}}}));
        let labelled = context.api::<Secret>().patch_metadata(name, &PatchParams::default(), &patch).await;
        labelled.with_context(|| format!("cannot label the Secret {name}"))?;
    }
    Ok(())
}

fn why_not(key: &UpstreamKey) -> Option<String> {
    Some(match key {
        UpstreamKey { trusted: true, .. } => return None,
        _ if key.meta.annotations.as_ref().is_some_and(|all| all.contains_key(WITHDRAWN)) => {
            format!("it was withdrawn here, and has the annotation {WITHDRAWN}")
        }
        UpstreamKey { is_removed: true, .. } => "it or its Machine is being deleted".to_owned(),
        _ if key.public_key.is_empty() => "it is not approved, or has no Secret with a key".to_owned(),
        _ => "its Machine has gone, or has another id than its uuid".to_owned(),
    })
}

fn copy_of(key: &UpstreamKey) -> AttestationKey {
    let spec = AttestationKeySpec { public_key: key.public_key.clone(), resources: None };
    let mut ours = AttestationKey::new(&key.name, spec);
    ours.annotations_mut().insert(IMPORTED.to_owned(), Digest::of(&key.registered_key).to_string());
    let id = key.machine_id.clone().filter(|id| ResourcePattern::of_machine(id).is_some());
    ours.annotations_mut().extend(id.map(|id| (MACHINE.to_owned(), id)));
    // Nodes are still registered and removed upstream, so the copy goes when the original does.
    ours.owner_references_mut().push(OwnerReference {
        api_version: upstream::resource("AttestationKey").api_version,
        kind: "AttestationKey".to_owned(),
        name: key.name.clone(),
        uid: key.uid.clone(),
        ..OwnerReference::default()
    });
    ours
}

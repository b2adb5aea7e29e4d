//! What must hold before anything is written.

use std::collections::BTreeSet;

use anyhow::{Context as _, Error, Result, anyhow, ensure};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams, PostParams},
};

use super::context::Context;
use crate::{api::IMPORT_RECORD, upstream};

const OURS: &str = "attestation.handover.dev";
/// The rights for an import's writes, as verb, group, resource and name. Its reads all come before them.
const RIGHTS: [(&str, &str, &str, Option<&str>); 8] = [
    ("create", "", "configmaps", None),
    ("patch", "", "configmaps", Some(IMPORT_RECORD)),
    ("patch", "", "secrets", None),
    ("create", OURS, "approvedimages", None),
    ("get", OURS, "approvedimages", None),
    ("patch", OURS, "approvedimages", None),
    ("update", OURS, "approvedimages/status", None),
    ("create", OURS, "attestationkeys", None),
];

/// How upstream has configured its Trustee.
pub struct TrusteeConfig {
    pub serves_tls: bool,
    /// Whether it believes an attestation result under whichever key that result names.
    pub trusts_any_signer: bool,
}

/// Refuses a Trustee that takes no admin calls.
///
/// The operator writes this configuration only when it installs, so it tells what Trustee is even after the operator's
/// own image was changed.
pub fn trustee_config(text: Option<String>) -> Result<TrusteeConfig> {
    let config: toml::Table = (text.unwrap_or_default().parse())
        .map_err(|error: toml::de::Error| anyhow!("{}", error.message()))
        .context("kbs-config.toml in ConfigMap trustee-data is not TOML")?;
    let setting = |table: &str, key: &str| config.get(table)?.get(key);
    let mut modes = ["type", "authorization_mode"].into_iter().filter_map(|key| setting("admin", key)?.as_str());
    ensure!(
        !modes.any(|mode| mode == "DenyAll"),
        "this Trustee has no admin API (ConfigMap trustee-data says DenyAll), as operator 0.2.2 and earlier install \
         it, so pcr-store can give it nothing. No released operator upgrades it, and changing the operator's image \
         leaves it as it is. Nothing was changed: keep the operator as it runs. Do not delete the \
         TrustedExecutionCluster to install anew, as that deletes every node's disk key"
    );
    Ok(TrusteeConfig {
        serves_tls: setting("http_server", "certificate").is_some(),
        trusts_any_signer: setting("attestation_token", "insecure_header_jwk") == Some(&true.into()),
    })
}

/// Says that upstream is not in this namespace, and where it is.
pub async fn wrong_namespace(context: &Context) -> Error {
    let (mut found, mut has_failed) = (BTreeSet::new(), false);
    for kind in ["TrustedExecutionCluster", "ApprovedImage"] {
        let api = Api::<DynamicObject>::all_with(context.client.clone(), &upstream::resource(kind));
        match api.list_metadata(&ListParams::default()).await {
            Ok(all) => found.extend(all.iter().filter_map(ResourceExt::namespace)),
            Err(_) => has_failed = true,
        }
    }
    let hint = match (found.is_empty(), has_failed) {
        (false, _) => {
            format!("name its namespace with --namespace. It is in: {}", Vec::from_iter(found).join(", "))
        }
        (true, true) => "name its namespace with --namespace. The other namespaces cannot be listed".to_owned(),
        (true, false) => "nor has any other".to_owned(),
    };
    anyhow!("namespace {} has nothing of the trusted-execution-clusters operator: {hint}", context.namespace)
}

pub async fn check_rights(context: &Context) -> Result<()> {
    let mut missing = Vec::new();
    for (verb, group, path, name) in RIGHTS {
        let mut parts = path.split('/').map(str::to_owned);
        let attributes = ResourceAttributes {
            namespace: Some(context.namespace.clone()),
            verb: Some(verb.to_owned()),
            group: Some(group.to_owned()),
            resource: parts.next(),
            subresource: parts.next(),
            name: name.map(str::to_owned),
            ..ResourceAttributes::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let answer = Api::all(context.client.clone()).create(&PostParams::default(), &review).await;
        if !answer.context("cannot check your rights")?.status.is_some_and(|status| status.allowed) {
            missing.push(format!("{verb} {path}"));
        }
    }
    ensure!(
        missing.is_empty(),
        "nothing was imported, as in {} you may not: {}",
        context.namespace,
        missing.join(", ")
    );
    Ok(())
}

//! A Trustee of our own: every pass applies all its objects anew, so whatever changed, in us or in them, converges.

pub mod keys;
mod objects;
pub mod render;
pub mod rollout;
pub mod tls;

use std::net::IpAddr;

use handover_runtime::{
    clock,
    process::{EventType, Manager},
};
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, PersistentVolumeClaim, Secret, Service},
};
use kube::{Client, Resource, ResourceExt, api::PostParams};
use serde_json::json;

use self::{
    keys::Keys,
    objects::{Objects, failed},
    render::Blueprint,
    rollout::{FAILED, LAST_GOOD, Plan, Rollout},
};
use crate::{
    api::{Managed, TRUSTEE_LABEL, Trustee},
    boot::event::Digest,
    status::{Reason, Verdict},
    trustee::wanted::is_new,
};

/// How it is reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport<'a> {
    /// HTTPS, under a CA that we make.
    Own,
    /// HTTPS, with the TLS Secret of this name.
    Given(&'a str),
    /// Plain HTTP.
    Plain,
}

impl<'a> Transport<'a> {
    /// The one that `spec` asks for.
    pub fn of(spec: &'a Managed) -> Self {
        match &spec.tls_secret_ref {
            Some(secret) => Self::Given(&secret.name),
            None if spec.plain_http => Self::Plain,
            None => Self::Own,
        }
    }
}

/// The name of each of its objects. It is a DNS label, as a Service's must be.
pub fn name(trustee: &Trustee) -> String {
    let own = trustee.name_any();
    if own.len() <= 50 && !own.contains('.') && own.starts_with(|c: char| c.is_ascii_lowercase()) {
        format!("{own}-kbs")
    } else {
        format!("kbs-{:.16}", Digest::of(own).to_string())
    }
}

/// The name of the Deployment in which a new image is tried.
pub fn trial_name(trustee: &Trustee) -> String {
    format!("{}-trial", name(trustee))
}

/// Whether we made `object` under this name for a Trustee. The label tells even after a restore, or that Trustee's
/// deletion. The controller tells if someone has removed the label; a plain owner is how users have their own
/// objects collected.
pub fn owns(name: &str, trustee: &Trustee, object: &impl Resource) -> bool {
    let controller = object.owner_references().iter().find(|owner| owner.controller == Some(true));
    object.labels().get(TRUSTEE_LABEL).is_some_and(|label| label == name)
        || controller.is_some_and(|owner| Some(&owner.uid) == trustee.meta().uid.as_ref())
}

/// Where we reach it.
pub fn url(trustee: &Trustee) -> String {
    let spec = trustee.spec.managed.clone().unwrap_or_default();
    let scheme = if Transport::of(&spec) == Transport::Plain { "http" } else { "https" };
    let namespace = trustee.namespace().unwrap_or_default();
    spec.url.unwrap_or_else(|| format!("{scheme}://{}.{namespace}.svc:{}", name(trustee), render::PORT))
}

/// The address of its Service. Whoever may edit that can point its name elsewhere, and cannot move this.
pub async fn cluster_ip(client: Client, trustee: &Trustee) -> Result<IpAddr, Verdict> {
    let name = name(trustee);
    let objects = Objects { client, trustee };
    let Some(service) = objects.ours::<Service>(&name).await? else {
        return Err(Reason::TrusteeUnreachable.because(format!("there is no Service {name}")));
    };
    address_of(service).ok_or_else(|| {
        Reason::AddressRefused.because(format!(
            "Service {name} has no cluster IP, so its name may lead outside the controller's --allowed-hosts: delete \
             it for a new one"
        ))
    })
}

fn address_of(service: Service) -> Option<IpAddr> {
    service.spec?.cluster_ip?.parse().ok()
}

/// The names in the certificate that we make.
pub fn server_names(trustee: &Trustee, spec: &Managed) -> Vec<String> {
    let service = format!("{}.{}", name(trustee), trustee.namespace().unwrap_or_default());
    let mut names = vec![name(trustee), format!("{service}.svc"), format!("{service}.svc.cluster.local"), service];
    let url = spec.url.as_deref().and_then(|url| reqwest::Url::parse(url).ok());
    names.extend(url.as_ref().and_then(reqwest::Url::host_str).map(|host| host.trim_matches(['[', ']']).to_owned()));
    names.extend(spec.server_names.iter().map(|name| name.trim_end_matches('.').to_ascii_lowercase()));
    names.sort();
    names.dedup();
    names
}

/// The tag of an image, or else its digest.
pub fn version(image: &str) -> &str {
    let (named, digest) = image.split_once('@').unwrap_or((image, "latest"));
    named.rsplit('/').next().and_then(|last| last.split_once(':')).map_or(digest, |(_, tag)| tag)
}

/// The image to deploy, unless only its tag speaks for its schema and says that it is too old.
pub fn usable<'a>(image: &'a str, spec: &Managed) -> Result<&'a str, Verdict> {
    let minor = version(image).rsplit_once("v0.").and_then(|(_, rest)| rest.split('.').next()?.parse::<u32>().ok());
    if minor.is_some_and(|minor| minor < 20) && spec.admin_schema.is_none() {
        return Err(Reason::UnusableImage.because(format!("{image} is older than Trustee v0.20.0")));
    }
    Ok(image)
}

/// Applies the Trustee's objects, and tells how far its pod has come.
pub async fn converge(manager: &Manager, trustee: &Trustee, spec: &Managed, image: Option<&str>) -> Rollout {
    let Some(image) = image else {
        return Rollout::from(Reason::UnusableImage.because(
            "pcr-store has no image for a managed Trustee: set the chart's trusteeImage, which also grants the rights \
             to deploy it. Without the chart, set RELATED_IMAGE_TRUSTEE and grant those in deploy/pcr-store/managed",
        ));
    };
    try_converge(manager, trustee, spec, image).await.unwrap_or_else(Rollout::from)
}

async fn try_converge(manager: &Manager, trustee: &Trustee, spec: &Managed, image: &str) -> Result<Rollout, Verdict> {
    let (objects, name, now) = (Objects { client: manager.client(), trustee }, name(trustee), clock::now());
    // All are checked before any is written, so that nothing is left half taken over.
    let secret = objects.ours::<Secret>(&name).await?;
    let config = objects.ours::<ConfigMap>(&name).await?;
    let service = objects.ours::<Service>(&name).await?;
    let main = objects.ours::<Deployment>(&name).await?;
    let trial = objects.ours::<Deployment>(&trial_name(trustee)).await?;
    let claim = match &spec.claim_ref {
        Some(given) => objects.find::<PersistentVolumeClaim>(&given.name).await?,
        None => objects.ours(&name).await?,
    };
    let has_served = secret.is_some() || (claim.is_some() && spec.claim_ref.is_none());
    if has_served && secret.is_none() && is_new(trustee, now) {
        return Err(Reason::Restoring.because(format!(
            "its volume exists and Secret {name} does not. A restore may still bring that, so new keys are made only \
             once this resource is a minute old"
        )));
    }

    let noted = |key: &str| secret.as_ref().and_then(|secret| secret.annotations().get(key).cloned());
    let (last_good, failed_image) =
        (noted(LAST_GOOD).or_else(|| trustee.status.as_ref()?.image.clone()), noted(FAILED));
    // Without a usable new image, the last good one still gets its certificate and its configuration.
    let wanted = usable(image, spec);
    let image = wanted.clone().or_else(|why| last_good.as_deref().ok_or(why))?;
    let plan = Plan::new(image, last_good.as_deref(), failed_image.as_deref(), [main.as_ref(), trial.as_ref()], now);

    let stored = secret.as_ref().and_then(|secret| secret.data.clone()).unwrap_or_default();
    let had_authority = stored.contains_key(tls::CA);
    let (keys, credentials) = credentials(&objects, spec, stored, now).await?;
    let mut blueprint = Blueprint { trustee, spec, keys: &keys, credentials, cluster_ip: None };

    // A key that someone replaced just now must not be overwritten with the one that we read.
    let mut wanted_secret = blueprint.secret(&plan.annotations());
    wanted_secret["metadata"]["resourceVersion"] = json!(secret.as_ref().and_then(ResourceExt::resource_version));
    objects.apply(secret, wanted_secret).await?;
    if has_served && !had_authority && keys.contains_key(tls::CA) {
        let note = format!("it has a new CA, and nodes are refused until they have the ca.crt in ConfigMap {name}");
        manager.event(trustee.object_ref(&()), EventType::Warning, "NewAuthority", &note).await;
    }
    if claim.is_none() && spec.claim_ref.is_none() {
        let claim =
            serde_json::from_value(blueprint.claim()).map_err(|error| failed(kube::Error::SerdeError(error)))?;
        objects.api::<PersistentVolumeClaim>().create(&PostParams::default(), &claim).await.map_err(failed)?;
    }
    blueprint.cluster_ip = address_of(objects.apply(service, blueprint.service()).await?);
    objects.apply(config, blueprint.config_map()).await?;
    let main = objects.apply(main, blueprint.deployment(plan.serving)).await?;
    let trial = match trial {
        seen if plan.has_trial() => Some(objects.apply(seen, blueprint.trial(plan.wanted)).await?),
        Some(seen) => objects.delete(&seen).await.map(|()| None)?,
        None => None,
    };

    let mut rollout = plan.progress(&main, trial.as_ref());
    let is_bound = claim.and_then(|claim| claim.status?.phase).is_some_and(|phase| phase == "Bound");
    if let Some(why) = rollout.shortfall.as_mut().filter(|_| rollout.serving.is_none() && !is_bound) {
        why.message += ". Its PersistentVolumeClaim is not bound yet, which takes a StorageClass or a free volume";
    }
    let stopped = spec.stopped.then(|| Reason::Stopped.because("managed.stopped is set, so no node is served"));
    rollout.shortfall = stopped.or(wanted.err()).or(rollout.shortfall);
    Ok(rollout)
}

/// The data of its Secret, and a digest of the public parts of all that its pod reads from Secrets.
async fn credentials(
    objects: &Objects<'_>,
    spec: &Managed,
    stored: Keys,
    now: Timestamp,
) -> Result<(Keys, Digest), Verdict> {
    let mut keys = keys::complete(stored)?;
    let certificate = match Transport::of(spec) {
        Transport::Own => {
            keys = tls::complete(keys, &server_names(objects.trustee, spec), now)?;
            keys.get(tls::CERTIFICATE).cloned()
        }
        Transport::Given(name) => {
            let missing = || Reason::InvalidSecret.because(format!("Secret {name} of tlsSecretRef was not found"));
            let mut given = objects.find::<Secret>(name).await?.ok_or_else(missing)?.data.unwrap_or_default();
            if tls::is_mismatched(&given) {
                let message =
                    format!("tls.key in Secret {name} is not the key of its tls.crt, so the pod is left as it is");
                return Err(Reason::InvalidSecret.because(message));
            }
            given.remove(tls::CERTIFICATE)
        }
        Transport::Plain => None,
    };
    let public = json!([keys.get(keys::ADMIN_PUBLIC), keys.get(keys::TOKEN_CHAIN), certificate]);
    Ok((keys, Digest::of(public.to_string())))
}

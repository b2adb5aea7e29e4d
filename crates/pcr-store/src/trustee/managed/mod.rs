//! A Trustee of our own: every pass applies all its objects anew, so whatever changed, in us or in them, converges.

mod keys;
pub mod render;

use handover_common::output::causes;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, PersistentVolumeClaim, Secret, Service},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    core::NamespaceResourceScope,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::render::Blueprint;
use crate::{
    api::{AdminSchema, Managed, TRUSTEE_LABEL, Trustee},
    boot::event::Digest,
    status::{Reason, Verdict},
};

/// The image that is fully rolled out, or why the wanted one is not.
pub type Rollout = Result<String, Verdict>;

/// The name of each of its objects. It is a DNS label, as a Service's must be.
pub fn name(trustee: &Trustee) -> String {
    let own = trustee.name_any();
    if own.len() <= 50 && !own.contains('.') && own.starts_with(|c: char| c.is_ascii_lowercase()) {
        format!("{own}-kbs")
    } else {
        format!("kbs-{:.16}", Digest::of(own).to_string())
    }
}

/// Whether we made `object` for this Trustee.
pub fn owns(trustee: &Trustee, object: &impl Resource) -> bool {
    object.owner_references().iter().any(|owner| Some(&owner.uid) == trustee.meta().uid.as_ref())
}

/// Where we reach it.
pub fn url(trustee: &Trustee) -> String {
    let spec = trustee.spec.managed.clone().unwrap_or_default();
    let scheme = if spec.tls_secret_ref.is_some() { "https" } else { "http" };
    let namespace = trustee.namespace().unwrap_or_default();
    spec.url.unwrap_or_else(|| format!("{scheme}://{}.{namespace}.svc:{}", name(trustee), render::PORT))
}

/// The tag of an image, or else its digest.
pub fn version(image: &str) -> &str {
    let (named, digest) = image.split_once('@').unwrap_or((image, "latest"));
    named.rsplit('/').next().and_then(|last| last.split_once(':')).map_or(digest, |(_, tag)| tag)
}

/// How an image wants its administrators configured, going by its name.
pub fn admin_schema(image: &str) -> Result<AdminSchema, Verdict> {
    let minor = version(image).rsplit_once("v0.").and_then(|(_, rest)| rest.split('.').next()?.parse::<u32>().ok());
    match minor {
        Some(..20) => Err(Reason::UnusableImage.because(format!("{image} is older than Trustee v0.20.0"))),
        // That project's build of this tag is from a later commit.
        Some(20) if !image.contains("trusted-execution-clusters/") => Ok(AdminSchema::Personas),
        _ => Ok(AdminSchema::Roles),
    }
}

/// Applies the Trustee's objects, and tells how far its pod has come.
pub async fn converge(client: Client, trustee: &Trustee, spec: &Managed, image: Option<&str>) -> Rollout {
    let objects = Objects { client, trustee, name: name(trustee) };
    // All are checked before any is written, so that nothing is left half taken over.
    let secret = objects.ours::<Secret>().await?;
    let config = objects.ours::<ConfigMap>().await?;
    let service = objects.ours::<Service>().await?;
    let deployment = objects.ours::<Deployment>().await?;
    let claim = match spec.claim_ref {
        Some(_) => None,
        None => Some(objects.api::<PersistentVolumeClaim>().get_opt(&objects.name).await.map_err(failed)?),
    };
    // The claim has no owner, so that it outlives the Trustee. Its label tells that we made it.
    if claim.iter().flatten().any(|claim| claim.labels().get(TRUSTEE_LABEL) != Some(&objects.name)) {
        return Err(objects.not_ours::<PersistentVolumeClaim>());
    }

    let Some(image) = image.map(str::trim).filter(|image| !image.is_empty()) else {
        return Err(Reason::UnusableImage.because("set RELATED_IMAGE_TRUSTEE for pcr-store (chart value trusteeImage)"));
    };
    let schema = spec.admin_schema.map_or_else(|| admin_schema(image), Ok)?;
    let keys = keys::complete(secret.as_ref().and_then(|secret| secret.data.clone()).unwrap_or_default())?;
    let mut certificate = None;
    if let Some(tls) = &spec.tls_secret_ref {
        let secret = objects.api::<Secret>().get(&tls.name).await.map_err(failed)?;
        certificate = secret.data.and_then(|mut data| data.remove("tls.crt"));
    }
    let public = json!([keys.get(keys::ADMIN_PUBLIC), keys.get(keys::TOKEN_CHAIN), certificate]);
    let blueprint = Blueprint { trustee, spec, image, schema, credentials: Digest::of(public.to_string()) };

    if let Some(None) = claim {
        let claim =
            serde_json::from_value(blueprint.claim()).map_err(|error| failed(kube::Error::SerdeError(error)))?;
        objects.api::<PersistentVolumeClaim>().create(&PostParams::default(), &claim).await.map_err(failed)?;
    }
    // A key that someone replaced just now must not be overwritten with the one that we read.
    let mut wanted_secret = blueprint.secret(&keys);
    wanted_secret["metadata"]["resourceVersion"] = json!(secret.as_ref().and_then(ResourceExt::resource_version));
    objects.apply(secret, wanted_secret).await?;
    objects.apply(config, blueprint.config_map()).await?;
    objects.apply(service, blueprint.service()).await?;
    rollout(&objects.apply(deployment, blueprint.deployment()).await?, image)
}

fn rollout(deployment: &Deployment, image: &str) -> Rollout {
    let status = deployment.status.clone().unwrap_or_default();
    let current = status.observed_generation >= deployment.metadata.generation;
    if current && [status.replicas, status.updated_replicas, status.available_replicas] == [Some(1); 3] {
        return Ok(image.to_owned());
    }
    let stuck = status.conditions.iter().flatten().find(|condition| {
        matches!((&*condition.type_, &*condition.status), ("Progressing", "False") | ("ReplicaFailure", "True"))
    });
    Err(match stuck.filter(|_| current).and_then(|condition| condition.message.as_ref()) {
        Some(why) => Reason::DeploymentFailed.because(format!("{image} does not come up: {why}")),
        None => Reason::RollingOut.because(format!("waiting for a pod of {image}")),
    })
}

fn failed(error: kube::Error) -> Verdict {
    Reason::DeploymentFailed.because(causes(&error))
}

trait Kind:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + std::fmt::Debug + DeserializeOwned
{
}
impl<K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + std::fmt::Debug + DeserializeOwned> Kind
    for K
{
}

struct Objects<'a> {
    client: Client,
    trustee: &'a Trustee,
    name: String,
}

impl Objects<'_> {
    fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.trustee.namespace().unwrap_or_default())
    }

    /// The object of this kind, if there is one. It is an error if this Trustee does not own it.
    async fn ours<K: Kind>(&self) -> Result<Option<K>, Verdict> {
        match self.api::<K>().get_opt(&self.name).await.map_err(failed)? {
            Some(object) if !owns(self.trustee, &object) => Err(self.not_ours::<K>()),
            found => Ok(found),
        }
    }

    fn not_ours<K: Kind>(&self) -> Verdict {
        Reason::NotOurs.because(format!(
            "{} {} exists, and pcr-store did not make it for this Trustee: choose another name, or use external",
            K::kind(&()),
            self.name
        ))
    }

    /// Only the very object that was found to be ours is overwritten by force.
    async fn apply<K: Kind>(&self, seen: Option<K>, mut wanted: Value) -> Result<K, Verdict> {
        let mut params = PatchParams::apply(crate::NAME);
        if let Some(seen) = seen {
            wanted["metadata"]["uid"] = json!(seen.uid());
            params = params.force();
        }
        self.api().patch(&self.name, &params, &Patch::Apply(wanted)).await.map_err(failed)
    }
}

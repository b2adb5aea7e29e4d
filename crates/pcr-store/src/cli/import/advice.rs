//! The Trustee resource for upstream's Trustee.

use anyhow::{Context as _, Result, bail, ensure};
use k8s_openapi::api::core::v1::Secret;
use kube::{Resource, ResourceExt};
use reqwest::Url;
use rustls::{
    client::verify_server_name,
    pki_types::{CertificateDer, ServerName},
    server::ParsedCertificate,
};
use serde_json::{Value, json};

use super::{context::Context, report::Advice, snapshot::Snapshot};
use crate::{
    api::{BootPlatform, DEFAULT_PLATFORM, Trustee},
    managed::{
        keys::ADMIN_PRIVATE,
        tls::{CA, CERTIFICATE},
    },
    pem,
    trustee::client,
    upstream::{UpstreamCluster, operator::ADMIN_SECRET},
};

const SERVICE: &str = "kbs-service";
const DEFAULT_PORT: u64 = 8080;
pub(super) const LACKS_MAPS: &str = "the ConfigMap image-pcrs or trustee-rv-data is missing. Unless this operator \
    keeps its values elsewhere, it cannot fill a new Trustee pod: see \
    \"After --delete-old\" in docs/pcr-store/migrating.md";
const ANY_SIGNER: &str = "this Trustee accepts a verdict no matter who signed it (insecure_header_jwk in ConfigMap \
    trustee-data). No policy keeps out a client that forges one, so limit who can reach Trustee";

/// What upstream's Secret for TLS holds.
#[derive(Debug, Default)]
pub struct Tls {
    /// Whether Trustee is configured to serve it.
    pub is_served: bool,
    /// Its `ca.crt`.
    pub ca: Option<String>,
    /// Its `tls.crt`.
    pub certificate: Option<String>,
}

/// The URL of upstream's Trustee.
///
/// The operator calls `publicTrusteeAddr`, by HTTPS exactly if there is a `ca.crt`. The Service stands in where that
/// address is not set, holds only in the operator's namespace, or is not in the certificate.
pub fn url(cluster: &UpstreamCluster, namespace: &str, tls: &Tls) -> Result<String> {
    let secret = cluster.trustee_secret.as_deref().unwrap_or("for TLS");
    ensure!(
        tls.ca.is_some() || !tls.is_served,
        "Trustee serves TLS, and its Secret {secret} is missing or has no {CA}. The operator then calls it by plain \
         HTTP, and cannot give it the disk keys: add the certificate of its CA to that Secret as {CA}"
    );
    let scheme = if tls.ca.is_some() { "https" } else { "http" };
    let parse = |address: &str| {
        let url = Url::parse(&format!("{scheme}://{address}")).ok().filter(|_| !address.contains(['@', '?', '#', ' ']));
        url.filter(|_| !address.contains("://"))
            .with_context(|| format!("publicTrusteeAddr {address} is not HOST:PORT"))
    };
    let public = cluster.trustee_address.as_deref().map(parse).transpose()?;
    let public = public.filter(|url| url.host_str() != Some(SERVICE));
    let port = cluster.trustee_port.unwrap_or(DEFAULT_PORT);
    let services = [".svc", ".svc.cluster.local", ""].map(|end| parse(&format!("{SERVICE}.{namespace}{end}:{port}")));
    let mut candidates = public.iter().cloned().chain(services.into_iter().flatten());
    let found = match tls.certificate.as_deref().filter(|_| tls.is_served) {
        // A proxy in front of Trustee may have a certificate of its own.
        Some(certificate) => candidates.find(|url| is_valid_for(certificate, url)).or(public),
        None => candidates.next(),
    };
    let Some(url) = found else {
        bail!("the certificate in Secret {secret} has no name that pcr-store can reach: add {SERVICE}.{namespace}.svc")
    };
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

fn is_valid_for(certificate: &str, url: &Url) -> bool {
    let check = || {
        let leaf = CertificateDer::from(pem::blocks(certificate.as_bytes(), "CERTIFICATE").ok()?.into_iter().next()?);
        let name = ServerName::try_from(url.host_str()?.trim_matches(['[', ']'])).ok()?;
        verify_server_name(&ParsedCertificate::try_from(&leaf).ok()?, &name).ok()
    };
    check().is_some()
}

/// What to apply after the import. A Trustee resource that exists is printed as it is, so that nothing is undone.
pub async fn advise(context: &Context, snapshot: &Snapshot) -> Result<Advice> {
    let mut advice = Advice::default();
    advice.notes.extend(snapshot.lacks_maps.then(|| LACKS_MAPS.to_owned()));
    advice.notes.extend(snapshot.config.trusts_any_signer.then(|| ANY_SIGNER.to_owned()));
    let lacks_platform = !snapshot.platforms.contains(DEFAULT_PLATFORM);
    if let Some(trustee) = Trustee::active(&snapshot.trustees) {
        let name = trustee.name_any();
        advice.notes.push(format!("the Trustee resource {name} exists, and is printed as it is"));
        advice.manifests.push(manifest::<Trustee>(context, &name, json!(trustee.spec)));
    } else if let Some(cluster) = &snapshot.cluster {
        if lacks_platform {
            advice.manifests.push(manifest::<BootPlatform>(context, DEFAULT_PLATFORM, json!({"secureBoot": true})));
        }
        let spec = trustee_spec(context, cluster, snapshot, &mut advice.notes).await?;
        advice.manifests.push(manifest::<Trustee>(context, "main", spec));
    } else {
        advice.notes.push("there is no TrustedExecutionCluster, so no Trustee resource is printed".to_owned());
    }
    if lacks_platform {
        advice.notes.push(format!(
            "an image without platformRefs is not published until there is a BootPlatform {DEFAULT_PLATFORM}. One \
             with only `secureBoot: true` leaves PCR 7 unchecked, as the operator does"
        ));
    }
    Ok(advice)
}

async fn trustee_spec(
    context: &Context,
    cluster: &UpstreamCluster,
    snapshot: &Snapshot,
    notes: &mut Vec<String>,
) -> Result<Value> {
    let secrets = context.api::<Secret>();
    let read = async |name: &str| secrets.get_opt(name).await.with_context(|| format!("cannot read Secret {name}"));
    let value = |secret: &Option<Secret>, key: &str| {
        Some(pem::typed(&secret.as_ref()?.data.as_ref()?.get(key)?.0).into_owned())
    };
    ensure!(
        value(&read(ADMIN_SECRET).await?, ADMIN_PRIVATE).is_some_and(|key| client::admin_key(key.as_bytes()).is_some()),
        "Trustee's admin key, {ADMIN_PRIVATE} in Secret {ADMIN_SECRET}, is missing or unusable. The operator \
         makes it before the TrustedExecutionCluster {} is Installed",
        cluster.name
    );
    let secret = match &cluster.trustee_secret {
        Some(name) => read(name).await?,
        None => None,
    };
    let tls =
        Tls { is_served: snapshot.config.serves_tls, ca: value(&secret, CA), certificate: value(&secret, CERTIFICATE) };
    let mut external =
        json!({"url": url(cluster, &context.namespace, &tls)?, "adminKeySecretRef": {"name": ADMIN_SECRET}});
    match &tls.ca {
        Some(ca) => external["caBundle"] = certificates(ca)?.into(),
        None => notes.push("the admin token will travel by plain HTTP, as the operator's does".to_owned()),
    }

    let mut spec = json!({"external": external});
    let has_key = |id: &str| snapshot.nodes.keys.iter().any(|key| key.machine_id.as_deref() == Some(id));
    let keyless = snapshot.nodes.machines.iter().filter(|machine| !machine.is_removed && !has_key(&machine.id)).count();
    if keyless > 0 && !cluster.registers_keys {
        spec["requireTrustedKey"] = false.into();
        notes.push(format!(
            "requireTrustedKey is false, as {keyless} of the Machines have no key and this cluster registers none, \
             as on Azure. Any Azure machine that has booted an approved image passes, as it does today"
        ));
    } else if keyless > 0 {
        notes
            .push(format!("{keyless} of the Machines have no key: if they are on Azure, set requireTrustedKey: false"));
    }
    Ok(spec)
}

fn manifest<K: Resource<DynamicType = ()>>(context: &Context, name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "namespace": context.namespace});
    json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata, "spec": spec})
}

/// Only the certificates, as the file may also hold a private key.
fn certificates(text: &str) -> Result<String> {
    let blocks = pem::blocks(text.as_bytes(), "CERTIFICATE").with_context(|| format!("cannot use Trustee's {CA}"))?;
    Ok(blocks.iter().map(|der| pem::encode("CERTIFICATE", der)).collect())
}

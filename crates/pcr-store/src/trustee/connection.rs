//! From a Trustee resource to what reaches and opens that Trustee.

use handover_common::output::causes;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;

use super::{
    client::Endpoint,
    managed::{self, Transport, keys::ADMIN_PRIVATE, tls::CA},
};
use crate::{
    api::Trustee,
    status::{Reason, Verdict},
};

/// Where we reach it.
pub fn url(trustee: &Trustee) -> String {
    trustee.spec.external.as_ref().map_or_else(|| managed::url(trustee), |external| external.url.clone())
}

/// Reads the credentials, which may have changed since the last time.
pub async fn endpoint(secrets: &Api<Secret>, trustee: &Trustee) -> Result<Endpoint, Verdict> {
    let get = async |name: &str| {
        let found = secrets.get(name).await;
        found.map_err(|error| Reason::InvalidSecret.because(format!("cannot read Secret {name}: {}", causes(&error))))
    };
    let value = |secret: &Secret, key: &str| Some(secret.data.as_ref()?.get(key)?.0.clone());
    let (url, external) = (url(trustee), trustee.spec.external.as_ref());
    let name = external.map_or_else(|| managed::name(trustee), |it| it.admin_key_secret_ref.name.clone());
    let secret = get(&name).await?;
    let required = |key: &str| {
        value(&secret, key).ok_or_else(|| Reason::InvalidSecret.because(format!("Secret {name} has no key {key}")))
    };
    let ca = match trustee.spec.managed.as_ref().map(Transport::of) {
        None => external.and_then(|external| external.ca_bundle.clone()).map(String::into_bytes),
        // The check in `converge` may have failed without a verdict, and this key would open a stranger's Trustee.
        Some(_) if !managed::owns(&name, trustee, &secret) => {
            return Err(Reason::NotOurs.because(format!("pcr-store did not make Secret {name} for this Trustee")));
        }
        Some(Transport::Plain) => None,
        Some(_) if url.starts_with("http://") => {
            return Err(Reason::PlainHttpRefused.because(
                "managed.url is plain HTTP, and the Trustee serves HTTPS: change it, or set managed.plainHttp",
            ));
        }
        Some(Transport::Given(tls)) => value(&get(tls).await?, CA),
        Some(Transport::Own) => Some(required(CA)?),
    };
    let (issuer, audience) = external.map(|it| (it.issuer.clone(), it.audience.clone())).unwrap_or_default();
    Ok(Endpoint { url, admin_key: required(ADMIN_PRIVATE)?, ca, issuer, audience })
}

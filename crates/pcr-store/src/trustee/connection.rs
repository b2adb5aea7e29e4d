//! From a Trustee resource to what reaches and opens that Trustee.

use std::net::IpAddr;

use handover_runtime::{calls::status_code, egress::Egress, output::causes};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, ResourceExt};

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

/// Where to connect in place of the URL's host. A managed Trustee's own Service needs no entry among the allowed hosts,
/// and is then called at its cluster IP.
pub async fn exempt_address(client: Client, trustee: &Trustee, egress: &Egress) -> Result<Option<IpAddr>, Verdict> {
    let is_own_service = trustee.spec.managed.as_ref().is_some_and(|spec| spec.url.is_none());
    if is_own_service && url(trustee).parse().is_ok_and(|url| egress.check(&url).is_err()) {
        return managed::cluster_ip(client, trustee).await.map(Some);
    }
    Ok(None)
}

/// The Secrets that a Trustee depends on, as they were just read.
pub struct Secrets {
    name: String,
    own: Result<Secret, Verdict>,
    /// That of `tlsSecretRef`.
    tls: Option<Result<Secret, Verdict>>,
}

/// What changes whenever [`Secrets`] do.
pub type Versions = Vec<Result<Option<String>, Reason>>;

impl Secrets {
    pub async fn read(client: Client, trustee: &Trustee) -> Self {
        let api = Api::<Secret>::namespaced(client, &trustee.namespace().unwrap_or_default());
        let get = async |name: &str| {
            api.get(name).await.map_err(|error| {
                let reason = if status_code(&error) == Some(404) { Reason::InvalidSecret } else { Reason::ReadFailed };
                reason.unless_throttled(&error).because(format!("cannot read Secret {name}: {}", causes(&error)))
            })
        };
        let external = trustee.spec.external.as_ref();
        let name = external.map_or_else(|| managed::name(trustee), |it| it.admin_key_secret_ref.name.clone());
        let tls = match trustee.spec.managed.as_ref().map(Transport::of) {
            Some(Transport::Given(name)) => Some(get(name).await),
            _ => None,
        };
        Self { own: get(&name).await, name, tls }
    }

    /// Whether the one with the admin key does not exist.
    pub fn is_missing(&self) -> bool {
        self.own.as_ref().is_err_and(|why| why.reason == Reason::InvalidSecret)
    }

    pub fn versions(&self) -> Versions {
        let all = [&self.own].into_iter().chain(&self.tls);
        all.map(|secret| secret.as_ref().map(ResourceExt::resource_version).map_err(|why| why.reason)).collect()
    }

    pub fn endpoint(&self, trustee: &Trustee, exempt_address: Option<IpAddr>) -> Result<Endpoint, Verdict> {
        let (name, secret) = (&self.name, self.own.as_ref().map_err(Verdict::clone)?);
        let value = |secret: &Secret, key: &str| Some(secret.data.as_ref()?.get(key)?.0.clone());
        let (url, external) = (url(trustee), trustee.spec.external.as_ref());
        let required = |key: &str| {
            value(secret, key).ok_or_else(|| Reason::InvalidSecret.because(format!("Secret {name} has no key {key}")))
        };
        let ca = match trustee.spec.managed.as_ref().map(Transport::of) {
            None => external.and_then(|external| external.ca_bundle.clone()).map(String::into_bytes),
            // The check in `converge` may have failed without a verdict, and this key would open a stranger's Trustee.
            Some(_) if !managed::owns(name, trustee, secret) => {
                return Err(Reason::NotOurs.because(format!("pcr-store did not make Secret {name} for this Trustee")));
            }
            Some(Transport::Plain) => None,
            Some(_) if url.starts_with("http://") => {
                return Err(Reason::PlainHttpRefused.because(
                    "managed.url is plain HTTP, and the Trustee serves HTTPS: change it, or set managed.plainHttp",
                ));
            }
            Some(Transport::Given(_)) => self.tls.clone().transpose()?.and_then(|tls| value(&tls, CA)),
            Some(Transport::Own) => Some(required(CA)?),
        };
        let (issuer, audience) = external.map(|it| (it.issuer.clone(), it.audience.clone())).unwrap_or_default();
        Ok(Endpoint { url, exempt_address, admin_key: required(ADMIN_PRIVATE)?, ca, issuer, audience })
    }
}

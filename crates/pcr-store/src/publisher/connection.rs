//! The connection to a namespace's Trustee, and what is remembered with it.

use std::{net::IpAddr, time::Instant};

use handover_common::conditions::Because;
use handover_runtime::{backoff::Retry, calls::status_code, clock, egress::Egress, output::causes, process::Manager};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, ResourceExt};

use super::plan::delivered::LastDelivery;
use crate::{
    api::{Finding, Reason, Transport, Trustee},
    intervals::Intervals,
    managed::{self, keys::ADMIN_PRIVATE, tls::CA},
    trustee::client::{Endpoint, Kbs},
};

/// How the last reconcile left a Trustee. A check that finds the same needs no lists and no reads.
pub struct Connection {
    pub trustee: Trustee,
    pub kbs: Option<Kbs>,
    pub last: Option<LastDelivery>,
    pub reachability: Reachability,
    /// Backs off the probes of a Trustee that answers them, and then does not answer the delivery.
    pub probe_retry: Retry,
    /// What it trusts, for a message.
    pub trusted: String,
    /// How upstream's operator would decide otherwise, for a message.
    pub differences: Option<Finding>,
    /// Whether it has our policies, and an operator that replaces them.
    pub is_contested: bool,
    pub secret_versions: Versions,
    pub read_secrets_at: Instant,
    /// While upstream's kind is not installed.
    pub discover_upstream_at: Option<Instant>,
    /// While the resource is new. The end of the wait for a restore comes with no event.
    pub restore_ends_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reachability {
    /// Something else is in the way.
    NotAsked,
    Silent(Reason),
    /// It was silent, and has just answered a probe.
    Recovering,
    Answered,
}

impl Connection {
    /// Carries on from the `earlier` one, if that was of the same resource and URL.
    pub fn resume(trustee: &Trustee, earlier: Option<Self>, intervals: Intervals) -> Self {
        let earlier = earlier.filter(|it| it.trustee.uid() == trustee.uid() && it.trustee.url() == trustee.url());
        let (kbs, last, reachability, probe_retry) = match earlier {
            Some(earlier) => (earlier.kbs, earlier.last, earlier.reachability, earlier.probe_retry),
            None => (None, None, Reachability::NotAsked, Retry::default()),
        };
        let now = Instant::now();
        Self {
            trustee: trustee.clone(),
            kbs,
            last,
            reachability,
            probe_retry,
            trusted: String::new(),
            differences: None,
            is_contested: false,
            secret_versions: Versions::new(),
            read_secrets_at: now + intervals.secrets(),
            discover_upstream_at: None,
            restore_ends_at: trustee.restore_time_left(clock::now()).map(|left| now + left),
        }
    }

    pub fn follows_upstream(&self) -> bool {
        !self.trustee.spec.ignore_upstream_keys && self.discover_upstream_at.is_none()
    }

    /// Notes whether Trustee has answered a delivery.
    pub fn note_answer(&mut self, now: Reachability, intervals: Intervals) {
        if now == Reachability::Answered || self.reachability == Reachability::Recovering {
            intervals.schedule(&mut self.probe_retry, now != Reachability::Answered, Instant::now());
        }
        self.reachability = now;
    }
}

/// A client with the credentials in `secrets`. The `old` one is kept if they are the same.
pub async fn connect(
    manager: &Manager,
    egress: &Egress,
    trustee: &Trustee,
    secrets: &Secrets,
    old: Option<Kbs>,
) -> Result<Kbs, Finding> {
    let endpoint = secrets.endpoint(trustee, exempt_address(manager.client(), trustee, egress).await?)?;
    match old.filter(|old| *old.endpoint() == endpoint) {
        Some(old) => Ok(old),
        None => Ok(Kbs::new(endpoint, egress)?.of_replica(manager.clone())),
    }
}

/// Where to connect in place of the URL's host. A managed Trustee's own Service needs no entry among the allowed hosts,
/// and is then called at its cluster IP.
async fn exempt_address(client: Client, trustee: &Trustee, egress: &Egress) -> Result<Option<IpAddr>, Finding> {
    let is_own_service = trustee.spec.managed.as_ref().is_some_and(|spec| spec.url.is_none());
    if is_own_service && trustee.url().parse().is_ok_and(|url| egress.check(&url).is_err()) {
        return managed::cluster_ip(client, trustee).await.map(Some);
    }
    Ok(None)
}

/// The Secrets that a Trustee depends on, as they were just read.
pub struct Secrets {
    name: String,
    own: Result<Secret, Finding>,
    /// That of `tlsSecretRef`.
    tls: Option<Result<Secret, Finding>>,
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
        let name = external.map_or_else(|| trustee.managed_name(), |it| it.admin_key_secret_ref.name.clone());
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

    fn endpoint(&self, trustee: &Trustee, exempt_address: Option<IpAddr>) -> Result<Endpoint, Finding> {
        let (name, secret) = (&self.name, self.own.as_ref().map_err(Finding::clone)?);
        let value = |secret: &Secret, key: &str| Some(secret.data.as_ref()?.get(key)?.0.clone());
        let (url, external) = (trustee.url(), trustee.spec.external.as_ref());
        let required = |key: &str| {
            value(secret, key).ok_or_else(|| Reason::InvalidSecret.because(format!("Secret {name} has no key {key}")))
        };
        let ca = match trustee.spec.managed.as_ref().map(Transport::of) {
            None => external.and_then(|external| external.ca_bundle.clone()).map(String::into_bytes),
            // The check of its objects may have failed before it came to this one, and this key would open a stranger's
            // Trustee.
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

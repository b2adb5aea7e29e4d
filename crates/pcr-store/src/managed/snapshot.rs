//! Reads the objects of a managed Trustee.

use std::net::IpAddr;

use handover_common::conditions::Because;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, PersistentVolumeClaim, Secret, Service},
};
use kube::Client;

use super::{objects::Objects, render};
use crate::api::{Finding, Managed, Reason, Trustee};

pub struct Snapshot<'a> {
    pub trustee: &'a Trustee,
    pub spec: &'a Managed,
    pub secret: Option<Secret>,
    pub config: Option<ConfigMap>,
    pub service: Option<Service>,
    pub main: Option<Deployment>,
    /// The Deployment in which a new image is tried.
    pub trial: Option<Deployment>,
    pub claim: Option<PersistentVolumeClaim>,
    /// That of `tlsSecretRef`.
    pub tls_secret: Result<Option<Secret>, Finding>,
}

impl<'a> Snapshot<'a> {
    /// Fails if one is someone else's. All are checked before any is written, so that nothing is left half taken over.
    pub async fn gather(objects: &Objects<'a>, spec: &'a Managed) -> Result<Self, Finding> {
        let (trustee, name) = (objects.trustee, objects.trustee.managed_name());
        Ok(Self {
            trustee,
            spec,
            secret: objects.ours(&name).await?,
            config: objects.ours(&name).await?,
            service: objects.ours(&name).await?,
            main: objects.ours(&name).await?,
            trial: objects.ours(&render::trial_name(trustee)).await?,
            claim: match &spec.claim_ref {
                Some(given) => objects.find(&given.name).await?,
                None => objects.ours(&name).await?,
            },
            tls_secret: match &spec.tls_secret_ref {
                Some(given) => objects.find(&given.name).await,
                None => Ok(None),
            },
        })
    }
}

/// The address of its Service. Whoever may edit that can point its name elsewhere, and cannot move this.
pub async fn cluster_ip(client: Client, trustee: &Trustee) -> Result<IpAddr, Finding> {
    let name = trustee.managed_name();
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

pub fn address_of(service: Service) -> Option<IpAddr> {
    service.spec?.cluster_ip?.parse().ok()
}

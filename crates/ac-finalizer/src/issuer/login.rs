//! The Secret that the issuer logs in with. It is read anew each time, and held until the last revocation.

use std::collections::BTreeSet;

use handover_common::{cache::Key, whole_second};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use super::{
    clouds::Cloud,
    error::{Cause, Result},
    keystone::{Keystone, Session},
    render::CA_KEY,
};
use crate::{
    api::{AuthSecretRef, DEFAULT_FINALIZER},
    cluster::{Holder, Index, SecretInfo},
    guard::holds::{self, Basis, Hold},
};

pub struct Login {
    pub cloud: Cloud,
    pub ca: Option<Vec<u8>>,
    secret: SecretInfo,
}

impl Login {
    pub async fn read(api: &Api<Secret>, reference: &AuthSecretRef) -> Result<Self> {
        let name = &reference.name;
        let unusable = |why: &str| Cause::AuthSecretUnusable.because(format!("Secret {name} {why}"));
        let secret = api.get_opt(name).await?.ok_or_else(|| unusable("does not exist"))?;
        let key = |key: &str| Some(secret.data.as_ref()?.get(key)?.0.as_slice());
        let clouds = key("clouds.yaml").or(key("clouds.yml")).ok_or_else(|| unusable("has no key clouds.yaml"))?;
        let cloud = Cloud::parse(clouds, key("secure.yaml"), reference.cloud.as_deref())
            .map_err(|why| Cause::InvalidCloudsYaml.because(format!("Secret {name}: {why}")))?;
        // Charts for Cluster API leave the key there, and blank, when the CA is a public one.
        let ca = key(CA_KEY).map(|pem| pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(pem));
        let ca = ca.filter(|pem| !pem.trim_ascii().is_empty()).map(<[u8]>::to_vec);
        Ok(Self { cloud, ca, secret: SecretInfo::new(&secret.metadata) })
    }

    pub fn keystone(&self) -> Result<Keystone> {
        Keystone::new(&self.cloud.auth_url, self.ca.as_deref())
    }

    pub async fn session(&self) -> Result<Session> {
        self.keystone()?.log_in(&self.cloud).await
    }

    /// Holds the Secret for this resource. Without that, what we issue might never be revoked.
    pub async fn hold(&self, client: &Client, resource: &Key) -> Result<()> {
        let secret = &self.secret;
        let unusable =
            |why: &str| Cause::AuthSecretUnusable.because(format!("cannot hold Secret {}: {why}", secret.name));
        let is_recorded = secret.holds().iter().any(|hold| is_hold_of(hold, resource));
        if is_recorded && secret.has_finalizer(DEFAULT_FINALIZER) {
            return Ok(());
        }
        if let Some(why) = secret.unreadable() {
            return Err(unusable(why));
        }
        if !holds::can_carry(secret, DEFAULT_FINALIZER) {
            return Err(unusable("it is being deleted"));
        }
        let hold = Hold {
            holder: Holder::new("ApplicationCredential", &resource.name),
            guard: None,
            finalizer: DEFAULT_FINALIZER.to_owned(),
            since: whole_second(Timestamp::now()),
            basis: Basis::Login,
        };
        let all: Vec<&Hold> = secret.holds().iter().chain((!is_recorded).then_some(&hold)).collect();
        Ok(holds::write(client, &resource.namespace, secret, &all).await?)
    }
}

/// Lets go of each login Secret of this resource that is not `needed`.
pub async fn release(client: &Client, index: &Index, resource: &Key, needed: &BTreeSet<&str>) -> Result<()> {
    for secret in index.secrets(&resource.namespace) {
        let others: Vec<&Hold> = secret.holds().iter().filter(|hold| !is_hold_of(hold, resource)).collect();
        if others.len() < secret.holds().len() && !needed.contains(&*secret.name) {
            holds::write(client, &resource.namespace, &secret, &others).await?;
        }
    }
    Ok(())
}

fn is_hold_of(hold: &Hold, resource: &Key) -> bool {
    hold.basis == Basis::Login && *hold.holder.name == *resource.name
}
